"""Gives every engine's ranking the same shape. The engine scores all documents, and the rest is done here."""

import contextlib
from typing import Any

from llm_server.backends.reading import dig, positive
from llm_server.protocol import jsonio
from llm_server.protocol.errors import MalformedOutput, backend_error
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request_fields import document_texts


def ranking(data: bytes, body: Json, model: str, estimated_tokens: int) -> tuple[Json, bool]:
    """The reply for the client, and whether its usage is an estimate."""
    answer: Any = None
    with contextlib.suppress(ValueError):
        answer = jsonio.loads(data)
    if dig(answer, "error"):
        raise backend_error(None, answer)
    scored, texts = answer if isinstance(answer, list) else dig(answer, "results"), document_texts(body)
    try:
        scores = {entry["index"]: float(entry.get("relevance_score", entry.get("score"))) for entry in scored}
        best_first = sorted(range(len(texts)), key=lambda index: -scores[index])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise MalformedOutput("the reply does not hold a score for each document") from error
    results: list[Json] = [
        {"index": index, "relevance_score": scores[index]}
        for index in best_first[: int(body.get("top_n") or 0) or None]
    ]
    for result in results if body.get("return_documents") else ():
        result["document"] = {"text": texts[result["index"]]}
    counted = positive(dig(answer, "usage", "prompt_tokens") or dig(answer, "usage", "total_tokens")) or sum(
        positive(dig(entry, "meta_info", "prompt_tokens")) or 0 for entry in scored
    )
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), counted or estimated_tokens)
    return {"object": "list", "model": model, "results": results, "usage": usage}, not counted
