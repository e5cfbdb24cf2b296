"""Overflow never makes things worse: what a hosted API refuses keeps its place for the site's own engines."""

import json
import threading

import pytest

from llm_server.backends.hosted import SPENT_REST_SECONDS, transport_for
from llm_server.protocol.errors import ApiError
from llm_server.settings.model import Backend
from tests.support.clients import content_of, events, text_of
from tests.support.scripted import Call, counting
from tests.support.waiting import wait_until


def refuses(status, message="No.", **fields):
    return lambda call: call.json({"error": {"message": message, **fields}}, status)


def overloaded_inside_a_200(call):
    call.write(b'data: {"error": {"type": "overloaded_error", "message": "Overloaded"}}\n\n')
    call.end()


# Each has a hosted API of its own, so that one's rest does not hide the next one's refusal.
REFUSALS = {
    "top_k": refuses(400, "Unrecognized request argument supplied: top_k"),
    "max_tokens": refuses(400, "max_tokens is too large: 9. This model supports at most 2 completion tokens"),
    "too-long": refuses(400, "This model's maximum context length is 4 tokens.", code="context_length_exceeded"),
    "stop": refuses(400, "Invalid 'stop': array too long. Expected an array with maximum length 4"),
    "filter": refuses(400, "The prompt was filtered.", code="content_filter"),
    "in-a-200": overloaded_inside_a_200,
    "reset": Call.reset,
    "page": lambda call: call.json(b"<html>Bad gateway</html>", 502),
    **{str(status): refuses(status) for status in (401, 402, 403, 404, 408, 413, 422, 429, 500, 503, 529)},
}


@pytest.fixture(scope="module")
def site(module_rig):
    local = module_rig.backend(models=(*REFUSALS, "line", "two", "spent", "broken"))
    apis = {
        name: module_rig.backend(models=(name,), owner="somebody") for name in (*REFUSALS, "line", "spent", "broken")
    }
    apis |= {name: module_rig.backend(models=("two",), owner="somebody") for name in ("first", "second")}
    entries = [{"backend_url": api.url, "name": name, "overflow_after": 0} for name, api in apis.items()]
    return module_rig.stack(local, *entries, slots=1, scheduler={"pause": False}), local, apis


@pytest.fixture
def busy(site, background):
    """The own engine's one slot is taken until the test calls this."""
    stack, local, _ = site
    may_finish = threading.Event()
    local.forget()
    local.script = lambda call: call.count(before_token=lambda _: call.wait(may_finish))
    holder = background(stack.chat, "holder", model="line")
    wait_until(lambda: local.open_calls)
    yield may_finish.set
    may_finish.set()
    holder.result()
    stack.wait_idle()


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refused_request_is_answered_at_home_and_sent_there_once(site, busy, background, name):
    stack, _, apis = site
    apis[name].script = REFUSALS[name]
    asked = background(stack.chat, model=name, top_k=5, max_tokens=9, user="u" * 500)
    wait_until(lambda: apis[name].calls and (stack.waiting() or asked.done()))
    busy()
    assert content_of(asked.result()) == counting(9)
    assert "X-Hosted-By" not in asked.result().headers
    assert len(apis[name].calls) == 1


def test_a_message_is_not_continued_where_another_might_be_begun(site, busy, background):
    stack, _, apis = site
    apis["broken"].forget()
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "B"}]
    asked = background(stack.post, "/v1/messages", {"model": "broken", "max_tokens": 2, "messages": messages})
    wait_until(lambda: stack.waiting() or asked.done())
    assert "X-Hosted-By" in stack.chat(model="broken").headers
    busy()
    assert asked.result().ok
    assert len(apis["broken"].calls) == 1


