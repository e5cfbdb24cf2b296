"""The admin key: the one in the settings, else one kept in the data directory."""

import fcntl
import logging
import os
import secrets
from pathlib import Path

from llm_server.settings.model import Settings

log = logging.getLogger(__name__)


def admin_key(settings: Settings) -> str:
    """Makes the file if it is missing. Raises OSError if that cannot be done, or it cannot be read."""
    if settings.admin_key:
        return settings.admin_key
    path = admin_key_path(settings)
    return _read(path) or _make(path)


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


def admin_key_path(settings: Settings) -> Path:
    return settings.data_dir / "admin_key"


def _read(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            return file.read().strip()
    except FileNotFoundError:
        return ""


def _make(path: Path) -> str:
    """Of several processes that start together, the first to get the lock chooses the key."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+", encoding="utf-8", errors="replace") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if key := file.read().strip():
            return key
        key = f"admin-{secrets.token_urlsafe(32)}"
        os.fchmod(file.fileno(), 0o600)
        file.write(f"{key}\n")
        file.flush()
        os.fsync(file.fileno())
        return key
