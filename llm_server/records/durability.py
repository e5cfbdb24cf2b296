"""Asks a Redis whether it suits its job: the records must last, and prompts must not."""

import contextlib
from dataclasses import dataclass

from llm_server.records.store import RecordsUnavailable, Store


@dataclass(frozen=True)
class Habits:
    logs_writes: bool
    takes_snapshots: bool
    eviction: str | None  # its policy, if it may evict


def read_habits(store: Store) -> Habits:
    info = store.call("INFO", "persistence", "memory")
    takes_snapshots = bool(info.get("rdb_saves"))
    with contextlib.suppress(RecordsUnavailable):  # a hosted Redis often hides CONFIG
        takes_snapshots = any(store.call("CONFIG GET", "save").values())
    policy = info.get("maxmemory_policy", "noeviction")
    evicts = info.get("maxmemory") and policy != "noeviction"
    return Habits(bool(info.get("aof_enabled")), takes_snapshots, policy if evicts else None)


def risks_to_records(store: Store) -> list[str]:
    habits, risks = read_habits(store), []
    if not habits.logs_writes:
        loss = "what changed since its last snapshot" if habits.takes_snapshots else "all keys and usage"
        risks.append(
            f"The records' Redis at {store.where} would lose {loss} in a crash. "
            "Set records_url to a Redis with `appendonly yes`."
        )
    if habits.eviction:
        risks.append(
            f"The records' Redis at {store.where} may evict records (maxmemory-policy {habits.eviction}). "
            "Give it `maxmemory-policy noeviction`."
        )
    return risks


def risks_to_queue(store: Store) -> list[str]:
    habits, risks = read_habits(store), []
    if habits.logs_writes or habits.takes_snapshots:
        risks.append(
            f"The queue's Redis at {store.where} would write prompts and replies to disk. "
            'Give it `save ""` and `appendonly no`, and keep the records in another Redis (records_url).'
        )
    if habits.eviction:
        risks.append(
            f"The queue's Redis at {store.where} may evict waiting requests (maxmemory-policy {habits.eviction}). "
            "Give it `maxmemory-policy noeviction`."
        )
    return risks
