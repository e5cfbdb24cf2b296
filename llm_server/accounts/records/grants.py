"""What each key and person is granted, once groups and sign-on are taken into account. It does no I/O."""

from collections.abc import Iterable
from datetime import date, timedelta
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

from llm_server.accounts.records.keys_and_bans import KeysAndBans, Link, ManagedKey, Member
from llm_server.accounts.records.slices import in_slices
from llm_server.settings.model import Allowance, EachUser, Group, Key, Section, Settings

SHARED_TERMS = frozenset({"name", *Allowance.model_fields, "share_cache", "admins"})  # no key inherits these
S = TypeVar("S", bound=Section)


class Account(NamedTuple):
    """What tokens are counted under, and what it may use."""

    id: str  # "key:NAME", "group:NAME", "ip:ADDRESS" or a user's id
    terms: Allowance


class Role(NamedTuple):
    """What the sign-on rules make of a member."""

    is_allowed: bool
    is_admin: bool
    group: str | None
    last_day: str  # on which their keys work, unless they sign in again
    each_user: EachUser


class Person(NamedTuple):
    """What linked clients have in common."""

    id: str
    name: str  # empty where only a front end knows it
    email: str
    group: str | None
    each_user: EachUser


class Grant(NamedTuple):
    key: Key  # with all that it inherits
    group: Group | None  # None also where the key names a group that does not exist
    owner: Member | None
    accounts: tuple[Account, ...]  # the narrowest first
    is_revoked: bool
    lapses_after: str | None  # a day, for a key with an owner. Empty if they may no longer sign in
    person: Person | None  # where the key or its owner is linked
    own_group: str | None  # which it would be in without any link. Only that one manages it, or shares a cache with it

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
    """For one reading of the settings, and one revision of the records."""

    def __init__(self, settings: Settings, stored: KeysAndBans) -> None:
        self.settings = settings
        self.stored = stored
        self.revision = stored.revision
        self._configured_groups = {group.name: group for group in settings.groups}
        self._by_digest: dict[str, Grant] = {}
        self._roles: dict[str, Role] = {}
        self._people: dict[str, Person] = {}

    def group(self, name: str | None) -> Group | None:
        managed = self.stored.groups.get(name or "")
        return self._configured_groups.get(name or "") or (managed.group if managed else None)

    def groups(self) -> list[Group]:
        return list(filter(None, map(self.group, sorted({*self.stored.groups, *self._configured_groups}))))

    def configured(self, name: str) -> Key | None:
        """The config file's key of that name, unless rotating it has made it a managed one."""
        key = self.settings.keys_by_name.get(name)
        return key if key and not self._is_replaced(key.digest) else None

    def of_key(self, digest: str) -> Grant | None:
        """For any secret that the key has had."""
        if digest not in self._by_digest:
            managed, configured = self.stored.current(digest), self.settings.keys_by_digest.get(digest)
            if configured and not self._is_replaced(digest):
                self._by_digest[digest] = self._grant(configured, managed)
            elif managed:
                self._by_digest[digest] = self.of_managed(managed)
        return self._by_digest.get(digest)

    def of_managed(self, managed: ManagedKey) -> Grant:
        """Also for one that is yet to be stored."""
        return self._grant(managed.key, managed)

    def keys_in(self, group: str) -> list[tuple[str, Grant]]:
        """Those in force whose own group it is, each with its digest. It looks only at keys that could be."""
        stored, sign_on = self.stored, self.settings.sign_on
        managed = stored.keys_with("group", group)
        if sign_on and group in sign_on.groups.values():
            members = [member for member in stored.members.values() if self._group_by_rules(member) == group]
            managed += [key for member in members for key in stored.keys_with("owner", member.id)]
        digests = {key.sha256: None for key in managed if not key.revoked}
        digests |= {digest: None for digest in self.settings.keys_by_digest if not self._is_replaced(digest)}
        found = ((digest, self.of_key(digest)) for digest in in_slices(digests))
        return [(digest, grant) for digest, grant in found if grant and grant.own_group == group]

    def role_of(self, member: Member) -> Role:
        if member.id not in self._roles:
            self._roles[member.id] = self._role(member)
        return self._roles[member.id]

    def accounts_of(self, member: Member) -> tuple[Account, ...]:
        """What all of a member's keys count against."""
        role = self.role_of(member)
        return self.accounts_for(self.person_of(member.id) or Person(member.id, "", "", role.group, role.each_user))

    def accounts_for(self, person: Person) -> tuple[Account, ...]:
        return (Account(person.id, person.each_user), *_shared_accounts(self.group(person.group)))

    def person_of(self, client: str) -> Person | None:
        """None for a client that is linked to nobody."""
        if (link := self.stored.link_of.get(client)) is None:
            return None
        if link.id not in self._people:
            self._people[link.id] = self._person(link)
        return self._people[link.id]

    def personal_key(self, name: str) -> Key | None:
        """The key in force of that name, as it was set, if the admin made it for one person."""
        key = self._own_key(name)
        return key if key and not self._is_per_user(key) else None

    def _own_key(self, name: str) -> Key | None:
        managed = self.stored.by_name.get(name)
        return self.configured(name) or (managed.key if managed and not managed.revoked and not managed.owner else None)

    def _is_per_user(self, key: Key) -> bool:
        group = self.group(key.group)
        return key.per_user if "per_user" in key.model_fields_set or group is None else group.per_user

    def _is_replaced(self, digest: str) -> bool:
        return (managed := self.stored.keys.get(digest)) is not None and managed.grace_ends is not None

    def _person(self, link: Link) -> Person:
        """Each term comes from the first that sets it: a key, the group, the sign-on rules, a front end's key."""
        members = list(filter(None, map(self.stored.members.get, link.clients)))
        names = [client.removeprefix("key:") for client in link.clients if client.startswith("key:")]
        keys = list(filter(None, map(self.personal_key, names)))
        users = (client.removeprefix("user:") for client in link.clients if client.startswith("user:"))
        front_ends = list(filter(None, (self._own_key(user.rpartition("/")[0]) for user in users)))
        groups = (*(key.group for key in keys), *map(self._group_by_rules, members), *(k.group for k in front_ends))
        group_name = next(filter(None, groups), None)
        sources: list[Any] = [self.group(group_name), self.settings.sign_on if members else None]
        sources += [terms for key in front_ends for terms in (key, self.group(key.group))]
        each_user = EachUser()
        for key in keys:
            each_user = inherit(each_user, key, frozenset(Key.model_fields.keys() - EachUser.model_fields.keys()))
        for terms in filter(None, sources):
            each_user = inherit(each_user, terms.each_user)
        name, email = (members[0].name, members[0].email) if members else (next(iter(names), ""), "")
        return Person(link.id, name, email, group_name, each_user)

    def _group_by_rules(self, member: Member) -> str | None:
        rules = self.settings.sign_on.groups if self.settings.sign_on else {}
        return next((to for rule, to in rules.items() if matches([rule], member.email, member.groups)), None)

    def _role(self, member: Member) -> Role:
        if (sign_on := self.settings.sign_on) is None:
            return Role(False, False, None, "", EachUser())
        is_admin = matches(sign_on.admins, member.email, member.groups)
        is_allowed = is_admin or matches(sign_on.allow, member.email, member.groups)
        last_day = (date.fromisoformat(member.signed_in) + timedelta(sign_on.lapse_days)).isoformat()
        if person := self.person_of(member.id):
            name, each_user = person.group, person.each_user
        else:
            group = self.group(name := self._group_by_rules(member))
            each_user = inherit(group.each_user, sign_on.each_user) if group else sign_on.each_user
        return Role(is_allowed, is_admin, name, last_day if is_allowed else "", each_user)

    def _grant(self, key: Key, managed: ManagedKey | None) -> Grant:
        owner_id, is_revoked = (managed.owner, bool(managed.revoked)) if managed else (None, False)
        owner = self.stored.members.get(owner_id or "")
        role = self.role_of(owner) if owner else None
        person = None if not owner_id and self._is_per_user(key) else self.person_of(owner_id or f"key:{key.name}")
        own_group = key.group or (self._group_by_rules(owner) if owner else None)
        if person and (own := self.group(own_group)):
            key = _as_private_as(key, own)
        own_accounts: tuple[Account, ...] = ()
        if person and not owner_id:
            key = key.model_copy(update={"group": person.group, "per_user": False})
            own_accounts = (Account(person.id, person.each_user),)
        group = self.group(key.group or (role and role.group))
        if owner and role:
            each_user = inherit(key.each_user, role.each_user)
            own_accounts = (Account((person or owner).id, each_user),)
            settled = {"group": key.group or role.group, "per_user": False, "each_user": each_user}
            key = key.model_copy(update=settled | {"limits": inherit(key.limits, each_user.limits)})
        elif group and not self._is_per_user(key):
            key = inherit(key, inherit(key.each_user, group.each_user))  # its holder is the user
        if group:
            key = inherit(key, group, SHARED_TERMS)
        accounts = (*own_accounts, Account(f"key:{key.name}", key), *_shared_accounts(group))
        lapses_after = role.last_day if role else "" if owner_id else None
        return Grant(key, group, owner, accounts, is_revoked, lapses_after, person, own_group)


