"""Warnings about terms that are valid, but probably not what the admin meant."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from llm_server.protocol.jsonio import Json
from llm_server.records import periods
from llm_server.settings.model import Settings


def doubts_about(listed: Sequence[Json], settings: Settings, live_models: Collection[str]) -> list[str]:
    """Warnings for these keys or groups, as listings describe them. `live_models` are what backends list now."""
    doubts = []
    days = {entry["expires"] for entry in listed if entry["expires"]}
    if past := sorted(day for day in days if day < periods.current()[0]):
        what = "the key has" if len(listed) == 1 and "hint" in listed[0] else "keys with that date have"
        doubts += [f"{day} is in the past, so {what} already expired." for day in past[:10]]
    keys = [entry for entry in listed if "hint" in entry]
    if any(key["each_user"] and not (key["per_user"] or key["group"] or key["user_id"]) for key in keys):
        doubts.append("each_user has no effect on a key that is not per_user.")
    if any(key["group"] and "weight" in key["own_terms"] for key in keys):
        doubts.append("A key's own weight has no effect in a group, whose keys have one share.")
    if live_models or (settings.cluster and all(backend.models for backend in settings.cluster)):
        models = sorted({*live_models, *(model for backend in settings.cluster for model in backend.models or ())})
        asked = {glob for entry in listed for glob in entry["models"] or ()}
        doubts += [
            f"No backend has a model that matches {glob!r}. They have: {', '.join(map(repr, models[:20]))}."
            for glob in sorted(glob for glob in asked if not _is_known(glob, models, settings))[:10]
        ]
    return doubts


def _is_known(glob: str, models: list[str], settings: Settings) -> bool:
    names = (*models, *(model.removesuffix(":latest") for model in models), *settings.aliases)
    return any(name == glob or fnmatchcase(name, glob) for name in names) or any(
        fnmatchcase(glob, alias) for alias in settings.aliases
    )
