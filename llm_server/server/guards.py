"""Who may use a route. It needs a caller, unless it or its blueprint is marked `public` or has a guard of its own."""

from collections.abc import Callable
from typing import TypeVar

import flask

from llm_server.accounts.caller import bearer_token
from llm_server.accounts.secrets import admin_key_or_none
from llm_server.protocol.errors import ApiError
from llm_server.server.context import RequestContext
from llm_server.server.sessions import signed_in

Guard = Callable[[RequestContext], object]  # raises ApiError to refuse the request
Guarded = TypeVar("Guarded", bound=Callable[..., object] | flask.Blueprint)

_ATTRIBUTE = "llm_server_guard"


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
    if not (offered := bearer_token(context.environ.get("HTTP_AUTHORIZATION", ""))):
        if (person := signed_in(context)) and person[1].is_admin:
            context.is_traffic = False
            return
        raise _unauthorized("This route needs the admin key")
    if not context.holds_secret(offered, [admin_key_or_none(context.settings), *also_accepted], "admin key"):
        raise _unauthorized("This is not the admin key")
    context.is_traffic = False


def _unauthorized(problem: str) -> ApiError:
    fix = "Send `Authorization: Bearer KEY` with admin_key from the config, or else the file admin_key in data_dir."
    error = ApiError(401, f"{problem}. {fix}", "invalid_admin_key")
    error.headers["WWW-Authenticate"] = "Bearer"
    return error
