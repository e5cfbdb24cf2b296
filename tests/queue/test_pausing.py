"""A long reply gives up its slot to someone who is owed one, and goes on later."""

import threading
import time

import pytest

from llm_server.gateway.continuation import MAX_PAUSES
from llm_server.queue import cluster
from tests.support.clients import content_of, events, read_until, send_raw, text_of
from tests.support.real_engines import llama_server
from tests.support.scripted import counting
from tests.support.waiting import wait_until

TOKENS, STALLS_AT = 40, 5
ADMIN = "the-admin-key-that-is-too-long-to-guess"
SETTINGS = {
    "admin_key": ADMIN,
    "auth_required": False,
    "timeouts": {"keep_alive": 0.3},
    "keys": [
        *({"name": name, "key": name} for name in ("ann", "bob")),
        {"name": "vip", "key": "vip", "priority": 5},
        {"name": "webui", "key": "webui", "per_user": True},
    ],
}


class Flood:
    """Long replies, which stall after a few tokens until `finish`. Any other request is answered at once."""

    def __init__(self, stack, backend, background):
        self.stack, self.backend, self.background = stack, backend, background
        self.gate, self.stalled, self.replies = threading.Event(), set(), []
        backend.script = lambda call: call.count(before_token=lambda number: self.stall(call, number))
        stack.forget_visits()

    def stall(self, call, number):
        if call.text.startswith("long") and number >= STALLS_AT:
            self.stalled.add(call)
            call.wait(self.gate)

    def ask(self, key="ann", text="long", **fields):
        fields = {"max_tokens": TOKENS, "stream": True, **fields}
        if fields["stream"]:
            fields["stream_options"] = {"include_usage": True}

        def read():
            response = self.stack.chat(text, key=key, **fields)
            return response, list(events(response)) if fields["stream"] else None

        self.replies.append(self.background(read))
        return self.replies[-1]

    def fill(self, key="ann", slots=2, **fields):
        for _ in range(slots):
            before = len(self.stalled)
            self.ask(key, **fields)
            wait_until(lambda before=before: len(self.stalled) > before)
        self.wait_until_read()

    def wait_until_read(self):
        wait_until(lambda: all(call.has_been_read for call in self.backend.open_calls), "the daemon to read each token")

    def finish(self):
        """The text of each reply."""
        self.gate.set()
        results = [reply.result() for reply in self.replies]
        return [text_of(chunks) if chunks else content_of(response) for response, chunks in results]

    def is_let_in(self, key="bob", **fields):
        """Whether a request starts while the long replies stall. Pausing takes a tenth of the time allowed."""
        before = len(self.backend.calls)
        self.ask(key, "short", **fields)
        wait_until(lambda: self.stack.waiting() or len(self.backend.calls) > before)
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline and len(self.backend.calls) == before:
            time.sleep(0.02)
        return len(self.backend.calls) > before


@pytest.fixture
def flood(stack, backend, background):
    flood = Flood(stack, backend, background)
    yield flood
    flood.gate.set()


def pauses_counted(stack):
    line = next(line for line in stack.get("/metrics", key=ADMIN).text.splitlines() if "pauses_total{" in line)
    return float(line.split()[-1])


