"""Who is a group's own admin, and how far their say goes. Whatever is not allowed here is refused."""

import dataclasses
import json
from fnmatch import fnmatchcase

from llm_server.accounts.records.grants import Grant, Grants, limits_per_ip, matches
from llm_server.accounts.records.keys_and_bans import ManagedKey, Member
from llm_server.protocol.errors import ApiError
from llm_server.settings.model import EachUser

# Beside `group` and `models`, they may set these, to no more than the key would have without them.
CEILINGS = frozenset({"priority", "expires", *EachUser.model_fields})
LONGEST_TERMS = 2000  # as JSON. Revoked keys are kept for good, so what they can store must be bounded


def groups_of_member(grants: Grants, member: Member) -> frozenset[str]:
    def rules(admins: tuple[str, ...]) -> list[str]:
        return [rule for rule in admins if not rule.startswith("key:")]

    return frozenset(each.name for each in grants.groups() if matches(rules(each.admins), member.email, member.groups))


def groups_of_key(grants: Grants, grant: Grant) -> frozenset[str]:
    """A member chooses part of their key's name, so only a key that an admin made counts."""
    return frozenset() if grant.owner else _groups_naming(grants, grant.key.name)


def _groups_naming(grants: Grants, name: str) -> frozenset[str]:
    return frozenset(each.name for each in grants.groups() if f"key:{name}" in each.admins)


def require_changeable(grants: Grants, groups: frozenset[str], name: str) -> None:
    """A name carries usage, bans, links and a say over groups. So it must never have been used outside theirs."""
    if _groups_naming(grants, name):
        raise forbidden(f"The key {name!r} is an admin's")
    earlier = [key for key in grants.stored.keys_with("name", name) if key.grace_ends is None]
    is_new = all(key.revoked for key in earlier)
    is_tied = f"key:{name}" in grants.stored.link_of
    if is_new and (is_tied or any(grants.of_managed(key).own_group not in groups for key in earlier)):
        raise forbidden(f"The name {name!r} has been used outside your group")


def require_within_terms(grants: Grants, groups: frozenset[str], key: ManagedKey) -> None:
    """Refuses a key that is outside these groups, or that has more than its group would give it."""
    grant = grants.of_managed(key)
    if (group := grant.own_group) not in groups:
        raise forbidden(f"A key's group must be {' or '.join(map(repr, sorted(groups)))}")
    if grant.key.group not in groups:
        raise forbidden(f"A link has put the key {key.name!r} on another group's terms")
    if len(json.dumps(key.terms)) > LONGEST_TERMS:
        raise forbidden(f"The terms of {key.name!r} are over {LONGEST_TERMS:,} characters")
    plain = grants.of_managed(dataclasses.replace(key, terms={"group": group}))
    if plain.key.per_user or plain.key.system:
        raise forbidden(f"The keys of {group!r} are per_user or system keys")
    for term in key.terms.keys() - {"group"}:
        if term == "models":
            is_within = _are_among(key.key.models or (), plain.key.models)
        elif term == "limits":
            ceilings = limits_per_ip(grants.settings) | plain.key.limits.model_dump(exclude_unset=True)
            is_within = all(_is_at_most(value, ceilings.get(name)) for name, value in key.terms[term].items())
        else:
            is_within = term in CEILINGS and _is_at_most(getattr(key.key, term), _ceiling(plain, term))
        if not is_within:
            raise forbidden(f"The key {key.name!r} would have more under `{term}` than its group gives")


def _ceiling(plain: Grant, term: str) -> object:
    """The key's, or else that of the person whose key it is."""
    own = getattr(plain.key, term)
    return own if own is not None or plain.person is None else getattr(plain.person.each_user, term, None)


def _is_at_most(value: object, ceiling: object) -> bool:
    """None is no limit. What has no order must equal its ceiling."""
    if ceiling in (None, {}) or value == ceiling:
        return True
    try:
        return bool(value <= ceiling)  # type: ignore[operator]
    except TypeError:
        return False


def _are_among(asked: tuple[str, ...], allowed: tuple[str, ...] | None) -> bool:
    """A glob could match more than the group's does, so it must be one of the group's own."""

    def is_allowed(name: str, globs: tuple[str, ...]) -> bool:
        return name in globs or (set(name).isdisjoint("*?[") and any(fnmatchcase(name, glob) for glob in globs))

    return allowed is None or all(is_allowed(name, allowed) for name in asked)


def forbidden(problem: str) -> ApiError:
    return ApiError(403, f"{problem}. That is beyond a group's admin, so ask the server's admin.", "forbidden")
