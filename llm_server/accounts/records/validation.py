"""Checks what an admin asks for: a key's name and terms, and whom to ban. The YAML's own model sets the bounds."""

import contextlib
import re
from collections.abc import Mapping
from types import MappingProxyType

from pydantic import ValidationError

from llm_server.accounts.records import periods
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.fields import optional
from llm_server.protocol.jsonio import Json
from llm_server.settings import values
from llm_server.settings.model import Group, Key, KeyLimits

QUOTAS = MappingProxyType(
    {"tokens_per_day": int, "tokens_per_month": int, "budget_per_day": float, "budget_per_month": float}
)
MODEL_LIMITS = MappingProxyType({**QUOTAS, "requests_per_minute": int, "tokens_per_minute": int})
TERMS = MappingProxyType(
    {
        "priority": int,
        "weight": float,
        "models": list,
        "limits": dict,
        "system": bool,
        "overflow": bool,
        "joined": bool,
        "per_user": bool,
        "each_user": dict,
        "max_users": int,
        "expires": str,
        **QUOTAS,
        "per_model": dict,
    }
)
KEY_TERMS = MappingProxyType({**TERMS, "group": str})
GROUP_TERMS = MappingProxyType({**TERMS, "share_cache": bool, "admins": list})
EACH_USER = MappingProxyType({**QUOTAS, "per_model": dict, "limits": dict})
NONE = "none"  # how a flag or a cell spells null
DEFAULT = "default"  # takes one limit back to the per-IP value, since null lifts it


def changed_terms(terms: Json, changes: Json, known: Mapping[str, type] = KEY_TERMS) -> Json:
    """Applies and checks changes. Null takes a term back to its default. For a group, pass GROUP_TERMS."""
    changed = _merged(terms, changes, known, "")
    if "expires" in changed:
        changed["expires"] = periods.read_day(changed["expires"], "expires")
    try:
        if known is GROUP_TERMS:
            Group.model_validate({**changed, "name": "any"})
        else:
            as_key("any", "0" * 64, changed)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].replace("Value error, ", "must ").replace("Input should", "must")
        raise bad_field(".".join(part for part in problem["loc"] if isinstance(part, str)), reason) from None
    return changed


def _merged(terms: Json, changes: Json, known: Mapping[str, type], where: str) -> Json:
    refuse_unknown(changes, *known)
    changed = dict(terms)
    for name, value in changes.items():
        is_one_of_a_list = known[name] is list and isinstance(value, str)
        changed[name] = [value] if is_one_of_a_list else optional(changes, name, known[name], where)
    if changes.get("limits") is not None:
        limits = terms.get("limits", {}) | changes["limits"]
        refuse_unknown(limits, *KeyLimits.model_fields)
        kept = (name for name, value in limits.items() if value != DEFAULT)
        changed["limits"] = {name: optional(limits, name, int, f"{where}limits.") for name in kept} or None
    if changes.get("per_model") is not None:
        per_model, inside = dict(terms.get("per_model", {})), f"{where}per_model."
        for glob in changes["per_model"]:
            asked = optional(changes["per_model"], glob, dict, inside)
            own = {} if asked is None else _merged(per_model.get(glob, {}), asked, MODEL_LIMITS, f"{inside}{glob}.")
            per_model[glob] = own
        changed["per_model"] = {glob: own for glob, own in per_model.items() if own} or None
    if changes.get("each_user") is not None:
        changed["each_user"] = (
            _merged(terms.get("each_user", {}), changes["each_user"], EACH_USER, "each_user.") or None
        )
    return {name: value for name, value in changed.items() if value is not None}


def refuse_unknown(given: Json, *known: str) -> None:
    if unknown := sorted(given.keys() - set(known)):
        raise bad_field(unknown[0][:100], f"is not one of {', '.join(known)}")


def as_key(name: str, digest: str, terms: Json) -> Key:
    return Key.model_validate({**terms, "name": name, "key_sha256": digest})


class UnknownName(ApiError):
    """`lister` is the subcommand that shows the names. Only a command knows the --config that it needs."""

    def __init__(self, message: str, lister: str, param: str | None = None) -> None:
        super().__init__(404, message, "not_found", param=param)
        self.lister = lister


def check_name(name: object) -> str:
    if not isinstance(name, str):
        raise bad_field("name", "must be a string")
    try:
        values.name(name)
    except ValueError as error:
        raise ApiError(400, f"{name[:40]!r} cannot be a name: {error}.", "invalid_value", param="name") from None
    if name != name.strip() or name.startswith("/") or name in (".", ".."):
        problem = "it must fit in a URL's path, so it cannot be . or .., start with / or have a space at either end"
        raise ApiError(400, f"{name!r} cannot be a name: {problem}.", "invalid_value", param="name")
    return name


def read_client(text: str) -> str:
    """`key:NAME`, `group:NAME`, a user's id or `ip:NETWORK`, in one spelling. A bare address or CIDR will do."""
    with contextlib.suppress(ValueError):
        kind, _, name = text.partition(":")
        if kind in ("key", "group"):
            return f"{kind}:{values.name(name)}"
        if is_user_id(text):
            return text
        network = values.network(text.strip().removeprefix("ip:").partition("%")[0])
        return f"ip:{network.removesuffix('/128' if ':' in network else '/32')}"
    raise bad_field(
        "client", "must be an IP address, a CIDR range such as 10.0.0.0/8, key:NAME, group:NAME or a user's id"
    )


def is_user_id(text: str) -> bool:
    return text.isprintable() and bool(re.fullmatch(r"user:(.{1,200}/([0-9a-f]{16}|others)|[0-9a-f]{32})", text))
