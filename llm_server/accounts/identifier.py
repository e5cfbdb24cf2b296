"""Finds out who is calling, from a request's headers."""

import base64
import contextlib
import dataclasses
import functools
import ipaddress
import json
import logging
from typing import Any
from urllib.parse import unquote

from llm_server.accounts.access import Access
from llm_server.accounts.caller import (
    Address,
    Caller,
    Environ,
    address_id,
    header_text,
    is_trusted,
    key_in_headers,
    parse_address,
)
from llm_server.accounts.records.grants import Account, Grant, Grants, limits_per_ip
from llm_server.accounts.records.owners import NameHolders, holder_id, opaque_id
from llm_server.accounts.roster import Claim
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.settings.model import LOWEST_PRIORITY, Allowance, KeyLimits, Settings, key_digest

log = logging.getLogger(__name__)

MOST_REMEMBERED = 4096
_LOOPBACK = ipaddress.IPv4Address("127.0.0.1")


class Identifier:
    def __init__(self, access: Access, name_holders: NameHolders) -> None:
        self.access = access
        self._name_holders = name_holders
        self._has_warned_of_forwarding = False
        self._grants: Grants | None = None
        self._callers: dict[tuple[str, Address], Caller] = {}  # worked out from those grants

    def identify(self, environ: Environ, settings: Settings, offered_key: str | None = None) -> Caller:
        """The caller that the headers name, or ApiError. `offered_key` is for protocols that carry it elsewhere."""
        secret = offered_key or key_in_headers(environ)
        caller = self._named_in(environ, settings, self.access.find_key(secret, settings))
        self.access.confirm(caller, settings)
        if secret and caller.key is None:
            caller = dataclasses.replace(caller, token=opaque_id("token", secret))
        if (asked := environ.get("HTTP_X_PRIORITY")) is not None:
            caller = dataclasses.replace(caller, priority=min(caller.priority, _read_priority(asked)))
        return caller

    def presented(self, environ: Environ, settings: Settings, offered_key: str | None = None) -> Caller:
        """Whom the headers name, even with a key that no longer works. It is for the log, and lets nobody in."""
        return self._named_in(environ, settings, key_digest(offered_key or key_in_headers(environ) or ""))

    def restore(self, stored: Json, settings: Settings) -> Caller:
        """The caller that `Caller.stored` described, on today's terms. Raises ApiError if they are now refused."""
        caller = self._holder_of(stored["digest"], parse_address(stored["address"]) or _LOOPBACK, settings)
        if stored["digest"] and not caller.digest:
            self.access.require_records(settings)
            caller = dataclasses.replace(caller, digest=stored["digest"])
        caller = dataclasses.replace(caller, token=stored.get("token", ""), is_restored=True)
        caller = caller.as_hashed_user(*stored["user"])
        self.access.confirm(caller, settings)
        return caller

    def _named_in(self, environ: Environ, settings: Settings, digest: str) -> Caller:
        caller = self._holder_of(digest, self.address_of(environ, settings), settings)
        return caller.as_claimed(_claim_in_headers(environ)) if caller.may_name_a_user else caller

    def _holder_of(self, digest: str, address: Address, settings: Settings) -> Caller:
        grants = self.access.grants(settings)
        if grants is not self._grants or len(self._callers) >= MOST_REMEMBERED:
            self._grants, self._callers = grants, {}
        if (caller := self._callers.get((digest, address))) is None:
            grant = grants.of_key(digest) if digest else None
            caller = self._key_holder(grants, grant, digest, address) if grant else _anonymous(address, settings)
            self._callers[digest, address] = caller
        return caller

    def _key_holder(self, grants: Grants, grant: Grant, digest: str, address: Address) -> Caller:
        key, owner, managed, settings = grant.key, grant.owner, grants.stored.keys.get(digest), grants.settings
        limits = dict.fromkeys(KeyLimits.model_fields) if key.system else limits_per_ip(settings)
        limits |= {name: getattr(key.limits, name) for name in key.limits.model_fields_set}
        fields: dict[str, Any] = {"limits": limits, "max_output_tokens": limits["max_output_tokens"]}
        if person := grant.person or owner:
            fields |= {"user_id": person.id, "user_name": person.name, "user_email": person.email}
        fields |= {"digest": digest, "group": key.group, "accounts": grant.accounts, "roster": self.access.roster}
        fields["holder"] = holder_id(managed.holder if managed else digest, owner.id if owner else None)
        fields |= {"name_holders": self._name_holders, "grants": grants}
        fields["shares_cache"] = bool(grant.group and grant.group.share_cache) and key.group == grant.own_group
        return Caller(f"key:{key.name}", address, key, key.priority, (grant.group or key).weight, key.models, **fields)

    def requires_key(self, settings: Settings) -> bool:
        return self.access.requires_key(settings)

    def anonymous(self, environ: Environ, settings: Settings) -> Caller:
        """Whoever this is, known by address alone and granted nothing."""
        return _anonymous(self.address_of(environ, settings), settings)

    def address_of(self, environ: Environ, settings: Settings) -> Address:
        address = parse_address(environ.get("REMOTE_ADDR") or "") or _LOOPBACK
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


def _claim_in_headers(environ: Environ) -> Claim:
    if user := environ.get("HTTP_X_OPENWEBUI_USER_ID"):
        name = unquote(header_text(environ, "X-OpenWebUI-User-Name"))
        return Claim(user, name, header_text(environ, "X-OpenWebUI-User-Email"))
    if token := environ.get("HTTP_X_OPENWEBUI_USER_JWT"):  # sent in their place. The key vouches for it, as for them
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
            return Claim(str(claims["sub"]), str(claims.get("name", "")), str(claims.get("email", "")))
    return Claim(environ.get("HTTP_ANTHROPIC_USER_PROFILE_ID", ""))


def _read_priority(text: str) -> int:
    try:
        return max(LOWEST_PRIORITY, int(text))
    except ValueError:
        raise ApiError(400, "The X-Priority header must be a whole number, such as -1.", "invalid_value") from None


@functools.lru_cache(maxsize=1)
def _allowance_per_ip(tokens_per_day: int | None) -> Allowance:
    return Allowance(tokens_per_day=tokens_per_day)


def _anonymous(address: Address, settings: Settings) -> Caller:
    client, limits = address_id(address), limits_per_ip(settings)
    accounts = (Account(client, _allowance_per_ip(settings.limits.tokens_per_day_per_ip)),)
    return Caller(
        client, address, None, 0, 1, settings.anonymous_models, limits, limits["max_output_tokens"], accounts=accounts
    )
