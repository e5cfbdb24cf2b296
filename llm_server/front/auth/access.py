"""Who is let in, by the settings and the last reading of the records. It does no I/O."""

import ipaddress
from collections.abc import Callable, Iterable

from llm_server.protocol.errors import ApiError
from llm_server.records import periods
from llm_server.records.keyring import KEY_PREFIX
from llm_server.records.keys_and_bans import KeysAndBans
from llm_server.records.store import RecordsUnavailable
from llm_server.settings.model import Key, Settings, key_digest

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


class Networks:
    """A lookup costs one step for each prefix length, however many networks there are."""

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
    """A client is given as its id, its address and the SHA-256 of its key, which is empty if it has none."""

    def __init__(self, wait_for_news: Callable[[], None] = lambda: None) -> None:
        """`wait_for_news` returns once the records have been read again."""
        self.keys_and_bans: KeysAndBans | None = None  # None until the records have been read
        self.has_had_keys = False
        self._wait_for_news = wait_for_news
        self._banned = Networks()
        self._configured_bans: tuple[tuple[str, ...], Networks] = ((), Networks())

    def apply(self, keys_and_bans: KeysAndBans) -> None:
        self._banned = Networks(client.removeprefix("ip:") for client in keys_and_bans.bans if client.startswith("ip:"))
        self.keys_and_bans = keys_and_bans
        self.has_had_keys |= bool(keys_and_bans.keys)

    def requires_key(self, settings: Settings) -> bool:
        if settings.auth_required is not None:
            return settings.auth_required
        return self.has_had_keys or self.keys_and_bans is None or bool(settings.keys)

    def require_records(self, settings: Settings) -> None:
        if self.keys_and_bans is None and settings.auth_required is not False:
            raise RecordsUnavailable

    def find_key(self, secret: str | None, settings: Settings) -> tuple[Key | None, str]:
        """The key and its SHA-256. An unknown one counts as none, since many clients must send something."""
        if not secret:
            return None, ""
        digest = key_digest(secret)
        key = self._key_with(digest, settings)
        if key is None and self.keys_and_bans is not None and secret.startswith(KEY_PREFIX):
            self._wait_for_news()  # it may have been made a moment ago
            key = self._key_with(digest, settings)
        if key is not None:
            return key, digest
        self.require_records(settings)
        if self.requires_key(settings):
            raise _unauthorized("This API key is not valid")
        return None, ""

    def confirm(self, client: str, address: Address, digest: str, settings: Settings) -> None:
        """Raises ApiError unless this client may make a request now."""
        if refusal := self.ban_or_revocation(client, address, digest, settings):
            raise refusal
        if not digest:
            if self.requires_key(settings):
                if not (settings.auth_required or settings.keys):
                    self.require_records(settings)
                raise _unauthorized("An API key is required")
        elif (key := self._key_with(digest, settings)) is None:
            raise _unauthorized("This API key is no longer valid")
        elif key.expires and key.expires.isoformat() < periods.current()[0]:
            raise ApiError(401, f"This API key expired on {key.expires}. Ask the admin for a new one.", "expired_key")

    def ban_or_revocation(self, client: str, address: Address, digest: str, settings: Settings) -> ApiError | None:
        """The error for a client that the admin has put out, by a revocation or a ban."""
        keys_and_bans = self.keys_and_bans
        if keys_and_bans and (managed := keys_and_bans.keys.get(digest)) and managed.revoked:
            return ApiError(401, "This API key has been revoked. Ask the admin for a new one.", "revoked_key")
        is_banned = keys_and_bans and keys_and_bans.bans and (client in keys_and_bans.bans or address in self._banned)
        if is_banned or (settings.banned and address in self._networks_in(settings.banned)):
            return ApiError(403, "The admin has banned you from this server.", "banned")
        return None

    def _key_with(self, digest: str, settings: Settings) -> Key | None:
        if (key := settings.keys_by_digest.get(digest)) is not None:
            return key
        managed = self.keys_and_bans.keys.get(digest) if self.keys_and_bans else None
        return managed.key if managed else None

    def _networks_in(self, banned: tuple[str, ...]) -> Networks:
        if banned is not self._configured_bans[0]:
            self._configured_bans = (banned, Networks(banned))
        return self._configured_bans[1]


def _unauthorized(problem: str) -> ApiError:
    return ApiError(401, f"{problem}. Send yours as `Authorization: Bearer KEY`.", "invalid_api_key")
