"""What is remembered of a config file between starts: its last good copy, and that it has been served with keys."""

import contextlib
import hashlib
import logging
import os
from pathlib import Path

import platformdirs

from llm_server.runtime.files import replacing
from llm_server.settings.loading import DEFAULT_PATH, Source
from llm_server.settings.model import Settings

log = logging.getLogger(__name__)

NOTE = "While this file exists, clients of {} need a key, unless it says auth_required: false.\n"


class LastGood:
    """It may hold keys, so only its owner can read it. Each config file has its own copy in the data directory."""

    def __init__(self, data_dir: Path, config_path: Path) -> None:
        self.path = data_dir / f"last-good-{hashlib.sha256(os.fsencode(config_path)).hexdigest()[:12]}.yml"

    def read(self) -> bytes | None:
        try:
            return self.path.read_bytes()
        except OSError:
            return None

    def keep(self, raw: bytes) -> None:
        if raw == self.read():
            return
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(self.path) as file:
                file.write(raw)
        except OSError as error:
            log.warning("Cannot keep a copy of the settings in %s: %s", self.path.parent, error.strerror)
            with contextlib.suppress(OSError):
                self.path.unlink()  # an older copy could bring back a removed key


class KeyMemory:
    """Any one marker is enough. There are several, since a folder may be read-only, or be replaced in a deployment."""

    def __init__(self, source: Source, data_dir: Path) -> None:
        self._has_file = source.path is not None
        config_path = source.path or DEFAULT_PATH.absolute()  # the whole file may be what was lost
        self._config_path = os.path.normpath(config_path)
        name = f"has_keys-{hashlib.sha256(os.fsencode(self._config_path)).hexdigest()[:12]}"
        self._beside = config_path.with_name(f".{config_path.name}.has_keys")
        self._at_home = platformdirs.user_data_path("llm-server") / name
        self._markers = (self._beside, self._at_home, data_dir / name)

    def note_keys(self) -> None:
        for marker in self._markers if self._has_file else ():
            with contextlib.suppress(OSError):
                marker.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with marker.open("x", encoding="utf-8", errors="replace") as file:
                    file.write(NOTE.format(self._config_path))

    def why_closed(self, settings: Settings) -> str | None:
        """Why clients need a key although these settings ask for none. None if they need none, or the settings say."""
        if settings.auth_required is not None or settings.keys or settings.sign_on:
            return None
        if any(map(os.path.exists, self._markers)):
            return f"{self._config_path} has been served with keys. If it has lost a line, such as data_dir, restore it"
        if not settings.listens_on_loopback:
            return f"the proxy listens on {settings.listen}, beyond loopback"
        if self._has_file and not (_can_make(self._beside) or _can_make(self._at_home)):
            return f"no note of earlier keys can be kept in {self._beside.parent} or {self._at_home.parent}"
        return None


def ways_on(source: Source) -> str:
    """What to do about a proxy that needs a key, and has none."""
    opening = f"write `auth_required: false` in {source.path or DEFAULT_PATH}"
    return f"Make a key with `{source.command('keys add NAME')}`, or let everyone in: {opening}."


def _can_make(path: Path) -> bool:
    nearest = next(folder for folder in path.parents if os.path.exists(folder))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK)
