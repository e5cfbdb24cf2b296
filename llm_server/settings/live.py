"""Follows the config file while a server runs. A file that is refused leaves the last good settings in force."""

import contextlib
import ipaddress
import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from llm_server.settings.document import ConfigError
from llm_server.settings.loading import Source
from llm_server.settings.memory import KeyMemory, LastGood
from llm_server.settings.model import Settings

log = logging.getLogger(__name__)

POLL_SECONDS = 0.4
NEEDS_RESTART = ("listen", "web_processes", "data_dir", "redis_url", "records_url", "log_format")
NEEDS_RESTART_IN_SECTIONS = (("timeouts", "lease"), ("batches", "folder"))
_DATA_DIR_VARIABLE = "_LLM_SERVER_DATA_DIR"


class LiveSettings:
    """`current` is replaced whole, so read it once for each decision."""

    def __init__(self, source: Source) -> None:
        """Raises ConfigError if the file is unusable, unless this process is restarted as part of a running server."""
        self.source = source
        self.problem: str | None = None  # why the file is not, or not wholly, in force
        self.on_change: Callable[[], None] = lambda: None
        inherited = os.environ.get(_DATA_DIR_VARIABLE)
        self._data_dir = Path(inherited) if inherited else source.load().data_dir
        self._copy = LastGood(self._data_dir, source.path) if source.path else None
        self._memory = KeyMemory(source, self._data_dir)
        self._has_had_keys = False
        self._applied: bytes | None = None
        self._file = self._starting_settings()  # as written, but for what needs a restart
        self.current = self._closed_if_in_doubt(self._file)
        self._seen: bytes | None = self._applied

    def _starting_settings(self) -> Settings:
        last_good = self._last_good()
        if last_good is not None and _asks_for_keys(last_good[1]):  # perhaps served by a release that kept no marker
            self.note_keys()
        try:
            raw = self.source.read()
            settings = self.source.parse(raw)
        except ConfigError:
            if last_good is None:
                raise
            self._applied = last_good[0]  # so `check` finds the file changed, and says why it is refused
            return last_good[1]
        self._applied = raw
        self._keep(raw)
        return settings

    def environment(self) -> dict[str, str]:
        """The variables with which a child process finds the last good settings, even while the file is broken."""
        return {_DATA_DIR_VARIABLE: str(self._data_dir)}

    def note_keys(self) -> None:
        """From now on, even after a restart, only `auth_required: false` opens the proxy."""
        self._has_had_keys = True
        self._memory.note_keys()

    def note_addresses(self, bound: Iterable[Any]) -> None:
        """Takes in the addresses of the server's sockets, since gunicorn's own --bind overrides `listen`."""
        found = [(ipaddress.ip_address(address[0]), address[1]) for address in bound if isinstance(address, tuple)]
        if found:
            host, port = min(found, key=lambda each: each[0].is_loopback)
            if host.is_loopback != self.current.listens_on_loopback:
                listen = f"[{host}]:{port}" if host.version == 6 else f"{host}:{port}"
                self.source = self.source.overridden(listen=listen)
                self._file = _changed(self._file, listen=listen)
                self.current = self._closed_if_in_doubt(self._file)

    @property
    def why_closed(self) -> str | None:
        """Why clients need a key, where the file does not ask for one."""
        return self._memory.why_closed(self._file)

    def follow(self) -> None:
        """Catches up with the file, and goes on following it. Call it after any fork."""
        from llm_server.runtime.loops import start_loop  # commands that only read the file need no gevent

        last_good = self._last_good()
        if last_good is not None and last_good[0] != self._applied:  # accepted since this worker's parent started
            self._applied = last_good[0]
            self._put_in_force(last_good[1])
        before = self.current
        for _ in range(2):
            self.check()
        if self._copy and last_good is None and self.current is before and self.problem:
            # The parent's settings may be long out of date, and nothing says what replaced them.
            self.current = _changed(before, keys=(), auth_required=True)
            self.problem += " They were not kept, so the file's keys are refused until it is mended."
            log.error("%s", self.problem)
        # Comparing contents covers every way of saving: in place, by rename and by symlink swap.
        start_loop("Following the config file", self.check, POLL_SECONDS)

    def check(self) -> None:
        """Applies the file once it has read the same twice running, so that a save in progress is left alone."""
        try:
            raw = self.source.read()
        except ConfigError as error:
            if self._seen is None and self._applied is not None:
                self._applied = None
                self._refuse(error)
            self._seen = None
            return
        is_settled, self._seen = raw == self._seen, raw
        if is_settled and raw != self._applied:
            self._applied = raw
            try:
                new = self.source.parse(raw)
            except ConfigError as error:
                self._refuse(error)
            else:
                self._keep(raw)
                self._put_in_force(new)

    def _last_good(self) -> tuple[bytes, Settings] | None:
        if self._copy is not None and (raw := self._copy.read()) is not None:
            with contextlib.suppress(ConfigError):  # a variable that it names may be gone
                return raw, self.source.parse(raw)
        return None

    def _keep(self, raw: bytes) -> None:
        if self._copy is not None:
            self._copy.keep(raw)

    def _closed_if_in_doubt(self, settings: Settings) -> Settings:
        if _asks_for_keys(settings):
            self.note_keys()
        elif settings.auth_required is None and (self._has_had_keys or self._memory.why_closed(settings)):
            return _changed(settings, auth_required=True)
        return settings

    def _put_in_force(self, new: Settings) -> None:
        old = self._file
        kept = {name: getattr(old, name) for name in NEEDS_RESTART if getattr(old, name) != getattr(new, name)}
        names = list(kept)
        for section, name in NEEDS_RESTART_IN_SECTIONS:
            if (value := getattr(getattr(old, section), name)) != getattr(getattr(new, section), name):
                kept[section] = getattr(new, section).model_copy(update={name: value})
                names.append(f"{section}.{name}")
        self._file = _changed(new, **kept)
        self.current = self._closed_if_in_doubt(self._file)
        self.problem = f"Restart to apply: {', '.join(names)}." if names else None
        log.log(logging.WARNING if names else logging.INFO, "Reloaded %s. %s", self.source.path, self.problem or "")
        self.on_change()

    def _refuse(self, error: ConfigError) -> None:
        self.problem = f"The last good settings stay in force. {error}"
        log.error("%s", self.problem)


def _asks_for_keys(settings: Settings) -> bool:
    return bool(settings.keys or settings.sign_on or settings.auth_required)


def _changed(settings: Settings, **changes: Any) -> Settings:
    """Unlike model_copy, it drops the cached properties."""
    return Settings.model_construct(**{name: getattr(settings, name) for name in Settings.model_fields} | changes)
