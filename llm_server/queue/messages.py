"""Everything that fronts, the Lua scripts and daemons say to each other.

A message is a pair of fields in a process's inbox: a header (`kind job sequence`) and data. The scripts get the kinds
as the table `M`. docs/architecture.md says who sends each, and when.
"""

import io
from collections.abc import Sequence
from enum import Enum
from typing import Any, Literal, NamedTuple, Self

from llm_server.protocol import jsonio
from llm_server.protocol.endpoints import ModelKind
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind, Upload
from llm_server.protocol.usage import Usage


class MessageKind(bytes, Enum):
    """What a message means. The comments name its data."""

    # To a daemon
    RUN = b"run"  # Assignment
    CANCEL = b"cancel"
    PAUSE = b"pause"
    COUNT = b"count"  # Assignment
    ORDER = b"order"  # Order
    # From the scripts to a front
    STARTED = b"started"  # the backend's id
    HELD = b"held"  # how many ms the job should wait for its warm backend
    SHED = b"shed"  # the name of the limit
    # From a daemon to a front, numbered from 1 for each job
    DATA = b"data"  # whole OpenAI events
    PART = b"part"  # any other reply's next bytes, cut anywhere
    MEDIA_TYPE = b"media_type"  # of the parts that follow, unless it is JSON
    TALLY = b"tally"  # End, without a reply: the engine's count of the events so far
    END = b"end"  # End
    ERROR = b"error"  # Failure
    LOST = b"lost"
    LARGE = b"large"  # Blob
    # To any process
    ROLL_CALL = b"roll_call"  # some of the jobs that Redis counts as this process's, with spaces between them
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
#   handed_back: it never began, since it was prefetched in vain or its backend was removed
Cause = Literal["refused", "broken", "lost", "paused", "handed_back", "final"]

REASONING_NOT_RESUMED = "reasoning_not_resumed"  # the code of a Failure: this backend knows no way to do that


def header(kind: MessageKind, job: bytes, sequence: int = 0) -> bytes:
    return b"%b %b %d" % (kind, job, sequence)


def lua_table(names: set[str]) -> str:
    entries = (f"{name} = '{MessageKind[name.upper()].decode()}'" for name in sorted(names))
    return f"local M = {{{', '.join(entries)}}}"


def _as_json(fields: Json) -> bytes:
    """Leaves out what is None, since Lua reads JSON's null as true."""
    return jsonio.dumps({name: value for name, value in fields.items() if value is not None})


class Job(NamedTuple):
    """What the scheduler knows of one attempt. Names are spelled by `redis_keys.safe`."""

    id: str  # request.attempt
    client: str
    user: str
    model: str
    priority: int
    context: int  # the least that a backend must have; 0 for any
    avoid: str  # a backend
    continues: str  # the kind of partial reply that the backend must be able to continue
    prompt_cost: int
    person: str | None = None  # who may see it wait
    hashes: list[str] | None = None  # of the prompt's prefixes, shortest first
    system: bool | None = None
    share: str | None = None  # whose fair share it uses. Default: the client's
    background: bool | None = None  # it ranks below every priority
    overflow: float | None = None  # the largest `overflow` of a backend that may take it
    hosted: bool | None = None  # a hosted backend may take it
    rank: int | None = None  # within its priority: 1 for a retry, 2 if its client is in the middle of a reply
    resumed: str | None = None  # the backend on which it was paused
    pausable: str | None = None  # the kind of reply that its backend must continue for that, or "afresh" for any

    def encode(self, front: str, size: int, has_blob: bool) -> bytes:
        return _as_json({**self._asdict(), "front": front, "bytes": size, "has_blob": has_blob or None})


class Limits(NamedTuple):
    """The terms on which a job is admitted and scheduled. None lifts a limit."""

    weight: float  # of the job's share
    running: int | None
    prefix_sizes: list[int] | None = None  # in bytes, one for each of the job's hashes
    opening_bytes: int | None = None  # of the prompt's tools and system messages
    warm_wait_ms: int | None = None
    user_running: int | None = None
    user_per_minute: int | None = None
    user_requests: int | None = None
    per_minute: int | None = None
    client_requests: int | None = None
    client_bytes: float | None = None
    queue_requests: int | None = None
    queue_bytes: float | None = None

    def encode(self) -> bytes:
        return _as_json(self._asdict())


class Verdict(NamedTuple):
    """Redis's answer to a submission."""

    outcome: str  # "accepted", or the name of the limit that was reached
    requests_left: int
    window_seconds: float
    backend: str  # empty while the job waits

    @property
    def is_accepted(self) -> bool:
        return self.outcome == "accepted"

    @classmethod
    def decode(cls, reply: list[Any]) -> Self:
        return cls(reply[0].decode(), reply[1], reply[2] / 1000, reply[3].decode())


