"""Scripts for a backend that reasons and calls tools."""

import json

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
IMAGE_PART = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def fragment(index, arguments, call_id=None, name=None):
    function = {"arguments": arguments, **({"name": name} if name else {})}
    head = {"id": call_id, "type": "function"} if call_id else {}
    return {"tool_calls": [{"index": index, **head, "function": function}]}


def chat_call(call_id, name, arguments):
    text = json.dumps(arguments, ensure_ascii=False, separators=(",", ":"))
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def streams(*deltas, finish="stop", **usage):
    """A delta is a text, or an object. The backend must be of a kind that is always asked for a stream."""

    def script(call):
        call.send(role="assistant")
        for delta in deltas:
            call.send(**({"content": delta} if isinstance(delta, str) else delta))
        call.send(finish=finish)
        call.send_usage(20, len(deltas), **usage)
        call.end()

    return script


def answers(message, finish="stop", **choice):
    """A plain reply, as engines that stop after a hang-up are asked for."""
    choices = [{"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish, **choice}]
    return lambda call: call.json({"choices": choices, "usage": {"prompt_tokens": 20, "completion_tokens": 5}})


def breaks_off(call):
    call.send("Hel", role="assistant")
    call.write(b'data: {"error": {"message": "bad sampler", "code": 400}}\n\n')
    call.end()


# Reasoning, text, then two calls whose arguments interleave and split inside an escape.
TWO_CALLS = streams(
    {"reasoning_content": "Two "},
    {"reasoning": "cities."},
    "Let me ",
    "look.",
    fragment(0, "", "call_a", "weather"),
    fragment(0, '{"ci'),
    fragment(1, '{"city":"\\u', "call_b", "weather"),
    fragment(0, 'ty":"Zürich'),
    fragment(1, 'd55c"}'),
    fragment(0, '"}'),
    finish="tool_calls",
    prompt_tokens_details={"cached_tokens": 8},
)

# What llama.cpp and vLLM say to a prompt that is too long.
OVERFLOWS = (
    {
        "message": "request (9000 tokens) exceeds the available context size (8192 tokens), try increasing it",
        "type": "exceed_context_size_error",
        "n_prompt_tokens": 9000,
        "n_ctx": 8192,
    },
    {"message": "This model's maximum context length is 8192 tokens. However, your request has 9000 input tokens."},
)
