"""The clients of a chaos run, and the judgement of each reply."""

import collections
import threading
from random import Random

from tests.failures.chaos.cluster import KEY, PASSED_ON, REFUSAL, URGENT_KEY
from tests.failures.listeners import DIALECTS, Leave, listen
from tests.failures.stories import Story

CLIENTS = 20  # more than the cluster has slots


class Crowd:
    def __init__(self, cluster, seed):
        self.counts = collections.Counter()
        self.errors = collections.Counter()
        self._cluster = cluster
        self._lock, self._done = threading.Lock(), threading.Event()
        self._threads = [
            threading.Thread(target=self._ask_until_done, args=(Random(f"{seed}/{number}"),), daemon=True)
            for number in range(CLIENTS)
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()

    @property
    def accepted(self):
        with self._lock:
            return self.counts.total() - self.counts["not accepted"]

    def _ask_until_done(self, random):
        while not self._done.is_set():
            try:
                verdict = self._ask(random)
            except Exception as error:
                verdict = self._violation("unreadable", repr(error))
            with self._lock:
                self.counts[verdict] += 1
            if verdict == "not accepted":
                self._done.wait(0.2)

    def _ask(self, random):
        cluster, front, dialect = self._cluster, random.randrange(2), random.choice(DIALECTS)
        story = Story(random.randint(1, 24), f"{random.getrandbits(64):016x}")
        options = {"stream": random.random() < 0.8, "key": random.choice([KEY, None] * 3 + [URGENT_KEY])}
        if dialect in ("chat", "completions"):
            options |= {"temperature": 0, "id_slot": 1, "refuse": random.random() < 0.03, **PASSED_ON}
            options |= {"padding": "x" * 200_000} if random.random() < 0.02 else {}
        leaves_after = random.randint(1, 200) if random.random() < 0.1 else float("inf")

        def on_text(heard):
            if len(heard.text) >= leaves_after:
                raise Leave

        kills_before = cluster.front_kills
        heard = listen(cluster.stack.fronts[front].url, story, dialect, on_text=on_text, **options)
        was_killed = front == 1 and (kills_before % 2 == 1 or cluster.front_kills != kills_before)
        was_seen = story.name in cluster.seen
        cluster.seen.discard(story.name)
        return self._judge(heard, story, front, was_killed, was_seen, options.get("refuse"))

    def _judge(self, heard, story, front, was_killed, was_seen, is_bad_request):
        if not story.text.startswith(heard.text) or len(heard.endings) > 1:
            return self._violation("damaged", heard)
        if heard.lost == "hung":
            return self._violation("hung", heard)
        if heard.lost == "left":
            return "client left"
        if heard.lost == "cut":
            if front == 1 and heard.status is None and not heard.text and not was_seen:
                return "not accepted"  # the front was down, or stopping
            return "front killed" if was_killed else self._violation("cut", heard)
        if heard.endings != ["error"]:
            flaws = heard.flaws(story)
            if flaws.keys() == {"usage"} and heard.is_stream and heard.usage and heard.usage[1] == story.tokens:
                return "whole, prompt estimated"  # the fault came between its last token and the engine's count
            return self._violation("damaged", heard) if flaws else "whole"
        if is_bad_request and heard.status in (400, 200) and heard.error.get("error", heard.error) == REFUSAL:
            return "engine's 400"  # in the stream, if keep-alives had begun
        if heard.status == 503 and not heard.text and "x-ratelimit-limit-requests" not in heard.headers:
            if heard.dialect != "websocket" and "retry-after" not in heard.headers:
                return self._violation("refused with no Retry-After", heard)
            return "not accepted"
        with self._lock:
            self.errors[f"{heard.status} {heard.error}"[:200]] += 1
        return "explicit error"

    def _violation(self, verdict, evidence):
        self._cluster.violations.append(f"{verdict}: {evidence}")
        return verdict