class Payload(NamedTuple):
    """What a daemon needs for one attempt: a small header, and a body that the queue never reads."""

    kind: Kind
    body: bytes
    stream: bool = False
    reply_id: str = ""
    shown_model: str = ""  # the name that the client used
    sequences: int = 1
    max_tokens: int | None = None
    prompt_tokens: int = 0  # an estimate
    uploads: tuple[Upload, ...] = ()
    pausable: bool = False  # it may be paused and continued
    resumed: bool = False  # it has been paused, so its prompt is paid for
    background: bool = False
    unseen: bool = False  # its client gets nothing until it is whole, so it could start over
    fewest_tokens: int = 0  # of each prompt; 0 if it fits every backend
    chosen: Sequence[str] = ()  # the fields that the proxy, not the client, put into the body
    cache_salt: str = ""  # keeps a person's prefix cache apart
    resumes_reasoning: bool = False  # the last message is this reply so far, and has reasoning
    model: str = ""
    priority: int = 0

    def encode(self) -> bytes:
        fields = self._asdict()
        del fields["body"]
        fields["uploads"] = [(*upload[:-1], len(upload.data)) for upload in self.uploads]
        return b"".join([jsonio.dumps(fields), b"\n", *(upload.data for upload in self.uploads), self.body])

    @classmethod
    def decode(cls, data: bytes) -> Self:
        stream = io.BytesIO(data)
        fields = jsonio.loads(stream.readline())
        fields["uploads"] = tuple(Upload._make([*names, stream.read(size)]) for *names, size in fields["uploads"])
        return cls(body=stream.read(), **fields)


class Assignment(NamedTuple):
    """Work for a daemon. `dispatch` in match.lua writes the same form."""

    backend: str
    front: bytes
    payload: bytes  # an encoded Payload; empty if it is stored as a blob under the job's id
    behind: bytes = b""  # the job whose slot it is to inherit

    def encode(self) -> bytes:
        return b"%b %b %b %b" % (self.backend.encode(), self.front, self.behind, self.payload)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        backend, front, behind, payload = data.split(b" ", 3)
        return cls(backend.decode(), front, payload, behind)


class End(NamedTuple):
    """A job has ended whole."""

    usage: Usage
    reply: bytes  # JSON: the whole reply or the end of its parts, a stream's usage chunk or a token count. May be empty

    def encode(self) -> bytes:
        return b"%d %d %d %d %d %b" % (*self.usage, self.reply)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        prompt, generated, cached, estimated, reasoning, reply = data.split(b" ", 5)
        return cls(Usage(int(prompt), int(generated), int(cached), estimated == b"1", int(reasoning)), reply)


class Failure(NamedTuple):
    """A job has ended in an error."""

    error: ApiError
    cause: Cause = "final"

    def encode(self) -> bytes:
        error = self.error
        fields = {"status": error.status, "message": error.message, "code": error.code, "original": error.original}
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
    """What the scheduler reads of a backend. Without `contexts`, all but `up` and `hosted` stay as they were."""

    up: bool
    slots: int | None = None
    reserved: int | None = None
    contexts: dict[str, int] | None = None  # model -> context length, 0 if unknown
    unloaded: dict[str, bool] | None = None  # the models that it would have to load first
    continues: dict[Kind, bool] | None = None  # the kinds of partial reply that it can continue
    withheld: dict[str, bool] | None = None  # the models that it lists, but takes no jobs for just now
    devices: list[str] | None = None  # backends that share one form a pool
    overflow: float | None = None  # it takes only jobs with at least this `overflow`, and only if no other has room
    hosted: bool | None = None  # it takes only jobs that have `hosted`

    def encode(self) -> bytes:
        return _as_json(self._asdict())


Action = Literal["load", "unload"]
ShownState = Literal["stopped", "loading", "ready", "stopping", "asleep"]


class Order(NamedTuple):
    """The admin wants an engine, or one model of it, loaded or unloaded."""

    backend: str
    action: Action
    model: str | None

    def encode(self) -> bytes:
        return jsonio.dumps(self)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return cls(*jsonio.loads(data))


class TurnNote(NamedTuple):
    """Where an engine that is loaded on demand stands, or one model of an engine that swaps them."""

    model: str | None  # None for the whole engine
    state: ShownState
    ready_in: int = 0  # seconds, for a request that wants it now
    load_seconds: float | None = None
    error: str | None = None  # of its last load, if that failed
    retry_in: int | None = None  # seconds for which it is left alone after that
    last_lines: Sequence[str] = ()


class BackendNotes(NamedTuple):
    """What only people and fronts read of a backend."""

    url: str = ""  # without credentials
    name: str = ""  # as configured, else the URL
    engine: str = ""
    slots_guessed: bool = False
    kinds: dict[str, ModelKind] | None = None
    lacks: dict[str, list[str]] | None = None
    last_error: str | None = None
    last_error_at: float | None = None  # Unix time
    seconds_per_request: float | None = None
    tokens_per_second: float | None = None  # of one request
    turns: Sequence[TurnNote] = ()

    def encode(self) -> bytes:
        return _as_json(self._asdict())

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return cls(**jsonio.loads(data))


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
