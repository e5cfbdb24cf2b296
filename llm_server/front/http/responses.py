"""Turns an inference into an HTTP response, the same way for every dialect."""

import itertools
import logging
from collections.abc import Iterator
from typing import Any, Protocol

from flask import Response

from llm_server.front.inference.keep_alive import KeepAlive
from llm_server.front.inference.lifecycle import Inference
from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError, MalformedOutput

log = logging.getLogger(__name__)


class StreamRenderer(Protocol):
    """A dialect's stream. Each method returns the bytes to send, which may be none."""

    def events(self, events: bytes) -> bytes:
        """A run of whole OpenAI events."""

    def keep_alive(self, keep_alive: KeepAlive) -> bytes: ...

    def end(self) -> bytes:
        """The reply is whole, and the inference's `usage` is set."""

    def error(self, error: ApiError) -> bytes: ...


def json_response(body: Any, status: int = 200) -> Response:
    return Response(body if isinstance(body, bytes) else jsonio.dumps(body), status, content_type="application/json")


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
    return Response(body, headers=headers, content_type=content_type, direct_passthrough=True)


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
    """A keep-alive that SSE clients skip, with the place in line if there is one."""
    if keep_alive.state == "down":
        return b": queue state=down\n\n"
    if keep_alive.position is None:
        return b": keep-alive\n\n"
    place = b": queue position=%d estimated_wait=%.1fs" % (keep_alive.position, keep_alive.wait_seconds or 0)
    return place + (b" state=loading\n\n" if keep_alive.state == "loading" else b"\n\n")
