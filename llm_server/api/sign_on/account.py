"""A person's own page and its API. Every route finds the person by their cookie, and takes no name or id."""

import itertools

from flask import Blueprint, Response, redirect, request
from werkzeug.wrappers import Response as AnyResponse

from llm_server.accounts.records import group_admins, members, periods, reports
from llm_server.accounts.records.audit import Actor
from llm_server.accounts.records.grants import Role
from llm_server.accounts.records.keys_and_bans import Member
from llm_server.accounts.records.listings import Listings
from llm_server.accounts.records.validation import refuse_unknown
from llm_server.api.sign_on.signing_in import require_sign_on
from llm_server.pages.routes import confine
from llm_server.protocol.errors import ApiError
from llm_server.protocol.fields import parse_object, required
from llm_server.protocol.jsonio import Json
from llm_server.server import cookies
from llm_server.server.context import RequestContext, current_context
from llm_server.server.guards import address_of, guarded_by, public
from llm_server.server.responses import forbid_caching, json_response
from llm_server.settings.model import Group
from llm_server.telemetry.usage import allowance

LARGEST_BODY = 4096
SHOWN_OF_A_KEY = ("name", "status", "hint", "created", "expires", "models", "tokens_today", "tokens_this_month")
_PERSON = "llm_server.person"


def _require_person(context: RequestContext) -> None:
    context.is_traffic = False
    if (person := cookies.signed_in(context)) is None:
        raise ApiError(401, "Sign in first, at /account.", "not_signed_in")
    context.environ[_PERSON] = person


page = public(Blueprint("account_page", __name__, static_folder="static", static_url_path="/account/static"))
page.after_request(confine)
api = guarded_by(_require_person)(Blueprint("account", __name__, url_prefix="/account/api"))
api.after_request(forbid_caching)


@page.get("/account")
def show_page() -> Response:
    context = current_context()
    sign_on = require_sign_on(context)
    if (destination := request.args.get("next")) in ("account", "admin"):
        response = Response(status=302, headers={"Location": destination})
        cookies.widen_cookie(context, response, sign_on.session_hours * 3600)
        return forbid_caching(response)
    return page.send_static_file("account.html")


@page.get("/account/")
def page_with_slash() -> AnyResponse:
    return redirect("../account")  # the page's links are relative


@api.get("/sign-on")
@public
def is_enabled() -> Response:
    return json_response({"enabled": current_context().settings.sign_on is not None})


@api.get("/me")
def me() -> Response:
    context, (member, role) = current_context(), _person()
    records = context.gateway.records
    grants = records.access.grants(context.settings)
    own, group = members.keys_of(grants.stored, member), grants.group(role.group)
    listed = Listings(records.store, context.settings, grants.stored).describe_managed(own)
    keys = [
        _shown(entry, role) | allowance(grants.of_managed(key).accounts, records.usage)
        for entry, key in zip(listed, own, strict=True)
    ]
    refusal = _why_no_key_works(role, group)
    return json_response(
        {
            "id": member.id,
            "name": member.name,
            "email": member.email,
            "admin": role.is_admin or bool(group_admins.groups_of_member(grants, member)),
            "group": role.group,
            "lapses_after": role.last_day,
            "max_keys": require_sign_on(context).max_keys,
            "last_day": min(role.last_day, str(group.expires)) if group and group.expires else role.last_day,
            "no_new_keys": refusal and refusal.message,
            **_within_keys(allowance(grants.accounts_of(member), records.usage), keys),
            "keys": keys,
            **reports.report(records.store, by=("day", "model"), only_user=grants.accounts_of(member)[0].id).as_json(),
        }
    )


@api.post("/keys")
def add_key() -> Response:
    context, (member, role) = current_context(), _person()
    body, records = parse_object(context.read_body(None, LARGEST_BODY)), context.gateway.records
    refuse_unknown(body, "label")
    if refusal := _why_no_key_works(role, records.access.grants(context.settings).group(role.group)):
        raise refusal
    label, most = required(body, "label", str), require_sign_on(context).max_keys
    name, secret = members.add_own_key(records.store, context.settings, _actor(), member, label, most)
    records.sync()
    return json_response({"name": name, "label": members.label_of(name), "key": secret}, 201)


@api.post("/keys/rotate")
def rotate_key() -> Response:
    records, label = current_context().gateway.records, required(request.args.to_dict(), "label", str)
    name, secret = members.rotate_own_key(records.store, _actor(), _person()[0], label)
    records.sync()
    return json_response({"name": name, "label": label, "key": secret})


@api.delete("/keys")
def revoke_key() -> Response:
    records, label = current_context().gateway.records, required(request.args.to_dict(), "label", str)
    members.revoke_own_key(records.store, _actor(), _person()[0], label)
    records.sync()
    return json_response({"label": label, "status": "revoked"})


@api.post("/sign-out")
@guarded_by(cookies.refuse_other_sites)
def sign_out() -> Response:
    """Ends whatever sign-in the cookie stands for, even a banned person's."""
    context = current_context()
    members.end_sign_in(context.gateway.records.store, cookies.read_cookie(context, cookies.SIGN_IN))
    response = json_response({"signed_in": False})
    cookies.set_cookie(context, response, cookies.SIGN_IN, "", 0)
    return response


def _person() -> tuple[Member, Role]:
    person: tuple[Member, Role] = request.environ[_PERSON]
    return person


def _actor() -> Actor:
    member = _person()[0]
    return Actor(member.id, member.email or member.name, address_of(current_context()))


def _shown(key: Json, role: Role) -> Json:
    shown = {field: key[field] for field in SHOWN_OF_A_KEY}
    return {"label": members.label_of(key["name"]), "last_day": min(role.last_day, key["expires"] or "9"), **shown}


def _why_no_key_works(role: Role, group: Group | None) -> ApiError | None:
    if role.group and group is None:
        return ApiError(403, f"Your group {role.group!r} does not exist. Tell the admin.", "no_group")
    if group and group.expires and str(group.expires) < periods.current()[0]:
        return ApiError(403, f"Your group {group.name!r} ended on {group.expires}. Ask the admin.", "expired_group")
    return None


def _within_keys(left: Json, keys: list[Json]) -> Json:
    """A person has no more left than their best key has. `limited_by_keys` names the figures that this lowered."""
    in_force, lowered = [key for key in keys if key["status"] in ("active", "over_quota")], []
    for period, figure in itertools.product(("day", "month"), ("remaining", "budget_remaining")):
        own, of_keys = left[period][figure], [key[period][figure] for key in in_force]
        if of_keys and None not in of_keys and (own is None or max(of_keys) < own):
            left[period][figure] = max(of_keys)
            lowered.append(f"{period}.{figure}")
    return left | {"limited_by_keys": lowered}
