"""The routes of OpenAI's Files and Batches. What belongs to somebody else answers as if it did not exist."""

import heapq
import time
from collections.abc import Iterator
from typing import TypeVar

from flask import Blueprint, Response, request

from llm_server.protocol.errors import ApiError
from llm_server.protocol.fields import required
from llm_server.server.context import RequestContext, current_context
from llm_server.server.paging import page_of, wants_oldest_first
from llm_server.server.responses import json_response
from llm_server.tasks.batches import storage
from llm_server.tasks.batches.objects import batch_object, file_object, new_batch, refuse_too_many
from llm_server.tasks.batches.service import current_batches
from llm_server.tasks.batches.upload import receive_file
from llm_server.tasks.records import Batch, File

E = TypeVar("E", File, Batch)

routes = Blueprint("batches", __name__, url_prefix="/v1")


@routes.post("/files")
def upload_file() -> Response:
    context = current_context()
    _require_batches(context)
    context.gateway.rates.count(context.caller, context.settings)
    context.set_busy(True)
    return json_response(file_object(receive_file(context, current_batches())))


@routes.get("/files")
def list_files() -> Response:
    files = _all_own(File, wants_oldest_first())
    wanted = (file for file in files if _is_shown(file) and request.args.get("purpose") in (None, file.purpose))
    return page_of(map(file_object, wanted), 10_000, 10_000)


@routes.get("/files/<file_id>")
def get_file(file_id: str) -> Response:
    return json_response(file_object(_own(File, file_id)))


@routes.get("/files/<file_id>/content")
def download_file(file_id: str) -> Response:
    file, folder = _own(File, file_id), current_batches().folder
    if not folder.has(file.path):
        raise current_batches().tasks.fault(FileNotFoundError())
    current_context().set_busy(True)
    headers = {"Content-Length": str(file.bytes), "X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}
    return Response(folder.pieces(file.path), headers=headers, content_type="application/octet-stream")


@routes.delete("/files/<file_id>")
def delete_file(file_id: str) -> Response:
    file, batches = _own(File, file_id), current_batches()
    for batch in batches.records.unfinished_batches():
        if batch.input_file_id == file.id and not batch.has_ended:
            raise ApiError(409, f"{batch.id} still needs this file. Wait for it, or cancel it.", "file_in_use")
    batches.tasks.remove(file)
    return json_response({"id": file.id, "object": "file", "deleted": True})


@routes.post("/batches")
def create_batch() -> Response:
    context, batches = current_context(), current_batches()
    _require_batches(context)
    body = context.json()
    batch = new_batch(body, _own(File, required(body, "input_file_id", str)), context.caller, context.settings)
    refuse_too_many(batches.records.unfinished_batches(), context.caller)
    context.gateway.rates.count(context.caller, context.settings)
    storage.add(batches.records, batch, context.settings)
    batches.tasks.leases.look_now.set()
    return json_response(batch_object(batch))


@routes.get("/batches")
def list_batches() -> Response:
    return page_of(map(batch_object, _all_own(Batch)), 20, 100)


@routes.get("/batches/<batch_id>")
def get_batch(batch_id: str) -> Response:
    return json_response(batch_object(_own(Batch, batch_id)))


@routes.post("/batches/<batch_id>/cancel")
def cancel_batch(batch_id: str) -> Response:
    return json_response(batch_object(current_batches().cancel(_own(Batch, batch_id))))


def _require_batches(context: RequestContext) -> None:
    """Guards the routes that store something. With batches off, people can still fetch and delete what is theirs."""
    if not context.settings.batches.enabled:
        raise storage.turned_off()


def _all_own(kind: type[E], oldest_first: bool = False) -> Iterator[E]:
    caller, records, after = current_context().caller, current_batches().records, request.args.get("after", "")
    lists = (records.listed(kind, owner, after, oldest_first) for owner in (caller.owner, caller.owner_by_name))
    return filter(_is_own, heapq.merge(*lists, key=lambda entry: entry.id, reverse=not oldest_first))


def _is_own(entry: File | Batch) -> bool:
    return current_context().caller.owns(entry.owner, entry.asked_for)


def _is_shown(entry: File | Batch) -> bool:
    return isinstance(entry, Batch) or (bool(entry.purpose) and time.time() < entry.kept_until)


def _own(kind: type[E], entry_id: str) -> E:
    entry = current_batches().records.get(kind, entry_id)
    if entry is None or not _is_own(entry) or not _is_shown(entry):
        noun = kind.__name__.lower()
        raise ApiError(404, f"You have no {noun} with the id {entry_id[:64]!r}. It may have expired.", "not_found")
    return entry
