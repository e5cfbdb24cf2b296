"""Asks a Redis whether it suits its job: the records must last, and prompts must not."""

import contextlib
from dataclasses import dataclass

from llm_server.accounts.records.store import RecordsUnavailable, Store


@dataclass(frozen=True)
class Persistence:
    logs_writes: bool
    takes_snapshots: bool
    eviction: str | None  # its policy, if it may evict


def read_persistence(store: Store) -> Persistence:
    info = store.call("INFO", "persistence", "memory")
    takes_snapshots = bool(info.get("rdb_saves"))
    with contextlib.suppress(RecordsUnavailable):  # a hosted Redis often hides CONFIG
        takes_snapshots = any(store.call("CONFIG GET", "save").values())
    policy = info.get("maxmemory_policy", "noeviction")
    evicts = info.get("maxmemory") and policy != "noeviction"
    return Persistence(bool(info.get("aof_enabled")), takes_snapshots, policy if evicts else None)


def risks_to_records(store: Store) -> list[str]:
    persistence, risks = read_persistence(store), []
    if not persistence.logs_writes:
        loss = "what changed since its last snapshot" if persistence.takes_snapshots else "all keys and usage"
        risks.append(
            f"The records' Redis at {store.where} would lose {loss} in a crash. "
            "Set records_url to a Redis with `appendonly yes`."
        )
    if persistence.eviction and not persistence.eviction.startswith("volatile"):
        risks.append(
            f"The records' Redis at {store.where} may evict records (maxmemory-policy {persistence.eviction}). "
            "Give it `maxmemory-policy noeviction`."
        )
    return risks


def risks_to_queue(store: Store) -> list[str]:
    persistence, risks = read_persistence(store), []
    if persistence.logs_writes or persistence.takes_snapshots:
        risks.append(
            f"The queue's Redis at {store.where} would write prompts and replies to disk. "
            'Give it `save ""` and `appendonly no`, and keep the records in another Redis (records_url).'
        )
    if persistence.eviction:
        risks.append(
            f"The queue's Redis at {store.where} may evict waiting requests (maxmemory-policy {persistence.eviction}). "
            "Give it `maxmemory-policy noeviction`."
        )
    return risks
