"""Who is calling, and on what terms."""

import dataclasses
import functools
import hashlib
import ipaddress
import logging
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import unquote

from llm_server.front.auth.access import Access, Address
from llm_server.front.auth.roster import OTHERS, OTHERS_NAME, Roster, shown, user_id
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.queue import redis_keys
from llm_server.records.grants import Account, Grant, account
from llm_server.settings.model import LOWEST_PRIORITY, Key, KeyLimits, Settings, key_digest

log = logging.getLogger(__name__)

Environ = dict[str, Any]
_NO_LIMITS = KeyLimits()


@dataclass(frozen=True, slots=True)
class Caller:
    id: str  # "key:NAME" or "ip:ADDRESS"; see also queue_id and share_id
    address: Address
    key: Key | None
    priority: int
    weight: float
    models: tuple[str, ...] | None  # globs; None allows all
    simultaneous_requests: int | None
    queued_requests: int | None
    requests_per_minute: int | None
    max_output_tokens: int | None
    user: str = ""  # a hash of the user behind a per_user key
    digest: str = dataclasses.field(default="", repr=False)  # the SHA-256 of the key
    user_id: str = ""  # the person: that user, or the key's owner
    user_name: str = ""
    user_email: str = ""
    group: str | None = None
    accounts: tuple[Account, ...] = ()  # what its tokens count against, the narrowest first
    roster: Roster | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def queue_id(self) -> str:
        """The unit of limits. All the keys that one person has made are one."""
        return redis_keys.safe(self.user_id if self.user_id and not self.user else self.id)

    @property
    def share_id(self) -> str:
        """The unit of fair shares."""
        return redis_keys.safe(f"group:{self.group}") if self.group else self.queue_id

    @property
    def user_limits(self) -> KeyLimits:
        """The limits of the user behind a per_user key, which hold inside the key's own."""
        return self.key.each_user.limits if self.key and self.user else _NO_LIMITS

    @property
    def ban_ids(self) -> tuple[str, ...]:
        """A ban on any of these holds. A user who counts among their key's others still has an id of their own."""
        return (*(entry.id for entry in self.accounts), *([user_id(self.key.name, self.user)] if self.key else ()))

    @property
    def may_overflow(self) -> bool:
        return self.key is None or self.key.overflow

    @property
    def is_system(self) -> bool:
        return self.key is not None and self.key.system

    @property
    def is_one_person(self) -> bool:
        """People share IPs, and a front end's users share its key."""
        return self.key is not None and (not self.key.per_user or bool(self.user))

    def may_use(self, model: str) -> bool:
        if self.models is None:
            return True
        return any(name in spellings(model) or fnmatchcase(model, name) for name in self.models)

    def as_user(self, user: object, name: str = "", email: str = "") -> "Caller":
        """The first user that is named stands: the header's, else the body's."""
        if not user or not isinstance(user, str) or self.user or self.key is None or not self.key.per_user:
            return self
        digest = hashlib.sha256(user.encode("utf-8", "replace")).hexdigest()[:16]
        return self.as_hashed_user(digest, shown(name) or shown(email) or shown(user) or digest, shown(email))

    def as_hashed_user(self, user: str, name: str, email: str) -> "Caller":
        if not user or self.key is None or not self.key.per_user:
            return self
        person, each_user = user_id(self.key.name, user), self.key.each_user
        if self.roster and not self.roster.has_room_for(self.key, user):
            person, name, email = user_id(self.key.name, OTHERS), OTHERS_NAME, ""
        return dataclasses.replace(
            self,
            user=user,
            user_id=person,
            user_name=name,
            user_email=email,
            accounts=(account(person, each_user), *self.accounts),
            max_output_tokens=min(
                filter(None, (self.max_output_tokens, each_user.limits.max_output_tokens)), default=None
            ),
        )

    def stored(self) -> Json:
        """What `Identifier.restore` needs, for work that outlasts its request."""
        return {
            "digest": self.digest,
            "address": str(self.address),
            "user": [self.user, self.user_name, self.user_email],
        }


