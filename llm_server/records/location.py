"""What the data directory says about the records: where they were last kept, and whether they have held keys."""

import contextlib
import os
from pathlib import Path

from llm_server.settings.model import Settings

PRIVATE = "private"  # in the data directory, under `serve`
UNDECIDED = "undecided"  # a command put them in redis_url before any server had run


def private_folder(data_dir: Path) -> Path:
    return data_dir / "records"


def is_private(settings: Settings) -> bool:
    """Whether this process was given the private Redis by `serve`."""
    return settings.records_url == f"unix://{(settings.data_dir / 'sockets').resolve() / 'records.sock'}"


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
