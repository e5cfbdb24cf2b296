"""Keys, groups and people as the admin is shown them: their terms, their status and their tokens."""

import collections
from collections.abc import Iterable, Sequence

from llm_server.accounts.records import ledger, periods
from llm_server.accounts.records.grants import Account, Grant, Grants, account
from llm_server.accounts.records.keys_and_bans import KeysAndBans, Member, read_keys_and_bans
from llm_server.accounts.records.slices import in_slices
from llm_server.accounts.records.store import Store
from llm_server.accounts.records.validation import GROUP_TERMS, KEY_TERMS
from llm_server.protocol.jsonio import Json
from llm_server.settings.model import Group, Key, Settings


class Listings:
    """As of one moment. It reads all that it needs at once, so describing a key cannot fail."""

    def __init__(self, store: Store, settings: Settings, stored: KeysAndBans | None = None) -> None:
        self._store = store
        self._settings = settings
        self._stored = stored or read_keys_and_bans(store)
        self._grants = Grants(settings, self._stored)
        self._day, self._month = periods.current()
        self._spent = {period: ledger.read_all_spent(store, period) for period in (self._day, self._month)}

    def describe_keys(self, digests: Iterable[str] | None = None) -> list[Json]:
        """These, or else every key that stands for a name."""
        if digests is not None:
            return [self._key(digest, grant) for digest, grant in self._grants_of(digests)]
        return sorted(self.describe_keys(self._all_digests()), key=lambda entry: entry["name"])

    def describe_groups(self) -> list[Json]:
        sizes = collections.Counter(
            grant.key.group for _, grant in self._grants_of(self._all_digests()) if not grant.is_revoked
        )
        names = sorted({*self._stored.groups, *(group.name for group in self._settings.groups)})
        return [
            self._group(group) | {"keys": sizes[group.name]} for group in filter(None, map(self._grants.group, names))
        ]

    def describe_users(self) -> list[Json]:
        seen, members = ledger.read_users(self._store), self._stored.members
        grants = [grant for _, grant in self._grants_of(self._all_digests())]
        front_ends = {grant.key.name: grant for grant in grants if grant.key.per_user}
        listed = [self._member(member, seen.get(member.id)) for member in in_slices(members.values())]
        for user_id, user in in_slices(seen.items()):
            if user_id not in members:
                key = user_id.removeprefix("user:").rpartition("/")[0]
                listed.append(self._front_end_user(user_id, user, key, front_ends.get(key)))
        return sorted(listed, key=lambda entry: (entry["name"].casefold(), entry["id"]))

    def _all_digests(self) -> list[str]:
        return [*self._settings.keys_by_digest, *(key.sha256 for key in self._stored.by_name.values())]

    def _grants_of(self, digests: Iterable[str]) -> Iterable[tuple[str, Grant]]:
        return ((digest, grant) for digest in in_slices(digests) if (grant := self._grants.of_key(digest)))

    def _key(self, digest: str, grant: Grant) -> Json:
        configured = self._settings.keys_by_digest.get(digest)
        managed = None if configured else self._stored.keys[digest]
        return {
            "name": grant.key.name,
            "source": "config" if managed is None else "sign_on" if managed.owner else "managed",
            **self._status(grant.accounts, grant.obstacle(self._day)),
            "hint": managed and managed.hint,
            "created": managed and managed.created,
            "revoked": managed and managed.revoked,
            "user_id": grant.owner and grant.owner.id,
            "user": grant.owner and grant.owner.name,
            **_terms_in_force(grant.key),
            "own_terms": managed.terms if managed else _terms_set_by(configured or grant.key),
            **self._tokens(f"key:{grant.key.name}"),
        }

    def _group(self, group: Group) -> Json:
        has_expired = group.expires is not None and group.expires.isoformat() < self._day
        return {
            "name": group.name,
            "source": "config" if any(group is configured for configured in self._settings.groups) else "managed",
            **self._status([account(f"group:{group.name}", group)], "expired" if has_expired else None),
            **_terms_in_force(group),
            "own_terms": _terms_set_by(group),
            **self._tokens(f"group:{group.name}"),
        }

    def _member(self, member: Member, seen: ledger.User | None) -> Json:
        role = self._grants.role_of(member)
        user = ledger.User(member.name, member.email, max(member.signed_in, seen.last_seen if seen else ""))
        described = self._user(user, self._grants.accounts_of(member), "lapsed" if role.last_day < self._day else None)
        return described | {"source": "sign_on", "key": None, "group": role.group, "admin": role.is_admin}

    def _front_end_user(self, user_id: str, user: ledger.User, key: str, grant: Grant | None) -> Json:
        if grant is None:
            described = self._user(user, [Account(user_id, None, None)], "lapsed")
        else:
            accounts = [account(user_id, grant.key.each_user), *grant.accounts]
            described = self._user(user, accounts, grant.obstacle(self._day) and "lapsed")
        return described | {"source": "front_end", "key": key, "group": grant and grant.key.group, "admin": False}

    def _user(self, user: ledger.User, accounts: Sequence[Account], obstacle: str | None) -> Json:
        own = accounts[0]
        quotas = {"tokens_per_day": own.per_day, "tokens_per_month": own.per_month}
        return {"id": own.id, **user._asdict(), **self._status(accounts, obstacle), **quotas, **self._tokens(own.id)}

    def _status(self, accounts: Sequence[Account], obstacle: str | None) -> Json:
        over_quota = next((entry.id for entry in accounts if self._is_used_up(entry)), None)
        is_banned = any(entry.id in self._stored.bans for entry in accounts)
        status = obstacle or ("banned" if is_banned else "over_quota" if over_quota else "active")
        return {"status": status, "over_quota": over_quota}

    def _is_used_up(self, entry: Account) -> bool:
        quotas = ((self._day, entry.per_day), (self._month, entry.per_month))
        return any(limit and self._spent[period].get(entry.id, 0) >= limit for period, limit in quotas)

    def _tokens(self, account_id: str) -> Json:
        today, this_month = (self._spent[period].get(account_id, 0) for period in (self._day, self._month))
        return {"tokens_today": today, "tokens_this_month": this_month}


def _terms_in_force(terms: Key | Group) -> Json:
    """Inside `limits`, null lifts a limit, so only what is set is shown."""
    return terms.model_dump(mode="json", include={*KEY_TERMS, *GROUP_TERMS} - {"limits", "each_user"}) | {
        "limits": terms.limits.model_dump(exclude_unset=True),
        "each_user": terms.each_user.model_dump(exclude_unset=True),
    }


def _terms_set_by(terms: Key | Group) -> Json:
    return terms.model_dump(mode="json", include={*KEY_TERMS, *GROUP_TERMS}, exclude_unset=True)


def names_of(store: Store, stored: KeysAndBans | None, clients: Iterable[str]) -> dict[str, str]:
    """The names to show for those of these clients who are people."""
    ids = [client for client in set(clients) if client.startswith("user:")]
    names = {user_id: user.name for user_id, user in ledger.read_users(store, ids).items()}
    return names | {user_id: stored.members[user_id].name for user_id in ids if stored and user_id in stored.members}
