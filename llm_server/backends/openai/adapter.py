"""Engines that speak OpenAI's API. What differs between them is in profiles.py."""

import contextlib
from collections.abc import Generator
from dataclasses import replace

from llm_server.backends.base import Adapter, Description
from llm_server.backends.openai import checks, profiles
from llm_server.backends.openai.listing import Listing
from llm_server.backends.openai.tokenize import prompt_of
from llm_server.backends.reading import dig, positive
from llm_server.backends.transport import Transport
from llm_server.protocol import sse
from llm_server.protocol.errors import MalformedOutput
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind
from llm_server.settings.model import Backend

PATHS = {"chat": "/v1/chat/completions", "completion": "/v1/completions", "embedding": "/v1/embeddings"}


class OpenAIAdapter(Adapter):
    def __init__(self, config: Backend, transport: Transport) -> None:
        super().__init__(config, transport)
        self.profile = profiles.UNKNOWN
        self._listing = Listing(transport)
        self._found: Description | None = None

    def describe(self) -> Description:
        entries = self._listing.read()
        if self._found is None:
            owner = dig(entries, 0, "owned_by")
            self.profile = profiles.by_owner(owner) or profiles.by_info(checks.optional(self.transport, "/info"))
            self.always_streams = not self.profile.stops_after_hang_up
        profile = self.profile
        listed = Description(
            profile.name,
            checks.listed_contexts(entries),
            positive(dig(entries, 0, "slots")),
            profile.guessed_slots,
            continues=("chat", "completion") if profile.continues_chats else ("completion",),
        )
        found = profile.check(self.transport, entries, listed)
        if not (found.contexts or self.config.models or self._listing.has_list):
            raise MalformedOutput("it has no list of models; name them in its `models`")
        self._found = self._with_what_was_known(found)
        return self._found

    def _with_what_was_known(self, found: Description) -> Description:
        """A model that has been unloaded says nothing of itself."""
        if (before := self._found) is None or not found.unloaded:
            return found
        contexts = {name: context or before.contexts.get(name, 0) for name, context in found.contexts.items()}
        return replace(found, contexts=contexts, slots=found.slots or before.slots)

    def stream(self, kind: Kind, body: Json) -> Generator[bytes, None, None]:
        options = {**(body.get("stream_options") or {}), "include_usage": True}
        request = {**body, "stream": True, "stream_options": options}
        self.profile.translate(kind, request)
        reader = sse.EventReader()
        pieces = self.transport.stream(PATHS[kind], request, reuse=self.profile.keeps_connections)
        with contextlib.closing(pieces):
            for piece in pieces:
                if events := reader.feed(piece):
                    yield events
        if last := reader.feed(b"\n\n"):  # an end marker with no blank line after it
            yield last if last == sse.DONE or last.endswith(b"}\n\n") else b""

    def reply(self, kind: Kind, body: Json) -> Json:
        request = {key: value for key, value in body.items() if key not in ("stream", "stream_options")}
        self.profile.translate(kind, request)
        return self.transport.post(PATHS[kind], request)

    def count_tokens(self, kind: Kind, body: Json) -> Json | None:
        tokens = self.profile.tokenize(self.transport, prompt_of(kind, body)) if self.profile.tokenize else None
        return None if tokens is None else {"count": len(tokens), "tokens": tokens}
