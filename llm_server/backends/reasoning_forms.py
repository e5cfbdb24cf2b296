"""Ways to hand an engine a partial reply that has reasoning. Which one works depends on the model, so it is tested.

A form gets a chat request without the partial reply, the reasoning so far and the answer so far. While the answer is
empty, the reasoning is still open. It returns the request to send, or None if it cannot carry this one.
"""

from collections.abc import Callable
from functools import partial

from llm_server.backends.reading import without
from llm_server.backends.transport import Transport
from llm_server.protocol.errors import MalformedOutput
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import has_media

ReasoningForm = Callable[[Transport, Json, str, str], Json | None]

# What opens and closes the reasoning. Many templates open it themselves.
_TAGS = (
    ("", "</think>"),
    ("<think>", "</think>"),
    ("<think>\n", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
)


def in_its_field(transport: Transport, body: Json, reasoning: str, answer: str) -> Json:
    return _ending_in(body, {"content": answer, "reasoning_content": reasoning, "reasoning": reasoning})


def left_out(transport: Transport, body: Json, reasoning: str, answer: str) -> Json | None:
    return _ending_in(body, {"content": answer}) if answer else None


def _in_the_content(tags: tuple[str, str], transport: Transport, body: Json, reasoning: str, answer: str) -> Json:
    return _ending_in(body, {"content": _as_written(tags, reasoning, answer)})


def _as_token_ids(tags: tuple[str, str], transport: Transport, body: Json, reasoning: str, answer: str) -> Json | None:
    """Sends the rendered prompt and reply as token ids, which vLLM takes in a field meant for a prefill server."""
    if has_media(body) or body.get("return_prompt_text"):  # it would then ignore the ids
        return None
    plain = without(body, "stream", "stream_options")
    prompt = transport.post("/v1/chat/completions/render", plain).get("token_ids")
    text = {"model": body["model"], "prompt": _as_written(tags, reasoning, answer), "add_special_tokens": False}
    reply = transport.post("/tokenize", text).get("tokens")
    if not isinstance(prompt, list) or not isinstance(reply, list):
        raise MalformedOutput("it rendered no token ids")
    return {**body, "kv_transfer_params": {"prompt_token_ids": prompt + reply}}


IN_THE_CONTENT: tuple[ReasoningForm, ...] = tuple(partial(_in_the_content, tags) for tags in _TAGS)
AS_TOKEN_IDS: tuple[ReasoningForm, ...] = tuple(partial(_as_token_ids, tags) for tags in _TAGS)


def _as_written(tags: tuple[str, str], reasoning: str, answer: str) -> str:
    opening, closing = tags
    return opening + reasoning + (closing + answer if answer else "")


def _ending_in(body: Json, reply: Json) -> Json:
    messages = [*body["messages"], {"role": "assistant", **reply}]
    return {**body, "messages": messages, "continue_final_message": True, "add_generation_prompt": False}
