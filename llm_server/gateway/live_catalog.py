"""Keeps a front's catalog up to date, and answers the questions that depend on how it has changed."""

import time
from collections.abc import Sequence
from typing import Protocol

from gevent.event import Event

from llm_server.accounts.caller import Caller
from llm_server.gateway.catalog import Catalog, open_to, unknown_model
from llm_server.gateway.refusals import (
    ENGINE_UNHEARD,
    KEY_AVOIDS_WORKERS,
    KEY_STAYS_HOME,
    NO_WORKER,
    OTHER_VECTORS,
    WORKERS_AWAY,
    load_failed,
    no_backend,
    queue_unavailable,
)
from llm_server.protocol.errors import ApiError
from llm_server.queue.cluster import Snapshot
from llm_server.queue.connection import QueueUnavailable
from llm_server.scheduler.cluster import Offer, Requirements
from llm_server.settings.model import JoinToken, Settings

REFRESH_SECONDS = 1
SECONDS_BEFORE_FALLING_BACK = 1
SECONDS_TO_DIAL_AGAIN = 10


class ClusterSource(Protocol):
    joined_at: float  # when this process last joined the queue, on the monotonic clock

    def snapshot(self) -> Snapshot: ...
    def wait_until_connected(self, seconds: float) -> bool: ...


