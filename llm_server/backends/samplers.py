"""Inside the proxy, sampling options have OpenAI's names, and vLLM's for the rest. This renames them per engine."""

from llm_server.wire.jsonio import Json


def for_engine(engine: str, body: Json) -> Json:
    """Changes `body` in place."""
    if "max_completion_tokens" in body and engine not in ("vllm", "sglang"):
        body["max_tokens"] = body["max_completion_tokens"]  # some engines ignore the newer name
    if engine == "llama.cpp" and "repetition_penalty" in body:
        body.setdefault("repeat_penalty", body["repetition_penalty"])
    if engine == "tgi" and body.get("top_p") == 1:
        del body["top_p"]
    return body
