"""Routes about the service itself: liveness, readiness, and a caller's own usage and place in line."""

from flask import Blueprint, Response

from llm_server.accounts.records.store import RecordsUnavailable
from llm_server.gateway import refusals
from llm_server.gateway.attempt import describe_wait
from llm_server.gateway.catalog import Catalog
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.queue import cluster
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.wire import StoredJob
from llm_server.scheduler.events import Place
from llm_server.server.context import current_context
from llm_server.server.guards import public
from llm_server.server.responses import forbid_caching, json_response
from llm_server.telemetry.outcome import rounded
from llm_server.telemetry.usage import allowance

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


@routes.get("/v1/usage")
def own_usage() -> Response:
    caller, records = current_context().caller, current_context().gateway.records
    if not records.has_read.is_set():
        raise RecordsUnavailable
    key = caller.key
    body: Json = {"object": "usage", "key": key and key.name, "expires": key and key.expires and str(key.expires)}
    if caller.user_id or caller.group:
        body |= {"user": caller.user_name or None, "group": caller.group}
    body |= allowance(caller.accounts, records.usage)
    return forbid_caching(json_response(body))


@routes.get("/v1/queue")
def own_requests() -> Response:
    context = current_context()
    caller, gateway = context.caller, context.gateway
    context.count_poll()
    principal = caller.principal
    jobs = cluster.waiting_jobs(gateway.link, principal.user_scope)
    own = [each for each in jobs if each.job.principal.person == principal.person]
    waiting = [_place_of(job, place, gateway.catalog) for job, place in cluster.with_places(gateway.link, own)]
    return json_response({"object": "list", "data": waiting})


def _place_of(stored: StoredJob, place: Place, catalog: Catalog) -> Json:
    job = stored.job
    wait = describe_wait(catalog, job.requirements, job.paused_on, place)
    return {
        "id": job.request,
        "model": job.requirements.model,
        "state": wait.state,
        "position": wait.position,
        "estimated_wait": wait.seconds and round(wait.seconds, 1),
        "waited": round(stored.seconds, 1),
        "waits": rounded(place.waits),
    }
