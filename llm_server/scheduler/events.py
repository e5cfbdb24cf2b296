"""What the scheduler is told, and what it asks for. Times are seconds on its caller's clock."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from llm_server.protocol.usage import Usage
from llm_server.scheduler.backends import BackendState
from llm_server.scheduler.jobs import Job, Reason, Waits
from llm_server.scheduler.limits import Limit
from llm_server.scheduler.overlaps import Overlap
from llm_server.settings.model import Settings


class Configured(NamedTuple):
    settings: Settings
    uncertain_until: float = 0  # Redis may have lost its data, so an engine that no daemon describes may be running


class Submitted(NamedTuple):
    job: Job
    front: str
    bytes: int
    used: Mapping[str, float]  # by counter, for its quotas


class Recovered(NamedTuple):
    """A job that a new leader has found in Redis. They come in the order of their arrival."""

    submitted: Submitted
    at: float
    backend: str = ""  # these three are set if it runs
    daemon: str = ""
    started: float = 0
    is_cancelled: bool = False  # its request may have been settled already


class Charged(NamedTuple):
    """What running jobs have used so far. A total, unlike an increment, is safe to apply twice."""

    totals: Mapping[str, Usage]


class PausabilityChanged(NamedTuple):
    """Whether running jobs could give up their slots just now. Their daemon has the last word on that."""

    can_pause: Mapping[str, bool]


class Refused(NamedTuple):
    """Redis did not let a job start, because its backend had changed. That news came first."""

    job: str


class Ended(NamedTuple):
    """A job has left Redis, whether it ran or waited."""

    job: str
    usage: Usage | None = None  # None if it is unknown, or the engine never began on it
    first_token_seconds: float | None = None
    calls_tool: bool = False


class Settled(NamedTuple):
    """A request has ended, and what it used has been counted."""

    request: str
    used: Mapping[str, float]


class BackendChanged(NamedTuple):
    state: BackendState


class ProcessLeft(NamedTuple):
    process: str
    last_heard: float = 0


ResidentState = Literal["stopped", "loading", "ready", "stopping"]


class Resident(NamedTuple):
    """An engine that shares devices, or a model inside an engine that swaps them, as its daemon describes it."""

    name: str
    backend: str
    models: Sequence[str]  # whose jobs need it
    devices: Sequence[str]
    state: ResidentState
    since: float
    load_seconds: float  # what its load took, or what its next is expected to take
    room: int = 1  # how many that share a device may be loaded together
    is_ordered: bool = False  # the admin wants it loaded
    may_load: bool = True  # False after a failed load, for a while, and once its daemon no longer serves it
    must_go: bool = False  # whether or not another wants its place
    may_pause: bool = True  # its replies, if they outlast its time
    is_stuck: bool = False  # it cannot be unloaded
    stop_seconds: float = 0  # for how long its process could outlast its daemon; 0 if it has none

    @property
    def is_engine(self) -> bool:
        return self.name == self.backend


class ResidentsChanged(NamedTuple):
    daemon: str
    machine: str  # daemons with the same one see the same lock files
    residents: Sequence[Resident]
    obeyed: int  # the number of the last order that it has acted on
    ordered: int  # and of the last that it was sent


Event = (
    Configured
    | Submitted
    | Recovered
    | Charged
    | PausabilityChanged
    | Refused
    | Ended
    | Settled
    | BackendChanged
    | ProcessLeft
    | ResidentsChanged
)


class Start(NamedTuple):
    job: str
    backend: str
    daemon: str
    waits: Waits
    overlap: Overlap = Overlap()


class Pause(NamedTuple):
    job: str
    is_for_unload: bool = False  # it then happens however much time the backend has lost to pauses


class Shed(NamedTuple):
    """Refuses a waiting job."""

    job: str
    limit: Limit  # that it has met, which may be newer than its own
    waits: Waits


Verb = Literal["load", "unload", "refuse"]


class Order(NamedTuple):
    """Has a daemon load or unload a resident, or refuse its requests because another cannot be unloaded."""

    daemon: str
    number: int
    verb: Verb
    resident: str
    running: Sequence[str] = ()  # the engines that some daemon has a process for


Action = Start | Pause | Shed | Order


class Place(NamedTuple):
    """Where a waiting job stands."""

    position: int  # from 1
    reason: Reason
    waits: Waits
    seconds: float | None = None  # that it is expected to wait for room in a cache
    pool: str = ""  # each has a line of its own


class ShownSession(NamedTuple):
    account: str
    user: str
    tokens: int
    state: Literal["running", "held", "idle"]
    seconds: float  # since it came into the cache


class CacheView(NamedTuple):
    """What an engine's cache holds, by the scheduler's ledger."""

    tokens: int
    reach: int  # what it is taken to keep, with offloading and by its hits
    hit_rate: float | None  # lately, by the engine's counters
    reread_seconds: float  # under this leader
    sessions: Sequence[ShownSession]


class Estimate(NamedTuple):
    """What a new request for a model would meet, from someone with nothing running and no priority."""

    ahead: int  # the waiting requests that do not rank below it
    would_pause: bool  # it would be given the slot of a running reply
