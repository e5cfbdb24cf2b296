"""The cookie of a person who has signed in, and what keeps another site from using it."""

from urllib.parse import SplitResult, urlsplit

from werkzeug.http import parse_cookie
from werkzeug.wrappers import Response

from llm_server.accounts.access import banned
from llm_server.accounts.identity import identity_in_headers
from llm_server.accounts.records import members, periods
from llm_server.accounts.records.grants import Role
from llm_server.accounts.records.keys_and_bans import Member
from llm_server.protocol.errors import ApiError
from llm_server.server.context import RequestContext
from llm_server.settings.model import Settings

SIGN_IN = "llm_server_session"


def read_cookie(context: RequestContext, name: str) -> str:
    return parse_cookie(context.environ).get(_full_name(name, context.settings), "")


def set_cookie(context: RequestContext, response: Response, name: str, value: str, seconds: float) -> None:
    """An empty value removes it. It must be Lax, since the provider sends the browser back from another site."""
    url = _public_url(context.settings)
    is_secure = (url and url.scheme == "https") or context.environ.get("HTTP_X_FORWARDED_PROTO") == "https"
    name, max_age = _full_name(name, context.settings), int(seconds) + 1 if value else 0
    path = (url.path or "/") if url else None
    response.set_cookie(name, value, max_age, path=path, secure=bool(is_secure), httponly=True, samesite="Lax")


def widen_cookie(context: RequestContext, response: Response, seconds: float) -> None:
    """Sets the sign-in's cookie again, from /account, so that /admin gets it too.

    With no public_url, only the browser knows the sub-path. It confines a cookie with no Path to the route's folder.
    """
    if cookie := read_cookie(context, SIGN_IN):
        set_cookie(context, response, SIGN_IN, cookie, seconds)


def _public_url(settings: Settings) -> SplitResult | None:
    return urlsplit(settings.sign_on.oidc.public_url) if settings.sign_on and settings.sign_on.oidc else None


def _full_name(name: str, settings: Settings) -> str:
    """With __Host-, a neighbouring subdomain cannot plant a cookie of that name. Browsers allow it only for Path=/."""
    if (url := _public_url(settings)) is None or url.scheme != "https":
        return name
    return f"__Secure-{name}" if url.path else f"__Host-{name}"


def signed_in(context: RequestContext) -> tuple[Member, Role] | None:
    """Whom this request's cookie stands for, by today's rules. Raises ApiError if they are banned, or it is forged."""
    settings, records = context.settings, context.gateway.records
    if settings.sign_on is None or not (cookie := read_cookie(context, SIGN_IN)):
        return None
    if (member_id := members.whose_cookie(records.store, cookie)) is None:
        return None
    at_the_proxy = identity_in_headers(context.environ, settings)
    if at_the_proxy and at_the_proxy.id != member_id:  # someone else has since signed in with this browser
        return None
    if member_id not in records.access.grants(settings).stored.members:  # another front signed them in a moment ago
        records.sync()
    grants = records.access.grants(settings)
    member = grants.stored.members.get(member_id)
    if member is None or (role := grants.role_of(member)).last_day < periods.current()[0]:
        return None
    if grants.stored.bans_any([member.id]):
        raise banned()
    refuse_other_sites(context)
    return member, role


def refuse_other_sites(context: RequestContext) -> None:
    """A form cannot send this header, and another site's script only after a preflight, which these routes refuse."""
    environ = context.environ
    if environ["REQUEST_METHOD"] in ("GET", "HEAD"):
        return
    is_own_page = environ.get("HTTP_SEC_FETCH_SITE", "same-origin") == "same-origin"
    if not is_own_page or environ.get("HTTP_X_REQUESTED_WITH") != "llm-server":
        message = "A change made with a cookie must come from this server's page, with `X-Requested-With: llm-server`."
        raise ApiError(403, message, "cross_site_request")
