"""Keeps the server's own keys, which an admin may have chosen short, from being guessed."""

import hmac
import time
from collections.abc import Iterable

import gevent

from llm_server.protocol.errors import ApiError
from llm_server.runtime.recent import put_latest
from llm_server.settings.model import key_digest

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
        # A short key waits even when it is right. Otherwise a slow answer would already mean "wrong".
        self._slow_down(client, what)
        if is_right and (client, what) in self._paid_off_at:
            self._paid_off_at[client, what] -= SECONDS_PER_GUESS
        return is_right

    def _slow_down(self, client: str, what: str) -> None:
        now = time.monotonic()
        paid_off_at = max(now, self._paid_off_at.get((client, what), now)) + SECONDS_PER_GUESS
        wait = paid_off_at - now - FREE_GUESSES * SECONDS_PER_GUESS
        if wait > LONGEST_WAIT_SECONDS:
            message = f"Too many wrong {what}s came from your address. Wait a moment."
            raise ApiError(429, message, "too_many_guesses", retry_after=wait)
        put_latest(self._paid_off_at, (client, what), paid_off_at, MOST_ADDRESSES)
        if wait > 0:
            gevent.sleep(wait)
