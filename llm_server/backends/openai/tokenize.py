"""Tokens from an engine's own tokenizer, or None where it cannot give true ones. No route here takes a slot."""

from typing import Any

from llm_server.backends.reading import without
from llm_server.backends.transport import Transport
from llm_server.protocol import jsonio
from llm_server.protocol.errors import MalformedOutput
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind, has_media

_CHAT_FIELDS = ("model", "messages", "tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message")


def prompt_of(kind: Kind, body: Json) -> Json:
    """The fields that decide what the engine reads."""
    fields = _CHAT_FIELDS if kind == "chat" else ("model", "prompt", "add_special_tokens")
    return {field: body[field] for field in fields if body.get(field) is not None}


def with_vllm(transport: Transport, request: Json) -> list[int]:
    return _ids(transport.post("/tokenize", request).get("tokens"))


def with_sglang(transport: Transport, request: Json) -> list[int]:
    if request.get("continue_final_message"):
        request = without(request, "add_generation_prompt")  # it refuses the two together
    return with_vllm(transport, request)


def with_llama_cpp(transport: Transport, request: Json) -> list[int] | None:
    """Asks with `autoload=false`, or a router would evict a busy model to count for another."""
    if has_media(request):  # it would count a placeholder
        return None
    if "messages" in request:
        request = {**request, "prompt": transport.post("/apply-template?autoload=false", request).get("prompt")}
    if not isinstance(text := request.get("prompt"), str):
        raise MalformedOutput("/apply-template gave no prompt")
    asked = {"model": request.get("model"), "content": text, "add_special": request.get("add_special_tokens", True)}
    return _ids(transport.post("/tokenize?autoload=false", asked).get("tokens"))


def with_tgi(transport: Transport, request: Json) -> list[int] | None:
    if has_media(request):  # it would count a placeholder
        return None
    try:
        if "messages" in request:
            pieces = transport.post("/chat_tokenize", request)["tokenize_response"]
        else:
            pieces = jsonio.loads(transport.read("/tokenize", {"inputs": request["prompt"]}, method="POST"))
        return _ids([piece["id"] for piece in pieces])
    except (LookupError, TypeError, ValueError) as error:
        raise MalformedOutput("the tokenizer's reply has the wrong shape") from error


def _ids(tokens: Any) -> list[int]:
    if not isinstance(tokens, list) or not all(type(token) is int for token in tokens):
        raise MalformedOutput("the tokenizer's reply holds no list of token ids")
    return tokens
