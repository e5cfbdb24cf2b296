"""A modelled front: it follows each of its requests through as many attempts as that takes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

from llm_server.scheduler import events
from llm_server.scheduler.cluster import Requirements
from llm_server.scheduler.jobs import RESTARTABLE, Job, Waits
from llm_server.scheduler.limits import Meter, quotas_among
from llm_server.simulator.clock import Clock
from llm_server.simulator.process import Process
from llm_server.simulator.scenario import Request
from llm_server.simulator.store import Finished, Message, Store

MAX_PAUSES = 8
MAX_TOKENS = 32_000
BYTES_PER_TOKEN = 4
RECENT_BLOCKS = 12
GEOMETRIC_ENDS = frozenset(int(2 ** (step / 4)) for step in range(48))


@dataclass
class Life:
    """What has become of a request."""

    id: str
    request: Request
    arrived: float
    job: str = ""  # its open attempt
    attempts: int = 0
    pauses: int = 0
    generated: int = 0  # tokens that its client has
    backends: list[str] = field(default_factory=list)  # of each attempt that started
    started: float | None = None  # when it first had a slot
    first_token: float | None = None
    cached: int = 0  # of its prompt, in its first attempt
    waits: Waits = field(default_factory=dict)
    ending: str = ""  # "whole", "refused", "left" or "front died"
    ended: float = 0
    used: dict[Meter, float] = field(default_factory=dict)  # as its front settled it
    then: Callable[[], object] = field(default=lambda: None, compare=False, repr=False)  # what its client does next


def _prefixes(request: Request) -> list[tuple[str, int]]:
    """About as many as a real front hashes."""
    blocks, count, size = request.blocks, len(request.blocks), request.block_tokens
    ends = {request.opening_tokens // size, request.known.blocks, *range(count - RECENT_BLOCKS, count + 1)}
    return [
        (str(blocks[end - 1]), end * size * BYTES_PER_TOKEN)
        for end in sorted(ends | GEOMETRIC_ENDS)
        if 0 < end <= count
    ]


class Front(Process):
    def __init__(self, instance: str, clock: Clock, store: Store, chance: Random) -> None:
        super().__init__(instance, clock, store, chance)
        self.open: dict[str, Life] = {}

    def accept(self, life: Life) -> None:
        self.open[life.id] = life
        request, now = life.request, self._clock.now
        self.later(now + request.delay, self._submit, life)
        if request.leaves_after is not None:
            self._clock.at(now + request.leaves_after, self._leave, life)
        if request.patience is not None:
            self._clock.at(now + request.patience, lambda: None if life.started else self._leave(life))

    def joined(self) -> None:
        for life in self.open.values():
            self._submit(life)

    def disconnected(self) -> None:
        for life in self.open.values():
            life.job = ""

    def kill(self) -> None:
        super().kill()
        for life in list(self.open.values()):
            self._end(life, "front died")

    def _submit(self, life: Life, paused_on: str = "") -> None:
        if life.job or life.ending or not self.name:
            return
        request, life.attempts = life.request, life.attempts + 1
        life.job, client = f"{life.id}.{life.attempts}", request.client
        is_pausable = request.is_pausable and life.pauses < MAX_PAUSES
        job = Job(
            life.job,
            client.principal.in_batch() if request.is_batch else client.principal,
            Requirements(request.model, is_batch=request.is_batch),
            [limit for limit in request.limits if life.attempts == 1 or limit.meter != "waiting"],
            request.priority,
            client.weight,
            prompt_cost=0 if paused_on else request.prompt_tokens,
            estimates=request.metered(request.tokens),
            has_started_before=life.started is not None,
            rank=int(life.started is not None and not paused_on),
            paused_on=paused_on,
            pausable=RESTARTABLE if request.is_batch else "chat" if is_pausable else "",
            prefixes=_prefixes(request),
            opening_bytes=request.opening_tokens * BYTES_PER_TOKEN,
            prompt_tokens=request.prompt_tokens + life.generated,
            most_reply_tokens=MAX_TOKENS,
        )
        self.call(
            self._store.submit, self.name, job, then=lambda is_queued: None if is_queued else self._end(life, "refused")
        )

    def receive(self, message: Message) -> None:
        if not isinstance(message, events.Start | events.Shed | Finished):
            return
        life = self.open.get(message.job.partition(".")[0])
        if life is None or life.job != message.job:
            return
        if not isinstance(message, Finished):
            for reason, seconds in message.waits.items():
                life.waits[reason] = life.waits.get(reason, 0) + seconds
        if isinstance(message, events.Start):
            life.started = life.started or self._clock.now
            life.backends.append(message.backend)
        elif isinstance(message, events.Shed) or message.how == "whole":
            self._end(life, "whole" if isinstance(message, Finished) else "refused")
        else:
            life.job, life.pauses = "", life.pauses + (message.how == "paused")
            self._submit(life, life.backends[-1] if message.how == "paused" else "")

    def _leave(self, life: Life) -> None:
        if self._clock.now < self.frozen_until:
            self._clock.at(self.frozen_until, self._leave, life)
        elif not life.ending:
            self.call(self._store.cancel, self.name, life.job)
            self._end(life, "left")

    def _end(self, life: Life, how: str) -> None:
        if self.open.pop(life.id, None):
            life.ending, life.ended = how, self._clock.now
            life.then()
            if quotas := quotas_among(life.request.limits):
                used = life.request.metered(life.generated)
                life.used = used if life.started else dict.fromkeys(used, 0)
                self.call(self._store.settle, life.id, quotas, life.used)
