"""Puts a request into each engine's words. Inside the proxy a field has OpenAI's name, else vLLM's, else llama.cpp's.

Each function changes the top level of `body` in place. A name that the engine does not know stays, and is ignored.
"""

from llm_server.protocol import jsonio
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind


def unchanged(kind: Kind, body: Json) -> None:
    pass


def for_vllm(kind: Kind, body: Json) -> None:
    _as_vllm_samplers(body)
    schema, grammar = body.get("json_schema"), body.get("grammar")
    if schema or grammar:
        body.setdefault("structured_outputs", {"json": schema} if schema else {"grammar": grammar})


def for_sglang(kind: Kind, body: Json) -> None:
    _as_vllm_samplers(body)
    schema = body.get("json_schema")
    if isinstance(schema, dict) and schema:
        if kind == "chat":  # it reads `json_schema` in completions only
            wrapped = {"type": "json_schema", "json_schema": {"name": "reply", "schema": body.pop("json_schema")}}
            body.setdefault("response_format", wrapped)
        else:
            body["json_schema"] = jsonio.dumps(schema).decode()
    elif body.get("grammar") and not schema:
        body.setdefault("ebnf", body["grammar"])


def for_llama_cpp(kind: Kind, body: Json) -> None:
    _rename(body, "max_completion_tokens", "max_tokens")
    _copy(body, "repetition_penalty", "repeat_penalty")


def for_bundled(kind: Kind, body: Json) -> None:
    _rename(body, "max_completion_tokens", "max_tokens")
    _copy(body, "repeat_penalty", "repetition_penalty")


def for_tgi(kind: Kind, body: Json) -> None:
    for_bundled(kind, body)
    if body.get("top_p") == 1:
        del body["top_p"]


def _as_vllm_samplers(body: Json) -> None:
    _copy(body, "repeat_penalty", "repetition_penalty")
    if body.get("top_k") == 0:
        body["top_k"] = -1  # SGLang and older vLLM know no other "off"


def _copy(body: Json, ours: str, theirs: str) -> None:
    if ours in body:
        body.setdefault(theirs, body[ours])


def _rename(body: Json, ours: str, theirs: str) -> None:
    if ours in body:
        body[theirs] = body.pop(ours)
