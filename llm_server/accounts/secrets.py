"""The keys that an admin chooses for the server itself, and what keeps them from being guessed."""

import hmac
import logging
import time
from collections.abc import Iterable

import gevent

from llm_server.accounts.records.admin_key import admin_key, admin_key_path
from llm_server.protocol.errors import ApiError
from llm_server.runtime.recent import put_latest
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
        self._paid_off_at: dict[tuple[str, str], float] = {}

    def is_right(self, offered: str, accepted: Iterable[str | None], client: str, what: str) -> bool:
        """Whether `offered` is an accepted key. It may wait, or raise a 429 that names `what` was being guessed."""
        # Digests, so that not even the key's length shows in the time taken.
        is_right = sum(hmac.compare_digest(key_digest(offered), key_digest(key)) for key in accepted if key) > 0
        if is_right and len(offered) >= UNGUESSABLE_LENGTH:
            return True
        # A short key waits its turn even when it is right. Otherwise a slow answer would already mean "wrong".
        self._wait_for_turn(client, what)
        if is_right and (client, what) in self._paid_off_at:
            self._paid_off_at[client, what] -= SECONDS_PER_GUESS
        return is_right

    def _wait_for_turn(self, client: str, what: str) -> None:
        now = time.monotonic()
        paid_off_at = max(now, self._paid_off_at.get((client, what), now)) + SECONDS_PER_GUESS
        wait = paid_off_at - now - FREE_GUESSES * SECONDS_PER_GUESS
        if wait > LONGEST_WAIT_SECONDS:
            message = f"Too many wrong {what}s came from your address. Wait a moment."
            raise ApiError(429, message, "too_many_guesses", retry_after=wait)
        put_latest(self._paid_off_at, (client, what), paid_off_at, MOST_ADDRESSES)
        if wait > 0:
            gevent.sleep(wait)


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


def admin_key_or_none(settings: Settings) -> str | None:
    try:
        return admin_key(settings)
    except OSError:
        return None
