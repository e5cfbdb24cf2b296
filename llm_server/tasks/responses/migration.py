"""Moves the responses that 0.2.0 kept in the queue's Redis to the folder, unless storing is switched off.

Each client had one hash there: r:ID was a response's record, b:ID its body and q:ID its request, n:DIGEST an item, and
l:DIGEST that item's "references parent name".
"""

import dataclasses
from collections.abc import Iterator

from llm_server.accounts.caller import user_digest
from llm_server.accounts.records.owners import Owner
from llm_server.protocol import jsonio
from llm_server.queue import redis_keys
from llm_server.queue.link import Link
from llm_server.tasks.log import Log
from llm_server.tasks.responses.reading import Run
from llm_server.tasks.responses.store import Packed, ResponseStore, as_items, new_record
from llm_server.tasks.service import Tasks

_OLD = redis_keys.RESPONSES_OF_0_2


def migrate(tasks: Tasks, store: ResponseStore) -> None:
    """Several fronts may do it at once. After an outage or an OSError, it may be repeated."""
    link, clients = tasks.gateway.link, set()
    while first := link.command("ZRANGE", _OLD + "expiry", 0, 0):  # the oldest first, as they were stored
        response_id, client = first[0].decode().split()
        _move(tasks, store, response_id, client)
        link.command("ZREM", _OLD + "expiry", first[0])
        link.command("UNLINK", _OLD + "events:" + response_id, _OLD + "chunks:" + response_id)
        clients.add(client)
    if clients:
        names = [f"{kind}:{client}" for kind in ("of", "items", "ages") for client in clients]
        link.command("UNLINK", *(_OLD + name for name in (*names, "bytes", "running")))


def _move(tasks: Tasks, store: ResponseStore, response_id: str, client: str) -> None:
    link, fields = tasks.gateway.link, f"{_OLD}of:{client}"
    found, body, request = link.command("HMGET", fields, *(f"{kind}:{response_id}" for kind in "rbq"))
    if found is None or tasks.records.has(response_id):
        return
    old = jsonio.loads(found)
    items = list(map(jsonio.loads, _newest_first(link, fields, old["last"])))[::-1]
    inputs = as_items(items[: len(items) - old["outputs"]])
    response = jsonio.loads(body) | jsonio.loads(next(_newest_first(link, fields, old["setup"])))
    response["output"] = items[len(inputs) :]
    events, chunks = (link.command("LRANGE", f"{_OLD}{kind}:{response_id}", 0, -1) for kind in ("events", "chunks"))
    stored = dataclasses.replace(
        new_record(Owner(redis_keys.unsafe(client.encode()), old["user"]), response_id, response["created_at"], 0),
        kept_until=int(old["expires"] / 1000),
        other_user=user_digest(response["user"]) if response["user"] and not old["user"] else "",
        is_on_disk=response["store"] and tasks.gateway.settings.current.responses.enabled,
        holder="0",
        path=f"{response_id}/0.response",
        log=f"{response_id}/0.log" if old["event_bytes"] else "",
    )
    log = Log(place := tasks.place_of(stored), stored.log)
    for run in map(Run, chunks or [b""] * len(events), events if stored.log else ()):
        log.add(run.encode())
    log.save()
    stored = dataclasses.replace(stored, bytes=log.bytes, log_bytes=log.bytes)
    if old["holder"] or not stored.is_on_disk:
        place.write(stored.request_path, 0, Packed(request or b"{}", [item.data for item in inputs]).encode(), True)
    if old["holder"]:
        place.write(stored.queued_path, 0, Packed(jsonio.dumps(response)).encode(), durably=True)
        tasks.records.write([(None, dataclasses.replace(stored, path=stored.queued_path))])
    else:
        store.save(stored, inputs, response)


def _newest_first(link: Link, fields: str, digest: str) -> Iterator[bytes]:
    while digest != "-":
        item, links = link.command("HMGET", fields, f"n:{digest}", f"l:{digest}")
        yield item
        digest = links.decode().split()[1]
