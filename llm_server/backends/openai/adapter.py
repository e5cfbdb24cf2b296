"""Engines that speak OpenAI's API. What differs between them is in profiles.py."""

import contextlib
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple
from urllib.parse import quote

from llm_server.backends.base import Adapter, Description, Load
from llm_server.backends.forms import encode_form
from llm_server.backends.openai import checks, profiles
from llm_server.backends.openai.discovery import ModelList
from llm_server.backends.openai.infill import Infill, cannot_fill_in
from llm_server.backends.openai.providers import Mends, ReplyReader, Signatures, text_of
from llm_server.backends.openai.tokenize import prompt_of
from llm_server.backends.reading import dig, positive, without
from llm_server.backends.residency import Swapper, VllmSleep
from llm_server.backends.slices import INPUTS_PER_SLICE, embed_in_slices, rank_in_slices
from llm_server.backends.statuses import get_if_served
from llm_server.backends.transport import BackendBroke, Transport
from llm_server.protocol import jsonio, sse, support
from llm_server.protocol.endpoints import ENDPOINTS, ModelKind
from llm_server.protocol.errors import ApiError, MalformedOutput
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind, Upload
from llm_server.protocol.request_fields import document_texts
from llm_server.settings.model import Backend

MAX_RELAYED_BYTES = 2**30  # such a reply is never held whole
LOOKUPS_PER_CHECK = 2  # so that an engine with many models still answers its health check in time
SECONDS_TO_TRUST_A_GATEWAY = 60  # its admin may put another engine behind a name


class Route(NamedTuple):
    path: str
    read: Callable[[Json], Json] | None = None  # for events that have another API's shape
    mends: Mends = Mends()


@dataclass
class _Engine:
    """What answers for one model: the backend itself, or the engine that a gateway has for it."""

    model: str
    profile: profiles.Profile
    transport: Transport
    known_until: float

    @cached_property
    def infill(self) -> Infill | None:
        return self.profile.find_infill(self.transport, self.model)


