"""The admin's routes for join tokens."""

from collections import Counter

from flask import Response

from llm_server.accounts.records.join_tokens import JoinTokens
from llm_server.api.admin.blueprint import admin_blueprint
from llm_server.protocol.fields import parse_object, required
from llm_server.server.context import current_context
from llm_server.server.guards import actor_of
from llm_server.server.responses import json_response

LARGEST_BODY_BYTES = 2**16

routes = admin_blueprint("join_tokens")


@routes.get("/join-tokens")
def list_tokens() -> Response:
    workers = Counter(each.joined for each in current_context().gateway.catalog.backends.values() if each.owner)
    return json_response({"join_tokens": [each | {"workers": workers[each["name"]]} for each in _tokens().listed()]})


@routes.post("/join-tokens")
def add_token() -> Response:
    body = parse_object(current_context().read_body(None, LARGEST_BODY_BYTES))
    made = _tokens().add(required(body, "name", str), {term: body[term] for term in body.keys() - {"name"}})
    current_context().gateway.records.sync()
    return json_response(made, 201)


@routes.delete("/join-tokens/<name>")
def revoke_token(name: str) -> Response:
    revoked = _tokens().revoke(name)
    current_context().gateway.records.sync()
    return json_response(revoked)


def _tokens() -> JoinTokens:
    context = current_context()
    return JoinTokens(context.gateway.records.store, context.settings, actor_of(context))
