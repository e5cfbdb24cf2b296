"""The clients of a chaos run that wait for their replies, and the judgement of each reply."""

import collections
import functools

from tests.failures.chaos import on_demand, other_endpoints
from tests.failures.chaos.clients import NOT_ACCEPTED, Clients
from tests.failures.chaos.cluster import FRAGILE, KEYS, MODEL, PASSED_ON, REFUSAL
from tests.failures.listeners import DIALECTS, REASONING_DIALECTS, Leave, listen
from tests.failures.stories import Story

CLIENTS = 26  # more than the cluster has slots
REQUESTS_PER_USER = 200  # of the whole crowd, before the shared key's users change. Some use up their quota by then


class Crowd(Clients):
    def __init__(self, cluster, seed):
        steady = [functools.partial(self._ask_for_story, model=model) for model in on_demand.MODELS]
        super().__init__(cluster, seed, [self._ask] * CLIENTS + steady)
        self.errors = collections.Counter()
        self.whole = collections.Counter()  # by model, by dialect or path, and by caller

    @property
    def accepted(self):
        with self._lock:
            return self.counts.total() - self.counts[NOT_ACCEPTED] - self.counts["over quota"]

    def _ask(self, random):
        if random.random() < 0.1:
            return self._ask_for_no_text(random)
        return self._ask_for_story(random, FRAGILE if random.random() < 0.05 else MODEL)

    def _caller(self, random):
        name = random.choice([None, None, *KEYS])
        user = f"{self.accepted // REQUESTS_PER_USER}-{random.randrange(2)}" if name == "shared" else None
        return name, KEYS.get(name), user

    def _ask_for_story(self, random, model):
        dialect, (caller, key, user) = random.choice(DIALECTS), self._caller(random)
        if model in on_demand.MODELS and caller == "urgent":  # which would keep the device for as long as it asks
            caller = key = None
        tokens = random.randint(1, 24) if random.random() < 0.95 else random.randint(33, 120)
        thoughts = random.randrange(tokens) if dialect in REASONING_DIALECTS and random.random() < 0.4 else 0
        story = Story(tokens, f"{random.getrandbits(64):016x}{'-private' * (caller == 'private')}", thoughts)
        options = {"stream": random.random() < 0.8, "key": key, "user": user, "model": model}
        if dialect in ("chat", "completions") and model == MODEL:
            options |= {"temperature": 0, "id_slot": 1, "refuse": random.random() < 0.03, **PASSED_ON}
            options |= {"padding": "x" * 200_000} if random.random() < 0.02 else {}
        leaves_after = random.randint(1, 200) if random.random() < 0.1 else float("inf")

        def on_text(heard):
            if len(heard.text) >= leaves_after:
                raise Leave

        def judge(heard):
            if not story.text.startswith(heard.text) or not story.reasoning.startswith(heard.reasoning):
                return "damaged"
            if heard.lost:
                return None
            if heard.endings == ["error"]:
                is_refusal = options.get("refuse") and heard.status in (400, 200)  # 200 if keep-alives had begun
                return "engine's 400" if is_refusal and heard.error.get("error", heard.error) == REFUSAL else None
            flaws = heard.flaws(story)
            if flaws.keys() == {"usage"} and heard.usage and heard.usage[1] == story.tokens:
                return "whole, prompt estimated"  # the fault came between its last token and the engine's count
            return "damaged" if flaws else "whole"

        ask = functools.partial(listen, story=story, dialect=dialect, on_text=on_text, **options)
        return self._hear(random, story.name, ask, judge, (model, dialect, caller, *["reasoning"][: story.thoughts]))

    def _ask_for_no_text(self, random):
        path, name = random.choice(other_endpoints.PATHS), f"{random.getrandbits(64):016x}"
        caller, key, user = self._caller(random)
        headers = {"Authorization": key and f"Bearer {key}", "X-OpenWebUI-User-Id": user}

        def judge(heard):
            if heard.lost == "cut" and heard.status == 200 and path.endswith("speech"):
                return "explicit error"  # bytes have no other way to say so
            return None if heard.endings != ["finish"] else "whole" if heard.text == name else "damaged"

        ask = functools.partial(other_endpoints.ask, path=path, name=name, headers=headers)
        return self._hear(random, name, ask, judge, (path, caller))

    def _hear(self, random, name, ask, judge, features):
        """`judge` knows what the reply should hold, and leaves any other verdict to this."""
        cluster, front = self._cluster, random.randrange(2)
        kills_before = cluster.front_kills
        heard = ask(cluster.stack.fronts[front].url)
        was_killed = front == 1 and (kills_before % 2 == 1 or cluster.front_kills != kills_before)
        was_seen = name in cluster.seen
        cluster.seen.discard(name)
        verdict = "damaged" if len(heard.endings) > 1 else judge(heard)
        verdict = verdict or _why_it_ended_early(heard, front, was_killed, was_seen)
        with self._lock:
            self.whole.update(features if verdict == "whole" else ())
            if verdict == "explicit error":
                self.errors[f"{features[:2]} {heard.status} {heard.error}"[:300]] += 1
        if verdict in ("damaged", "hung", "cut", "refused with no Retry-After"):
            self._violation(verdict, f"{features} {heard}")
        return verdict


def _why_it_ended_early(heard, front, was_killed, was_seen):
    if heard.lost == "cut":
        if front == 1 and heard.status is None and not heard.text and not was_seen:
            return NOT_ACCEPTED  # the front was down, or stopping
        return "front killed" if was_killed else "cut"
    if heard.lost:
        return "client left" if heard.lost == "left" else "hung"
    if not was_seen and not heard.text and "each_user.tokens_per_day" in str(heard.error):
        return "over quota"
    if was_seen or heard.text or "x-ratelimit-limit-requests" in heard.headers:
        return "explicit error"
    if heard.dialect == "fastchat" and heard.status == 200:  # as FastChat's clients need it
        return NOT_ACCEPTED
    if heard.status == 503:
        is_told_when = heard.dialect == "websocket" or "retry-after" in heard.headers
        return NOT_ACCEPTED if is_told_when else "refused with no Retry-After"
    return "explicit error"
