"""The admin's routes for batches: list everybody's, and cancel one."""

import itertools

from flask import Response

from llm_server.api.admin.common import admin_blueprint
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.server.context import current_context
from llm_server.server.responses import json_response
from llm_server.tasks.batches.objects import batch_object
from llm_server.tasks.batches.service import current_batches
from llm_server.tasks.records import Batch

NEWEST = 50

routes = admin_blueprint("admin_batches")


@routes.get("/batches")
def list_batches() -> Response:
    """Every unfinished batch, and then the newest of the others."""
    records = current_batches().records
    batches = {batch.id: batch for batch in reversed(records.unfinished_batches())}
    batches |= {batch.id: batch for batch in itertools.islice(records.listed(Batch, None), NEWEST)}
    members = [batch.client for batch in batches.values() if batch.client.startswith("user:")]
    names = current_context().gateway.records.names_of(members) if members else {}
    shown = [_shown(batch) | {"name": names.get(batch.client)} for batch in batches.values()]
    return json_response({"enabled": current_context().settings.batches.enabled, "batches": shown})


@routes.post("/batches/<batch_id>/cancel")
def cancel_batch(batch_id: str) -> Response:
    batches = current_batches()
    if (batch := batches.records.get(Batch, batch_id)) is None:
        raise ApiError(404, f"No batch has the id {batch_id[:64]!r}. /admin/api/batches lists them.", "not_found")
    return json_response(_shown(batches.cancel(batch)))


def _shown(batch: Batch) -> Json:
    """A batch as the admin sees it: with its client, and without its metadata, which is the owner's own text."""
    return batch_object(batch) | {"client": batch.client, "metadata": None, "unrun": batch.unrun}
