"""Who is calling, and on what terms."""

import dataclasses
import functools
import hashlib
import ipaddress
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from llm_server.accounts.records.grants import Account, Grants, Person
from llm_server.accounts.records.owners import NameHolders, Owner, opaque_id
from llm_server.accounts.roster import OTHERS, OTHERS_NAME, Claim, Roster, claim_in_body, shown, user_id
from llm_server.protocol.jsonio import Json
from llm_server.protocol.principal import Principal
from llm_server.scheduler.cluster import is_named_by
from llm_server.scheduler.limits import Limit
from llm_server.settings.model import Group, Key, KeyLimits, Settings

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Environ = dict[str, Any]
_NO_LIMITS = KeyLimits()


@dataclass(frozen=True)
class Caller:
    id: str  # "key:NAME" or "ip:ADDRESS", as logs and reports name it
    address: Address
    key: Key | None
    priority: int
    weight: float
    models: tuple[str, ...] | None  # globs; None allows all
    limits: Mapping[str, int | None]  # of its account, by the names in KeyLimits
    max_output_tokens: int | None
    user: str = ""  # a hash of the user behind a per_user key
    digest: str = dataclasses.field(default="", repr=False)  # the SHA-256 of the key
    holder: str = ""  # of the key; see `holder_id`
    token: str = dataclasses.field(default="", repr=False)  # a hash of what a client without a key sent as one
    user_id: str = ""  # that user, or the key's owner, as the admin knows them
    user_name: str = ""
    user_email: str = ""
    group: str | None = None
    shares_cache: bool = False  # with its group
    accounts: tuple[Account, ...] = ()  # what its tokens count against, the narrowest first
    is_restored: bool = False  # for work that outlasts its request, and so outlasts the secret that began it
    linked: Person | None = None  # whom the user behind a per_user key is linked to
    linked_group: Group | None = None  # theirs, if the key is not in it. Its terms hold as well as the key's
    grants: Grants | None = dataclasses.field(default=None, repr=False, compare=False)
    roster: Roster | None = dataclasses.field(default=None, repr=False, compare=False)
    name_holders: NameHolders | None = dataclasses.field(default=None, repr=False, compare=False)  # None without a key

    @functools.cached_property
    def principal(self) -> Principal:
        """No link changes its account or its person, so a link never opens what is stored."""
        account_id = self.holder if self.holder.startswith("user:") else self.id
        person = opaque_id(self.holder, self.user) if self.key else opaque_id(self.id, self.token)
        return Principal(f"group:{self.group}" if self.group else account_id, account_id, self.user, person)

    @functools.cached_property
    def known_limits(self) -> dict[Hashable, tuple[Settings, tuple[str, str], tuple[Limit, ...]]]:
        """The answers of `limits_of`, each with the settings and the day for which it holds."""
        return {}

    @property
    def owner(self) -> Owner:
        """The owner of what it stores."""
        return Owner(self.principal.account, self.principal.person)

    @property
    def owner_by_name(self) -> Owner:
        """The owner that 0.2.0 gave what it stored. Others may have had the name, so see `owns`."""
        return Owner(self.id, self.user)

    def owns(self, owner: Owner, created: float) -> bool:
        """Whether a thing that was stored for `owner` is this person's. May raise RecordsUnavailable."""
        if owner == self.owner_by_name:
            return self.name_holders is None or created >= self.name_holders.since(self.id, self.holder)
        return owner == self.owner

    @property
    def user_limits(self) -> KeyLimits:
        """The limits of the user behind a per_user key, which hold inside the key's own."""
        return (self.linked or self.key).each_user.limits if self.key and self.user else _NO_LIMITS

    @functools.cached_property
    def ban_ids(self) -> tuple[str, ...]:
        """A ban on any of these holds. A user who counts among their key's others still has an id of their own."""
        of_key = (user_id(self.key.name, self.user), f"group:{self.key.group or ''}") if self.key else ()
        return (*(entry.id for entry in self.accounts), *of_key)

    @property
    def may_overflow(self) -> bool:
        return (self.key is None or self.key.overflow) and (self.linked_group is None or self.linked_group.overflow)

    @property
    def may_use_joined(self) -> bool:
        """Where `joined` is not set, it follows `overflow`."""
        return all(
            each.overflow if each.joined is None else each.joined for each in (self.key, self.linked_group) if each
        )

    @property
    def is_system(self) -> bool:
        return self.key is not None and self.key.system

    @property
    def is_one_person(self) -> bool:
        """Whether one human is surely behind it. People share addresses, and a front end's users share its key."""
        return self.key is not None and (not self.key.per_user or bool(self.user))

    def may_use(self, model: str) -> bool:
        return self._is_listed(lambda name: is_named_by(model, name))

    def may_use_alias(self, alias: str) -> bool:
        """For an alias that is a glob, which its list must hold as it is written."""
        return self._is_listed(alias.__eq__)

    def _is_listed(self, fits: Callable[[str], bool]) -> bool:
        own, linked = self.models, self.linked_group.models if self.linked_group else None
        return (own is None or any(map(fits, own))) and (linked is None or any(map(fits, linked)))

    @property
    def may_name_a_user(self) -> bool:
        """The first that is named stands: a header's, else the body's."""
        return self.key is not None and self.key.per_user and not self.user

    def as_user_in(self, body: Json) -> "Caller":
        """Acting for the user of its front end whom this body names, if any."""
        return self.as_claimed(claim_in_body(body)) if self.may_name_a_user else self

    def as_claimed(self, claim: Claim) -> "Caller":
        if not claim.user:
            return self
        digest, email = user_digest(claim.user), shown(claim.email)
        return self.as_hashed_user(digest, shown(claim.name) or email or shown(claim.user) or digest, email)

    def as_hashed_user(self, user: str, name: str, email: str) -> "Caller":
        if not user or self.key is None or not self.key.per_user:
            return self
        counted_as, grants = user_id(self.key.name, user), self.grants
        if grants and (person := grants.person_of(counted_as)):
            caller = self._as_linked(person, grants)
            counted_as, name, email = person.id, person.name or name, person.email or email
        else:
            caller = self
            if self.roster and not self.roster.has_room_for(self.key, user):
                counted_as, name, email = user_id(self.key.name, OTHERS), OTHERS_NAME, ""
        each_user = (caller.linked or self.key).each_user
        return dataclasses.replace(
            caller,
            user=user,
            user_id=counted_as,
            user_name=name,
            user_email=email,
            accounts=(Account(counted_as, each_user), *caller.accounts),
            max_output_tokens=min(
                filter(None, (self.max_output_tokens, each_user.limits.max_output_tokens)), default=None
            ),
        )

    def _as_linked(self, person: Person, grants: Grants) -> "Caller":
        """In the person's group. A front end's word is not enough to share that group's cache."""
        if person.group == self.group or (group := grants.group(person.group)) is None:
            return dataclasses.replace(self, linked=person)
        return dataclasses.replace(
            self,
            linked=person,
            linked_group=group,
            group=group.name,
            weight=group.weight,
            shares_cache=False,
            accounts=(self.accounts[0], *grants.accounts_for(person)[1:]),
        )

    def stored(self) -> Json:
        """What `Identifier.restore` needs, for work that outlasts its request."""
        return {
            "digest": self.digest,
            "token": self.token,
            "address": str(self.address),
            "user": [self.user, self.user_name, self.user_email],
        }


