"""Engines that speak OpenAI's API. What differs between them is in profiles.py."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace

from llm_server.backends.base import Adapter, Description, Load
from llm_server.backends.forms import encode_form
from llm_server.backends.openai import checks, profiles
from llm_server.backends.openai.discovery import Listing
from llm_server.backends.openai.limits import EngineLimits
from llm_server.backends.openai.tokenize import prompt_of
from llm_server.backends.reading import dig, positive, without
from llm_server.backends.residency import Swapper, VllmSleep
from llm_server.backends.slices import INPUTS_PER_SLICE, embed_in_slices
from llm_server.backends.transport import Transport
from llm_server.protocol import sse
from llm_server.protocol.endpoints import ENDPOINTS, ModelKind
from llm_server.protocol.errors import ApiError, MalformedOutput
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind, Upload
from llm_server.protocol.request_fields import document_texts
from llm_server.settings.model import Backend

PATHS = {kind: endpoint.path for kind, endpoint in ENDPOINTS.items()}
MAX_RELAYED_BYTES = 2**30  # such a reply is never held whole


class OpenAIAdapter(Adapter):
    def __init__(self, config: Backend, transport: Transport) -> None:
        super().__init__(config, transport)
        self.profile = profiles.UNKNOWN
        self._listing = Listing(transport)
        self._found: Description | None = None
        self._limits: EngineLimits | None = None
        self._kinds: dict[str, ModelKind | None] = {}

    def describe(self) -> Description:
        if self._found and self.profile.checked_at:
            self.transport.read(self.profile.checked_at)
            return self._found
        entries = self._listing.read()
        if self._found is None:
            owner = dig(entries, 0, "owned_by")
            self._adopt(profiles.by_owner(owner) or profiles.by_info(checks.optional(self.transport, "/info")))
        profile = self.profile
        listed = Description(
            profile.name,
            checks.listed_contexts(entries),
            positive(dig(entries, 0, "slots")),
            profile.guessed_slots,
            continues=("chat", "completion") if profile.continues_chats else ("completion",),
        )
        found = profile.check(self.transport, entries, listed)
        if profile.read_limits:
            self._limits = self._limits or profile.read_limits(self.transport)
            found = self._limits.applied_to(found)
        if not (found.contexts or self.config.models or self._listing.has_list):
            raise MalformedOutput("it has no list of models; name them in its `models`")
        kinds = self._find_kinds(entries, found)
        self._found = replace(self._with_what_was_known(found), kinds=kinds, listed=self._listing.own_names)
        return self._found

    def _find_kinds(self, entries: list[Json], found: Description) -> dict[str, ModelKind]:
        """What kind each model is, where the engine says so. It is asked once for each."""
        listed = {entry["id"]: entry for entry in entries}
        self._kinds = {
            name: self._kinds[name]
            if name in self._kinds
            else self.profile.kind_of(self.transport, listed.get(name) or dig(entries, 0) or {})
            for name in self.config.models or found.contexts
        }
        return {name: kind for name, kind in self._kinds.items() if kind}

    def _adopt(self, profile: profiles.Profile) -> None:
        self.profile, self.always_streams = profile, not profile.stops_after_hang_up
        self.always_finishes, self.cuts_prompts = profile.always_finishes, profile.cuts_prompts
        self.salts_cache, self.running_usage = profile.salts_cache, profile.running_usage
        self.reasoning_forms = profile.reasoning_forms

    def _with_what_was_known(self, found: Description) -> Description:
        """Keeps the context and slots of a model that has been unloaded, since the engine no longer tells them."""
        if (before := self._found) is None or not found.unloaded:
            return found
        contexts = {name: context or before.contexts.get(name, 0) for name, context in found.contexts.items()}
        return replace(found, contexts=contexts, slots=found.slots or before.slots)

    def stream(self, kind: Kind, body: Json) -> Generator[bytes, None, None]:
        options = {**(body.get("stream_options") or {}), "include_usage": True}
        request = {**body, "stream": True, "stream_options": options}
        self._prepare(kind, request)
        if self.running_usage:
            self.running_usage.switch_on(request)
        try:
            yield from self._events(kind, request)
        except ApiError as error:
            if error.status not in (400, 422) or "stream_options" not in error.message:
                raise
            del request["stream_options"]  # a strict server that does not know it
            yield from self._events(kind, request)

    def _prepare(self, kind: Kind, request: Json) -> None:
        context = self._found.contexts.get(request.get("model", ""), 0) if self._found else 0
        self.profile.guard(self.transport, request, context)
        self.profile.translate(kind, request)

    def _events(self, kind: Kind, request: Json) -> Generator[bytes, None, None]:
        reader = sse.EventReader()
        pieces = self.transport.stream(PATHS[kind], request, reuse=self.profile.keeps_connections)
        with contextlib.closing(pieces):
            for piece in pieces:
                if events := reader.feed(piece):
                    yield events
        if last := reader.feed(b"\n\n"):  # an end marker with no blank line after it
            yield last if last == sse.DONE or last.endswith(b"}\n\n") else b""

    def reply(self, kind: Kind, body: Json) -> Json:
        request = without(body, "stream", "stream_options")
        self._prepare(kind, request)
        return self.transport.post(PATHS[kind], request)

    def send(
        self, kind: Kind, body: Json, uploads: Sequence[Upload], on_media_type: Callable[[str], None]
    ) -> Generator[bytes, None, None]:
        path, request = PATHS[kind], body
        if kind == "embedding":
            request = without(body, "stream", "stream_options")
            self._prepare(kind, request)
            if self._found and (most := self._found.most_inputs):
                return embed_in_slices(
                    lambda part: self.transport.post(path, part), request, min(most, INPUTS_PER_SLICE)
                )
        elif kind == "rerank":
            path, field = self.profile.rerank
            request = without(body, "documents", "top_n", "return_documents")
            request[field] = document_texts(body)
        if kind == "embedding":
            return self.transport.stream(path, request, most_bytes=MAX_RELAYED_BYTES)
        self.profile.guard(self.transport, request, 0)
        if kind == "rerank":
            return self.transport.stream(path, request)
        sent = encode_form(self.transport.names.outgoing(request), uploads) if uploads else request
        return self.transport.stream(path, sent, reuse=self.profile.keeps_connections, on_media_type=on_media_type)

    def can_stream(self, body: Json) -> bool:
        refused = self.profile.refused_in_a_stream
        return not (refused and all(map(body.get, refused)))

    def explain(self, error: ApiError) -> ApiError:
        return super().explain(self.profile.read_error(error) if self.profile.read_error else error)

    def load(self) -> Load | None:
        return self.profile.read_load(self.transport) if self.profile.read_load else None

    def swapper(self) -> Swapper:
        return self.profile.swapper(self.transport)

    def sleeper(self) -> VllmSleep | None:
        return self.profile.sleeper(self.transport) if self.profile.sleeper else None

    def count_tokens(self, kind: Kind, body: Json) -> Json | None:
        tokens = self.profile.tokenize(self.transport, prompt_of(kind, body)) if self.profile.tokenize else None
        return None if tokens is None else {"count": len(tokens), "tokens": tokens}
