"""What an admin does with managed groups."""

import dataclasses
from collections.abc import Callable

from llm_server.accounts.records import periods
from llm_server.accounts.records.keys_and_bans import Edit, Editor, KeysAndBans, ManagedGroup
from llm_server.accounts.records.listings import Listings
from llm_server.accounts.records.validation import GROUP_TERMS, UnknownName, changed_terms, check_name
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json


class Groups(Editor):
    def add(self, name: object, asked: Json) -> Json:
        made = ManagedGroup(check_name(name), periods.timestamp(), 1, changed_terms({}, asked, GROUP_TERMS))

        def add_one(stored: KeysAndBans) -> Edit:
            if self._is_configured(made.name) or made.name in stored.groups:
                raise ApiError(409, f"A group already has the name {made.name!r}.", "name_taken", param="name")
            return Edit("group.add", made)

        return self._change(add_one)

    def update(self, name: str, changes: Json) -> Json:
        def update_one(stored: KeysAndBans) -> Edit:
            group = self._find(stored, name)
            terms = changed_terms(group.terms, changes, GROUP_TERMS)
            return Edit("group.update", dataclasses.replace(group, terms=terms, version=group.version + 1))

        return self._change(update_one)

    def remove(self, name: str) -> Json:
        def remove_one(stored: KeysAndBans) -> Edit:
            group = self._find(stored, name)
            keys = [key.name for key in self._settings.keys if key.group == name]
            keys += [key.name for key in stored.keys_with("group", name) if not key.revoked]
            if keys:
                problem = f"The group {name!r} still has keys, such as {keys[0]!r}"
                raise ApiError(409, f"{problem}. Revoke them, or move them to another group.", "in_use")
            if self._settings.sign_on and name in self._settings.sign_on.groups.values():
                raise ApiError(409, f"sign_on.groups in the config file names {name!r}. Remove it there.", "in_use")
            return Edit("group.remove", group, removes=True)

        return self._change(remove_one)

    def _is_configured(self, name: str) -> bool:
        return any(group.name == name for group in self._settings.groups)

    def _find(self, stored: KeysAndBans, name: str) -> ManagedGroup:
        if self._is_configured(name):
            raise ApiError(409, f"The group {name!r} is in the config file. Change or remove it there.", "in_config")
        if name not in stored.groups:
            raise no_such_group(name)
        return stored.groups[name]

    def _change(self, plan: Callable[[KeysAndBans], Edit]) -> Json:
        """Describes the group as it is now, or as it last was."""
        edits: list[Edit] = []

        def plan_one(stored: KeysAndBans) -> list[Edit]:
            edits[:] = [plan(stored)]
            return edits

        stored = self._apply(plan_one)
        changed = [edit.record.group for edit in edits if isinstance(edit.record, ManagedGroup)]
        return Listings(self._store, self._settings, stored).describe_groups(changed)[0]


def no_such_group(name: str) -> ApiError:
    return UnknownName(f"No group is named {name[:200]!r}. Add it first, or correct the name.", "groups list", "group")
