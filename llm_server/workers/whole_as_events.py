"""The events of a transcript or of images, for a client that asked for a stream from an engine that has none."""

import time

from llm_server.protocol import sse
from llm_server.protocol.endpoints import Kind
from llm_server.protocol.jsonio import Json

IMAGE_EVENTS = {"image": "image_generation.completed", "image_edit": "image_edit.completed"}
_IMAGE_DEFAULTS = {"background": "auto", "output_format": "png", "quality": "auto", "size": "auto"}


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
