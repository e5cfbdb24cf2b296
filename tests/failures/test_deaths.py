"""The ways in which real engines die, copied by scripted ones. tests/backends/test_gpu_engines.py has the originals."""

import itertools
import json
import threading

import pytest

from tests.support.clients import content_of, events, text_of
from tests.support.request_log import logged
from tests.support.scripted import counting
from tests.support.waiting import wait_until

CORE_DIED = {"error": {"message": "Internal server error", "type": "InternalServerError", "param": None, "code": 500}}


@pytest.fixture(scope="module")
def _pair(module_rig):
    pair = [module_rig.backend(models=("m", "other")) for _ in range(2)]
    return pair, module_rig.stack(*pair, slots=2, scheduler={"pause": False}, admin_key="admin-key")


@pytest.fixture
def pair(_pair):
    for backend in _pair[0]:
        backend.forget()
    return _pair[0]


@pytest.fixture
def proxy(_pair, pair):
    yield _pair[1].wait_ready()
    _pair[1].wait_idle()


def first_call(pair, script):
    """Whichever of the two gets the first call runs `script`."""
    scripts = [script]
    for backend in pair:
        backend.script = lambda call: scripts.pop()(call) if scripts else call.count()


def begin(call):
    if call.body.get("stream"):
        call.send("", role="assistant")
        call.send(" 0")
        call.send(" 1")


def fail_with(call, error, status=500):
    if call.body.get("stream"):
        call.write(b"data: %b\n\n" % json.dumps(error).encode())
        call.end()
    else:
        call.json(error, status)


def core_dies(call):
    begin(call)
    call.backend.routes["/health_generate"] = lambda check: check.json({"reason": "engine_dead"}, 503)
    fail_with(call, CORE_DIED)


def is_overloaded(call):
    begin(call)
    fail_with(call, {"error": {"message": "Try again", "code": 503}}, 503)


def gives_up(reason):
    def script(call):
        begin(call)
        if call.body.get("stream"):
            call.send(finish=reason)
            call.send_usage(7, 2)
            call.end()
        else:
            call.json({"choices": [{"index": 0, "message": {"content": " 0 1"}, "finish_reason": reason}]})

    return script


def ask(proxy, stream, model="m"):
    response = proxy.chat(model=model, max_tokens=5, stream=stream)
    return text_of(events(response)) if stream else content_of(response)


@pytest.mark.parametrize("stream", [True, False], ids=["stream", "plain"])
@pytest.mark.parametrize(
    "death", [core_dies, is_overloaded, gives_up("abort"), gives_up("error")], ids=["core", "503", "abort", "error"]
)
def test_the_reply_is_whole(proxy, pair, death, stream):
    first_call(pair, death)
    assert ask(proxy, stream) == counting(5)


def test_an_end_marker_without_a_finish_reason_is_no_end(proxy, pair):
    first_call(pair, lambda call: (begin(call), call.end()))
    assert ask(proxy, stream=True) == counting(5)


@pytest.mark.parametrize("stream", [True, False], ids=["stream", "plain"])
def test_a_500_from_a_healthy_engine_reaches_the_client(proxy, pair, stream):
    first_call(pair, lambda call: (begin(call), fail_with(call, {"error": {"message": "bad sampler", "code": 500}})))
    assert "bad sampler" in proxy.chat(model="m", stream=stream).text
    assert sum(len(backend.calls) for backend in pair) == 1


def test_a_silent_backend_gives_up_its_requests_and_a_draining_one_does_not(rig, background):
    """All at once, since each takes the whole wait. On SIGTERM, vLLM closes its port and keeps its connections."""
    stopped, frozen, draining = (rig.backend((model,)) for model in ("stopped", "frozen", "draining"))
    spare, may_end = rig.backend(("stopped", "frozen", "draining"), started=False), threading.Event()

    def drain(call):
        while call.body.get("stream") and not may_end.is_set():
            call.send("")
            call.wait(may_end, 0.1)
        call.wait(may_end)
        call.count()

    stopped.script = frozen.script = lambda call: (begin(call), call.wait())
    draining.script = drain
    settings = {"scheduler": {"pause": False}, "timeouts": {"lease": 10}}
    proxy = rig.stack(stopped, frozen, draining, spare, slots=2, ready=False, **settings).wait_ready(3)
    replies = [
        background(ask, proxy, stream, model) for model in ("stopped", "frozen", "draining") for stream in (True, False)
    ]
    wait_until(lambda: all(len(b.open_calls) == 2 for b in (stopped, frozen, draining)), "every request to run")
    spare.start()
    for backend in (draining, stopped):
        backend.routes["/v1/models"] = lambda call: call.reset()
        backend.close_port()
    frozen.routes["/v1/models"] = lambda call: call.wait()
    assert [reply.result(30) for reply in replies[:4]] == [counting(5)] * 4
    may_end.wait(2)  # the draining one's checks may have begun to fail that much later
    may_end.set()
    assert [reply.result(30) for reply in replies[4:]] == [counting(5)] * 2
    assert {call.body["model"] for call in spare.calls} == {"stopped", "frozen"}


