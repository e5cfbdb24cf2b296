"""Who is let in, by the settings and the last reading of the records. It does no I/O."""

import ipaddress
import time
from collections.abc import Callable, Iterable

from llm_server.accounts.caller import Address, Caller
from llm_server.accounts.records import periods
from llm_server.accounts.records.grants import Grant, Grants
from llm_server.accounts.records.keyring import KEY_PREFIX
from llm_server.accounts.records.keys_and_bans import KeysAndBans
from llm_server.accounts.records.store import RecordsUnavailable
from llm_server.accounts.roster import Roster
from llm_server.protocol.errors import ApiError
from llm_server.settings.model import Settings, key_digest

_NOTHING_STORED = KeysAndBans()
_NO_KEYS = (
    "This server has no keys. Its admin can make one with `llm-server keys add`, as its log shows, "
    "or let everyone in with `auth_required: false`."
)


class Networks:
    """A set of IP ranges. A lookup costs one step for each prefix length, however many ranges there are."""

    def __init__(self, networks: Iterable[str] = ()) -> None:
        self._prefixes: dict[tuple[int, int], set[int]] = {}  # (IP version, host bits) -> prefixes
        for network in map(ipaddress.ip_network, networks):
            bits = network.max_prefixlen - network.prefixlen
            self._prefixes.setdefault((network.version, bits), set()).add(int(network.network_address) >> bits)

    def __contains__(self, address: Address) -> bool:
        for (version, bits), prefixes in self._prefixes.items():
            if version == address.version and int(address) >> bits in prefixes:
                return True
        return False


class Access:
    def __init__(self, wait_for_news: Callable[[], None] = lambda: None) -> None:
        """`wait_for_news` returns once the records have been read again."""
        self.keys_and_bans: KeysAndBans | None = None  # None until the records have been read
        self.has_had_keys = False
        self.roster = Roster()
        self._grants: Grants | None = None
        self._wait_for_news = wait_for_news
        self._banned: tuple[object, Networks] = (None, Networks())
        self._configured_bans: tuple[tuple[str, ...], Networks] = ((), Networks())

    def apply(self, keys_and_bans: KeysAndBans) -> None:
        if self._banned[0] != (state := (keys_and_bans, keys_and_bans.changes_to_bans)):
            addresses = (client.removeprefix("ip:") for client in keys_and_bans.bans if client.startswith("ip:"))
            self._banned = (state, Networks(addresses))
        self.keys_and_bans = keys_and_bans
        self.has_had_keys |= bool(keys_and_bans.keys)

    def requires_key(self, settings: Settings) -> bool:
        if settings.auth_required is not None:
            return settings.auth_required
        return self.has_had_keys or self.keys_and_bans is None or bool(settings.keys or settings.sign_on)

    def lets_nobody_in(self, settings: Settings) -> bool:
        """Whether a key is required, and there is none."""
        if settings.keys or settings.sign_on or self.keys_and_bans is None or not self.requires_key(settings):
            return False
        return all(key.revoked for key in self.keys_and_bans.keys.values())

    def require_records(self, settings: Settings) -> None:
        if self.keys_and_bans is None and settings.auth_required is not False:
            raise RecordsUnavailable

    def grants(self, settings: Settings) -> Grants:
        grants, stored = self._grants, self.keys_and_bans or _NOTHING_STORED
        if (
            grants is None
            or grants.settings is not settings
            or grants.stored is not stored
            or grants.revision != stored.revision
        ):
            grants = self._grants = Grants(settings, stored)
        return grants

    def find_key(self, secret: str | None, settings: Settings) -> str:
        """The key's SHA-256, or "" for none. An unknown one counts as none, since many clients must send something."""
        if not secret:
            return ""
        digest = key_digest(secret)
        if self.grants(settings).of_key(digest):
            return digest
        if self.keys_and_bans and secret.startswith(KEY_PREFIX):
            self._wait_for_news()  # it may have been made a moment ago
            if self.grants(settings).of_key(digest):
                return digest
        self.require_records(settings)
        if self.requires_key(settings):
            raise self._unauthorized("This API key is not valid", settings)
        return ""

    def confirm(self, caller: Caller, settings: Settings) -> None:
        """Raises ApiError unless this caller may make a request now."""
        if refusal := self.ban_or_revocation(caller, settings):
            raise refusal
        if not caller.digest:
            if self.requires_key(settings):
                if not (settings.auth_required or settings.keys):
                    self.require_records(settings)
                raise self._unauthorized("An API key is required", settings)
        elif (grant := self.grants(settings).of_key(caller.digest)) is None:
            raise self._unauthorized("This API key is no longer valid", settings)
        elif obstacle := grant.obstacle(periods.current()[0]):
            raise self._refusal(obstacle, grant)
        elif not caller.is_restored and self._is_past_its_grace(caller.digest):
            raise ApiError(
                401, "This API key has been replaced. Use the new one, or ask the admin for it.", "revoked_key"
            )
        elif (group := caller.linked_group) and group.expires and group.expires.isoformat() < periods.current()[0]:
            raise ApiError(403, f"Your group {group.name!r} ended on {group.expires}. Ask the admin.", "expired_group")

    def ban_or_revocation(self, caller: Caller, settings: Settings) -> ApiError | None:
        """The error for a caller whom the admin has put out, by a revocation or a ban."""
        stored = self.keys_and_bans or _NOTHING_STORED
        if (managed := stored.current(caller.digest)) and managed.revoked:
            fix = "Sign in at /account to make a new one" if managed.owner else "Ask the admin for a new one"
            return ApiError(401, f"This API key has been revoked. {fix}.", "revoked_key")
        return banned() if self.is_banned(caller.ban_ids, caller.address, settings) else None

    def is_banned(self, ids: Iterable[str], address: Address, settings: Settings) -> bool:
        stored = self.keys_and_bans or _NOTHING_STORED
        if stored.bans and (stored.bans_any(ids) or address in self._banned[1]):
            return True
        return bool(settings.banned) and address in self._networks_in(settings.banned)

    def _is_past_its_grace(self, digest: str) -> bool:
        managed = (self.keys_and_bans or _NOTHING_STORED).keys.get(digest)
        return managed is not None and managed.grace_ends is not None and managed.grace_ends <= time.time()

    def _unauthorized(self, problem: str, settings: Settings) -> ApiError:
        fix = _NO_KEYS if self.lets_nobody_in(settings) else "Send yours as `Authorization: Bearer KEY`."
        return ApiError(401, f"{problem}. {fix}", "invalid_api_key")

    def _refusal(self, obstacle: str, grant: Grant) -> ApiError:
        if obstacle == "expired":
            message = f"This API key expired on {grant.key.expires}. Ask the admin for a new one."
            return ApiError(401, message, "expired_key")
        if obstacle == "lapsed":
            return ApiError(401, "This API key has lapsed. Sign in at /account, and it works again.", "lapsed_key")
        if self.keys_and_bans is None:
            return RecordsUnavailable()  # its group may be a managed one
        return ApiError(403, f"This API key's group {grant.key.group!r} does not exist. Tell the admin.", "no_group")

    def _networks_in(self, banned: tuple[str, ...]) -> Networks:
        if banned is not self._configured_bans[0]:
            self._configured_bans = (banned, Networks(banned))
        return self._configured_bans[1]


def banned() -> ApiError:
    return ApiError(403, "The admin has banned you from this server.", "banned")
