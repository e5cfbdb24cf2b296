"""A FastChat controller's routes: workers join, and clients look for a worker and are given the proxy."""

import logging
from urllib.parse import quote

from flask import Blueprint, Response, request
from pydantic import ValidationError

from llm_server.accounts.caller import is_trusted, parse_address
from llm_server.api.fastchat import credentials
from llm_server.protocol.endpoints import ModelKind
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.fields import optional, parse_object, required
from llm_server.protocol.jsonio import Json
from llm_server.queue import ownership
from llm_server.queue.connection import QueueUnavailable
from llm_server.server.context import RequestContext, current_context
from llm_server.server.guards import guarded_by, public
from llm_server.server.responses import json_response
from llm_server.settings.model import Backend

log = logging.getLogger(__name__)
routes = guarded_by(credentials.identify_client_or_worker)(Blueprint("fastchat_controller", __name__))

MAX_BODY_BYTES = 2**16
MAX_URL_LENGTH = 2048


@routes.post("/register_worker")
@guarded_by(credentials.require_registration_key)
def register_worker() -> Response:
    """A stock worker registers before its port is open, so it is the daemon that asks what it serves."""
    context = current_context()
    worker, body = _read_worker(context)
    if optional(body, "check_heart_beat", bool) is False:
        raise bad_field("check_heart_beat", "must be true. List a worker that sends no heartbeats under `cluster`")
    try:
        if not ownership.register(context.gateway.link, worker):
            message = f"{ownership.MAX_WORKERS} workers are registered already. List further ones under `cluster`."
            raise ApiError(429, message, "too_many_workers", retry_after=ownership.LONGEST_SILENCE_SECONDS)
        log.info("Worker %s has registered", worker.public_url)
    except QueueUnavailable:
        # Any status but 200 ends a stock worker's heartbeats for good. Its next beat will tell it to register again.
        log.warning("Worker %s must wait for Redis, and will join at a later heartbeat", worker.public_url)
    return json_response(None)


@routes.post("/receive_heart_beat")
@guarded_by(credentials.require_registration_key)
def receive_heart_beat() -> Response:
    context = current_context()
    return json_response({"exist": ownership.beat(context.gateway.link, _read_worker(context)[0])})


def _read_worker(context: RequestContext) -> tuple[Backend, Json]:
    body = parse_object(context.read_body(None, MAX_BODY_BYTES))
    name = required(body, "worker_name", str)
    refusal = bad_field("worker_name", "must be the worker's URL, such as http://gpu1:21002")
    if len(name) > MAX_URL_LENGTH:
        raise refusal
    try:
        return Backend(backend_url=name), body
    except ValidationError:
        raise refusal from None


@routes.post("/list_models", defaults={"kind": None})
@routes.post("/list_language_models", defaults={"kind": "chat"})
def list_models(kind: ModelKind | None) -> Response:
    context = current_context()
    return json_response({"models": list(context.gateway.catalog.names_for(context.caller, context.settings, kind))})


@routes.post("/list_multimodal_models")
def list_multimodal_models() -> Response:
    """None, since the worker routes take no images."""
    return json_response({"models": []})


@routes.post("/refresh_all_workers")
def refresh_all_workers() -> Response:
    """The daemons check every backend all the time, so the list is fresh already."""
    return json_response(None)


@routes.post("/get_worker_address")
def get_worker_address() -> Response:
    context = current_context()
    caller = context.caller
    name = required(parse_object(context.read_body(None, MAX_BODY_BYTES)), "model", str)
    try:
        context.gateway.find_model(name, caller)
    except ApiError:
        return json_response({"address": ""})
    # The address is all that such a client sends to a worker, so it must carry the client's own key.
    login = f"client:{quote(credentials.offered_key(context) or '', safe='')}@" if caller.key else ""
    return json_response({"address": f"{_scheme(context)}://{login}{request.host}{request.script_root}"})


@routes.get("/test_connection")
@public
def test_connection() -> Response:
    return json_response("success")


def _scheme(context: RequestContext) -> str:
    peer = parse_address(context.environ.get("REMOTE_ADDR") or "")
    is_forwarded = peer is not None and is_trusted(peer, context.settings)
    return "https" if is_forwarded and context.environ.get("HTTP_X_FORWARDED_PROTO") == "https" else request.scheme