def user_digest(user: str) -> str:
    return hashlib.sha256(user.encode("utf-8", "replace")).hexdigest()[:16]


def bearer_token(authorization: str) -> str:
    """Empty if the header has another scheme."""
    scheme, _, token = authorization.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def key_in_headers(environ: Environ) -> str | None:
    """Azure's clients send `api-key`, and LiteLLM's may send a header of its own."""
    bearer = bearer_token(environ.get("HTTP_X_LITELLM_API_KEY") or environ.get("HTTP_AUTHORIZATION", ""))
    plain = ("HTTP_X_LITELLM_API_KEY", "HTTP_X_API_KEY", "HTTP_API_KEY")
    return bearer or next(filter(None, map(environ.get, plain)), None)


def header_text(environ: Environ, name: str) -> str:
    """A header as text. WSGI hands over its bytes as Latin-1, and senders write UTF-8."""
    value: str = environ.get("HTTP_" + name.upper().replace("-", "_"), "")
    return value.encode("latin-1").decode("utf-8", "replace")


def is_trusted(address: Address, settings: Settings) -> bool:
    return any(address in network for network in settings.trusted_networks)


@functools.lru_cache(maxsize=4096)
def parse_address(text: str) -> Address | None:
    """An IP address, without the port that some proxies add. None for anything else."""
    host = text[1:].partition("]")[0] if text.startswith("[") else text.split(":")[0] if text.count(":") == 1 else text
    try:
        address = ipaddress.ip_address(host.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


@functools.lru_cache(maxsize=4096)
def address_id(address: Address) -> str:
    """The id of a client that has no key. One IPv6 subscriber has a whole /64."""
    return f"ip:{address if address.version == 4 else ipaddress.ip_network((address, 64), strict=False)}"
