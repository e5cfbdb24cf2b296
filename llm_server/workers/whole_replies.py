"""Passes on the replies that are not generated text: embeddings, rankings, audio and images."""

import base64
import contextlib
import math
import re
import struct
import time
from collections.abc import Callable, Iterator
from typing import Any

from llm_server.backends.base import Adapter
from llm_server.backends.reading import dig, positive
from llm_server.protocol import jsonio, sse
from llm_server.protocol.endpoints import ENDPOINTS, Kind, not_served
from llm_server.protocol.entries import PART_BYTES, EntryReader
from llm_server.protocol.errors import ApiError, MalformedOutput, backend_error, bad_field
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request_fields import document_texts
from llm_server.protocol.usage import Usage, usage_for_slot_time
from llm_server.queue.messages import MessageKind, Payload
from llm_server.queue.replies import ReplyChannel

IMAGE_EVENTS = {"image": "image_generation.completed", "image_edit": "image_edit.completed"}
_IMAGE_DEFAULTS = {"background": "auto", "output_format": "png", "quality": "auto", "size": "auto"}

MOST_IMAGE_BYTES = 32 * 2**20  # of a reply that is held whole, to be made into events
_JSON, _EVENTS = "application/json", "text/event-stream"
_SAFE_MEDIA_TYPE = re.compile(
    r"(audio/[a-z0-9.+-]+|text/(plain|vtt|event-stream)|application/(json|ogg|x-subrip))(;[ -~]{0,100})?"
)


def relay_embeddings(
    pieces: Iterator[bytes], body: Json, model: str, send: Callable[[bytes], None]
) -> tuple[bytes, Json]:
    """Returns the bytes that have not been sent, and the reply's fields, of which `usage` is one."""
    wants_base64, reader = body.get("encoding_format") == "base64", EntryReader(pieces)
    size = positive(body.get("dimensions"))
    if not reader.read_beyond(PART_BYTES):
        reply: Json = _checked(reader.buffer) | {"model": model}
        if wants_base64 or size:
            reply["data"] = [_as_asked(entry, size, wants_base64) for entry in reply["data"]]
        return jsonio.dumps(reply), reply
    before, part, separator = reader.skip_to_list(), bytearray(b'{"data":['), b""
    for entry in reader.entries():
        if len(part) > PART_BYTES:
            send(bytes(part))
            part.clear()
        part += separator
        must_read = size or (wants_base64 and b"[" in entry)
        part += jsonio.dumps(_as_asked(jsonio.object_or_none(entry), size, wants_base64)) if must_read else entry
        separator = b","
    reader.read_beyond(PART_BYTES)
    fields = _checked(before + b"]" + reader.buffer) | {"model": model}
    del fields["data"]
    return b"%b],%b" % (bytes(part), jsonio.dumps(fields)[1:]), fields


def _checked(data: bytes | bytearray) -> Json:
    if (reply := jsonio.object_or_none(bytes(data))) is None:
        raise MalformedOutput("the reply is not a JSON object")
    if reply.get("error") or reply.get("object") == "error":
        raise backend_error(None, reply)
    if not isinstance(reply.get("data"), list):
        raise MalformedOutput("the reply has no results")
    return reply


def _as_asked(entry: Json | None, size: int | None, wants_base64: bool) -> Json:
    """Does what an engine has left undone that ignores `dimensions` or `encoding_format`."""
    if not isinstance(entry, dict) or "embedding" not in entry:
        raise MalformedOutput("the reply holds no list of embeddings")
    if isinstance(vector := entry["embedding"], str) and not size:
        return entry
    try:
        if isinstance(vector, str):
            vector = [number for (number,) in struct.iter_unpack("<f", base64.b64decode(vector))]
        if size and len(vector) < size:
            raise bad_field("dimensions", f"may be at most {len(vector)} for this model")
        if size and len(vector) > size:
            length = math.hypot(*vector[:size]) or 1
            vector = [number / length for number in vector[:size]]
        packed = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode() if wants_base64 else None
    except (OverflowError, TypeError, ValueError, struct.error) as error:
        raise MalformedOutput("an embedding is not a list of numbers") from error
    return entry | {"embedding": packed or vector}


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
        given = body["documents"][result["index"]]
        result["document"] = given if isinstance(given, dict) else {"text": given}
    counted = positive(dig(answer, "usage", "prompt_tokens") or dig(answer, "usage", "total_tokens")) or sum(
        positive(dig(entry, "meta_info", "prompt_tokens")) or 0 for entry in scored
    )
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), counted or estimated_tokens)
    return {"object": "list", "model": model, "results": results, "usage": usage}, not counted


def as_events(kind: Kind, body: Json, reply: Json) -> bytes:
    """Empty if the reply holds neither."""
    if kind in IMAGE_EVENTS:
        return b"".join(map(sse.event, _image_events(IMAGE_EVENTS[kind], body, reply)))
    if not isinstance(text := reply.get("text"), str):
        return b""
    events = ({"type": "transcript.text.delta", "delta": text}, {"type": "transcript.text.done", "text": text})
    return b"".join(map(sse.event, events))


def _image_events(event_type: str, body: Json, reply: Json) -> list[Json]:
    no_tokens: Json = dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), 0)
    facts = {
        **{name: reply.get(name) or body.get(name) or default for name, default in _IMAGE_DEFAULTS.items()},
        "created_at": reply.get("created") or int(time.time()),
        "usage": reply.get("usage") or no_tokens | {"input_tokens_details": {"image_tokens": 0, "text_tokens": 0}},
    }
    entries = reply["data"] if isinstance(reply.get("data"), list) else []
    images = (entry.get("b64_json") for entry in entries if isinstance(entry, dict))
    return [{"type": event_type, "b64_json": image, **facts} for image in images if image]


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
