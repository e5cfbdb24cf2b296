"""Renames sampling options per engine. Inside the proxy they have OpenAI's names, else vLLM's, else llama.cpp's.

A name that the engine does not know stays in the request, where it is ignored.
"""

from llm_server.protocol import jsonio
from llm_server.protocol.jsonio import Json


def for_engine(engine: str, body: Json) -> Json:
    """Changes `body` in place."""
    if engine in ("vllm", "sglang"):
        if body.get("top_k") == 0:
            body["top_k"] = -1  # SGLang and older vLLM know no other "off"
        if body.get("grammar") or body.get("json_schema"):
            _rename_constraint(engine, body)
    elif "max_completion_tokens" in body:
        body["max_tokens"] = body["max_completion_tokens"]  # some engines ignore the newer name
    if engine == "llama.cpp":
        if "repetition_penalty" in body:
            body.setdefault("repeat_penalty", body["repetition_penalty"])
    elif "repeat_penalty" in body and engine != "openai":
        body.setdefault("repetition_penalty", body["repeat_penalty"])
    if engine == "tgi" and body.get("top_p") == 1:
        del body["top_p"]
    return body


def _rename_constraint(engine: str, body: Json) -> None:
    schema, grammar = body.get("json_schema"), body.get("grammar")
    if engine == "vllm":
        body.setdefault("structured_outputs", {"json": schema} if schema else {"grammar": grammar})
    elif isinstance(schema, dict) and schema:
        body["json_schema"] = jsonio.dumps(schema).decode()
    elif not schema:
        body.setdefault("ebnf", grammar)
