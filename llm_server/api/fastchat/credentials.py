"""FastChat's programs set no headers. A key reaches the proxy as a URL's userinfo, which becomes Basic auth."""

import base64

from llm_server.accounts.caller import key_in_headers
from llm_server.protocol.errors import ApiError
from llm_server.server.context import RequestContext


def offered_key(context: RequestContext) -> str | None:
    """The password of `name:KEY@host`, the name of `KEY@host`, or a key in the usual headers."""
    scheme, _, encoded = context.environ.get("HTTP_AUTHORIZATION", "").partition(" ")
    if scheme.lower() != "basic":
        return key_in_headers(context.environ)
    try:
        name, _, password = base64.b64decode(encoded).decode("latin-1").partition(":")
    except ValueError:
        return None
    return password or name or None


def holds_registration_key(context: RequestContext) -> bool:
    wanted, offered = context.settings.registration_key, offered_key(context)
    return bool(wanted and offered and context.holds_secret(offered, [wanted], "registration key"))


def require_registration_key(context: RequestContext) -> None:
    if context.settings.registration_key is None:
        raise ApiError(403, "Registration is off. Set registration_key to let workers join.", "registration_off")
    if not holds_registration_key(context):
        message = "Joining needs the registration key. Give the controller's address as http://worker:KEY@host:port."
        raise ApiError(401, message, "invalid_registration_key")


def identify_client(context: RequestContext) -> None:
    context.identify(offered_key(context))


def identify_client_or_worker(context: RequestContext) -> None:
    """Lets in a client, or else a worker, which is shown what a client without a key would see."""
    try:
        identify_client(context)
    except ApiError:
        if not holds_registration_key(context):
            raise
        context.treat_as_anonymous()
