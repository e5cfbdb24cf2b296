"""Decides where the records live. The data directory says where they were last kept, and if they have held keys."""

import contextlib
import os
import shutil
from pathlib import Path

from llm_server.settings.model import Settings
from llm_server.settings.values import without_credentials

PRIVATE = "private"  # in the data directory, under `serve`
UNDECIDED = "undecided"  # a command put them in redis_url before any server had run
LEAST_FREE_BYTES = 2**16


def private_folder(data_dir: Path) -> Path:
    return data_dir / "records"


def was_given_private(settings: Settings) -> bool:
    """Whether this process was given the private Redis by `serve`."""
    return settings.records_url == f"unix://{(settings.data_dir / 'sockets').resolve() / 'records.sock'}"


def should_use_private(settings: Settings, is_serve_running: bool) -> bool:
    """Whether a command should use the private records.

    Without records_url, `serve` and the separate roles keep them in different places. It follows whichever ran last.
    """
    if settings.records_url:
        return False
    if is_serve_running:
        return True
    place = last_place(settings.data_dir)
    if place == without_credentials(settings.queue_url):
        return False
    return settings.redis_url is None or place == PRIVATE or holds_private_records(settings.data_dir)


def has_run_separate_roles(data_dir: Path) -> bool:
    return last_place(data_dir) not in (None, PRIVATE)


def is_disk_full(data_dir: Path) -> bool:
    with contextlib.suppress(OSError):
        return shutil.disk_usage(private_folder(data_dir)).free < LEAST_FREE_BYTES
    return False


def holds_private_records(data_dir: Path) -> bool:
    with contextlib.suppress(OSError):
        return any(path.stat().st_size for path in private_folder(data_dir).glob("**/*.aof"))
    return False


def last_place(data_dir: Path) -> str | None:
    """PRIVATE, UNDECIDED or a URL without credentials."""
    with contextlib.suppress(OSError, ValueError):
        return (data_dir / "records_place").read_text("utf-8").strip() or None
    return None


def note_place(data_dir: Path, place: str) -> None:
    if last_place(data_dir) != place:
        _write(data_dir / "records_place", place)


def keys_marker(data_dir: Path) -> Path:
    """It outlasts the records, so that losing them cannot open the proxy."""
    return data_dir / "has_keys"


def has_had_keys(data_dir: Path) -> bool:
    return os.path.exists(keys_marker(data_dir))


def note_keys(data_dir: Path) -> None:
    if not has_had_keys(data_dir):
        _write(keys_marker(data_dir), "While this file exists, clients need a key unless auth_required is false.")


def _write(path: Path, line: str) -> None:
    with contextlib.suppress(OSError):  # a front may run with no disk of its own
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_text(f"{line}\n", "utf-8")