def limits_per_ip(settings: Settings) -> dict[str, Any]:
    """What holds where a key's `limits` do not say."""
    limits = settings.limits
    return {
        "simultaneous_requests": limits.simultaneous_requests_per_ip,
        "queued_requests": limits.queued_requests_per_ip,
        "requests_per_minute": limits.requests_per_minute,
        "tokens_per_minute": limits.tokens_per_minute,
        "max_output_tokens": limits.max_output_tokens,
    }


def _as_private_as(key: Key, group: Group) -> Key:
    """Whichever group a link puts a key in, its prompts go nowhere that its own group keeps them from."""
    terms = inherit(key, group, SHARED_TERMS)
    allowed = {"overflow": terms.overflow, "joined": terms.overflow if terms.joined is None else terms.joined}
    kept_from = {name: False for name, is_allowed in allowed.items() if not is_allowed}
    return key.model_copy(update=kept_from)


def _shared_accounts(group: Group | None) -> tuple[Account, ...]:
    return (Account(f"group:{group.name}", group),) if group else ()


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
    names = [*groups, *(group[1:] for group in groups if group.startswith("/"))]  # Keycloak sends a group's path
    for rule in rules:
        if rule.startswith("email:"):
            if email and fnmatchcase(email.lower(), rule.removeprefix("email:").strip().lower()):
                return True
        elif rule == "*" or any(name == rule or fnmatchcase(name, rule) for name in names):
            return True
    return False