class Identifier:
    def __init__(self, access: Access) -> None:
        self.access = access
        self._has_warned_of_forwarding = False

    def identify(self, environ: Environ, settings: Settings, offered_key: str | None = None) -> Caller:
        """Reads headers only. `offered_key` is for protocols that carry the key elsewhere."""
        caller = self._named_in(
            environ, settings, self.access.find_key(offered_key or key_in_headers(environ), settings)
        )
        self.access.confirm(caller, settings)
        if (asked := environ.get("HTTP_X_PRIORITY")) is not None:
            caller = dataclasses.replace(caller, priority=min(caller.priority, _read_priority(asked)))
        return caller

    def presented(self, environ: Environ, settings: Settings, offered_key: str | None = None) -> Caller:
        """Whom the headers name, even with a key that no longer works. It is for the log, and lets nobody in."""
        return self._named_in(environ, settings, key_digest(offered_key or key_in_headers(environ) or ""))

    def restore(self, stored: Json, settings: Settings) -> Caller:
        """The caller that `Caller.stored` described, on today's terms. Raises ApiError if they are now refused."""
        caller = self._holder_of(stored["digest"], ipaddress.ip_address(stored["address"]), settings)
        if stored["digest"] and not caller.digest:
            self.access.require_records(settings)
        caller = dataclasses.replace(caller, digest=stored["digest"]).as_hashed_user(*stored["user"])
        self.access.confirm(caller, settings)
        return caller

    def _named_in(self, environ: Environ, settings: Settings, digest: str) -> Caller:
        caller = self._holder_of(digest, self.address_of(environ, settings), settings)
        if not (user := environ.get("HTTP_X_OPENWEBUI_USER_ID")):
            return caller
        name = unquote(header_text(environ, "X-OpenWebUI-User-Name"))
        return caller.as_user(user, name, header_text(environ, "X-OpenWebUI-User-Email"))

    def _holder_of(self, digest: str, address: Address, settings: Settings) -> Caller:
        grant = self.access.grants(settings).of_key(digest) if digest else None
        return (
            _key_holder(grant, digest, address, settings, self.access.roster)
            if grant
            else _anonymous(address, settings)
        )

    def requires_key(self, settings: Settings) -> bool:
        return self.access.requires_key(settings)

    def anonymous(self, environ: Environ, settings: Settings) -> Caller:
        """Whoever this is, known by address alone and granted nothing."""
        return _anonymous(self.address_of(environ, settings), settings)

    def address_of(self, environ: Environ, settings: Settings) -> Address:
        address = parse_address(environ.get("REMOTE_ADDR") or "127.0.0.1") or ipaddress.IPv4Address("127.0.0.1")
        forwarded = environ.get("HTTP_X_FORWARDED_FOR")
        if not forwarded:
            return address
        if not is_trusted(address, settings) and not self._has_warned_of_forwarding:
            self._has_warned_of_forwarding = True
            log.warning("Ignoring X-Forwarded-For from %s. If it is your proxy, add it to trusted_proxies.", address)
        for hop in reversed(forwarded.split(",")):
            if not is_trusted(address, settings) or (earlier := parse_address(hop.strip()[:64])) is None:
                break
            address = earlier
        return address


def spellings(model: str) -> tuple[str, str]:
    """To Ollama and its clients, `a` and `a:latest` are one name."""
    return model, model.removesuffix(":latest") if model.endswith(":latest") else f"{model}:latest"


def key_in_headers(environ: Environ) -> str | None:
    scheme, _, token = environ.get("HTTP_AUTHORIZATION", "").partition(" ")
    return (token.strip() if scheme.lower() == "bearer" else "") or environ.get("HTTP_X_API_KEY") or None


def header_text(environ: Environ, name: str) -> str:
    """WSGI hands over a header's bytes as Latin-1, and senders write UTF-8."""
    value: str = environ.get("HTTP_" + name.upper().replace("-", "_"), "")
    return value.encode("latin-1").decode("utf-8", "replace")


def is_trusted(address: Address, settings: Settings) -> bool:
    return any(address in network for network in settings.trusted_networks)


@functools.lru_cache(maxsize=4096)
def parse_address(text: str) -> Address | None:
    """Some proxies add a port."""
    host = text[1:].partition("]")[0] if text.startswith("[") else text.split(":")[0] if text.count(":") == 1 else text
    try:
        address = ipaddress.ip_address(host.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


@functools.lru_cache(maxsize=4096)
def address_id(address: Address) -> str:
    """One IPv6 subscriber has a whole /64."""
    return f"ip:{address if address.version == 4 else ipaddress.ip_network((address, 64), strict=False)}"


def _read_priority(text: str) -> int:
    try:
        return max(LOWEST_PRIORITY, int(text))
    except ValueError:
        raise ApiError(400, "The X-Priority header must be a whole number, such as -1.", "invalid_value") from None


def _anonymous(address: Address, settings: Settings) -> Caller:
    client, limits = address_id(address), _limits_per_ip(settings)
    accounts = (Account(client, settings.limits.tokens_per_day_per_ip, None),)
    return Caller(client, address, None, 0, 1, settings.anonymous_models, **limits, accounts=accounts)


def _key_holder(grant: Grant, digest: str, address: Address, settings: Settings, roster: Roster) -> Caller:
    key, owner = grant.key, grant.owner
    fields: dict[str, Any] = _limits_per_ip(settings)
    if key.system:
        fields = dict.fromkeys(fields)
    fields |= {name: getattr(key.limits, name) for name in key.limits.model_fields_set}
    if owner:
        fields |= {"user_id": owner.id, "user_name": owner.name, "user_email": owner.email}
    fields |= {"digest": digest, "group": key.group, "accounts": grant.accounts, "roster": roster}
    return Caller(f"key:{key.name}", address, key, key.priority, (grant.group or key).weight, key.models, **fields)


def _limits_per_ip(settings: Settings) -> dict[str, Any]:
    limits = settings.limits
    return {
        "simultaneous_requests": limits.simultaneous_requests_per_ip,
        "queued_requests": limits.queued_requests_per_ip,
        "requests_per_minute": limits.requests_per_minute,
        "max_output_tokens": limits.max_output_tokens,
    }
