"""The admin's routes for keys, groups, people, bans, join tokens, usage and the audit trail."""

import base64
import binascii
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeVar

from flask import Response, request

from llm_server.accounts.records import audit, reports
from llm_server.accounts.records.audit import Actor
from llm_server.accounts.records.bans import Bans
from llm_server.accounts.records.class_list import ClassList, read_class_list, read_saved_list
from llm_server.accounts.records.groups import Groups
from llm_server.accounts.records.join_tokens import JoinTokens
from llm_server.accounts.records.keyring import Keyring
from llm_server.accounts.records.links import Links
from llm_server.accounts.records.listings import Listings
from llm_server.accounts.records.slices import in_slices
from llm_server.accounts.records.store import RecordsUnavailable, Store
from llm_server.accounts.records.validation import refuse_unknown
from llm_server.accounts.records.warnings import warnings_about
from llm_server.api.admin.common import admin_blueprint, read_fields, read_query
from llm_server.gateway.records_sync import RecordsSync
from llm_server.protocol import jsonio
from llm_server.protocol.errors import bad_field
from llm_server.protocol.fields import optional, parse_object, required
from llm_server.protocol.jsonio import Json
from llm_server.server.context import current_context
from llm_server.server.guards import actor_of, for_group_admins
from llm_server.server.paging import number_in_query
from llm_server.server.responses import json_response
from llm_server.settings.model import MEGABYTE, Settings

LARGEST_BODY = 4 * MEGABYTE
T = TypeVar("T")

_WAYS_TO_NAME = ("name", "names", "class_list", "class_list_base64")

routes = admin_blueprint("accounts")


@routes.get("/me")
@for_group_admins
def show_actor() -> Response:
    actor = _actor()
    return json_response({"id": actor.id, "name": actor.name, "groups": actor.groups and sorted(actor.groups)})


@routes.get("/keys")
@for_group_admins
def list_keys() -> Response:
    return _listing("keys", _listings().describe_keys(_actor().groups))


def _listed_keys(body: Json) -> ClassList:
    if sum(body.get(way) is not None for way in _WAYS_TO_NAME) != 1:
        raise bad_field("name", "or 'names', 'class_list' or 'class_list_base64' is required, and only one of them")
    column = optional(body, "name_column", str)
    if (text := optional(body, "class_list", str)) is not None:
        return read_class_list(text, column)
    if (saved := optional(body, "class_list_base64", str)) is not None:
        try:
            return read_saved_list(base64.b64decode(saved.encode(errors="replace"), validate=True), column)
        except binascii.Error:
            raise bad_field("class_list_base64", "must be a file's bytes in base64") from None
    names = optional(body, "names", list)
    return ClassList([(each, {}) for each in ([body["name"]] if names is None else names)], [])


@routes.post("/keys")
@for_group_admins
def add_keys() -> Response:
    body = _body()
    listed = _listed_keys(body)
    terms = {field: value for field, value in body.items() if field not in (*_WAYS_TO_NAME, "name_column")}
    made = _open(Keyring).add(listed.keys, terms)
    return _applied({"keys": made, "warnings": listed.warnings + _warnings(made)}, 201)


@routes.patch("/keys/<path:name>")
@for_group_admins
def update_key(name: str) -> Response:
    changed = _open(Keyring).update([name], _body(), exact=True)
    return _applied(changed[0] | {"warnings": _warnings(changed)})


@routes.delete("/keys/<path:name>")
@for_group_admins
def revoke_key(name: str) -> Response:
    return _applied(_open(Keyring).revoke([name], exact=True)[0])


@routes.post("/keys/lookup")
@for_group_admins
def look_up_key() -> Response:
    """A POST, so that the secret is in no address."""
    return json_response({"name": _open(Keyring).name_of(required(_body(), "key", str))})


@routes.post("/keys/<path:name>/rotate")
@for_group_admins
def rotate_key(name: str) -> Response:
    body = read_fields("grace", "adopt", "reclaim")
    adopt, reclaim = (optional(body, flag, bool) or False for flag in ("adopt", "reclaim"))
    return _applied(_open(Keyring).rotate(name, optional(body, "grace", float) or 0, adopt, reclaim))


@routes.patch("/keys")
@for_group_admins
def update_keys() -> Response:
    names, group = _selection()
    changed = _open(Keyring).update(names, _body(), group)
    return _applied({"keys": changed, "warnings": _warnings(changed)})


@routes.delete("/keys")
@for_group_admins
def revoke_keys() -> Response:
    return _applied({"keys": _open(Keyring).revoke(*_selection())})


@routes.get("/groups")
@for_group_admins
def list_groups() -> Response:
    listed, own = _listings().describe_groups(), _actor().groups
    return _listing("groups", [group for group in listed if own is None or group["name"] in own])


@routes.post("/groups")
def add_group() -> Response:
    terms = _body()
    made = _open(Groups).add(terms.pop("name", None), terms)
    return _applied(made | {"warnings": _warnings([made])}, 201)


