"""A request's life, with a scripted queue in place of Redis, a daemon and a socket."""

import ipaddress
import json
import time

import gevent
import pytest

from llm_server.accounts.caller import Caller
from llm_server.gateway.inference import Inference
from llm_server.gateway.live_catalog import LiveCatalog
from llm_server.gateway.prepare import prepare
from llm_server.protocol import sse
from llm_server.protocol.errors import ApiError
from llm_server.protocol.usage import Usage
from llm_server.queue.cluster import Snapshot
from llm_server.queue.messages import End, Failure, MessageKind, Payload, Verdict
from llm_server.scheduler.backends import BackendState
from llm_server.settings.model import Settings
from tests.support.clients import text_of

CALLER = Caller("ip:127.0.0.1", ipaddress.ip_address("127.0.0.1"), None, 0, 1, None, {}, None)


def backend(name):
    return BackendState(
        name, f"http://{name}", name, contexts={"m": 0}, continues=frozenset({"chat"}), slots=1, up=True
    )


def token(text):
    return MessageKind.DATA, sse.event({"choices": [{"index": 0, "delta": {"content": text}}]})


def end(prompt, generated):
    return MessageKind.END, End(Usage(prompt, generated), b"").encode()


def failure(cause, status=502):
    return MessageKind.ERROR, Failure(ApiError(status, "It failed."), cause).encode()


class ScriptedQueue:
    """Answers each submission with the next list of pieces, on the backends `a` and `b` in turn. None makes it wait."""

    joined_at = 0.0

    def __init__(self, *attempts):
        self.attempts, self.jobs, self.bodies, self.cancelled = list(attempts), [], [], []

    def submit(self, job, windows, payload, mailbox, longest_wait):
        self.jobs.append(job)
        self.bodies.append(json.loads(Payload.decode(payload).body))
        pieces = self.attempts.pop(0)
        if pieces is not None:
            mailbox.receive(MessageKind.STARTED, 0, b"%c {}" % b"ba"[len(self.jobs) % 2])
        for number, (kind, data) in enumerate(pieces or (), 1):
            mailbox.receive(kind, number, data)
        return Verdict(None, [0] * len(windows), [0] * len(windows))

    def release(self, job_id, mailbox):
        if not mailbox.is_over:
            mailbox.is_over = True
            self.cancelled.append(job_id)

    def wait_until_connected(self, seconds):
        return True

    def snapshot(self):
        return Snapshot([backend("a"), backend("b")])


def begin(queue, **settings):
    catalog, outcomes, settings = LiveCatalog(queue), [], Settings(**settings)
    catalog.refresh(settings)
    body = {"messages": [{"role": "user", "content": "hi"}], "stream": True}
    prepared = prepare(catalog, settings, lambda window, scope: 0, "r", CALLER, "chat", body)
    return Inference(queue, catalog, "r", prepared, outcomes.append), outcomes


def read(inference):
    return text_of(sse.chunks(b"".join(inference.events(60, 60))))


def test_a_broken_reply_is_continued_on_another_backend_and_counted_once():
    queue = ScriptedQueue([token("One"), token(" two"), failure("broken")], [token(" three"), end(9, 1)])
    inference, outcomes = begin(queue)
    assert read(inference) == "One two three"
    inference.close()
    inference.close()
    assert queue.jobs[1].requirements.failed_on == "a"
    assert queue.bodies[1]["messages"][-1] == {"role": "assistant", "content": "One two"}
    assert [outcome.usage for outcome in outcomes] == [Usage(7, 3)]
    assert outcomes[0].attempts == 2


def test_a_request_that_breaks_two_backends_gets_no_third():
    queue = ScriptedQueue([failure("broken")], [failure("broken")], [end(1, 1)])
    with pytest.raises(ApiError) as raised:
        read(begin(queue)[0])
    assert raised.value.headers["x-should-retry"] == "false"
    assert len(queue.jobs) == 2


def test_a_final_answer_is_not_tried_again():
    inference, outcomes = begin(ScriptedQueue([failure("final", 400)]))
    with pytest.raises(ApiError, match="It failed"):
        read(inference)
    inference.close()
    assert outcomes[0].result == "refused"


def test_closing_in_the_middle_cancels_the_job_and_counts_what_was_sent():
    queue = ScriptedQueue([token("One")])
    inference, outcomes = begin(queue)
    next(inference.events(60, 60))
    inference.close()
    assert queue.cancelled == ["r.1"]
    assert outcomes[0].result == "cancelled"
    assert outcomes[0].usage.generated == 1


def test_a_wait_gets_keep_alives_and_then_a_timeout():
    queue = ScriptedQueue(None)
    inference, _ = begin(queue, timeouts={"queue": 100})
    items = inference.events(10, 10)
    gevent.spawn(inference.tick, time.monotonic() + 11)
    assert next(items).wait.reason == "slot"
    inference.tick(time.monotonic() + 101)
    with pytest.raises(ApiError, match=r"timeouts\.queue"):
        next(items)
    assert queue.cancelled == ["r.1"]
