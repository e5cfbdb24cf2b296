"""Token counts from an engine's own tokenizer. None of these routes takes a generation slot."""

from typing import Any

from llm_server.backends.transport import Transport
from llm_server.protocol import jsonio
from llm_server.protocol.errors import MalformedOutput
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind

_CHAT_FIELDS = ("model", "messages", "tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message")


def count_with(engine: str, transport: Transport, kind: Kind, body: Json) -> Json | None:
    """None where the engine cannot give a true count."""
    fields = _CHAT_FIELDS if kind == "chat" else ("model", "prompt", "add_special_tokens")
    request = {field: body[field] for field in fields if body.get(field) is not None}
    if engine in ("vllm", "sglang", "llm-server"):
        return _counted(transport.post("/tokenize", request).get("tokens"))
    if engine not in ("llama.cpp", "tgi") or _has_media(request):  # these two would count a placeholder for it
        return None
    return _counted(_ask_tgi(transport, request) if engine == "tgi" else _ask_llama_cpp(transport, request))


def _ask_llama_cpp(transport: Transport, request: Json) -> Any:
    text = (transport.post("/apply-template", request) if "messages" in request else request).get("prompt")
    if not isinstance(text, str):
        raise MalformedOutput("/apply-template gave no prompt")
    asked = {"model": request.get("model"), "content": text, "add_special": request.get("add_special_tokens", True)}
    return transport.post("/tokenize", asked).get("tokens")


def _ask_tgi(transport: Transport, request: Json) -> Any:
    try:
        if "messages" in request:
            pieces = transport.post("/chat_tokenize", request)["tokenize_response"]
        else:
            pieces = jsonio.loads(transport.read("/tokenize", {"inputs": request["prompt"]}, method="POST"))
        return [piece["id"] for piece in pieces]
    except (LookupError, TypeError, ValueError) as error:
        raise MalformedOutput("the tokenizer's reply has the wrong shape") from error


def _has_media(request: Json) -> bool:
    contents = (message.get("content") for message in request.get("messages", ()))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return any(isinstance(part, dict) and "text" not in part for part in parts)


def _counted(tokens: Any) -> Json:
    if not isinstance(tokens, list) or not all(type(token) is int for token in tokens):
        raise MalformedOutput("the tokenizer's reply holds no list of token ids")
    return {"count": len(tokens), "tokens": tokens}
