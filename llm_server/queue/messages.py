"""Everything that fronts, the Lua scripts and daemons say to each other.

A message is a pair of fields in a process's inbox: a header (`kind job sequence`) and data. The scripts get the kinds
as the table `M`. docs/architecture.md says who sends each, and when.
"""

import io
from collections.abc import Sequence
from enum import Enum
from typing import Literal, NamedTuple, Self

from llm_server.protocol import jsonio
from llm_server.protocol.endpoints import ModelKind
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind, Upload
from llm_server.protocol.trace_context import TraceHeaders
from llm_server.protocol.usage import Usage
from llm_server.scheduler.backends import Cache, CacheCounts, LoadState


class MessageKind(bytes, Enum):
    """What a message means. The comments name its data."""

    # To a daemon
    RUN = b"run"  # Assignment
    CANCEL = b"cancel"
    PAUSE = b"pause"  # 1 if its engine is to be unloaded
    COUNT = b"count"  # Assignment
    ORDER = b"order"  # the scheduler's Order
    ADMIN_ORDER = b"admin_order"  # AdminOrder
    TAKEN = b"taken"  # the id of a joined backend, whose worker has dialled another front
    ELECTED = b"elected"  # the token
    DEPOSED = b"deposed"
    # To the leader. `leader.py` makes an event of each but the questions
    SUBMITTED = b"submitted"
    ENDED = b"ended"
    CHARGED = b"charged"
    PAUSABILITY = b"pausability"
    REFUSED = b"refused"
    SETTLED = b"settled"
    BACKEND = b"backend"
    RESIDENTS = b"residents"
    LEFT = b"left"
    ASK = b"ask"  # jobs, with spaces between them
    ASK_CACHES = b"ask_caches"
    # From the scheduler to a front
    STARTED = b"started"  # the backend's id, a space and the job's waits, and on a second line any Overlap
    SHED = b"shed"  # its waits, and on a second line the Limit
    # From a daemon to a front, numbered from 1 for each job
    DATA = b"data"  # whole OpenAI events
    PART = b"part"  # any other reply's next bytes, cut anywhere
    MEDIA_TYPE = b"media_type"  # of the parts that follow, unless it is JSON
    PARTIAL_USAGE = b"partial_usage"  # End, without a reply: the engine's count of the events so far
    END = b"end"  # End
    ERROR = b"error"  # Failure
    LOST = b"lost"
    LARGE = b"large"  # Blob
    # To any process
    RECONCILE = b"reconcile"  # some of the jobs that Redis counts as this process's, with spaces between them
    CLUSTER = b"cluster"
    # A front puts these into its own mailboxes
    KEEP_ALIVE = b"keep_alive"
    GAP = b"gap"
    ABORT = b"abort"


Piece = tuple[MessageKind, bytes]

# Why an attempt failed, which decides whether there is another.
#   refused: the backend did not start on it      broken: it started, then died or hung
#   lost: a daemon or Redis failed                final: an answer that another try would not change
#   paused: it gave up its slot, which is no failure
#   moved: it never began, since its backend was removed or a fallback takes its model's place
#   in_doubt: it is unclear whether its first tokens repeat what the client has
#   declined: a front's word for a failure that says nothing about the other backends
Cause = Literal["refused", "broken", "lost", "paused", "moved", "in_doubt", "declined", "final"]

REASONING_NOT_RESUMED = "reasoning_not_resumed"  # the code of a Failure: this backend knows no way to do that


def header(kind: MessageKind, job: bytes, sequence: int = 0) -> bytes:
    return b"%b %b %d" % (kind, job, sequence)


def lua_table(names: set[str]) -> str:
    entries = (f"{name} = '{MessageKind[name.upper()].decode()}'" for name in sorted(names))
    return f"local M = {{{', '.join(entries)}}}"


def _as_json(fields: Json) -> bytes:
    """Leaves out what is None, since Lua reads JSON's null as true."""
    return jsonio.dumps({name: value for name, value in fields.items() if value is not None})


class Window(NamedTuple):
    """A limit that Redis counts, as one request meets it."""

    counter: str
    amount: float
    least_used: int  # as far as this front knows
    milliseconds: int  # for which it lasts, if it begins now
    adds: int  # at once. A quota's tokens are added when the request is settled
    drains: float = 0  # in a minute, for a token rate, which has no fixed window


class Verdict(NamedTuple):
    """Redis's answer about some windows."""

    used_up: int | None = None  # the index of the first that the request is over
    used: Sequence[int] = ()  # of each, this request included
    seconds_left: Sequence[float] = ()

    @classmethod
    def decode(cls, reply: list[int]) -> Self:
        return cls(reply[0] - 1 if reply[0] else None, reply[1::2], [ms / 1000 for ms in reply[2::2]])


