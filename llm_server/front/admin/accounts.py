"""The admin's routes for keys, bans and usage, and the route that shows callers their own use."""

import contextlib
import re

from flask import Blueprint, Response, request

from llm_server.front.accounts.allowance import allowance
from llm_server.front.accounts.records_sync import RecordsSync
from llm_server.front.http.context import current_context
from llm_server.front.http.guards import guarded_by, require_admin
from llm_server.front.http.responses import forbid_caching, json_response
from llm_server.protocol.errors import bad_field
from llm_server.protocol.fields import optional, parse_object, required
from llm_server.protocol.jsonio import Json
from llm_server.queue.errors import QueueUnavailable
from llm_server.records import reports
from llm_server.records.keyring import Keyring
from llm_server.records.store import RecordsUnavailable
from llm_server.records.validation import refuse_unknown
from llm_server.settings.model import MEGABYTE

LARGEST_BODY = 4 * MEGABYTE

own = Blueprint("own_usage", __name__)
admin = guarded_by(require_admin)(Blueprint("accounts", __name__, url_prefix="/admin/api"))
admin.after_request(forbid_caching)
own.after_request(forbid_caching)


@own.get("/v1/usage")
def own_usage() -> Response:
    context, records = current_context(), _records()
    caller = context.caller
    if not records.has_read.is_set():
        raise RecordsUnavailable
    key = caller.key
    body: Json = {"object": "usage", "key": key and key.name, "expires": key and key.expires and str(key.expires)}
    if caller.user_id or caller.group:
        body |= {"user": caller.user_name or None, "group": caller.group}
    body |= allowance(caller.accounts, records.usage)
    return json_response(body)


@admin.get("/keys")
def list_keys() -> Response:
    return json_response({"keys": _keyring().list_keys()})


@admin.post("/keys")
def add_keys() -> Response:
    body = _body()
    name, names = optional(body, "name", str), optional(body, "names", list)
    if (name is None) == (names is None):
        raise bad_field("name", "or 'names' is required, and not both")
    terms = {field: value for field, value in body.items() if field not in ("name", "names")}
    return _applied({"keys": _keyring().add([name] if names is None else names, terms)}, 201)


@admin.patch("/keys/<path:name>")
def update_key(name: str) -> Response:
    return _applied(_keyring().update(name, _body()))


@admin.delete("/keys/<path:name>")
def revoke_key(name: str) -> Response:
    return _applied(_keyring().revoke([name])[0])


@admin.get("/bans")
def list_bans() -> Response:
    return json_response({"bans": _keyring().list_bans()})


@admin.post("/bans")
def add_ban() -> Response:
    body = _body()
    refuse_unknown(body, "client", "reason")
    ban = _keyring().ban(required(body, "client", str), optional(body, "reason", str) or "")
    with contextlib.suppress(QueueUnavailable):  # each front also ends them as it learns of the ban
        current_context().gateway.cancel(None, "The admin has banned you.", client=ban["client"])
    return _applied(ban, 201)


@admin.delete("/bans")
def lift_ban() -> Response:
    return _applied(_keyring().lift_ban(required(request.args.to_dict(), "client", str)))


@admin.get("/usage")
def usage() -> Response:
    asked = request.args.to_dict()
    refuse_unknown(asked, "since", "until", *reports.FILTERS, "by", "sort", "limit", "format")
    by = asked["by"].split(",") if "by" in asked else reports.DEFAULT_COLUMNS
    asked = {name: text for name, text in asked.items() if text}
    if not re.fullmatch("[0-9]{1,9}", asked.get("limit", "1")):
        raise bad_field("limit", "must be a whole number")
    if asked.get("format") not in (None, "json", "csv"):
        raise bad_field("format", "must be json or csv")
    filters = {name: asked[name] for name in reports.FILTERS if name in asked}
    limit = int(asked["limit"]) if "limit" in asked else None
    records = _records()
    records.sync()
    report = reports.report(
        records.store, asked.get("since"), asked.get("until"), by, filters, asked.get("sort"), limit
    )
    if asked.get("format") != "csv":
        return json_response(report.as_json())
    disposition = f'attachment; filename="usage-{report.since}-to-{report.until}.csv"'
    return Response(report.as_csv(), mimetype="text/csv", headers={"Content-Disposition": disposition})


def _records() -> RecordsSync:
    return current_context().gateway.records


def _keyring() -> Keyring:
    return Keyring(_records().store, current_context().settings)


def _body() -> Json:
    return parse_object(current_context().read_body(None, LARGEST_BODY))


def _applied(result: Json, status: int = 200) -> Response:
    """On this front, a change is in force before its answer leaves."""
    _records().sync()
    return json_response(result, status)
