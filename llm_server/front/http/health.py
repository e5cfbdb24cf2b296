"""Routes about the service itself: liveness, readiness, and a caller's place in line."""

from flask import Blueprint, Response

from llm_server.front import refusals
from llm_server.front.http.context import current_context
from llm_server.front.http.guards import public
from llm_server.front.http.responses import json_response
from llm_server.protocol.errors import ApiError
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


@routes.get("/v1/queue")
def own_requests() -> Response:
    context = current_context()
    caller, gateway = context.caller, context.gateway
    jobs = [job for job in cluster.waiting_jobs(gateway.link, caller.queue_id) if caller.user in ("", job.user)]
    positions = cluster.snapshot(gateway.link, [job.id for job in jobs]).positions
    waiting = [
        {
            "id": job.request_id,
            "model": job.model,
            "position": position,
            "estimated_wait": round(gateway.catalog.seconds_until_turn(job.model, position), 1),
            "waited": round(job.seconds, 1),
        }
        for job, position in zip(jobs, positions, strict=True)
        if position
    ]
    return json_response({"object": "list", "data": waiting})