class Payload(NamedTuple):
    """What a daemon needs for one attempt: a small header, and a body that the queue never reads."""

    kind: Kind
    body: bytes
    uploads: tuple[Upload, ...] = ()
    stream: bool = False
    reply_id: str = ""
    shown_model: str = ""  # the name that the client used
    sequences: int = 1
    max_tokens: int | None = None
    prompt_tokens: int = 0  # an estimate
    pausable: bool = False  # it may be paused and continued
    resumed: bool = False  # it has been paused, so its prompt is paid for
    is_batch: bool = False
    unseen: bool = False  # its client gets nothing until it is whole, so it could start over
    fewest_tokens: int = 0  # of each prompt; 0 if it fits every backend
    chosen: Sequence[str] = ()  # the fields that the proxy, not the client, put into the body
    cache_salt: str = ""  # keeps a person's prefix cache apart
    resumes_reasoning: bool = False  # the last message is this reply so far, and has reasoning
    traced: TraceHeaders | None = None

    def encode(self) -> bytes:
        head = jsonio.dumps([self.kind, [(*upload[:-1], len(upload.data)) for upload in self.uploads], *self[3:]])
        return b"".join([head, b"\n", *[upload.data for upload in self.uploads], self.body])

    @classmethod
    def decode(cls, data: bytes) -> Self:
        stream = io.BytesIO(data)
        kind, described, *others = jsonio.loads(stream.readline())
        uploads = [Upload._make([*names, stream.read(size)]) for *names, size in described]
        return cls(kind, stream.read(), tuple(uploads), *others)


class Assignment(NamedTuple):
    """Work for a daemon. commit.lua writes the same form."""

    backend: str
    front: bytes
    payload: bytes  # an encoded Payload; empty if it is stored as a blob under the job's id

    def encode(self) -> bytes:
        return b"%b %b %b" % (self.backend.encode(), self.front, self.payload)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        backend, front, payload = data.split(b" ", 2)
        return cls(backend.decode(), front, payload)


class End(NamedTuple):
    """A job has ended whole."""

    usage: Usage
    reply: bytes  # JSON: the whole reply or the end of its parts, a stream's usage chunk or a token count. May be empty
    calls_tool: bool = False

    def encode(self) -> bytes:
        return b"%d %d %d %d %d %d %d %b" % (*self.usage, self.calls_tool, self.reply)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        prompt, generated, cached, estimated, reasoning, hidden, calls_tool, reply = data.split(b" ", 7)
        usage = Usage(int(prompt), int(generated), int(cached), estimated == b"1", int(reasoning), int(hidden))
        return cls(usage, reply, calls_tool == b"1")


class Failure(NamedTuple):
    """A job has ended in an error."""

    error: ApiError
    cause: Cause = "final"

    def encode(self) -> bytes:
        error = self.error
        fields = {name: getattr(error, name) for name in ("status", "message", "code", "param", "original")}
        return jsonio.dumps({"cause": self.cause, "error": fields})

    @classmethod
    def decode(cls, data: bytes) -> Self:
        fields = jsonio.loads(data)
        return cls(ApiError(**fields["error"]), fields["cause"])


class Blob(NamedTuple):
    """Stands in for a piece that is too large for an inbox, and is stored under a key of its own."""

    kind: MessageKind
    name: str
    size: int

    def encode(self) -> bytes:
        return b"%b %b %d" % (self.kind, self.name.encode(), self.size)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        kind, name, size = data.split()
        return cls(MessageKind(kind), name.decode(), int(size))


class BackendFacts(NamedTuple):
    """What the scripts keep of a report. What is None stays as it was."""

    up: bool
    hosted: bool
    slots: int | None = None
    continues: str | None = None  # kinds of request, with spaces between them
    unreached: bool = False  # it fails its owner's checks, so a daemon whose checks it passes may take it


class Listing(NamedTuple):
    """What a backend offers. `BackendState` explains the fields of this and of the notes."""

    contexts: dict[str, int]
    reserved: int
    suspended: list[str]
    unloaded: list[str]
    devices: Sequence[str]
    overflow: float | None


class BackendNotes(NamedTuple):
    url: str
    name: str
    engine: str
    slots_guessed: bool
    keeps_jobs: bool
    kinds: dict[str, ModelKind]
    lacks: dict[str, list[str]]
    loads: Sequence[LoadState]
    last_error: str | None
    last_error_at: float | None = None
    seconds_per_request: float | None = None
    tokens_per_second: float | None = None
    cache: Cache | None = None
    cache_counts: CacheCounts | None = None
    holder: str = ""


class BackendReport(NamedTuple):
    facts: BackendFacts
    listing: Listing | None  # None from an owner that has never reached the backend
    notes: BackendNotes

    def encode(self) -> list[bytes]:
        return [_as_json(part._asdict()) if part else b"" for part in self]


AdminAction = Literal["load", "unload"]


class AdminOrder(NamedTuple):
    """The admin wants an engine, or one model of it, loaded or unloaded."""

    backend: str
    action: AdminAction
    model: str | None

    def encode(self) -> bytes:
        return jsonio.dumps(self)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return cls(*jsonio.loads(data))


class Cancellation(NamedTuple):
    """News for every front: end the requests whose `request`, `client`, `user` and `tag` equal those in `match`."""

    match: dict[str, str]
    message: str
    by_caller: bool = False

    def encode(self) -> bytes:
        return _as_json(self._asdict())

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return cls(**jsonio.loads(data))
