"""The requests that one front process holds, and what is done for all of them at once."""

import time
from collections.abc import Iterator

from llm_server.gateway.inference import Inference
from llm_server.gateway.refusals import StoppedByAdmin, StoppedByCaller
from llm_server.protocol.errors import ApiError
from llm_server.queue.cluster import MOST_PLACES
from llm_server.queue.front_client import JobQueue
from llm_server.queue.messages import Cancellation

TICK_SECONDS = 0.25
REQUESTS_PER_TICK = 4000  # beyond this, ticks are spaced further apart


class OpenRequests:
    def __init__(self) -> None:
        self._by_id: dict[str, Inference] = {}
        self._next_to_place = 0

    def __iter__(self) -> Iterator[Inference]:
        """Oldest first. Requests may open and close meanwhile."""
        return iter(list(self._by_id.values()))

    def add(self, inference: Inference) -> None:
        self._by_id[inference.id] = inference

    def remove(self, request_id: str) -> None:
        self._by_id.pop(request_id, None)

    def matching(self, match: dict[str, str]) -> list[Inference]:
        """Those whose `request`, `client`, `person` and `tag` equal the values that are given."""

        def names_of(inference: Inference) -> dict[str, str]:
            caller = inference.prepared.caller
            return {
                "request": inference.id,
                "client": caller.id,
                "person": caller.principal.person,
                "tag": inference.tag,
            }

        return [inference for inference in self if match.items() <= names_of(inference).items()]

    def cancel(self, cancellation: Cancellation, announced: float) -> None:
        """Ends what a cancellation names. News can come late, so a client's later requests are spared."""
        by_others = StoppedByAdmin if "request" in cancellation.match else ApiError  # or with its whole task
        error_class = StoppedByCaller if cancellation.by_caller else by_others
        for inference in self.matching(cancellation.match):
            if inference.timeline.arrived <= announced or "request" in cancellation.match:
                inference.abort(error_class(409, cancellation.message, "cancelled"))

    def tick(self) -> None:
        now = time.monotonic()
        for inference in self:
            inference.tick(now)

    def seconds_between_ticks(self) -> float:
        return TICK_SECONDS * (1 + len(self._by_id) // REQUESTS_PER_TICK)

    def refresh_places(self, queue: JobQueue) -> None:
        """Asks where the waiting requests stand. In a deep queue, each pass asks for the next few."""
        waiting = [inference.attempt for inference in self if inference.attempt and inference.status == "waiting"]
        start = self._next_to_place if self._next_to_place < len(waiting) else 0
        self._next_to_place = start + MOST_PLACES
        asked = waiting[start : self._next_to_place]
        places = queue.places([attempt.id for attempt in asked]) or {}
        for attempt in asked:
            if place := places.get(attempt.id):
                attempt.note_place(place)
