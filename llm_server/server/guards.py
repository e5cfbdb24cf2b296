"""Who may use a route. It needs a caller, unless it or its blueprint is marked `public` or has a guard of its own."""

from collections.abc import Callable
from typing import TypeVar

import flask

from llm_server.accounts.caller import bearer_token
from llm_server.accounts.records import group_admins
from llm_server.accounts.records.admin_key import admin_key_or_none
from llm_server.accounts.records.audit import Actor
from llm_server.protocol.errors import ApiError
from llm_server.server.context import RequestContext
from llm_server.server.cookies import signed_in
from llm_server.settings.model import key_digest

Guard = Callable[[RequestContext], object]  # raises ApiError to refuse the request
Guarded = TypeVar("Guarded", bound=Callable[..., object] | flask.Blueprint)

_ATTRIBUTE = "llm_server_guard"
_ACTOR = "llm_server.actor"


def guarded_by(guard: Guard) -> Callable[[Guarded], Guarded]:
    """Marks a view or a blueprint. A view's own mark wins."""

    def mark(target: Guarded) -> Guarded:
        setattr(target, _ATTRIBUTE, guard)
        return target

    return mark


def public(target: Guarded) -> Guarded:
    """Marks a view or a blueprint that anyone may use."""
    return guarded_by(lambda _: None)(target)


def apply_guard(context: RequestContext, app: flask.Flask, request: flask.Request) -> None:
    """Runs before every view. Flask itself answers an unknown route and a CORS preflight, which carries no key."""
    rule = request.url_rule
    if rule is None or (request.method == "OPTIONS" and getattr(rule, "provide_automatic_options", False)):
        return
    view, blueprint = app.view_functions[rule.endpoint], app.blueprints.get(rule.endpoint.rpartition(".")[0])
    guard: Guard = getattr(view, _ATTRIBUTE, None) or getattr(blueprint, _ATTRIBUTE, require_caller)
    guard(context)


def require_caller(context: RequestContext) -> None:
    context.identify()


def require_admin(context: RequestContext, *also_accepted: str | None) -> None:
    """Refuses a request that has neither the admin key nor the cookie of an admin who has signed in.

    The key counts only as a Bearer token. A browser never adds one by itself, so another site cannot make a request
    in the admin's name. `signed_in` guards the cookie.
    """
    _require_any_admin(context, *also_accepted)
    if actor_of(context).groups is not None:
        raise group_admins.forbidden("You may manage your group's keys and see its usage")


def for_group_admins(view: Guarded) -> Guarded:
    """Marks an admin's view that a group's admin may use too. The view must keep to `actor_of(...).groups`."""
    return guarded_by(_require_any_admin)(view)


def actor_of(context: RequestContext) -> Actor:
    """The admin whom the guard has let in."""
    actor: Actor = context.environ[_ACTOR]
    return actor


def address_of(context: RequestContext) -> str:
    return str(context.gateway.identifier.address_of(context.environ, context.settings))


def _require_any_admin(context: RequestContext, *also_accepted: str | None) -> None:
    if offered := bearer_token(context.environ.get("HTTP_AUTHORIZATION", "")):
        actor = _group_admin_by_key(context, offered)
        if actor is None:
            if not context.holds_secret(offered, [admin_key_or_none(context.settings), *also_accepted], "admin key"):
                raise _unauthorized("This is not the admin key")
            actor = Actor("admin_key")
    elif (actor := _admin_by_cookie(context)) is None:
        raise _unauthorized("This route needs the admin key")
    context.environ[_ACTOR] = actor._replace(origin=address_of(context))
    context.is_traffic = False


def _group_admin_by_key(context: RequestContext, offered: str) -> Actor | None:
    """Raises ApiError if theirs is a key that no longer works. A key that stands for many is nobody's."""
    grants = context.gateway.records.access.grants(context.settings)
    grant = grants.of_key(key_digest(offered))
    if grant is None or grant.key.per_user or not (groups := group_admins.groups_of_key(grants, grant)):
        return None
    caller = context.identify(offered)
    return Actor(caller.id, grant.key.name, groups=groups)


def _admin_by_cookie(context: RequestContext) -> Actor | None:
    if (person := signed_in(context)) is None:
        return None
    member, role = person
    if role.is_admin:
        return Actor(member.id, member.email or member.name)
    groups = group_admins.groups_of_member(context.gateway.records.access.grants(context.settings), member)
    return Actor(member.id, member.email or member.name, groups=groups) if groups else None


def _unauthorized(problem: str) -> ApiError:
    fix = "Send `Authorization: Bearer KEY` with admin_key from the config, or else the file admin_key in data_dir."
    error = ApiError(401, f"{problem}. {fix}", "invalid_admin_key")
    error.headers["WWW-Authenticate"] = "Bearer"
    return error