def test_it_keeps_its_place_and_gains_none(site, busy, background):
    stack, local, apis = site
    may_refuse = threading.Event()
    apis["line"].script = lambda call: (call.wait(may_refuse), refuses(400)(call))
    asked = []
    for text in ("earlier", "refused", "later"):
        asked.append(background(stack.chat, text, model="line"))
        if text == "earlier":
            wait_until(lambda: apis["line"].calls)
            may_refuse.set()
            stack.wait_for_waiting(1)
            may_refuse.clear()
        elif text == "refused":
            wait_until(lambda: len(apis["line"].calls) == 2)
    stack.wait_for_waiting(2)
    may_refuse.set()
    wait_until(lambda: len(apis["line"].calls) == 3 and stack.waiting() == 3)
    busy()
    assert all(each.result().ok for each in asked)
    assert [call.text for call in local.calls] == ["holder", "earlier", "refused", "later"]


def test_the_next_hosted_api_may_still_take_it(site, busy):
    stack, _, apis = site
    asked = []

    def refuse_the_first(call):
        asked.append(call.backend)
        return refuses(400)(call) if len(asked) == 1 else call.count()

    apis["first"].script = apis["second"].script = refuse_the_first
    assert apis[stack.chat(model="two").headers["X-Hosted-By"]] is asked[1] is not asked[0]


def test_a_spent_account_rests(site, busy, background):
    stack, _, apis = site
    apis["spent"].script = refuses(429, "You exceeded your current quota.", code="insufficient_quota")
    first = background(stack.chat, model="spent")
    wait_until(lambda: any(each["name"] == "spent" and each["suspended"] for each in stack.backends()))
    others = [background(stack.chat, model="spent", stream=True) for _ in range(3)]
    stack.wait_for_waiting(4)
    assert stack.chat(model="two").ok  # by which time these three would have overflowed too
    busy()
    assert first.result().ok
    assert [text_of(events(each.result())) for each in others] == [counting(3)] * 3
    assert len(apis["spent"].calls) == 1


def test_a_reply_that_fails_there_is_finished_at_home(site, busy):
    stack, _, apis = site
    apis["broken"].script = lambda call: (call.send(" 0"), call.send(" 1"), overloaded_inside_a_200(call))
    chunks = events(stack.chat(model="broken", stream=True, max_tokens=4))
    first = next(chunks)
    stack.wait_for_waiting(1)
    busy()
    assert text_of([first, *chunks]) == counting(4)


@pytest.mark.parametrize(
    ("status", "error", "rests"),
    [
        (402, {"message": "Insufficient Balance"}, [SPENT_REST_SECONDS]),
        (400, {"message": "Your credit balance is too low to access the Anthropic API."}, [SPENT_REST_SECONDS]),
        (400, {"message": "You have reached your specified API usage limits."}, [SPENT_REST_SECONDS]),
        (401, {"message": "Insufficient balance. Manage your billing here"}, [SPENT_REST_SECONDS]),
        (403, {"message": "Key limit exceeded"}, [SPENT_REST_SECONDS]),
        (429, {"message": "Insufficient balance or no resource package.", "code": "1113"}, [SPENT_REST_SECONDS]),
        (429, {"message": "Rate limit reached"}, [1]),
        (529, {"message": "Overloaded"}, [1]),
        (402, {"message": "This request requires more credits, or fewer max_tokens."}, []),
        (429, {"message": "Request too large for this model on tokens per min"}, []),
        (400, {"message": "Unrecognized request argument supplied: insufficient_quota"}, []),
        (400, {"message": "Invalid value: 'Your credit balance is too low'"}, []),
        (403, {"message": "Your input was flagged"}, []),
    ],
)
def test_only_what_would_fail_the_next_request_too_brings_a_rest(rig, status, error, rests):
    api, found = rig.backend(), []
    api.script = lambda call: call.json(json.dumps({"error": error}).encode(), status)
    transport = transport_for(Backend(backend_url=api.url, hosted=True), lambda seconds, why: found.append(seconds))
    with pytest.raises(ApiError):
        transport.post("/v1/chat/completions", {"model": "m"})
    assert found == rests
