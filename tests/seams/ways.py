"""Every way to ask for a story: each dialect, streamed and plain, and the work that outlives a connection."""

import functools

from tests.failures.listeners import DIALECTS, REASONING_DIALECTS, Heard, listen, text_of_response
from tests.support import batches
from tests.support.waiting import wait_until


def _in_dialect(dialect, stream, stack, story, model, key):
    return listen(stack.url, story, dialect, stream, key=key, model=model)


def _from_response(response):
    usage = response["usage"] and (response["usage"]["input_tokens"], response["usage"]["output_tokens"])
    text, reasoning = text_of_response(response), text_of_response(response, "reasoning")
    return Heard("responses", False, text, reasoning, ["finish"], error=response["error"], usage=usage)


def _kept(options, stack, story, model, key):
    """It is fetched from the other front."""
    asked = {"model": model, "input": story.prompt, "max_output_tokens": story.tokens, **options}
    answer = stack.openai(key).responses.create(**asked)
    response_id = [*answer][-1].response.id if options.get("stream") else answer.id

    def ended():
        fetched = stack.get(f"/v1/responses/{response_id}", key=key, front=1)
        assert fetched.status_code in (200, 503), fetched.text
        return fetched.ok and fetched.json()["status"] not in ("queued", "in_progress") and fetched.json()

    return _from_response(wait_until(ended, "the response to end", 60))


def _in_a_batch(stack, story, model, key):
    line = batches.chat_line("only", story.prompt, model=model, max_tokens=story.tokens)
    other = stack.openai(key, front=1)
    batch = batches.ended(other, batches.start(stack.openai(key), [line]))
    (result,) = batches.lines_of(other, batch.output_file_id or batch.error_file_id)
    body = result["response"]["body"]
    assert "error" not in body, body
    message, usage = body["choices"][0]["message"], (batch.usage.input_tokens, batch.usage.output_tokens)
    return Heard("chat", False, message["content"], message.get("reasoning_content", ""), ["finish"], usage=usage)


# Each takes a stack, a story, a model and a key, and returns what was heard.
WAYS = {
    **{f"{dialect} stream": functools.partial(_in_dialect, dialect, True) for dialect in DIALECTS},
    **{f"{each} plain": functools.partial(_in_dialect, each, False) for each in DIALECTS if each != "websocket"},
    "responses stored": functools.partial(_kept, {"stream": True}),
    "responses background": functools.partial(_kept, {"background": True}),
    "responses background stream": functools.partial(_kept, {"background": True, "stream": True}),
    "chat batch": _in_a_batch,
}
WAYS_WITH_REASONING = [name for name in WAYS if name.startswith(REASONING_DIALECTS)]


def used_by(stack, key):
    return stack.get("/v1/usage", key=key, front=1).json()["day"]["tokens"]
