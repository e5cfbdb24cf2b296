"""Routes about the service itself: liveness, readiness, and a caller's place in line."""

from flask import Blueprint, Response

from llm_server.front import refusals
from llm_server.front.catalog import Catalog
from llm_server.front.http.context import current_context
from llm_server.front.http.guards import public
from llm_server.front.http.responses import json_response
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.queue import cluster
from llm_server.queue.errors import QueueUnavailable

routes = Blueprint("health", __name__)


@routes.get("/health")
@public
def health() -> Response:
    return json_response({"status": "ok"})


@routes.get("/ready")
@public
def ready() -> Response:
    gateway = current_context().gateway
    if gateway.is_draining:
        raise ApiError(503, "This front is shutting down.", "shutting_down", retry_after=1)
    if not gateway.link.has_lease:
        raise refusals.queue_unavailable(QueueUnavailable())
    gateway.identifier.access.require_records(gateway.settings.current)
    if not gateway.catalog.can_serve:
        raise ApiError(503, "No backend is available.", "no_backend", retry_after=2)
    return json_response({"status": "ready"})


@routes.get("/v1/queue/epoch")
def queue_epoch() -> Response:
    """Lets a daemon see that one of its backends is a front of its own queue."""
    return json_response({"object": "queue_epoch", "epoch": cluster.epoch(current_context().gateway.link)})


@routes.get("/v1/queue")
def own_requests() -> Response:
    context = current_context()
    caller, gateway = context.caller, context.gateway
    context.count_poll()
    person = caller.person
    jobs = [job for job in cluster.waiting_jobs(gateway.link, caller.queue_id, caller.user) if job.person == person]
    positions = cluster.snapshot(gateway.link, [job.id for job in jobs]).positions
    waiting = [_place_of(job, at, gateway.catalog) for job, at in zip(jobs, positions, strict=True) if at]
    return json_response({"object": "list", "data": waiting})


def _place_of(job: cluster.JobView, position: int, catalog: Catalog) -> Json:
    is_down = not any(backend.serves(job.model) for backend in catalog.models.get(job.model, ()))
    state = "loading" if catalog.seconds_until_loaded(job.model) else "paused" if job.paused else "queued"
    return {
        "id": job.request_id,
        "model": job.model,
        "state": "down" if is_down else state,
        "position": None if is_down else position,
        "estimated_wait": None if is_down else round(catalog.seconds_until_turn(job.model, position), 1),
        "waited": round(job.seconds, 1),
    }
