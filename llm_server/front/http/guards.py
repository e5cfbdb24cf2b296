"""Who may use the admin routes.

The key counts only in the Authorization header. A browser never adds a Bearer token by itself, so another site
cannot make a request in the admin's name.
"""

import hmac
import logging
import time

import flask
import gevent

from llm_server.front.auth.caller import address_id
from llm_server.front.http.context import current_context
from llm_server.protocol.errors import ApiError
from llm_server.records.admin_key import admin_key, admin_key_path
from llm_server.settings.model import Settings, key_digest

log = logging.getLogger(__name__)

FREE_GUESSES = 5
SECONDS_PER_GUESS = 0.5
LONGEST_WAIT_SECONDS = 3
MOST_ADDRESSES = 10_000
UNGUESSABLE_LENGTH = 32


class Guesses:
    """Spaces out the tries from each address, whether they come one after another or all at once."""

    def __init__(self) -> None:
        self._paid_off_at: dict[str, float] = {}

    def wait_for_turn(self, client: str) -> None:
        now = time.monotonic()
        paid_off_at = max(now, self._paid_off_at.get(client, now)) + SECONDS_PER_GUESS
        wait = paid_off_at - now - FREE_GUESSES * SECONDS_PER_GUESS
        if wait > LONGEST_WAIT_SECONDS:
            message = "Too many wrong admin keys came from your address. Wait a moment."
            raise ApiError(429, message, "too_many_guesses", retry_after=wait)
        self._paid_off_at.pop(client, None)
        self._paid_off_at[client] = paid_off_at
        if len(self._paid_off_at) > MOST_ADDRESSES:
            del self._paid_off_at[next(iter(self._paid_off_at))]
        if wait > 0:
            gevent.sleep(wait)

    def refund(self, client: str) -> None:
        if client in self._paid_off_at:
            self._paid_off_at[client] -= SECONDS_PER_GUESS


def require_admin(allow_metrics_key: bool = False) -> None:
    """Raises ApiError unless the current request carries the admin key."""
    context = current_context()
    scheme, _, offered = context.environ.get("HTTP_AUTHORIZATION", "").partition(" ")
    if scheme.lower() != "bearer" or not (offered := offered.strip()):
        raise _unauthorized("This route needs the admin key")
    accepted = [_admin_key_or_none(context.settings), context.settings.metrics_key if allow_metrics_key else None]
    # Digests, so that not even the key's length shows in the time taken.
    is_right = sum(hmac.compare_digest(key_digest(offered), key_digest(key)) for key in accepted if key) > 0
    if is_right and len(offered) >= UNGUESSABLE_LENGTH:
        return
    # A short key waits its turn even when it is right. Otherwise a slow answer would already mean "wrong".
    guesses: Guesses = flask.current_app.extensions["admin_guesses"]
    client = address_id(context.gateway.identifier.address_of(context.environ, context.settings))
    guesses.wait_for_turn(client)
    if not is_right:
        raise _unauthorized("This is not the admin key")
    guesses.refund(client)


def prepare_admin_key(settings: Settings) -> None:
    """Makes the key's file at first start, and says where it is."""
    if settings.admin_key:
        return
    path = admin_key_path(settings)
    try:
        admin_key(settings)
    except OSError as error:
        log.warning("The admin routes are closed: cannot use %s (%s). Set admin_key or data_dir.", path, error.strerror)
    else:
        log.info("The admin key is in %s", path)


def _admin_key_or_none(settings: Settings) -> str | None:
    try:
        return admin_key(settings)
    except OSError:
        return None


def _unauthorized(problem: str) -> ApiError:
    fix = "Send `Authorization: Bearer KEY` with admin_key from the config, or else the file admin_key in data_dir."
    error = ApiError(401, f"{problem}. {fix}", "invalid_admin_key")
    error.headers["WWW-Authenticate"] = "Bearer"
    return error
