"""The route that a worker dials. All else that joining needs is imported once the first worker has."""

import functools
from typing import TYPE_CHECKING

from flask import Blueprint, Response, request

from llm_server.accounts.caller import bearer_token
from llm_server.accounts.records.store import RecordsUnavailable
from llm_server.gateway.core import Gateway
from llm_server.gateway.refusals import queue_unavailable
from llm_server.protocol.errors import ApiError
from llm_server.queue.connection import QueueUnavailable
from llm_server.server.context import RequestContext, current_context
from llm_server.server.guards import public
from llm_server.server.websocket import Detached
from llm_server.settings.model import JoinToken, key_digest

if TYPE_CHECKING:
    from llm_server.join.holder import Holder


def routes(gateway: Gateway) -> Blueprint:
    blueprint = public(Blueprint("join", __name__))  # it takes a join token, and no client's key

    @functools.cache
    def holder() -> "Holder":
        from llm_server.join.holder import Holder

        return Holder(gateway)

    @blueprint.route("/join", websocket=True)
    def join() -> Response:
        context = current_context()
        token = _token_of(context)
        if gateway.is_draining:
            raise ApiError(503, "This front is shutting down.", "shutting_down", retry_after=1)

        from llm_server.join.hello import HEADER, read_hello

        hello = read_hello(request.headers.get(HEADER, ""))
        context.set_busy(True)
        try:
            holder().serve(token, hello)
        except QueueUnavailable as error:
            raise queue_unavailable(error) from None
        return Detached()

    return blueprint


def _token_of(context: RequestContext) -> JoinToken:
    offered = bearer_token(context.environ.get("HTTP_AUTHORIZATION", "")) or ""
    digest = key_digest(offered)
    token = next((each for each in context.gateway.join_tokens if each.digest == digest), None)
    if context.holds_secret(offered, [offered] if token else [], "join token") and token:
        return token
    if not context.gateway.records.has_read.is_set():  # a 401 would end the worker
        raise RecordsUnavailable
    message = "This is not a join token, or it has been revoked. Ask the admin for one (llm-server join-tokens add)."
    raise ApiError(401, message, "invalid_join_token")
