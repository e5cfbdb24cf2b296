"""Ids for tool calls. A client needs unique ones of plain characters, and some templates need the engine's own back."""

import base64
import hashlib
import re
from collections.abc import Iterable

from llm_server.protocol.jsonio import Json

MAX_LENGTH = 64
_PLAIN = re.compile(rf"[A-Za-z0-9_-]{{1,{MAX_LENGTH}}}")
_COUNTED = re.compile(r"(.*[_-]|[A-Za-z]*)\d{1,4}")  # such as call_0, which the next reply may well use again
_OURS = re.compile(r"(?:call|toolu)_[0-9a-f]{16}-([A-Za-z0-9_-]+)")


class CallIds:
    """Names the calls of one reply. `taken` are the ids in its history."""

    def __init__(self, request_id: str, prefix: str = "call", taken: Iterable[str] = ()) -> None:
        self._request_id = request_id
        self._prefix = prefix
        self._used = set(taken)

    def for_client(self, engine_id: str, index: int) -> str:
        """The engine's id if it will do. Otherwise a new one, which holds the engine's if there is room."""
        if _PLAIN.fullmatch(engine_id) and not _COUNTED.fullmatch(engine_id) and engine_id not in self._used:
            self._used.add(engine_id)
            return engine_id
        fresh = f"{self._prefix}_{hashlib.sha256(f'{self._request_id}.{index}'.encode()).hexdigest()[:16]}"
        packed = base64.urlsafe_b64encode(engine_id.encode(errors="replace")).decode().rstrip("=")
        return f"{fresh}-{packed}" if 0 < len(packed) < MAX_LENGTH - len(fresh) else fresh


def ids_in(messages: list[Json]) -> frozenset[str]:
    return frozenset(call["id"] for message in messages for call in message.get("tool_calls", ()))


def for_engine(client_id: str) -> str:
    """The id that the engine gave a call, from the one that the client was given."""
    try:
        return base64.urlsafe_b64decode(ours[1] + "==").decode() if (ours := _OURS.fullmatch(client_id)) else client_id
    except ValueError:
        return client_id
