"""What every adapter does alike, seen through the front door."""

import pytest

from tests.backends.engines import ENGINES
from tests.support.clients import events, read_until, send_raw, text_of
from tests.support.scripted import counting
from tests.support.waiting import wait_until

PATHS = {"chat": "/v1/chat/completions", "completion": "/v1/completions"}
both_kinds = pytest.mark.parametrize("kind", PATHS)


@pytest.fixture(params=[kind.name for kind in ENGINES])
def engine(request, engines, proxy):
    return engines[request.param]


def body_for(engine, kind, **fields):
    prompt = {"messages": [{"role": "user", "content": "Count"}]} if kind == "chat" else {"prompt": "Count"}
    return {"model": engine.model, "max_tokens": 6, **prompt, **fields}


def streamed(proxy, engine, kind, **fields):
    body = body_for(engine, kind, stream=True, stream_options={"include_usage": True}, **fields)
    return list(events(proxy.post(PATHS[kind], body, stream=True)))


def choices_in(chunks):
    return [choice for chunk in chunks if chunk != "[DONE]" for choice in chunk.get("choices", ())]


def first_time(engine, fault):
    """Runs `fault` for the first call, and behaves after that."""
    engine.script = lambda call: (fault if call is engine.calls[0] else engine.count)(call)


@both_kinds
def test_a_plain_reply(proxy, engine, kind):
    client = proxy.openai()
    reply = (client.chat.completions if kind == "chat" else client.completions).create(**body_for(engine, kind))
    [choice] = reply.choices
    assert (choice.message.content if kind == "chat" else choice.text) == counting(6)
    assert (choice.finish_reason, reply.model) == ("length", engine.model)
    assert reply.usage.completion_tokens == 6
    assert reply.usage.prompt_tokens == 7 or not engine.reports_usage


@both_kinds
def test_a_streamed_reply(proxy, engine, kind):
    *chunks, usage, end = streamed(proxy, engine, kind)
    assert (text_of(chunks), end) == (counting(6), "[DONE]")
    assert [choice["finish_reason"] for choice in choices_in(chunks)] == [None] * 6 + ["length"]
    assert len({(chunk["id"], chunk["model"], chunk["object"]) for chunk in [*chunks, usage]}) == 1
    assert usage["usage"]["completion_tokens"] == 6
    if kind == "chat":
        assert [choice["delta"].get("role") for choice in choices_in(chunks)] == ["assistant"] + [None] * 6


def test_any_text_survives_and_an_early_end_is_a_stop(proxy, engine):
    tokens = ["\n", '"error": 1', "\0", "é🙂", "data: [DONE]\n\n", "\u2028", "Count", " "]

    def script(call):
        for token in tokens:
            engine.say(call, token)
        engine.finish(call, "stop")

    engine.script = script
    chunks = streamed(proxy, engine, "completion", max_tokens=50)
    assert text_of(chunks) == "".join(tokens)
    assert choices_in(chunks)[-1]["finish_reason"] == "stop"


def test_tokens_arrive_as_they_come_and_a_client_that_leaves_frees_the_engine(proxy, engine):
    engine.script = lambda call: (engine.say(call, "first"), call.wait())
    with send_raw(proxy.url, PATHS["chat"], body_for(engine, "chat", stream=True)) as connection:
        read_until(connection, b"first")
        assert len(engine.open_calls) == 1
    wait_until(lambda: not engine.open_calls, "the engine to be hung up on")


def test_a_plain_request_is_cancelled_too(proxy, engine):
    engine.script = lambda call: call.wait()
    with send_raw(proxy.url, PATHS["chat"], body_for(engine, "chat")):
        wait_until(lambda: engine.open_calls)
    wait_until(lambda: not engine.open_calls, "the engine to be hung up on")


@pytest.mark.parametrize("stream", [False, True])
def test_the_engines_refusal_reaches_the_client(proxy, engine, stream):
    engine.script = lambda call: engine.refuse(call, "Not like that.")
    response = proxy.post(PATHS["chat"], body_for(engine, "chat", stream=stream))
    assert (response.status_code, response.json()["error"]["message"]) == (400, "Not like that.")
    assert len(engine.calls) == 1


@both_kinds
def test_a_broken_stream_is_continued_with_nothing_repeated_or_missing(proxy, engine, kind):
    first_time(engine, lambda call: (engine.say_numbers(call, 5), call.wait(seconds=0.05), call.reset()))
    *chunks, usage, end = streamed(proxy, engine, kind, max_tokens=9)
    assert (text_of(chunks), end) == (counting(9), "[DONE]")
    assert [engine.length(call) for call in engine.calls] == [9, 4]
    assert sum("role" in choice.get("delta", {}) for choice in choices_in(chunks)) <= 1
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert usage["usage"]["completion_tokens"] == 9


def test_a_stream_with_no_end_is_a_failure(proxy, engine):
    def script(call):
        engine.say_numbers(call, 3)
        if engine.name == "vllm-demo":  # for which a complete body is the end, unless it stops inside a frame
            call.write(b'{"text": ["Cou')
        call.end(marker=False)

    first_time(engine, script)
    assert text_of(streamed(proxy, engine, "chat")) == counting(6)
    assert len(engine.calls) == 2


@pytest.mark.parametrize("flood", [b"data: <html>\n\n", b"data: " + b"x" * 2**20], ids=["malformed", "endless"])
def test_bad_output_is_cut_off(proxy, engine, flood):
    def script(call):
        while True:
            call.write(flood)

    first_time(engine, script)
    assert text_of(streamed(proxy, engine, "chat")) == counting(6)
    wait_until(lambda: not engine.open_calls, "the engine to be hung up on")


def test_embeddings(proxy, engine):
    if engine.name == "vllm-demo":
        response = proxy.post("/v1/embeddings", {"model": engine.model, "input": "a"})
        assert (response.status_code, response.json()["error"]["code"]) == (400, "unsupported_parameter")
        return
    engine.script = lambda call: engine.embed(call, [[0.5, 1.0], [-2.0, 0.25]])
    reply = proxy.openai().embeddings.create(model=engine.model, input=["a", "b"])  # which asks for base64
    assert [(item.index, item.embedding) for item in reply.data] == [(0, [0.5, 1.0]), (1, [-2.0, 0.25])]
    assert (reply.usage.prompt_tokens, engine.calls[0].body["input"]) == (7, ["a", "b"])
