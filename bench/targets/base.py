"""What every target provides."""

from dataclasses import dataclass, field

LONG_WAIT_SECONDS = 600
LONG_QUEUE = 16_000


class Unavailable(Exception):
    """A target's program is missing. The message says how to get it."""


@dataclass(frozen=True)
class Plan:
    """What a target is asked to serve, and where."""

    backend_ports: list[int]
    slots: int  # of each backend
    model: str
    ports: list[int]  # one for each replica
    redis_port: int | None  # of a Redis to start for the replicas to share
    settings: dict = field(default_factory=dict)  # for llm-server, in place of those that the rest implies
    batching: object = None  # of engines that batch, and so have no fixed number of slots

    @property
    def backend_urls(self):
        return [f"http://127.0.0.1:{port}" for port in self.backend_ports]

    @property
    def total_slots(self):
        return self.slots * len(self.backend_ports)


class Target:
    name: str
    title: str
    ready_path = "/health"

    def install(self):
        """Get the program if it is missing, and return its name and version."""
        raise NotImplementedError

    async def start(self, plan, processes):
        """Start every replica; return the ports that clients should call."""
        raise NotImplementedError

    def headers(self, caller):
        """How this target is told who calls and at what priority."""
        return {"X-Forwarded-For": caller.address} if caller.address else {"Authorization": f"Bearer {key_of(caller)}"}

    def fields(self, caller):
        """The same, where it goes in the request's body."""
        return {}

    async def end_session(self, port, session):
        """For a target that wants to be told."""


def key_of(caller):
    return f"sk-bench-{caller.name}-0123456789abcdef"
