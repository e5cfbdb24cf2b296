"""Turns an inference into an HTTP response, as events or in parts, the same way for every dialect."""

import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from flask import Response
from werkzeug.datastructures import Headers

from llm_server.gateway.attempt import KeepAlive
from llm_server.gateway.inference import Inference
from llm_server.protocol import jsonio, sse
from llm_server.protocol.entries import PART_BYTES, vectors
from llm_server.protocol.errors import ApiError, MalformedOutput
from llm_server.protocol.jsonio import Json
from llm_server.server.context import RequestContext

log = logging.getLogger(__name__)


class StreamRenderer(Protocol):
    """A dialect's stream. Each method returns the bytes to send, which may be none."""

    def events(self, events: bytes) -> bytes:
        """A run of whole OpenAI events."""

    def keep_alive(self, keep_alive: KeepAlive) -> bytes: ...

    def end(self) -> bytes:
        """The reply is whole, and the inference's `usage` is set."""

    def error(self, error: ApiError) -> bytes: ...


class _ApiResponse(Response):
    def get_wsgi_headers(self, environ: Any) -> Headers:
        """werkzeug would copy them, to mend redirects and replies without a body. This is neither."""
        return self.headers


def json_response(body: Any, status: int = 200) -> Response:
    data = body if isinstance(body, bytes) else jsonio.dumps(body)
    return _ApiResponse(data, status, content_type="application/json", direct_passthrough=True)


def forbid_caching(response: Response) -> Response:
    response.headers["Cache-Control"] = "no-store"
    return response


def stream_response(
    inference: Inference, renderer: StreamRenderer, content_type: str = "text/event-stream; charset=utf-8"
) -> Response:
    """Holds the headers until the first event or keep-alive, so that an early error is raised, with its true status."""
    seconds = inference.prepared.settings.timeouts.keep_alive
    inference.submit()
    items = inference.events(first_keep_alive=seconds, keep_alive_every=seconds / 2)
    first = list(itertools.islice(items, 1))
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    body = render(inference, itertools.chain(first, items), renderer)
    return _ApiResponse(body, headers=headers, content_type=content_type, direct_passthrough=True)


def render(inference: Inference, items: Iterator[bytes | KeepAlive], renderer: StreamRenderer) -> Iterator[bytes]:
    try:
        for item in items:
            if data := renderer.events(item) if isinstance(item, bytes) else renderer.keep_alive(item):
                yield data
        last = renderer.end()
    except Exception as error:
        inference.abort(failure := as_api_error(error))
        last = b"" if failure.code == "client_left" else renderer.error(failure)
    if last:
        yield last


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, MalformedOutput):
        return ApiError(502, f"The backend failed: {error}.", "backend_failed")
    log.error("Unexpected failure", exc_info=error)
    return ApiError(500, "The proxy failed unexpectedly. Its log has the details.", "internal_error")


def place_comment(keep_alive: KeepAlive) -> bytes:
    """A keep-alive that SSE clients skip, with the place in line and the reason if the request waits."""
    if (wait := keep_alive.wait) is None:
        return b": keep-alive\n\n"
    place = "" if wait.position is None else f" position={wait.position} estimated_wait={wait.seconds:.1f}s"
    state = "" if wait.reason == "slot" else f" state={wait.state}"
    return f": queue{place}{state}\n\n".encode() if place or state else b": keep-alive\n\n"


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
