"""Runs a job whose reply is not generated text: embeddings, a ranking, a transcript, speech or images."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator

from llm_server.backends.base import Adapter
from llm_server.protocol import jsonio
from llm_server.protocol.endpoints import ENDPOINTS, not_served
from llm_server.protocol.entries import PART_BYTES
from llm_server.protocol.errors import ApiError, MalformedOutput, backend_error
from llm_server.protocol.jsonio import Json
from llm_server.protocol.usage import Usage, usage_for_slot_time
from llm_server.queue.messages import MessageKind, Payload
from llm_server.queue.replies import ReplyChannel
from llm_server.workers.embeddings import relay_embeddings
from llm_server.workers.rerank import ranking
from llm_server.workers.whole_as_events import IMAGE_EVENTS, as_events

MOST_IMAGE_BYTES = 32 * 2**20  # of a reply that is held whole, to be made into events
_JSON, _EVENTS = "application/json", "text/event-stream"
_SAFE_MEDIA_TYPE = re.compile(
    r"(audio/[a-z0-9.+-]+|text/(plain|vtt|event-stream)|application/(json|ogg|x-subrip))(;[ -~]{0,100})?"
)


class PartRelay:
    def __init__(self, payload: Payload, channel: ReplyChannel, on_output: Callable[[], None]) -> None:
        self._payload = payload
        self._endpoint = ENDPOINTS[payload.kind]
        self._channel = channel
        self._on_output = on_output
        self._started = time.monotonic()
        self._media_type = _JSON

    def usage_so_far(self) -> Usage:
        if self._endpoint.reply == "opaque":
            return usage_for_slot_time(time.monotonic() - self._started)
        return Usage(self._payload.prompt_tokens, estimated=True)

    def run(self, adapter: Adapter, body: Json) -> tuple[bytes, Usage]:
        """Returns the end of the reply, which for a small one is all of it."""
        payload = self._payload
        try:
            with contextlib.closing(adapter.send(payload.kind, body, payload.uploads, self._note_type)) as received:
                return self._relay(self._noting_output(received), body)
        except ApiError as error:
            lacks_route = error.status in (405, 501) or (error.status == 404 and "model" not in error.message.lower())
            if lacks_route and error.code != "endpoint_not_served":
                raise not_served(payload.kind, payload.shown_model, f"Its backend says: {error.message}") from None
            raise

    def _relay(self, pieces: Iterator[bytes], body: Json) -> tuple[bytes, Usage]:
        payload = self._payload
        if self._endpoint.reply == "opaque":
            return self._relay_unread(pieces, body), self.usage_so_far()
        if payload.kind == "embedding":
            rest, fields = relay_embeddings(pieces, body, payload.shown_model, self._channel.send_part)
            return rest, Usage.reported_in(fields) or self.usage_so_far()
        reply, is_estimate = ranking(b"".join(pieces), body, payload.shown_model, payload.prompt_tokens)
        return jsonio.dumps(reply), Usage(reply["usage"]["prompt_tokens"], estimated=is_estimate)

    def _noting_output(self, pieces: Iterator[bytes]) -> Iterator[bytes]:
        for piece in pieces:
            self._on_output()
            yield piece

    def _note_type(self, stated: str) -> None:
        """A browser must never take a reply for a page. whisper.cpp calls a plain transcript HTML."""
        if self._endpoint.reply != "opaque" or not stated:
            return
        fallback = "text/plain; charset=utf-8" if stated.startswith("text/") else "application/octet-stream"
        self._media_type = stated if _SAFE_MEDIA_TYPE.fullmatch(stated) else fallback
        self._channel.send(MessageKind.MEDIA_TYPE, self._media_type.encode())

    def _relay_unread(self, pieces: Iterator[bytes], body: Json) -> bytes:
        """Audio and events go as they come. JSON is of no use until it is whole, so it goes in larger parts."""
        is_stream = str(body.get("stream")).lower() == "true"  # a form holds only text
        most = MOST_IMAGE_BYTES if is_stream and self._payload.kind in IMAGE_EVENTS else PART_BYTES
        held, has_sent = bytearray(), False
        for piece in pieces:
            held += piece
            if len(held) > most or not self._media_type.startswith(_JSON):
                if most == MOST_IMAGE_BYTES and self._media_type.startswith(_JSON):
                    raise ApiError(400, f"The images are over {most >> 20} MB. Leave 'stream' out.", "too_large")
                self._channel.send_part(bytes(held))
                held, has_sent = bytearray(), True
        return bytes(held) if has_sent else self._whole(bytes(held), body, is_stream)

    def _whole(self, data: bytes, body: Json, is_stream: bool) -> bytes:
        if not self._media_type.startswith(_JSON):
            return data  # the transcript of a silence, say
        if (reply := jsonio.object_or_none(data)) is None:
            if body.get("response_format") in ("text", "srt", "vtt"):
                return data
            raise MalformedOutput("the reply is not a JSON object")
        if reply.get("error"):
            raise backend_error(None, reply)
        if not is_stream or not (events := as_events(self._payload.kind, body, reply)):
            return data
        self._note_type(_EVENTS)
        last = (len(events) - 1) // PART_BYTES * PART_BYTES
        for start in range(0, last, PART_BYTES):
            self._channel.send_part(events[start : start + PART_BYTES])
        return events[last:]
