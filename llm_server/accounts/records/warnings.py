"""Warnings about terms that are valid, but probably not what the admin meant."""

from collections.abc import Collection, Sequence

from llm_server.accounts.records import periods
from llm_server.protocol.jsonio import Json
from llm_server.settings.model import Settings
from llm_server.settings.warnings import NO_PRICES, is_known, known_models, no_such_model


def warnings_about(listed: Sequence[Json], settings: Settings, live_models: Collection[str]) -> list[str]:
    """Warnings for these keys or groups, as listings describe them. `live_models` are what backends list now."""
    warnings = []
    days = {entry["expires"] for entry in listed if entry["expires"]}
    if past := sorted(day for day in days if day < periods.current()[0]):
        what = "the key has" if len(listed) == 1 and "hint" in listed[0] else "keys with that date have"
        warnings += [f"{day} is in the past, so {what} already expired." for day in past[:10]]
    keys = [entry for entry in listed if "hint" in entry]
    if any(key["each_user"] and not (key["per_user"] or key["group"] or key["user_id"]) for key in keys):
        warnings.append("each_user has no effect on a key that is not per_user.")
    if any(key["group"] and "weight" in key["own_terms"] for key in keys):
        warnings.append("A key's own weight has no effect in a group, whose keys have one share.")
    allowances = [each for entry in listed for each in (entry, entry["each_user"])]
    per_model = [each.get("per_model", {}) for each in allowances]
    quotas = [*allowances, *(limits for each in per_model for limits in each.values())]
    if not settings.prices and any(each.get("budget_per_day") or each.get("budget_per_month") for each in quotas):
        warnings.append(NO_PRICES)
    if models := known_models(settings, live_models):
        asked = {glob for entry in listed for glob in entry["models"] or ()}
        unknown = sorted(glob for glob in asked if not is_known(glob, models, settings.aliases))
        unknown += sorted({glob for each in per_model for glob in each if not is_known(glob, models)})  # no aliases
        warnings += [no_such_model(glob, models) for glob in unknown[:10]]
    return warnings
