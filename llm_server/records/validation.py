"""Checks what an admin asks for: a key's name and terms, and whom to ban. The YAML's own model sets the bounds."""

import contextlib
from types import MappingProxyType

from pydantic import ValidationError

from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.fields import optional
from llm_server.protocol.jsonio import Json
from llm_server.records import periods
from llm_server.settings import values
from llm_server.settings.model import Key, KeyLimits

TERMS = MappingProxyType(
    {
        "priority": int,
        "weight": float,
        "models": list,
        "limits": dict,
        "system": bool,
        "per_user": bool,
        "expires": str,
        "tokens_per_day": int,
        "tokens_per_month": int,
    }
)
DEFAULT = "default"  # takes one limit back to the per-IP value, since null lifts it


def changed_terms(terms: Json, changes: Json) -> Json:
    """Null takes a term back to its default, which is not stored."""
    refuse_unknown(changes, *TERMS)
    changed = dict(terms)
    for name, value in changes.items():
        changed[name] = [value] if name == "models" and isinstance(value, str) else optional(changes, name, TERMS[name])
    if changes.get("limits") is not None:
        limits = terms.get("limits", {}) | changes["limits"]
        refuse_unknown(limits, *KeyLimits.model_fields)
        kept = (name for name, value in limits.items() if value != DEFAULT)
        changed["limits"] = {name: optional(limits, name, int, "limits.") for name in kept} or None
    if changed.get("expires") is not None:
        changed["expires"] = periods.read_day(changed["expires"], "expires")
    changed = {name: value for name, value in changed.items() if value is not None}
    try:
        as_key("any", "0" * 64, changed)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].replace("Value error, ", "must ").replace("Input should", "must")
        raise bad_field(".".join(map(str, problem["loc"])), reason) from None
    return changed


def refuse_unknown(given: Json, *known: str) -> None:
    if unknown := sorted(given.keys() - set(known)):
        raise bad_field(unknown[0][:100], f"is not one of {', '.join(known)}")


def as_key(name: str, digest: str, terms: Json) -> Key:
    return Key.model_validate({**terms, "name": name, "key_sha256": digest})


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
    """`key:NAME` or `ip:NETWORK`, in one spelling. A bare address or CIDR will do."""
    with contextlib.suppress(ValueError):
        if text.startswith("key:"):
            return f"key:{values.name(text.removeprefix('key:'))}"
        network = values.network(text.strip().removeprefix("ip:").partition("%")[0])
        return f"ip:{network.removesuffix('/128' if ':' in network else '/32')}"
    raise bad_field("client", "must be an IP address, a CIDR range such as 10.0.0.0/8, or key:NAME")
