"""What an admin does with bans. Mistakes raise ApiError."""

import dataclasses
from collections.abc import Sequence

from llm_server.accounts.records import ledger, periods
from llm_server.accounts.records.grants import Grants
from llm_server.accounts.records.groups import no_such_group
from llm_server.accounts.records.keyring import no_such_key
from llm_server.accounts.records.keys_and_bans import Ban, KeysAndBans, change_keys_and_bans, read_keys_and_bans
from llm_server.accounts.records.listings import names_of
from llm_server.accounts.records.store import Store
from llm_server.accounts.records.validation import UnknownName, read_client
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.jsonio import Json
from llm_server.settings.model import Settings

LONGEST_REASON = 500


class Bans:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings

    def listed(self) -> list[Json]:
        configured = [
            {"client": read_client(network), "reason": "", "created": None, "source": "config", "name": None}
            for network in self._settings.banned
        ]
        stored = read_keys_and_bans(self._store)
        managed = sorted(stored.bans.values(), key=lambda ban: (ban.created, ban.client))
        return [*configured, *self._describe(stored, managed)]

    def add(self, client: str, reason: str) -> Json:
        if len(reason) > LONGEST_REASON:
            raise bad_field("reason", f"must be at most {LONGEST_REASON} characters")
        ban = Ban(read_client(client), reason, periods.timestamp())

        def add_ban(stored: KeysAndBans) -> KeysAndBans:
            self._require_known(stored, ban.client)
            return dataclasses.replace(stored, bans={**stored.bans, ban.client: ban})

        return self._describe(change_keys_and_bans(self._store, add_ban)[1], [ban])[0]

    def lift(self, client: str) -> Json:
        client = read_client(client)

        def remove_ban(stored: KeysAndBans) -> KeysAndBans:
            if client in stored.bans:
                return dataclasses.replace(stored, bans={c: ban for c, ban in stored.bans.items() if c != client})
            if client in map(read_client, self._settings.banned):
                raise ApiError(409, f"{client} is under `banned` in the config file. Remove it there.", "in_config")
            raise ApiError(404, f"There is no ban on {client}. Name it as the list of bans does.", "not_found")

        before = change_keys_and_bans(self._store, remove_ban)[0]
        return self._describe(before, [before.bans[client]])[0]

    def _require_known(self, stored: KeysAndBans, client: str) -> None:
        kind, _, name = client.partition(":")
        keys = {*(key.name for key in self._settings.keys), *stored.by_name}
        if kind == "key" and name not in keys:
            raise no_such_key(name)
        if kind == "group" and Grants(self._settings, stored).group(name) is None:
            raise no_such_group(name)
        # A user whose first request is still running has no usage yet, so it is enough that their key exists.
        is_user = client in stored.members or name.rpartition("/")[0] in keys
        if kind == "user" and not is_user and not ledger.read_users(self._store, [client]):
            raise UnknownName(f"Nobody has the id {client}. The list of people shows the ids.", "users")

    def _describe(self, stored: KeysAndBans, bans: Sequence[Ban]) -> list[Json]:
        names = names_of(self._store, stored, (ban.client for ban in bans))
        return [dataclasses.asdict(ban) | {"source": "managed", "name": names.get(ban.client)} for ban in bans]