class OpenAIAdapter(Adapter):
    def __init__(self, config: Backend, transport: Transport) -> None:
        super().__init__(config, transport)
        self.profile = profiles.UNKNOWN
        self._model_list = ModelList(transport, is_needed=not config.models)
        self._found: Description | None = None
        self._limits: checks.EngineLimits | None = None
        self._kinds: dict[str, ModelKind | None] = {}
        self._lacks: dict[str, list[str]] = {}
        self._engines: dict[str, _Engine] = {}
        self._signatures = Signatures()
        self._takes_stream_options = True

    def describe(self) -> Description:
        if self._found and self.profile.checked_at:
            self.transport.read(self.profile.checked_at)
            return self._found
        entries = self._model_list.read()
        if self._found is None:
            known = profiles.by_owner(dig(entries, 0, "owned_by"))
            known = known or profiles.by_info(get_if_served(self.transport, "/info"))
            self._adopt(known or profiles.by_provider(entries))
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
        if not (found.contexts or self.config.models or self._model_list.has_list):
            raise MalformedOutput("it has no list of models; name them in its `models`")
        kinds = self._find_kinds(entries, found)
        found = replace(found, lacks=self._find_lacks(entries, found))
        self._found = replace(self._with_what_was_known(found), kinds=kinds, listed=self._model_list.own_names)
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

    def _find_lacks(self, entries: list[Json], found: Description) -> dict[str, list[str]]:
        """What each model cannot do. One that could not be asked is not taken to fill in the middle."""
        if (lacks_of := self.profile.lacks_of) is None:
            return found.lacks
        listed, names = {entry["id"]: entry for entry in entries}, self.config.models or found.contexts
        due = [
            name
            for name in names
            if not (name in self._lacks or name in found.unloaded or self._kinds[name] not in (None, "chat"))
        ]
        for name in due[:LOOKUPS_PER_CHECK]:
            self._lacks[name] = ["insert"]
            with contextlib.suppress(ApiError, MalformedOutput, BackendBroke):
                entry = (listed.get(name) or dig(entries, 0) or {}) | {"id": name}
                if (lacks := lacks_of(self.transport, entry)) is not None:
                    self._lacks[name] = lacks if self._engine_of(name).infill else [*lacks, "insert"]
        return {name: [*found.lacks.get(name, ()), *self._lacks.get(name, ["insert"])] for name in names}

    def _engine_of(self, model: str) -> _Engine:
        if (engine := self._engines.get(model)) and time.monotonic() < engine.known_until:
            return engine
        engine = _Engine(model, self.profile, self.transport, float("inf"))
        if self.profile.engines_under:
            behind = self.transport.under(f"{self.profile.engines_under}/{quote(self.transport.names.theirs(model))}")
            profile = profiles.by_owner(dig(get_if_served(behind, "/v1/models"), "data", 0, "owned_by"))
            engine = _Engine(model, profile or self.profile, behind, time.monotonic() + SECONDS_TO_TRUST_A_GATEWAY)
        self._engines[model] = engine
        return engine

    def _adopt(self, profile: profiles.Profile) -> None:
        self.profile, self.always_streams = profile, not profile.stops_after_hang_up
        self.always_finishes, self.cuts_prompts = profile.always_finishes, profile.cuts_prompts
        self.salts_cache, self.running_usage = profile.salts_cache, profile.running_usage
        self.reasoning_forms, self._engines = profile.reasoning_forms, {}

    def _with_what_was_known(self, found: Description) -> Description:
        """Keeps the context and slots of a model that has been unloaded, since the engine no longer tells them."""
        if (before := self._found) is None or not found.unloaded:
            return found
        contexts = {name: context or before.contexts.get(name, 0) for name, context in found.contexts.items()}
        return replace(found, contexts=contexts, slots=found.slots or before.slots)

    def stream(self, kind: Kind, body: Json) -> Generator[bytes, None, None]:
        own_options = without(body.get("stream_options") or {}, "include_usage")
        request = {**body, "stream": True, "stream_options": own_options | {"include_usage": True}}
        if not self._takes_stream_options:
            del request["stream_options"]
        elif self.running_usage:
            self.running_usage.switch_on(request)
        request, route = self._prepare(kind, request)
        try:
            yield from self._events(route, request)
        except ApiError as error:
            if (
                error.status not in (400, 422)
                or "stream_options" not in error.message
                or "stream_options" not in request
            ):
                raise
            for events in self._events(route, without(request, "stream_options")):  # a strict server
                self._takes_stream_options &= bool(own_options or self.running_usage)
                yield events

    def _prepare(self, kind: Kind, request: Json) -> tuple[Json, Route]:
        """The request in its engine's words, and where it goes. It changes the top level of `request`."""
        engine = self._engine_of(model := request["model"])
        support.fit(engine.profile.name, kind, request)
        engine.profile.guard(engine.transport, request, self._found.contexts.get(model, 0) if self._found else 0)
        self._signatures.restore(request)
        mends = _mends_for(engine.profile, kind, request)
        engine.profile.translate(kind, request)
        if kind != "completion" or not request.get("suffix"):
            return request, Route(ENDPOINTS[kind].path, None, mends)
        if engine.infill is None:
            raise cannot_fill_in()
        return engine.infill.ask(request), Route(engine.infill.path, engine.infill.read, mends)

    def _events(self, route: Route, request: Json) -> Generator[bytes, None, None]:
        events = self._events_as_sent(route.path, request)
        if route.read or any(route.mends) or self.profile.may_differ:
            return _read_with(route, ReplyReader(self._signatures, route.mends), events)
        return events

    def _events_as_sent(self, path: str, request: Json) -> Generator[bytes, None, None]:
        reader = sse.EventReader()
        pieces = self.transport.stream(path, request, reuse=self.profile.keeps_connections)
        with contextlib.closing(pieces):
            for piece in pieces:
                if events := reader.feed(piece):
                    yield events
        if last := reader.feed(b"\n\n"):  # an end marker with no blank line after it
            yield last if last == sse.DONE or last.endswith(b"}\n\n") else b""

    def reply(self, kind: Kind, body: Json) -> Json:
        request, route = self._prepare(kind, without(body, "stream", "stream_options"))
        reply, may_differ = self.transport.post(route.path, request), self.profile.may_differ or any(route.mends)
        return ReplyReader(self._signatures, route.mends).whole(reply) if may_differ else reply

    def send(
        self, kind: Kind, body: Json, uploads: Sequence[Upload], on_media_type: Callable[[str], None]
    ) -> Generator[bytes, None, None]:
        most = self._found.most_inputs if self._found else None
        if kind == "embedding":
            request, (path, *_) = self._prepare(kind, without(body, "stream", "stream_options"))
            if not most:
                return self.transport.stream(path, request, most_bytes=MAX_RELAYED_BYTES)
            return embed_in_slices(lambda part: self.transport.post(path, part), request, min(most, INPUTS_PER_SLICE))
        if kind == "rerank":
            (path, field), texts = self.profile.rerank, document_texts(body)
            request, _ = self._prepare(kind, without(body, "documents", "rank_fields", "top_n", "return_documents"))
            if not most or len(texts) <= most:
                return self.transport.stream(path, request | {field: texts})
            return rank_in_slices(
                lambda part: self.transport.read(path, request | {field: part}, method="POST"), texts, most
            )
        self.profile.guard(self.transport, body, 0)
        path = ENDPOINTS[kind].path
        sent = encode_form(self.transport.names.outgoing(body), uploads) if uploads else body
        return self.transport.stream(path, sent, reuse=self.profile.keeps_connections, on_media_type=on_media_type)

    def can_stream(self, body: Json) -> bool:
        refused = self._engine_of(body["model"]).profile.refused_in_a_stream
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
        if self.profile.tokenize is None:
            return None
        self.profile.guard(self.transport, request := prompt_of(kind, body), 0)
        tokens = self.profile.tokenize(self.transport, request)
        return None if tokens is None else {"count": len(tokens), "tokens": tokens}


def _mends_for(profile: profiles.Profile, kind: Kind, request: Json) -> Mends:
    if kind == "completion":
        return Mends(logprobs=profile.has_chat_logprobs and request.get("logprobs") is not None)
    is_repeated = profile.repeats_prefill and request.get("continue_final_message")
    return Mends(text_of(dig(request, "messages", -1, "content")) if is_repeated else "")


def _read_with(route: Route, reader: ReplyReader, sent: Generator[bytes, None, None]) -> Generator[bytes, None, None]:
    def read(data: bytes) -> bytes:
        event = jsonio.object_or_none(data)
        return sse.event(route.read(event)) if route.read and event and "error" not in event else b"data: %b\n\n" % data

    with contextlib.closing(sent):
        for events in sent:
            yield reader.events(b"".join(map(read, sse.split(events))) if route.read else events)
