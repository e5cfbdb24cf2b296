"""FastChat's programs set no headers. A key reaches the proxy as a URL's userinfo, which becomes Basic auth."""

import base64
import hmac

from llm_server.front.identity import key_in_headers
from llm_server.front.visit import Visit
from llm_server.settings.model import key_digest
from llm_server.wire.errors import ApiError


def offered_key(visit: Visit) -> str | None:
    """The password of `name:KEY@host`, the name of `KEY@host`, or a key in the usual headers."""
    scheme, _, encoded = visit.environ.get("HTTP_AUTHORIZATION", "").partition(" ")
    if scheme.lower() != "basic":
        return key_in_headers(visit.environ)
    try:
        name, _, password = base64.b64decode(encoded).decode("latin-1").partition(":")
    except ValueError:
        return None
    return password or name or None


def holds_registration_key(visit: Visit) -> bool:
    wanted, offered = visit.settings.registration_key, offered_key(visit)
    return bool(wanted and offered and hmac.compare_digest(key_digest(wanted), key_digest(offered)))


def require_registration_key(visit: Visit) -> None:
    if visit.settings.registration_key is None:
        raise ApiError(403, "Registration is off. Set registration_key to let workers join.", "registration_off")
    if not holds_registration_key(visit):
        message = "Joining needs the registration key. Give the controller's address as http://worker:KEY@host:port."
        raise ApiError(401, message, "invalid_registration_key")


def identify_client(visit: Visit) -> None:
    visit.identify(offered_key(visit))
