"""What each key and person is granted, once groups and sign-on are taken into account. It does no I/O."""

from collections.abc import Iterable
from datetime import date, timedelta
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeVar

from llm_server.accounts.records.keys_and_bans import KeysAndBans, Member
from llm_server.settings.model import Allowance, EachUser, Group, Key, Section, Settings

SHARED_TERMS = frozenset({"name", *Allowance.model_fields, "share_cache"})  # no key inherits these
S = TypeVar("S", bound=Section)


class Account(NamedTuple):
    """What tokens are counted under, and its quotas."""

    id: str  # "key:NAME", "group:NAME", "ip:ADDRESS" or a user's id
    per_day: int | None
    per_month: int | None


class Role(NamedTuple):
    """What the sign-on rules make of a member."""

    is_allowed: bool
    is_admin: bool
    group: str | None
    last_day: str  # on which their keys work, unless they sign in again
    each_user: EachUser


class Grant(NamedTuple):
    key: Key  # with all that it inherits
    group: Group | None  # None also where the key names a group that does not exist
    owner: Member | None
    accounts: tuple[Account, ...]  # the narrowest first
    is_revoked: bool
    lapses_after: str | None  # a day, for a key with an owner. Empty if they may no longer sign in

    def obstacle(self, today: str) -> str | None:
        """The status that keeps the key from working, bans and quotas aside."""
        if self.is_revoked:
            return "revoked"
        if self.key.expires and self.key.expires.isoformat() < today:
            return "expired"
        if self.lapses_after is not None and self.lapses_after < today:
            return "lapsed"
        return "no_group" if self.key.group and self.group is None else None


class Grants:
    """For one reading of the settings and the records."""

    def __init__(self, settings: Settings, stored: KeysAndBans) -> None:
        self.settings = settings
        self.stored = stored
        self._configured_groups = {group.name: group for group in settings.groups}
        self._by_digest: dict[str, Grant] = {}
        self._roles: dict[str, Role] = {}

    def group(self, name: str | None) -> Group | None:
        managed = self.stored.groups.get(name or "")
        return self._configured_groups.get(name or "") or (managed.group if managed else None)

    def of_key(self, digest: str) -> Grant | None:
        if digest not in self._by_digest:
            managed = self.stored.keys.get(digest)
            if (key := self.settings.keys_by_digest.get(digest) or (managed.key if managed else None)) is None:
                return None
            owner, revoked = (managed.owner, managed.revoked) if managed else (None, None)
            self._by_digest[digest] = self._grant(key, owner, bool(revoked))
        return self._by_digest[digest]

    def role_of(self, member: Member) -> Role:
        if member.id not in self._roles:
            self._roles[member.id] = self._role(member)
        return self._roles[member.id]

    def accounts_of(self, member: Member) -> tuple[Account, ...]:
        """What all of a member's keys count against."""
        role = self.role_of(member)
        return (account(member.id, role.each_user), *_shared_accounts(self.group(role.group)))

    def _role(self, member: Member) -> Role:
        if (sign_on := self.settings.sign_on) is None:
            return Role(False, False, None, "", EachUser())
        is_admin = matches(sign_on.admins, member.email, member.groups)
        is_allowed = is_admin or matches(sign_on.allow, member.email, member.groups)
        last_day = (date.fromisoformat(member.signed_in) + timedelta(sign_on.lapse_days)).isoformat()
        name = next((to for rule, to in sign_on.groups.items() if matches([rule], member.email, member.groups)), None)
        group = self.group(name)
        each_user = inherit(group.each_user, sign_on.each_user) if group else sign_on.each_user
        return Role(is_allowed, is_admin, name, last_day if is_allowed else "", each_user)

    def _grant(self, key: Key, owner_id: str | None, is_revoked: bool) -> Grant:
        owner = self.stored.members.get(owner_id or "")
        role = self.role_of(owner) if owner else None
        group = self.group(key.group or (role and role.group))
        own_accounts: tuple[Account, ...] = ()
        if owner and role:
            each_user = inherit(key.each_user, role.each_user)
            own_accounts = (account(owner.id, each_user),)
            settled = {"group": key.group or role.group, "per_user": False, "each_user": each_user}
            key = key.model_copy(update=settled | {"limits": inherit(key.limits, each_user.limits)})
        elif group and not (key.per_user if "per_user" in key.model_fields_set else group.per_user):
            key = inherit(key, inherit(key.each_user, group.each_user))  # its holder is the user
        if group:
            key = inherit(key, group, SHARED_TERMS)
        accounts = (*own_accounts, account(f"key:{key.name}", key), *_shared_accounts(group))
        return Grant(key, group, owner, accounts, is_revoked, role.last_day if role else "" if owner_id else None)


def account(account_id: str, terms: Key | Group | EachUser) -> Account:
    return Account(account_id, terms.tokens_per_day, terms.tokens_per_month)


def _shared_accounts(group: Group | None) -> tuple[Account, ...]:
    return (account(f"group:{group.name}", group),) if group else ()


def inherit(own: S, parent: Section, but: frozenset[str] = frozenset()) -> S:
    """`own`, with whatever `parent` sets and it does not. Sections inside them are merged in the same way."""
    inherited = {}
    for name in parent.model_fields_set - but:
        value = getattr(parent, name)
        if name not in own.model_fields_set:
            inherited[name] = value
        elif isinstance(value, Section):
            inherited[name] = inherit(getattr(own, name), value)
    return own.model_copy(update=inherited) if inherited else own


def matches(rules: Iterable[str], email: str, groups: list[str]) -> bool:
    """Whether any of these sign-on rules takes in a person."""
    for rule in rules:
        if rule.startswith("email:"):
            if email and fnmatchcase(email.lower(), rule.removeprefix("email:").strip().lower()):
                return True
        elif rule == "*" or any(group == rule or fnmatchcase(group, rule) for group in groups):
            return True
    return False