@routes.patch("/groups/<path:name>")
def update_group(name: str) -> Response:
    changed = _open(Groups).update(name, _body())
    return _applied(changed | {"warnings": _warnings([changed])})


@routes.delete("/groups/<path:name>")
def remove_group(name: str) -> Response:
    return _applied(_open(Groups).remove(name))


@routes.get("/users")
def list_users() -> Response:
    return _listing("users", _listings().describe_users())


@routes.post("/links")
def link_clients() -> Response:
    return _applied(_open(Links).link(required(read_fields("clients"), "clients", list)), 201)


@routes.delete("/links")
def unlink_client() -> Response:
    return _applied(_open(Links).unlink(required(request.args.to_dict(), "client", str)))


@routes.get("/audit")
def show_audit() -> Response:
    asked = read_query("search", "since", "until", "before", "limit")
    before = number_in_query("before", 0, 1, 2**53) if "before" in asked else None
    limit = number_in_query("limit", audit.DEFAULT_LIMIT, 1, audit.LARGEST_LIMIT)
    text, since, until = (asked.get(name, "") for name in ("search", "since", "until"))
    return json_response(audit.search(_records().store, text, since, until, before, limit))


@routes.get("/bans")
def list_bans() -> Response:
    return json_response({"bans": _open(Bans).listed()})


@routes.post("/bans")
def add_ban() -> Response:
    body = read_fields("client", "reason")
    return _applied(_open(Bans).add(required(body, "client", str), optional(body, "reason", str) or ""), 201)


@routes.delete("/bans")
def lift_ban() -> Response:
    return _applied(_open(Bans).lift(required(request.args.to_dict(), "client", str)))


@routes.get("/join-tokens")
def list_tokens() -> Response:
    workers = Counter(each.joined for each in current_context().gateway.catalog.backends.values() if each.owner)
    return json_response(
        {"join_tokens": [each | {"workers": workers[each["name"]]} for each in _open(JoinTokens).listed()]}
    )


@routes.post("/join-tokens")
def add_token() -> Response:
    body = _body()
    terms = {term: value for term, value in body.items() if term != "name"}
    return _applied(_open(JoinTokens).add(required(body, "name", str), terms), 201)


@routes.delete("/join-tokens/<name>")
def revoke_token(name: str) -> Response:
    return _applied(_open(JoinTokens).revoke(name))


@routes.get("/usage")
@for_group_admins
def usage() -> Response:
    asked = read_query("since", "until", *reports.FILTERS, "by", "sort", "limit", "statement", "format")
    by = request.args["by"].split(",") if "by" in request.args else None  # an empty one asks for the total
    if asked.get("format") not in (None, "json", "csv"):
        raise bad_field("format", "must be json or csv")
    filters = {name: asked[name] for name in reports.FILTERS if name in asked}
    limit = number_in_query("limit", 1, 1, 10**9) if "limit" in asked else None
    records = _records()
    records.sync()
    since, until, sort, statement = map(asked.get, ("since", "until", "sort", "statement"))
    report = reports.report(records.store, since, until, by, filters, sort, limit, "", _actor().groups, statement)
    if asked.get("format") != "csv":
        return Response(_as_it_is_read(report.json_pieces()), mimetype="application/json")
    name = f"statement-{statement}" if statement else f"usage-{report.since}-to-{report.until}"
    headers = {"Content-Disposition": f'attachment; filename="{name}.csv"'}
    return Response(_as_it_is_read(report.csv_pieces()), mimetype="text/csv", headers=headers)


def _as_it_is_read(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """A failure before the first rows gets its status. A later one breaks the connection, so that it shows."""
    context, start = current_context(), list(itertools.islice(pieces, 3))

    def send() -> Iterator[bytes]:
        try:
            yield from itertools.chain(start, pieces)
        except RecordsUnavailable:
            context.hang_up()

    return send()


def _records() -> RecordsSync:
    return current_context().gateway.records


def _actor() -> Actor:
    return actor_of(current_context())


def _open(part: Callable[[Store, Settings, Actor], T]) -> T:
    return part(_records().store, current_context().settings, _actor())


def _listings() -> Listings:
    return Listings(_records().store, current_context().settings)


def _selection() -> tuple[list[str], str | None]:
    refuse_unknown(request.args.to_dict(), "name", "group")
    return request.args.getlist("name"), request.args.get("group")


def _warnings(changed: list[Json]) -> list[str]:
    context = current_context()
    return warnings_about(changed, context.settings, context.gateway.catalog.models)


def _listing(what: str, entries: list[Json]) -> Response:
    """Answers with a list. It encodes an entry at a time, since 10,000 at once would hold up every stream."""
    encoded = b",".join(map(jsonio.dumps, in_slices(entries)))
    return Response(b'{"%s":[%s]}' % (what.encode(), encoded), mimetype="application/json")


def _body() -> Json:
    return parse_object(current_context().read_body(None, LARGEST_BODY))


def _applied(result: Json, status: int = 200) -> Response:
    """Answers a change, once it is in force on this front."""
    _records().sync()
    return json_response(result, status)
