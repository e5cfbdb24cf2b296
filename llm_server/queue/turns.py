"""The calls by which daemons learn what is wanted, and agree on which engine has a device."""

from collections.abc import Iterable
from typing import Literal, NamedTuple
from urllib.parse import unquote

from llm_server.protocol import jsonio
from llm_server.queue import redis_keys
from llm_server.queue.link import Link
from llm_server.queue.messages import MessageKind, Order

# One that is yielding takes no more jobs, and still has some running.
State = Literal["stopped", "loading", "ready", "yielding", "stopping"]


class Contender(NamedTuple):
    """An engine or a model that takes turns. Its times are in seconds."""

    name: str
    devices: tuple[str, ...]
    state: State
    seconds: float = 0  # in this state
    load_seconds: float = 0  # what its turn's load took, or what its next is expected to take
    waited: float | None = None  # since jobs began to wait for it, or since its last turn; None if none wants it
    priority: int = 0  # the highest among those
    quiet: tuple[tuple[int, float], ...] = ()  # for each priority, the time since it last had such work
    must_go: bool = False  # whether or not another wants its place
    is_stuck: bool = False  # it cannot be unloaded


class Resident(NamedTuple):
    """An engine as its daemon describes it to the others."""

    contender: Contender
    stop_seconds: float  # for how long its process could outlast its daemon; 0 if it has none

    def encode(self) -> bytes:
        return jsonio.dumps(self.contender._asdict() | {"stop_ms": int(self.stop_seconds * 1000)})


class Waiting(NamedTuple):
    """Waiting jobs that the same backends can take."""

    model: str
    priority: int
    jobs: int
    backends: frozenset[str]  # those that are available and would do, loaded or not


def share(link: Link, machine: str, own: Iterable[Resident]) -> dict[str, Resident]:
    """Describes this daemon's engines, and returns those of the others."""
    others = {}
    for is_alive, stored in link.call("share_residents", link.process, machine, *(each.encode() for each in own)):
        fields = jsonio.loads(stored)
        fields |= {"devices": tuple(fields["devices"]), "quiet": tuple(map(tuple, fields["quiet"]))}
        contender = Contender._make(fields[name] for name in Contender._fields)
        if not is_alive:  # its reaper is at work
            contender = Contender(contender.name, contender.devices, "stopping")
        others[contender.name] = Resident(contender, fields["stop_ms"] / 1000)
    return others


def take_devices(link: Link, machine: str, loading: Resident) -> bool:
    return bool(link.call("take_devices", link.process, machine, loading.encode()))


def demand(link: Link, models: Iterable[str]) -> list[Waiting]:
    return [
        Waiting(unquote(model), priority, jobs, frozenset(backend.decode() for backend in backends))
        for model, priority, jobs, backends in link.call("demand", *map(redis_keys.safe, models))
    ]


def send_order(link: Link, order: Order) -> bool:
    """Passes the admin's order to the backend's daemon. Returns whether it has one."""
    return bool(link.call("send_control", order.backend, MessageKind.ORDER.value, "-", order.encode()))
