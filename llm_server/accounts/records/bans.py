"""What an admin does with bans."""

import dataclasses
from collections.abc import Sequence
from types import MappingProxyType

from llm_server.accounts.records import ledger, periods
from llm_server.accounts.records.grants import Grants
from llm_server.accounts.records.groups import no_such_group
from llm_server.accounts.records.keyring import no_such_key
from llm_server.accounts.records.keys_and_bans import (
    Ban,
    Edit,
    Editor,
    KeysAndBans,
)
from llm_server.accounts.records.listings import people_among, person_in_audit
from llm_server.accounts.records.store import Store
from llm_server.accounts.records.validation import UnknownName, read_client
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.jsonio import Json
from llm_server.settings.model import Settings

LONGEST_REASON = 500
_NOBODY = MappingProxyType({"name": None, "email": None})


class Bans(Editor):
    def listed(self) -> list[Json]:
        configured = [
            {"client": read_client(network), "reason": "", "created": None, "source": "config", **_NOBODY}
            for network in self._settings.banned
        ]
        stored = self._read()
        managed = sorted(stored.bans.values(), key=lambda ban: (ban.created, ban.client))
        return [*configured, *self._describe(stored, managed)]

    def add(self, client: str, reason: str) -> Json:
        if len(reason) > LONGEST_REASON:
            raise bad_field("reason", f"must be at most {LONGEST_REASON} characters")
        ban = Ban(read_client(client), reason, periods.timestamp())

        def add_ban(stored: KeysAndBans) -> list[Edit]:
            require_known(self._store, self._settings, stored, ban.client)
            old = stored.bans.get(ban.client, ban)  # banning again changes only the reason, and only to a new one
            details = person_in_audit(self._store, stored, ban.client)
            return [Edit("ban.add", dataclasses.replace(old, reason=reason or old.reason), details=details)]

        after = self._apply(add_ban)
        return self._describe(after, [after.bans.get(ban.client, ban)])[0]

    def lift(self, client: str) -> Json:
        client = read_client(client)
        lifted: list[Ban] = []

        def remove_ban(stored: KeysAndBans) -> list[Edit]:
            if client in stored.bans:
                lifted[:] = [stored.bans[client]]
                return [Edit("ban.lift", lifted[0], True, person_in_audit(self._store, stored, client))]
            if client in map(read_client, self._settings.banned):
                raise ApiError(409, f"{client} is under `banned` in the config file. Remove it there.", "in_config")
            raise ApiError(404, f"There is no ban on {client}. Name it as the list of bans does.", "not_found")

        return self._describe(self._apply(remove_ban), lifted)[0]

    def _describe(self, stored: KeysAndBans, bans: Sequence[Ban]) -> list[Json]:
        people = people_among(self._store, stored, (ban.client for ban in bans))
        named = {client: {"name": user.name, "email": user.email or None} for client, user in people.items()}
        return [dataclasses.asdict(ban) | {"source": "managed", **named.get(ban.client, _NOBODY)} for ban in bans]


def require_known(store: Store, settings: Settings, stored: KeysAndBans, client: str) -> None:
    """Refuses a key, a group or a person that does not exist."""

    def is_key(name: str) -> bool:
        return name in settings.keys_by_name or name in stored.by_name

    kind, _, name = client.partition(":")
    if kind == "key" and not is_key(name):
        raise no_such_key(name)
    if kind == "group" and Grants(settings, stored).group(name) is None:
        raise no_such_group(name)
    # A user whose first request is still running has no usage yet, so it is enough that their key exists.
    is_user = client in stored.members or client in stored.links or is_key(name.rpartition("/")[0])
    if kind == "user" and not is_user and not ledger.read_users(store, [client]):
        raise UnknownName(f"Nobody has the id {client}. The list of people shows the ids.", "users")