def test_a_broken_model_leaves_the_others_on_its_backend_alone(proxy, pair):
    broken, _ = pair
    broken.script = lambda call: call.json(CORE_DIED, 500) if call.body["model"] == "other" else call.count()

    def view():
        backends = proxy.get("/admin/api/overview", key="admin-key").json()["backends"]
        return next(backend for backend in backends if backend["url"] == broken.url)

    wait_until(lambda: proxy.chat(model="other") is None or "left out" in str(view()["last_error"]), "a suspension")
    assert proxy.backends_up() == 2
    assert [proxy.chat(model="m").status_code for _ in range(4)] == [200] * 4
    assert any(call.body["model"] == "m" for call in broken.calls)


def test_a_client_that_waits_for_a_broken_model_is_told_that_it_is_down(rig, background):
    backend = rig.backend(models=("m", "other"))
    backend.script = lambda call: call.json(CORE_DIED, 500) if call.body["model"] == "other" else call.count()
    stack = rig.stack(backend, slots=2, timeouts={"outage": 3})

    def is_told():
        background(stack.chat, model="other")
        return any(own["state"] == "down" for own in stack.get("/v1/queue").json()["data"])

    wait_until(is_told, "the state `down`")
    assert stack.backends_up() == 1


def test_a_paused_vllm_is_down_but_one_in_a_long_step_is_up(proxy, pair):
    for backend, message in zip(pair, ("Engine is sleeping or paused", "Health check timed out after 1s"), strict=True):
        backend.routes["/health_generate"] = lambda call, message=message: call.json({"message": message}, 503)
    wait_until(lambda: sum("generate" in call.path for call in pair[1].gets) > 4, "several checks")
    wait_until(lambda: proxy.backends_up() == 1, "one of them to be down")
    assert logged(proxy, proxy.chat(model="m").headers["X-Request-Id"])["backend"] == pair[1].url


def test_a_backends_401_is_not_the_clients(proxy, pair):
    for backend in pair:
        backend.script = lambda call: call.json({"error": {"message": "Incorrect API key: sk-ad***in"}}, 401)
    response = proxy.chat(model="other")
    assert (response.status_code, response.json()["error"]["code"]) == (502, "backend_unauthorized")
    assert "sk-ad" not in response.text
    assert all(backend.calls for backend in pair)


def three_tokens_an_event(call, events_before_the_end):
    """As an engine with speculative decoding streams, with the running usage of vLLM and SGLang."""
    assert call.body["stream_options"]["continuous_usage_stats"]
    for number in itertools.islice(itertools.count(0, 3), events_before_the_end):
        event = json.loads(call.encode(counting(3, number))[6:])
        usage = {"prompt_tokens": 7, "completion_tokens": number + 3, "completion_tokens_details": {}}
        call.write(b"data: %b\n\n" % json.dumps(event | {"usage": usage}, separators=(",", ":")).encode())


def test_the_seam_counts_tokens_not_events(proxy, pair):
    first_call(pair, lambda call: (three_tokens_an_event(call, 4), call.end(marker=False)))
    chunks = list(events(proxy.chat(model="m", max_tokens=20, stream=True, stream_options={"include_usage": True})))
    assert text_of(chunks) == counting(20)
    usages = [chunk["usage"] for chunk in chunks[:-1] if "usage" in chunk]
    assert usages == [{"prompt_tokens": 7, "completion_tokens": 20, "total_tokens": 27}]


def test_a_hang_up_is_charged_by_the_engines_count(proxy, pair):
    first_call(pair, lambda call: (three_tokens_an_event(call, 6), call.wait(seconds=0.3), call.send("!"), call.wait()))
    response = proxy.chat(model="m", stream=True)
    next(chunk for chunk in events(response) if text_of([chunk]) == "!")
    response.close()
    line = logged(proxy, response.headers["X-Request-Id"])
    assert (line["prompt_tokens"], line["tokens"]) == ("7", "19")
