"""Keeps people's prefix caches apart on an engine that can, and on any other hides what would show a hit."""

import hmac
import secrets

from llm_server.backends.reading import without
from llm_server.protocol.jsonio import Json

# A backend has one daemon at a time, so nobody else needs this. A new daemon begins new caches.
_SECRET = secrets.token_bytes(32)
_SHOW_THE_CACHE = ("timings_per_token", "return_progress", "verbose")  # llama.cpp's
_TELL_NOTHING = ("prompt_tokens", "completion_tokens", "total_tokens", "completion_tokens_details", "reasoning_tokens")


def kept_apart(body: Json, salt: str, can_salt: bool) -> Json:
    """The engine's salt cannot be worked out, even by one who knows the person and can reach the engine."""
    if can_salt:
        return body | {"cache_salt": hmac.digest(_SECRET, salt.encode(), "sha256")[:16].hex()}
    return without(body, *_SHOW_THE_CACHE)


def without_cache_counts(reply: Json) -> Json:
    """A reply or an event. Engines have many names for cached tokens, and a price or a time shows them too."""
    shown = without(reply, "timings", "__verbose")
    if isinstance(usage := shown.get("usage"), dict):
        return shown | {"usage": {name: count for name, count in usage.items() if name in _TELL_NOTHING}}
    return shown
