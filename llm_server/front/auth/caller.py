"""Who is calling, and on what terms."""

import dataclasses
import functools
import hashlib
import ipaddress
import logging
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from llm_server.front.auth.access import Access, Address
from llm_server.protocol.errors import ApiError
from llm_server.queue import redis_keys
from llm_server.settings.model import LOWEST_PRIORITY, Key, Settings

log = logging.getLogger(__name__)

Environ = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Caller:
    id: str  # "key:NAME" or "ip:ADDRESS"; the unit of limits and of fair shares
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

    @property
    def queue_id(self) -> str:
        return redis_keys.safe(self.id)

    @property
    def is_system(self) -> bool:
        return self.key is not None and self.key.system

    @property
    def is_one_person(self) -> bool:
        """People share IPs, and a front end's users share its key."""
        return self.key is not None and (not self.key.per_user or bool(self.user))

    def may_use(self, model: str) -> bool:
        return self.models is None or any(model == name or fnmatchcase(model, name) for name in self.models)

    def as_user(self, user: str | None) -> "Caller":
        """The first user that is named stands: the header's, else the body's."""
        if not user or self.user or self.key is None or not self.key.per_user:
            return self
        return dataclasses.replace(self, user=hashlib.sha256(user.encode("utf-8", "replace")).hexdigest()[:16])


class Identifier:
    def __init__(self, access: Access) -> None:
        self.access = access
        self._has_warned_of_forwarding = False

    def identify(self, environ: Environ, settings: Settings, offered_key: str | None = None) -> Caller:
        """Reads headers only. `offered_key` is for protocols that carry the key elsewhere."""
        address = self.address_of(environ, settings)
        key, digest = self.access.find_key(offered_key or key_in_headers(environ), settings)
        caller = _anonymous(address, settings) if key is None else _key_holder(key, digest, address, settings)
        self.access.confirm(caller.id, address, digest, settings)
        if (asked := environ.get("HTTP_X_PRIORITY")) is not None:
            caller = dataclasses.replace(caller, priority=min(caller.priority, _read_priority(asked)))
        return caller.as_user(environ.get("HTTP_X_OPENWEBUI_USER_ID"))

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


def key_in_headers(environ: Environ) -> str | None:
    scheme, _, token = environ.get("HTTP_AUTHORIZATION", "").partition(" ")
    return (token.strip() if scheme.lower() == "bearer" else "") or environ.get("HTTP_X_API_KEY") or None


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
    limits = _limits_per_ip(settings)
    return Caller(address_id(address), address, None, 0, 1, settings.anonymous_models, **limits)


def _key_holder(key: Key, digest: str, address: Address, settings: Settings) -> Caller:
    limits: dict[str, Any] = _limits_per_ip(settings)
    if key.system:
        limits = dict.fromkeys(limits)
    limits |= {name: getattr(key.limits, name) for name in key.limits.model_fields_set}
    return Caller(f"key:{key.name}", address, key, key.priority, key.weight, key.models, digest=digest, **limits)


def _limits_per_ip(settings: Settings) -> dict[str, Any]:
    limits = settings.limits
    return {
        "simultaneous_requests": limits.simultaneous_requests_per_ip,
        "queued_requests": limits.queued_requests_per_ip,
        "requests_per_minute": limits.requests_per_minute,
        "max_output_tokens": limits.max_output_tokens,
    }
