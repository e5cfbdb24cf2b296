"""Stored responses, and the logs of those that run in the background. `lua/includes/responses.lua` has the layout."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, Self

from llm_server.protocol import jsonio
from llm_server.protocol.jsonio import Json
from llm_server.queue import redis_keys
from llm_server.queue.link import Link
from llm_server.queue.reader import eval_off_link
from llm_server.queue.scripts import Argument

_SETUP = ("instructions", "tools")  # large, and the same from one response to the next
_LEFT_OUT = (*_SETUP, "output")


class Ref(NamedTuple):
    """Where a response is stored."""

    id: str
    client: str  # spelled by `redis_keys.safe`

    @property
    def task(self) -> str:
        return f"{self.id} {self.client}"

    @classmethod
    def of_task(cls, task: str) -> Self:
        return cls(*task.split())


class Item(NamedTuple):
    data: bytes  # JSON
    id: str = ""  # its own, if it has one


class Room(NamedTuple):
    """In bytes."""

    client_room: float
    total_room: float


class Run(NamedTuple):
    """One entry in a background response's log."""

    chunks: bytes  # from the engine, for a front that has to take over
    events: bytes  # for readers


class Stored(NamedTuple):
    ref: Ref
    user: str
    response: Json
    inputs: list[tuple[str, bytes]]  # the id that each has if it has none of its own, and its JSON
    request: bytes
    is_running: bool
    has_events: bool
    is_cancelled: bool  # or is about to be


class ResponseStore:
    """Every method may raise QueueUnavailable. None uses the connection that tokens take."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def save(
        self,
        ref: Ref,
        user: str,
        inputs: Sequence[Item],
        response: Json,
        room: Room,
        seconds: float,
        *,
        holder: str = "",
        request: bytes = b"",
        ends: tuple[str, int, bytes] = ("", 0, b""),
    ) -> str:
        """Returns "done", "full", "taken" or "behind".

        `holder` and `request` begin a background response. `ends` ends one: its holder, its runs and its last events.
        """
        outputs = [Item(jsonio.dumps(item), item["id"]) for item in response["output"]]
        setup = Item(jsonio.dumps({name: response.get(name) for name in _SETUP}))
        asked = {
            **ref._asdict(),
            **room._asdict(),
            "user": user,
            "outputs": len(outputs),
            "keep_ms": max(1, int(seconds * 1000)),
            "holder": holder,
            "ends": ends[0],
            "runs": ends[1],
        }
        body = jsonio.dumps({name: None if name in _LEFT_OUT else value for name, value in response.items()})
        nodes = (*_nodes(user, [setup], b"setup"), *_nodes(user, [*inputs, *outputs], b"items"))
        verdict: bytes = self._run("save_response", jsonio.dumps(asked), body, request, ends[2], *nodes)
        return verdict.decode()

    def read(self, ref: Ref, with_inputs: bool = False) -> Stored | None:
        if (found := self._run("read_response", ref.client, ref.id, "all" if with_inputs else "output")) is None:
            return None
        record, request, items = jsonio.loads(found[0]), found[2], found[4]
        outputs, is_running = record["outputs"], bool(record["holder"])
        response = jsonio.loads(found[1]) | jsonio.loads(found[3])
        response["output"] = [jsonio.loads(data) for _, data in reversed(items[:outputs])]
        if is_running and record.get("has_started"):
            response["status"] = "in_progress"
        inputs = [(_default_id(digest.decode()), data) for digest, data in reversed(items[outputs:])]
        is_cancelled = response["status"] == "cancelled" or record.get("is_cancelled", False)
        has_events = record["event_bytes"] > 0
        return Stored(ref, record["user"], response, inputs, request, is_running, has_events, is_cancelled)

    def read_items(self, client: str, user: str, ids: Sequence[str], most_bytes: float) -> list[bytes] | None:
        """Empty for an id that is unknown. None if they are larger than `most_bytes` together."""
        items: list[bytes] | None = self._run("read_items", client, most_bytes, *(_name(user, each) for each in ids))
        return items

    def oldest(self, client: str) -> float:
        """When the first of a client's responses ended, in Unix time. 0 if it has none."""
        found = self._link.command("ZRANGE", redis_keys.RESPONSE_AGES + client, 0, 0, "WITHSCORES")
        return float(found[1]) / 1000 if found else 0

    def drop(self, ref: Ref) -> None:
        self._run("drop_responses", ref.client, ref.id)

    def drop_expired(self) -> None:
        while self._run("drop_responses"):
            pass

    def running(self) -> list[str]:
        """As tasks."""
        return [task.decode() for task in self._link.command("SMEMBERS", redis_keys.RESPONSES_RUNNING)]

    def seize(self, ref: Ref, holder: str, to_cancel: bool) -> list[bytes] | None:
        """Makes `holder` the only one who may write. Returns each run's chunks, or None if it is not running."""
        chunks: list[bytes] | None = self._run("seize_response", ref.client, ref.id, holder, int(to_cancel))
        return chunks

    def append(
        self, ref: Ref, holder: str, before: int, runs: Sequence[Run], has_started: bool, room: Room
    ) -> int | Literal["full", "taken"]:
        """Returns how many runs the log has now. If that is fewer than `before`, nothing was added."""
        asked = {**ref._asdict(), **room._asdict(), "holder": holder, "runs": before, "has_started": has_started}
        verdict = self._run("append_response", jsonio.dumps(asked), *(part for run in runs for part in run))
        return verdict if isinstance(verdict, int) else "full" if verdict == b"full" else "taken"

    def read_events(self, ref: Ref, skipped: int) -> tuple[str, list[bytes]]:
        """Whether it is "running", "ended" or "gone", and the events of some runs after the first `skipped`."""
        state, runs = self._run("read_events", ref.client, ref.id, skipped)
        return state.decode(), runs

    def count_runs(self, ids: Sequence[str]) -> list[int]:
        counts: list[int] = self._run("count_events", *ids)
        return counts

    def _run(self, script: str, *arguments: Argument) -> Any:
        return eval_off_link(self._link, script, *arguments)


def _nodes(user: str, items: Sequence[Item], root: bytes) -> Iterator[Argument]:
    chain = hashlib.sha256(b"%b %b" % (root, jsonio.dumps(user)))
    for item in items:
        chain.update(item.data)
        digest = chain.hexdigest()[:32]
        yield from (digest, _name(user, item.id or _default_id(digest)), item.data)


def _default_id(digest: str) -> str:
    return f"item_{digest}"


def _name(user: str, item_id: str) -> str:
    """An id comes from the client, and means something only to the user who gave it."""
    return hashlib.sha256(jsonio.dumps([user, item_id])).hexdigest()[:24]