@pytest.mark.parametrize("stream", [True, False])
def test_a_newcomer_is_answered_at_once_and_the_paused_reply_is_whole(flood, stack, backend, stream):
    before = pauses_counted(stack)
    flood.fill(stream=stream)
    assert content_of(stack.chat(key="bob")) == counting(3)
    assert flood.finish() == [counting(TOKENS)] * 2
    assert backend.calls[-1].body["messages"][-1] == {"role": "assistant", "content": counting(STALLS_AT)}
    assert backend.most_open == 2
    response, chunks = flood.replies[1].result()
    usage = chunks[-2]["usage"] if stream else response.json()["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (7, TOKENS)
    request_id = response.headers["X-Request-Id"]
    wait_until(lambda: request_id in stack.logs)
    (logged,) = [line for line in stack.logs.splitlines() if request_id in line]
    assert {"attempts=1", "pauses=1", "outcome=ok"} <= set(logged.split())
    wait_until(lambda: pauses_counted(stack) == before + 1)


def test_a_paused_client_gets_keep_alives_and_goes_before_its_own_other_requests(flood, stack, backend):
    flood.fill(slots=1)
    body = {"messages": [{"role": "user", "content": "long, paused"}], "stream": True, "max_tokens": TOKENS}
    with send_raw(stack.url, "/v1/chat/completions", body, {"X-API-Key": "ann"}) as connection:
        read_until(connection, b'" 4"')
        flood.ask(text="later")
        stack.wait_for_waiting(1)
        newcomer_may_end = threading.Event()
        script = backend.script
        backend.script = lambda call: (call.text != "hi" or call.wait(newcomer_may_end), script(call))
        newcomer = flood.background(stack.chat, key="bob")
        read_until(connection, b": queue position=")
        assert [job["state"] for job in stack.get("/v1/queue", key="ann").json()["data"]] == ["paused", "queued"]
        newcomer_may_end.set()
        assert newcomer.result().ok
        wait_until(lambda: len(backend.calls) == 4)
        assert backend.calls[3].text == "long, paused"
    flood.finish()


def test_a_resumed_reply_is_not_charged_for_its_prompt_again(flood, stack):
    flood.fill(text="long" + " words" * 2000)
    assert stack.chat(key="bob").ok
    wait_until(lambda: len(flood.stalled) == 3)
    assert [each.job.prompt_cost for each in cluster.running_jobs(stack.queue) if each.job.paused_on] == [0]
    flood.finish()


@pytest.mark.parametrize(
    "fields", [{"seed": 1}, {"logprobs": True}, {"n": 2}, {"response_format": {"type": "json_object"}}], ids=str
)
def test_what_could_come_out_differently_is_never_paused(flood, fields):
    flood.fill(**fields)
    assert not flood.is_let_in("vip")


@pytest.mark.parametrize("limit", [{"max_tokens": TOKENS}, {}], ids=str)
def test_a_completion_is_paused_only_if_it_states_its_length(flood, stack, backend, background, limit):
    script = backend.script
    backend.script = lambda call: (call.body.setdefault("max_tokens", TOKENS), script(call))
    body = {"prompt": "long", "stream": True, **limit}
    replies = [background(lambda: stack.post("/v1/completions", body, key="ann").text) for _ in range(2)]
    wait_until(lambda: len(flood.stalled) == 2)
    assert flood.is_let_in("vip") == bool(limit)
    flood.finish()
    assert all(reply.result().endswith("data: [DONE]\n\n") for reply in replies)


def test_a_tool_call_under_way_is_not_paused_but_another_reply_is(flood, stack, backend):
    flood.fill(slots=1)
    script = backend.script

    def call_a_tool(call):
        for word in ("Let", " me", " look."):
            call.send(word)
        call.send(tool_calls=[{"index": 0, "id": "1", "function": {"name": "f", "arguments": "{"}}])
        flood.stall(call, STALLS_AT)
        call.send(finish="tool_calls")
        call.end()

    backend.script = lambda call: call_a_tool(call) if call.text == "long tool" else script(call)
    flood.fill(slots=1, text="long tool")
    assert stack.chat(key="bob").ok
    assert flood.finish() == [counting(TOKENS), "Let me look."]
    assert [call.text for call in backend.calls] == ["long", "long tool", "hi", "long"]


def test_a_clients_only_reply_gives_way_to_a_higher_priority_alone(flood):
    flood.fill("ann", slots=1)
    flood.fill("bob", slots=1)
    assert not flood.is_let_in(None)
    assert flood.is_let_in("vip")
    assert flood.finish() == [counting(TOKENS)] * 4


def test_a_plain_request_that_was_not_streamed_starts_over(flood, stack, backend):
    flood.fill("ann", slots=1, stream=False)
    flood.fill("vip", slots=1)
    assert stack.chat(key="vip").ok
    assert flood.finish() == [counting(TOKENS)] * 2
    assert backend.calls[-1].body["messages"] == backend.calls[0].body["messages"]


def test_someone_who_holds_one_slot_of_eight_gets_a_second(rig, background):
    backend = rig.backend()
    flood = Flood(rig.stack(backend, slots=8, **SETTINGS), backend, background)
    flood.fill("bob", slots=1)
    flood.fill("ann", slots=7)
    assert content_of(flood.stack.chat(key="bob")) == counting(3)
    assert flood.finish() == [counting(TOKENS)] * 8


def test_a_user_of_a_shared_key_pauses_another_user(flood):
    flood.fill("webui", user="first")
    assert flood.is_let_in("webui", user="second")
    assert flood.finish() == [counting(TOKENS)] * 3


def test_invented_users_neither_take_a_larger_share_nor_protect_one(flood):
    for user in ("one", "two"):
        flood.fill("webui", slots=1, user=user)
    flood.fill("ann", slots=1)
    assert not flood.is_let_in("webui", user="three")
    assert flood.finish() == [counting(TOKENS)] * 4


def test_a_request_is_paused_only_so_often_and_then_the_spare_slot_is_kept(flood, stack, backend):
    flood.fill(slots=1, seed=1)
    flood.fill(slots=1)
    for pauses in range(1, MAX_PAUSES + 1):
        assert stack.chat(key="bob").ok
        wait_until(lambda pauses=pauses: len(flood.stalled) == 2 + pauses or pauses == MAX_PAUSES)
    stack.wait_for_waiting(1)
    assert flood.is_let_in()
    assert flood.finish() == [counting(TOKENS)] * 3


def test_the_spare_slot_is_kept_only_once_somebody_else_has_come(flood, stack):
    flood.fill(seed=1)
    flood.finish()
    assert stack.chat(key="bob").ok
    flood.gate.clear()
    flood.fill(slots=1, seed=1)
    flood.ask(seed=1)
    stack.wait_for_waiting(1)
    assert stack.chat(key="bob").ok
    assert stack.waiting() == 1
    flood.finish()


def test_a_higher_priority_takes_a_reserved_slot_from_the_last_reply_that_can_pause(rig, background):
    backend = rig.backend()
    stack = rig.stack({"backend_url": backend.url, "concurrent_gens": 3, "reserved_slots": 1}, **SETTINGS)
    flood = Flood(stack, backend, background)
    flood.fill("ann", slots=1)
    flood.fill("vip", seed=1)
    assert flood.is_let_in("vip", seed=1)
    assert flood.finish() == [counting(TOKENS)] * 4


def test_the_estimate_for_a_newcomer_knows_that_a_reply_would_be_paused(flood, stack):
    flood.fill()
    flood.ask()
    wait_until(lambda: stack.get("/api/stats").json()["estimated_wait"] == 0.1)
    flood.finish()


def test_slow_rereading_stops_pauses_for_a_while(rig, background):
    backend = rig.backend()
    flood = Flood(rig.stack(backend, slots=2, **SETTINGS), backend, background)

    def forget_the_prompt(call):
        call.wait(seconds=3 if call.counted_so_far else 0)
        call.count(before_token=lambda number: flood.stall(call, number - call.counted_so_far))

    backend.script = forget_the_prompt
    flood.fill()
    assert flood.stack.chat(key="bob").ok
    wait_until(lambda: len(flood.stalled) == 3)
    flood.wait_until_read()
    assert not flood.is_let_in()
    wait_until(lambda: len(backend.calls) > 4, "pausing to begin again")
    assert flood.finish() == [counting(TOKENS)] * 3


def test_nothing_is_paused_where_it_is_off_or_the_backend_cannot_continue(rig, background):
    backend = rig.backend()
    stack = rig.stack({"backend_url": backend.url, "concurrent_gens": 2, "continues_replies": False}, **SETTINGS)
    flood = Flood(stack, backend, background)
    flood.fill()
    assert not flood.is_let_in("vip")
    flood.finish()

    stack.save(
        cluster=[{"backend_url": backend.url, "concurrent_gens": 2}], scheduler={"pause": False}, aliases={"new": "m"}
    )
    wait_until(lambda: stack.backends()[0]["continues"] and stack.chat(model="new").ok)
    flood = Flood(stack, backend, background)
    flood.fill()
    assert not flood.is_let_in("vip")
    flood.finish()


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.large
def test_a_real_engine_lets_a_second_client_in_and_its_reply_goes_on_as_one_text(rig, background):
    def count(stack, first, begun=None):
        """Not a story: at a close call, the greedy token depends on what else is in the engine's batch."""
        prompt = f"Repeat this exactly: {', '.join(map(str, range(first, first + 40)))}"
        fields = {"max_tokens": 120, "temperature": 0, "stream_options": {"include_usage": True}}
        chunks = []
        for chunk in events(stack.chat(prompt, key="ann", stream=True, **fields)):
            chunks.append(chunk)
            if begun and len(chunks) == 5:
                begun.set()
        usage = chunks[-2]["usage"]
        return text_of(chunks), usage["prompt_tokens"], usage["completion_tokens"]

    with llama_server(2) as engine:
        stack = rig.stack(engine, keys=SETTINGS["keys"], timeouts={"lease": 20})
        starts = {101: threading.Event(), 501: threading.Event()}
        undisturbed = [reply.result() for reply in [background(count, stack, first) for first in starts]]
        replies = [background(count, stack, first, begun) for first, begun in starts.items()]
        assert all(begun.wait(300) for begun in starts.values())
        assert stack.chat("Hello", key="bob", max_tokens=1).ok
        assert not any(reply.done() for reply in replies)
        assert [reply.result() for reply in replies] == undisturbed
        wait_until(lambda: "pauses=1" in stack.logs)
