"""What the audit trail says of a reading of the config file. It never shows a secret, nor a hash of one."""

import contextlib
import pwd
import socket
from pathlib import Path
from typing import Any, NamedTuple

from llm_server.accounts.records import audit
from llm_server.accounts.records.listings import terms_set_by
from llm_server.accounts.records.owners import opaque_id
from llm_server.accounts.records.store import Store
from llm_server.protocol.jsonio import Json
from llm_server.settings.model import Backend, Group, JoinToken, Key, Settings

HIDDEN = "(not shown)"
_SHOWN_OF_A_BACKEND = frozenset({"name", "concurrent_gens", "reserved_slots", "mode", "models", "hosted", "devices"})


class Reading(NamedTuple):
    by: audit.Actor
    events: list[tuple[str, str, Json]]
    saved: str  # the same for every process that reads this save of the file

    def note(self, store: Store) -> None:
        audit.note_all(store, self.by, self.events, once=self.saved)


def reading_of(path: Path, old: Settings | None, new: Settings) -> Reading:
    """With no `old`, it is a start. Nothing says who edited a file, so its owner stands for them."""
    owner, saved_at, host = "", 0, socket.gethostname()
    with contextlib.suppress(OSError, KeyError):  # it may be gone again, and its owner may have no name
        status = path.stat()
        saved_at = status.st_ctime_ns
        owner = pwd.getpwuid(status.st_uid).pw_name
    if old is None:
        events: list[tuple[str, str, Json]] = [("config.load", str(path), {})]
    else:
        names = [name for name in Settings.model_fields if getattr(old, name) != getattr(new, name)]
        events = [("config.reload", str(path), {"settings": {"new": names}}), *_changed_entries(old, new)]
    return Reading(audit.Actor("config", owner, host), events, opaque_id(host, str(path), saved_at, old is None))


def _changed_entries(old: Settings, new: Settings) -> list[tuple[str, str, Json]]:
    before, after, events = _entries(old), _entries(new), []
    for kind, target in {**before, **after}:
        was, now = before.get((kind, target)), after.get((kind, target))
        if was != now:
            changes = audit.differences(_shown(was), _shown(now))
            if was and now:
                hidden = (name for name in type(now).model_fields if getattr(was, name) != getattr(now, name))
                changes |= {name: {"new": HIDDEN} for name in hidden if name not in {**_shown(was), **_shown(now)}}
            if isinstance(backend := now or was, Backend):
                changes.setdefault("name", {"new": backend.label})
            verb = "add" if was is None else "update" if now is not None else "lift" if kind == "ban" else "remove"
            events.append((f"{kind}.{verb}", target, changes))
    return events


def _entries(settings: Settings) -> dict[tuple[str, str], Any]:
    return {
        **{("key", f"key:{key.name}"): key for key in settings.keys},
        **{("group", f"group:{group.name}"): group for group in settings.groups},
        **{("backend", f"backend:{backend.id}"): backend for backend in settings.cluster},
        **{("join_token", f"join_token:{token.name}"): token for token in settings.join_tokens},
        **{("ban", f"ip:{network}"): "" for network in settings.banned},
    }


def _shown(entry: object) -> Json:
    if isinstance(entry, Backend):
        shown = entry.model_dump(mode="json", include=set(_SHOWN_OF_A_BACKEND), exclude_unset=True)
        return {"backend_url": entry.public_url, **shown}
    if isinstance(entry, JoinToken):
        return entry.model_dump(mode="json", include={"models", "max_workers"})
    return terms_set_by(entry) if isinstance(entry, Key | Group) else {}
