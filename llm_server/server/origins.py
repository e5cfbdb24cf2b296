"""Which web pages may use the API. Any other is kept from using a proxy that only its visitor can reach."""

from llm_server.accounts.caller import Environ, parse_address
from llm_server.protocol.errors import ApiError
from llm_server.settings.model import Settings

LOCAL_NAMES = frozenset({"localhost", "host.docker.internal", "host.containers.internal"})
PREFLIGHT_SECONDS = 600
EXPOSED_HEADERS = (
    "X-Request-Id, X-Queue-Wait-Ms, X-Queue-Waits, X-Hosted-By, X-Left-Out, Retry-After, x-should-retry, "
    "x-ratelimit-limit-requests, x-ratelimit-remaining-requests, x-ratelimit-reset-requests, "
    "x-ratelimit-limit-tokens, x-ratelimit-remaining-tokens, x-ratelimit-reset-tokens"
)


def cors_headers(environ: Environ, settings: Settings) -> list[tuple[str, str]]:
    """Lets pages on `cors_origins` read the reply. The list is read per request, so it follows a reload."""
    if not settings.cors_origins:
        return []
    headers = {"Vary": "Origin"}
    if is_cors_origin(environ, settings):
        headers["Access-Control-Allow-Origin"] = environ["HTTP_ORIGIN"]
        headers["Access-Control-Expose-Headers"] = EXPOSED_HEADERS
        if environ["REQUEST_METHOD"] == "OPTIONS":
            headers["Access-Control-Allow-Methods"] = "GET, POST, DELETE"
            headers["Access-Control-Allow-Headers"] = environ.get("HTTP_ACCESS_CONTROL_REQUEST_HEADERS", "")
            headers["Access-Control-Allow-Private-Network"] = "true"  # Chrome asks, for a public page and a local proxy
            headers["Access-Control-Max-Age"] = str(PREFLIGHT_SECONDS)
    return list(headers.items())


def refuse_foreign_pages(environ: Environ, settings: Settings, needs_key: bool) -> None:
    host = environ.get("HTTP_HOST", "").lower()
    if settings.listens_on_loopback and not needs_key and not _is_known_host(host, settings):
        # A page whose own name has been pointed at 127.0.0.1 is same-origin, but still sends that name.
        raise ApiError(403, "This Host is not allowed. If it is yours, add it to allowed_hosts.", "host_not_allowed")
    origin = environ.get("HTTP_ORIGIN")
    only_reads = environ["REQUEST_METHOD"] in ("GET", "HEAD", "OPTIONS") and "HTTP_UPGRADE" not in environ
    if origin is None or only_reads or origin.lower().partition("://")[2] == host or is_cors_origin(environ, settings):
        return
    fix = "/admin and /account take no other" if _takes_cookies(environ) else "If it is yours, add it to cors_origins"
    raise ApiError(403, f"This Origin is not allowed. {fix}.", "origin_not_allowed")


def is_cors_origin(environ: Environ, settings: Settings) -> bool:
    """Whether the request comes from a page that `cors_origins` lets in. It lets none into /admin or /account."""
    origin = environ.get("HTTP_ORIGIN")
    if not origin or _takes_cookies(environ):
        return False
    return "*" in settings.cors_origins or origin.lower() in settings.cors_origins


def _takes_cookies(environ: Environ) -> bool:
    path: str = environ.get("PATH_INFO", "")
    return path.lstrip("/").partition("/")[0] in ("admin", "account")


def _is_known_host(host: str, settings: Settings) -> bool:
    if not host or parse_address(host[:64]) is not None:  # an address cannot be rebound
        return True
    name = host.partition(":")[0].rstrip(".")
    if name in LOCAL_NAMES or name.endswith(".localhost"):
        return True
    return any(allowed.lower() in (name, host, "*") for allowed in settings.allowed_hosts)
