"""The routes that sign a person in. A browser follows them, so a failure leads back to the page, which explains it."""

import hmac
import importlib.util
import logging
from functools import partial
from typing import TYPE_CHECKING

from flask import Blueprint, redirect, request
from werkzeug.wrappers import Response

from llm_server.accounts.identity import GroupsWithheld, identity_in_claims, identity_in_headers, is_enough_for_rules
from llm_server.accounts.records import members
from llm_server.accounts.records.grants import matches
from llm_server.accounts.records.keys_and_bans import Member
from llm_server.accounts.records.store import RecordsUnavailable
from llm_server.protocol.errors import ApiError
from llm_server.server import cookies
from llm_server.server.context import RequestContext, current_context
from llm_server.server.guards import public
from llm_server.server.responses import forbid_caching
from llm_server.settings.model import Oidc, Settings, SignOn

if TYPE_CHECKING:
    from llm_server.api.sign_on.oidc import Provider

log = logging.getLogger(__name__)

FLOW = "llm_server_sign_in"
FLOW_SECONDS = 900
NEEDS_EXTRA = "sign_on.oidc needs Authlib. In the project's folder, run: pip install '.[oidc]'"
NOT_VERIFIED = (
    "No `email:` rule can match %r, since the provider does not mark their email as verified. On Entra ID, add the "
    "optional claim xms_edov. If people cannot choose their own email there, set sign_on.oidc.trust_email."
)
GROUPS_WITHHELD = (
    "A sign-in by %r was refused: the provider left out their groups, as Entra ID does beyond 200. Have it send only "
    "the groups that are assigned to this application, or use app roles with `groups_claim: roles`."
)


def require_sign_on(context: RequestContext) -> SignOn:
    if context.settings.sign_on is None:
        raise ApiError(404, "Signing in is not set up on this server (sign_on). Ask the admin for a key.", "not_found")
    return context.settings.sign_on


def routes(settings: Settings) -> Blueprint:
    blueprint, signing_in = public(Blueprint("signing_in", __name__, url_prefix="/account")), SigningIn()
    for path, view in (("/sign-in", signing_in.begin), ("/callback", signing_in.finish)):
        blueprint.add_url_rule(path, view_func=view, strict_slashes=True)  # their redirects are relative
    blueprint.after_request(forbid_caching)
    if settings.sign_on and settings.sign_on.oidc:
        signing_in.provider_for(settings.sign_on.oidc)  # so that the import holds up no stream
    return blueprint


class SigningIn:
    def __init__(self) -> None:
        self._provider: Provider | None = None

    def provider_for(self, oidc: Oidc) -> "Provider | None":
        if self._provider is None or self._provider.settings != oidc:
            if importlib.util.find_spec("authlib") is None:
                log.error(NEEDS_EXTRA)
                return None
            from llm_server.api.sign_on.oidc import Provider

            self._provider = Provider(oidc)
        return self._provider

    def begin(self) -> Response:
        context = current_context()
        sign_on, page = require_sign_on(context), "admin" if request.args.get("next") == "admin" else "account"
        if sign_on.oidc is None:
            if member := identity_in_headers(context.environ, context.settings):
                return _let_in(context, sign_on, member, f"account?next={page}")  # see cookies.widen_cookie
            log.warning("A sign-in came without sign_on.headers.user, or not straight from one of trusted_proxies.")
            return _back_with("no_headers")
        if (provider := self.provider_for(sign_on.oidc)) is None or (begun := provider.begin()) is None:
            return _back_with("provider")
        response = redirect(begun[0])
        cookies.set_cookie(context, response, FLOW, ".".join((page, *begun[1])), FLOW_SECONDS)
        return response

    def finish(self) -> Response:
        context = current_context()
        response = self._finish(context, require_sign_on(context))
        cookies.set_cookie(context, response, FLOW, "", 0)
        return response

    def _finish(self, context: RequestContext, sign_on: SignOn) -> Response:
        page, *flow = cookies.read_cookie(context, FLOW).split(".")
        is_whole = page in ("account", "admin") and len(flow) == 3 and all(flow)
        state = request.args.get("state", "")
        if sign_on.oidc is None or not is_whole or not hmac.compare_digest(state.encode(), flow[0].encode()):
            return _back_with("declined" if request.args.get("error") == "access_denied" else "stale")
        if error := request.args.get("error"):
            log.info("The provider refused a sign-in: %r", error[:100])
            return _back_with("declined" if error == "access_denied" else "provider")
        provider = self.provider_for(sign_on.oidc)
        is_enough = partial(is_enough_for_rules, oidc=sign_on.oidc, sign_on=sign_on)
        if not (claims := provider and provider.claims(request.args.get("code", ""), flow[1], flow[2], is_enough)):
            return _back_with("provider")
        try:
            member = identity_in_claims(claims, sign_on.oidc, sign_on)
        except GroupsWithheld:
            log.warning(GROUPS_WITHHELD, str(claims.get("name") or claims["sub"])[:200])
            return _back_with("groups_withheld")
        if not member.email and claims.get("email") and any(rule.startswith("email:") for rule in sign_on.allow):
            log.warning(NOT_VERIFIED, member.name)
        return _let_in(context, sign_on, member, page)


def _let_in(context: RequestContext, sign_on: SignOn, member: Member, page: str) -> Response:
    records, seconds = context.gateway.records, sign_on.session_hours * 3600
    is_allowed = matches((*sign_on.allow, *sign_on.admins), member.email, member.groups)
    stored = records.access.grants(context.settings).stored
    try:
        if is_allowed or member.id in stored.members:  # whoever has lost their place loses their keys with it
            members.note_sign_in(records.store, member)
            records.sync()
        if not is_allowed:
            log.info(
                "No rule in sign_on.allow takes in %r (verified email %r, groups %r).",
                member.name,
                member.email,
                member.groups,
            )
            return _back_with("not_allowed")
        if stored.bans_any([member.id]):
            return _back_with("banned")
        cookie = members.start_sign_in(records.store, member.id, seconds)
    except RecordsUnavailable:
        return _back_with("records")
    log.info("%r (%s) signed in.", member.name, member.id)
    response = redirect(f"../{page}")  # relative, so that it works under a path prefix
    cookies.set_cookie(context, response, cookies.SIGN_IN, cookie, seconds)
    return response


def _back_with(problem: str) -> Response:
    return redirect(f"../account?problem={problem}")
