"""A joined worker's engine as a backend. It is reached through the tunnel, and believed only within bounds."""

import contextlib
import dataclasses
import hashlib
import math
import re
from collections.abc import Callable, Generator
from functools import cached_property
from typing import Any, Self

from llm_server.backends.base import Description
from llm_server.backends.forms import Form
from llm_server.backends.reading import dig
from llm_server.backends.ticks import TickedReads
from llm_server.backends.transport import MAX_REPLY_BYTES, BackendBroke, BackendUnreachable, Reply, Transport
from llm_server.join.hello import MODEL_NAME, MOST_MODELS, MOST_SLOTS, MOST_TOKENS, Hello
from llm_server.join.tunnel import Stream, Tunnel
from llm_server.protocol.errors import MalformedOutput
from llm_server.protocol.jsonio import Json
from llm_server.protocol.trace_context import OUTGOING_TRACE
from llm_server.queue.link import Link
from llm_server.queue.messages import BackendNotes
from llm_server.scheduler.backends import Cache, CacheCounts
from llm_server.settings.model import Backend, JoinToken
from llm_server.workers.served_backend import ServedBackend

MOST_REPLY_BYTES = 64 * 2**20
MOST_DESCRIPTION_BYTES = 4 * 2**20
MOST_BRACKETS = 2_000_000  # each may become an object that takes thirty times its bytes
MOST_VALUES = 2_000_000  # of a plain reply or one event. The front does nothing else while it parses that
LONGEST_TEXT = 200


class JoinedConfig(Backend):
    """Its address is never dialled."""

    @classmethod
    def of(cls, token: JoinToken, hello: Hello) -> Self:
        given = hello.model_dump(exclude={"protocol", "instance", "name"})
        own = {"backend_url": "http://joined.invalid", "hosted": False, "chat_template": token.chat_template}
        return cls.model_validate(given | own | {"name": f"{token.name}/{hello.name}"})

    @cached_property
    def id(self) -> str:
        """The same each time that it joins, so that it stays drained."""
        return hashlib.sha256(f"joined {self.name}".encode()).hexdigest()[:20]  # too long to be made to match another


class JoinedBackend(ServedBackend):
    is_trusted = False

    def __init__(self, config: JoinedConfig, link: Link, holder: str, tunnel: Tunnel, allows: Callable[[str], bool]):
        """`allows` says whether it may serve a model."""
        super().__init__(config, link, TickedReads(), holder)
        self._tunnel = tunnel
        self._allows = allows

    def _connect(self) -> Transport:
        return TunnelTransport(self.config, self._tunnel, self._link.wait_while_in_doubt)

    def _accept(self, found: Description) -> Description:
        return within_bounds(found, self.config, self._allows)

    def _notes(self) -> BackendNotes:
        return super()._notes()._replace(url=self.config.label)


def within_bounds(found: Description, config: Backend, allows: Callable[[str], bool]) -> Description:
    """Less the models that it may not serve, and any figure that is out of range. It is never loaded on demand."""
    offered = [name for name in config.models or found.contexts if re.fullmatch(MODEL_NAME, name)]
    if not (names := [name for name in offered if allows(name)][:MOST_MODELS]):
        listed = ", ".join(offered[:5]) or "none"
        raise MalformedOutput(f"its join token allows none of its models ({listed}); use --model OUR-NAME=ITS-NAME")
    cache, counts = found.cache, found.cache_counts
    return dataclasses.replace(
        found,
        contexts={name: _at_most(found.contexts.get(name, 0), MOST_TOKENS) for name in names},
        slots=_at_most(found.slots or 0, MOST_SLOTS) or None,
        unloaded=tuple(name for name in names if name in found.unloaded),
        max_loaded=None,
        listed=tuple(name[:LONGEST_TEXT] for name in found.listed[:MOST_MODELS]),
        cache=cache
        and Cache(_at_most(cache.tokens, MOST_TOKENS), _at_most(cache.offloaded, MOST_TOKENS), cache.is_strict),
        cache_counts=counts and CacheCounts(*(_at_most(each, 2**53) for each in counts)),
        lacks={name: found.lacks[name] for name in names if name in found.lacks},
    )


def _at_most(number: int, most: int) -> int:
    return max(0, min(number, most))


class TunnelTransport(Transport):
    def __init__(self, config: Backend, tunnel: Tunnel, before_sending: Callable[[], None]) -> None:
        super().__init__(config, before_sending=before_sending)
        self._tunnel = tunnel

    def stream(self, path: str, body: Json | Form | None, **options: Any) -> Generator[bytes, None, None]:
        """What a front may have to hold whole has a lower limit than from an engine of the admin's."""
        most_bytes = options.get("most_bytes", MAX_REPLY_BYTES)
        if is_held_whole := most_bytes == MAX_REPLY_BYTES:
            options["most_bytes"] = MOST_REPLY_BYTES if body else MOST_DESCRIPTION_BYTES
        frame_ends = (b"\0", b"\n") if most_bytes == math.inf else ()  # each repeats the text, and is then dropped
        pieces = _counted(super().stream(path, body, **options), b"{[", MOST_BRACKETS, "objects and lists", frame_ends)
        event_ends = (b"\n\n", b"\n\r\n") if dig(body, "stream") else ()
        return _counted(pieces, b",\\", MOST_VALUES, "values and escapes", event_ends) if is_held_whole else pieces

    def _begin(self, method: str, target: str, media_type: str, data: bytes, reuse: bool) -> tuple[Reply, bytes]:
        self._before_sending()
        stream = None
        try:
            stream = self._tunnel.open()
            stream.write_head([method, target, media_type, len(data), reuse, OUTGOING_TRACE.get() or {}], data)
            head, piece = stream.read_head()
            reply = _TunnelReply(stream, head)
            return reply, piece or reply.read()
        except BaseException as error:
            if stream:
                stream.close()
            if isinstance(error, ConnectionResetError):
                raise BackendBroke("the connection closed before the reply began") from error
            raise


def _counted(
    pieces: Generator[bytes, None, None], marks: bytes, most: int, what: str, ends: tuple[bytes, ...]
) -> Generator[bytes, None, None]:
    """Refuses a reply that has too many of these `marks`. The count begins anew at each of the `ends`."""
    count = 0
    with contextlib.closing(pieces):
        for piece in pieces:
            count = (0 if any(map(piece.__contains__, ends)) else count) + sum(map(piece.count, marks))
            if count > most:
                raise MalformedOutput(f"the reply holds over {most:,} {what}")
            yield piece


class _TunnelReply:
    status: int
    media_type: str

    def __init__(self, stream: Stream, head: Any) -> None:
        match head:
            case [int(status), str(media_type)] if 200 <= status < 600:
                self.status, self.media_type, self._stream = status, media_type[:LONGEST_TEXT], stream
            case [None, str(reason)]:
                raise BackendUnreachable(f"its worker cannot reach it: {ascii(reason)[1:-1][:LONGEST_TEXT]}")
            case _:
                raise MalformedOutput("the reply has no head")

    def read(self) -> bytes:
        return self._stream.read()

    def close(self) -> None:
        self._stream.close()
