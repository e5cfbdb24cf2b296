"""Answers with a reply that arrives in parts: large results, audio, or events that the proxy does not read."""

import itertools
from collections.abc import Callable, Iterator

from flask import Response

from llm_server.front.http.context import RequestContext
from llm_server.front.http.responses import as_api_error
from llm_server.front.inference.lifecycle import Inference
from llm_server.protocol import jsonio, sse
from llm_server.protocol.entries import PART_BYTES, vectors
from llm_server.protocol.jsonio import Json


def parts_response(context: RequestContext, inference: Inference) -> Response:
    return _respond(context, inference, inference.reply_in_parts())


def vectors_response(context: RequestContext, inference: Inference, field: str, others: Callable[[], Json]) -> Response:
    """An embeddings reply as an object with a list of bare vectors in `field`. `others` is called once it has ended."""

    def parts() -> Iterator[bytes]:
        part = bytearray(b"{%b:[" % jsonio.dumps(field))
        for number, vector in enumerate(vectors(inference.reply_in_parts())):
            part += b"," + vector if number else vector
            if len(part) > PART_BYTES and inference.parts.has_begun:
                yield bytes(part)
                part.clear()
        yield b"%b],%b" % (bytes(part), jsonio.dumps(others())[1:])

    return _respond(context, inference, parts())


def _respond(context: RequestContext, inference: Inference, parts: Iterator[bytes]) -> Response:
    """Holds the headers until the first part is due, so that an early error is raised with its true status."""
    first, media_type = next(parts), inference.parts.media_type
    headers = {"X-Content-Type-Options": "nosniff"}
    if not inference.parts.has_begun:
        return Response(first, headers=headers, content_type=media_type)
    headers |= {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    body = _until_failure(context, inference, itertools.chain([first], parts))
    return Response(body, headers=headers, content_type=media_type, direct_passthrough=True)


def _until_failure(context: RequestContext, inference: Inference, parts: Iterator[bytes]) -> Iterator[bytes]:
    """Only events have a place for an error. Any other reply breaks off before its last chunk."""
    last = b""
    try:
        for last in filter(None, parts):
            yield last
    except Exception as error:
        inference.abort(failure := as_api_error(error))
        if inference.parts.media_type.startswith("text/event-stream") and last.endswith((b"\n\n", b"\r\n\r\n")):
            yield sse.event(failure.openai_body())
        else:
            context.hang_up()