class LiveCatalog:
    """`current` is replaced whole."""

    def __init__(self, source: ClusterSource) -> None:
        self.current = Catalog(Snapshot())
        self.has_read = False
        self._source = source
        self._refreshed = Event()
        self._last_offered: dict[Offer, float] = {}  # when the catalog last had it
        self._withheld_since: dict[str, float] = {}  # for models whose backends are up, but take no jobs for them
        self._unheard_since: dict[str, float] = {}  # by backend

    def refresh(self, settings: Settings, tokens: Sequence[JoinToken] = ()) -> None:
        """Reads the cluster. Raises QueueUnavailable."""
        catalog = self.current = Catalog(self._source.snapshot(), settings.cluster, tokens)
        now, self.has_read = time.monotonic(), True
        outage = settings.timeouts.outage
        self._last_offered = {offer: seen for offer, seen in self._last_offered.items() if now - seen < outage}
        self._last_offered |= dict.fromkeys(catalog.offers(), now)
        self._withheld_since = {
            model: self._withheld_since.get(model, now)
            for model in catalog.models
            if any(b.available for b in catalog.listing(model))
            and not any(b.serves(model) for b in catalog.listing(model))
        }
        self._unheard_since = {engine: self._unheard_since.get(engine, now) for engine in catalog.unheard}
        self._refreshed.set()

    def wait_for_refresh(self, seconds: float) -> None:
        self._refreshed.clear()
        self._refreshed.wait(seconds)

    def find_model(self, name: str | None, caller: Caller, settings: Settings, may_substitute: bool = True) -> str:
        """The model that a caller gets for a name. Raises ApiError.

        While a backend has only just gone missing, an unknown name may be one of its models, so this waits. A
        model that no backend lists is answered by its fallback, if it has one.
        """
        while True:
            model = self.current.resolve(name, caller, settings)
            if model is not None and not self.current.is_guess(name, model, settings):
                break
            if not self._source.wait_until_connected(0):
                raise queue_unavailable(QueueUnavailable())
            if may_substitute and not model and (substitute := self._fallback_for_unlisted(name, caller, settings)):
                return substitute
            if not (self._expects_more_models(settings) or self._expects_a_worker(name, settings)):
                if model:
                    raise no_backend(None, settings, ENGINE_UNHEARD)
                raise self._refusal_of_unlisted(name, caller, settings)
            self.wait_for_refresh(REFRESH_SECONDS)
        if not self.current.allows(caller, name, model, settings):
            fix = "Ask the admin for access" if caller.key else "It needs an API key"
            raise ApiError(403, f"You may not use the model {model!r}. {fix}.", "model_not_allowed", param="model")
        return model

    def _refusal_of_unlisted(self, name: str | None, caller: Caller, settings: Settings) -> ApiError:
        catalog, target = self.current, self.current.target_of(name, settings)
        shown = target if catalog.allows(caller, name, target, settings) else ""
        if not catalog.models:
            return no_backend(None, settings)
        if shown and shown not in catalog.configured and catalog.may_join(shown):
            return no_backend(shown, settings, NO_WORKER)
        if shown in catalog.configured or (not target and any(catalog.unheard.values())):
            return no_backend(shown, settings)
        return unknown_model(name, catalog.names_for(caller, settings), shown)

    def wait_for_every_engine(self, settings: Settings) -> bool:
        """Returns whether all of the admin's engines have been heard from, which they get an outage's time for."""
        while self.current.unheard and self._expects_more_models(settings):
            self.wait_for_refresh(REFRESH_SECONDS)
        return not self.current.unheard

    def _fallback_for_unlisted(self, name: str | None, caller: Caller, settings: Settings) -> str | None:
        wanted = open_to(caller, self.current.target_of(name, settings))
        if wanted.model not in settings.fallbacks or not self.current.allows(caller, name, wanted.model, settings):
            return None
        return self.current.fallback(wanted, caller, settings) if self.has_been_down(wanted, settings) else None

    def has_been_down(self, requirements: Requirements, settings: Settings) -> bool:
        """Whether it is time for a fallback. Backends look down for an instant while a daemon or Redis restarts."""
        patience = min(SECONDS_BEFORE_FALLING_BACK, settings.timeouts.outage)
        is_down = not self.current.can_serve_request(requirements)
        if is_down and self.current.failed_load(requirements):
            return True
        return is_down and self._outage_seconds(requirements, time.monotonic()) >= patience

    def _expects_more_models(self, settings: Settings) -> bool:
        backends = self.current.backends
        since = [
            backend.down_since
            for backend in backends.values()
            if not (backend.contexts or backend.up or backend.joined)
        ]
        # A Redis that has just come back may hold no record of a backend, or an old one.
        if since or any(backend.id not in backends for backend in settings.cluster):
            since.append(self._source.joined_at)
        since += self._unheard_since.values()
        return any(time.monotonic() - moment < settings.timeouts.outage for moment in since)

    def _expects_a_worker(self, name: str | None, settings: Settings) -> bool:
        """After a restart of the proxy, workers need a moment to dial again."""
        is_early = time.monotonic() - self._source.joined_at < min(settings.timeouts.outage, SECONDS_TO_DIAL_AGAIN)
        target = self.current.target_of(name, settings)
        return is_early and (self.current.may_join(target) if target else self.current.has_join_tokens)

    def outage_refusal(self, requirements: Requirements, settings: Settings, now: float) -> ApiError | None:
        """Why a request should wait no longer for a backend. It says so if one that is up has been passed over."""
        catalog, model = self.current, requirements.model
        if catalog.can_serve_request(requirements):
            return None
        if load := catalog.failed_load(requirements):
            return load_failed(model, load)
        if self._outage_seconds(requirements, now) < settings.timeouts.outage:
            return None
        others = [b for b in catalog.listing(model) if b.serves(model) and (b.hosted or b.overflow is not None)]
        if not requirements.may_use_hosted and any(backend.hosted for backend in others):
            return no_backend(model, settings, KEY_STAYS_HOME)
        joined = [backend for backend in catalog.listing(model) if backend.joined]
        if not requirements.may_use_joined and any(backend.serves(model) for backend in joined):
            return no_backend(model, settings, KEY_AVOIDS_WORKERS)
        if joined and all(backend.is_away for backend in catalog.listing(model)):
            return no_backend(model, settings, WORKERS_AWAY)
        if others and catalog.awaited(requirements):
            return no_backend(model, settings, ENGINE_UNHEARD)
        if others and catalog.risks_other_vectors(requirements):
            return no_backend(model, settings, OTHER_VECTORS)
        return no_backend(model, settings)

    def _outage_seconds(self, requirements: Requirements, now: float) -> float:
        """How long no backend that would do has been available, as far as this front has seen."""
        narrowed = self.current.narrowed(requirements)
        offered = (seen for offer, seen in self._last_offered.items() if offer.meets(narrowed))
        since = max((each.down_since for each in self.current.fitting(requirements)), default=max(offered, default=0))
        since = max([since, *(self._unheard_since[engine] for engine in self.current.awaited(requirements))])
        return now - max(since, self._withheld_since.get(requirements.model, 0), self._source.joined_at)
