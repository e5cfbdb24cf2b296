"""Follows the config file while the process runs."""

import logging
import time
from collections.abc import Callable
from typing import NoReturn

from llm_server.settings.document import ConfigError
from llm_server.settings.loading import Source

log = logging.getLogger(__name__)

POLL_SECONDS = 0.4
NEEDS_RESTART = ("listen", "web_processes", "data_dir", "redis_url", "records_url", "log_format")


class LiveSettings:
    """`current` is replaced whole, so read it once for each decision."""

    def __init__(self, source: Source) -> None:
        self.source = source
        raw = source.read()
        self._applied: bytes | None = raw
        self._seen: bytes | None = raw
        self.current = source.parse(raw)
        self.problem: str | None = None  # why the file is not, or not wholly, in force
        self.on_change: Callable[[], None] = lambda: None

    def follow(self) -> NoReturn:
        # Comparing contents covers every way of saving: in place, by rename and by symlink swap.
        while True:
            time.sleep(POLL_SECONDS)
            self.check()

    def check(self) -> None:
        """Apply the file once it has read the same twice running, so that a save in progress is left alone."""
        try:
            raw = self.source.read()
        except ConfigError as error:
            if self._seen is None and self._applied is not None:
                self._applied = None
                self._refuse(str(error))
            self._seen = None
            return
        if raw == self._seen and raw != self._applied:
            self._applied = raw
            try:
                self._apply(raw)
            except ConfigError as error:
                self._refuse(str(error))
        self._seen = raw

    def _apply(self, raw: bytes) -> None:
        old, new = self.current, self.source.parse(raw)
        if not raw.strip():
            raise ConfigError(f"{self.source.path} is empty. Write {{}} in it if you mean every default.")
        was_closed = old.auth_required or (old.auth_required is None and old.keys)
        if was_closed and not new.keys and new.auth_required is None:
            raise ConfigError(
                f"{self.source.path} has no keys and no auth_required, which could open the proxy to everyone. "
                "Set auth_required to true or false."
            )
        kept = {name: getattr(old, name) for name in NEEDS_RESTART if getattr(old, name) != getattr(new, name)}
        names = list(kept)
        if old.timeouts.lease != new.timeouts.lease:
            kept["timeouts"] = new.timeouts.model_copy(update={"lease": old.timeouts.lease})
            names.append("timeouts.lease")
        self.current = new.model_copy(update=kept)
        self.problem = f"Restart to apply: {', '.join(names)}." if names else None
        log.log(logging.WARNING if names else logging.INFO, "Reloaded %s. %s", self.source.path, self.problem or "")
        self.on_change()

    def _refuse(self, reason: str) -> None:
        self.problem = f"The last good settings stay in force. {reason}"
        log.error("%s", self.problem)
