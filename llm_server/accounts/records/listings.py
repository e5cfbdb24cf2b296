"""Keys, groups and people as the admin is shown them: their terms, their status and what they have used."""

import collections
import time
from collections.abc import Collection, Iterable, Sequence

from llm_server.accounts.records import ledger, periods
from llm_server.accounts.records.grants import Account, Grant, Grants, Person
from llm_server.accounts.records.keys_and_bans import KeysAndBans, Link, ManagedKey, Member, read_keys_and_bans
from llm_server.accounts.records.slices import in_slices
from llm_server.accounts.records.store import Store
from llm_server.accounts.records.validation import GROUP_TERMS, KEY_TERMS, QUOTAS
from llm_server.protocol import money
from llm_server.protocol.jsonio import Json
from llm_server.settings.model import Allowance, EachUser, Group, Key, Settings


class Listings:
    """It reads the totals of only the accounts that it describes."""

    def __init__(self, store: Store, settings: Settings, stored: KeysAndBans | None = None) -> None:
        self._store = store
        self._settings = settings
        self._stored = stored or read_keys_and_bans(store)
        self._grants = Grants(settings, self._stored)
        self._day, self._month = periods.current()
        self._spent: ledger.Spent = {}

    def describe_keys(self, groups: Collection[str] | None = None) -> list[Json]:
        """Every key that stands for a name, or those of these groups."""
        keys = [(grant, managed) for grant, managed in self._all_keys() if groups is None or grant.own_group in groups]
        return sorted(self._describe_keys(keys), key=lambda entry: entry["name"])

    def describe_managed(self, keys: Iterable[ManagedKey]) -> list[Json]:
        """These, which need not be stored yet."""
        return self._describe_keys([(self._grants.of_managed(key), key) for key in in_slices(keys)])

    def describe_groups(self, groups: Sequence[Group] | None = None) -> list[Json]:
        """These, or else all."""
        if groups is None:
            groups = self._grants.groups()
            sizes = collections.Counter(grant.own_group for grant, _ in self._all_keys() if not grant.is_revoked)
        else:
            sizes = collections.Counter({group.name: len(self._grants.keys_in(group.name)) for group in groups})
        self._read_totals(f"group:{group.name}" for group in groups)
        return [self._group(group) | {"keys": sizes[group.name]} for group in groups]

    def describe_users(self) -> list[Json]:
        """One entry for each person. Linked clients are one."""
        seen, members, links = ledger.read_users(self._store), dict(self._stored.members), dict(self._stored.link_of)
        front_ends = {grant.key.name: grant for grant, _ in self._all_keys() if grant.key.per_user}
        shared = [f"group:{group.name}" for group in self._grants.groups()] + [f"key:{name}" for name in front_ends]
        self._read_totals((*seen, *members, *links, *shared))
        listed = [self._linked(link, seen) for client, link in in_slices(links.items()) if client == link.id]
        for user_id in in_slices({**seen, **members}):
            if user_id in links:
                continue
            if user_id in members:
                listed.append(self._member(members[user_id], seen.get(user_id)))
            elif key := user_id.removeprefix("user:").rpartition("/")[0]:
                listed.append(self._front_end_user(user_id, seen[user_id], key, front_ends.get(key)))
        return sorted(listed, key=lambda entry: (entry["name"].casefold(), entry["id"]))

    def describe_link(self, link: Link) -> Json:
        person = self._grants.person_of(link.id)
        self._read_totals(each.id for each in (self._grants.accounts_for(person) if person else ()))
        return self._linked(link, ledger.read_users(self._store, [link.id, *link.clients]))

    def _all_keys(self) -> list[tuple[Grant, ManagedKey | None]]:
        grants = self._grants
        configured = (grants.of_key(key.digest) for key in self._settings.keys if grants.configured(key.name))
        managed = in_slices(list(self._stored.by_name.values()))
        return [*((grant, None) for grant in configured if grant), *((grants.of_managed(key), key) for key in managed)]

    def _describe_keys(self, keys: Sequence[tuple[Grant, ManagedKey | None]]) -> list[Json]:
        self._read_totals(each.id for grant, _ in keys for each in grant.accounts)
        return [self._key(grant, managed) for grant, managed in in_slices(keys)]

    def _read_totals(self, accounts: Iterable[str]) -> None:
        self._spent |= ledger.read_spent(self._store, (self._day, self._month), set(accounts))

    def _key(self, grant: Grant, managed: ManagedKey | None) -> Json:
        holder = grant.person or grant.owner
        graces = (
            key.grace_ends or 0 for key in self._stored.keys_with("identity", managed.identity if managed else "")
        )
        grace_ends = 0 if grant.is_revoked else max(graces, default=0)
        return {
            "name": grant.key.name,
            "source": "config" if managed is None else "sign_on" if managed.owner else "managed",
            **self._status(grant.accounts, grant.obstacle(self._day)),
            "hint": managed and managed.hint,
            "created": managed and managed.created,
            "revoked": managed and managed.revoked,
            "grace_ends": periods.timestamp(grace_ends) if grace_ends > time.time() else None,
            "user_id": holder and holder.id,
            "user": holder and holder.name,
            **_terms_in_force(grant.key),
            "own_terms": managed.terms if managed else terms_set_by(self._settings.keys_by_name[grant.key.name]),
            **self._used(f"key:{grant.key.name}"),
        }

    def _group(self, group: Group) -> Json:
        has_expired = group.expires is not None and group.expires.isoformat() < self._day
        return {
            "name": group.name,
            "source": "config" if any(group is configured for configured in self._settings.groups) else "managed",
            **self._status([Account(f"group:{group.name}", group)], "expired" if has_expired else None),
            **_terms_in_force(group),
            "own_terms": terms_set_by(group),
            **self._used(f"group:{group.name}"),
        }

    def _member(self, member: Member, seen: ledger.User | None) -> Json:
        role = self._grants.role_of(member)
        user = ledger.User(member.name, member.email, max(member.signed_in, seen.last_seen if seen else ""))
        described = self._user(user, self._grants.accounts_of(member), "lapsed" if role.last_day < self._day else None)
        return described | {"source": "sign_on", "key": None, "group": role.group, "admin": role.is_admin}

    def _linked(self, link: Link, seen: dict[str, ledger.User]) -> Json:
        person = self._grants.person_of(link.id) or Person(link.id, "", "", None, EachUser())
        members = list(filter(None, map(self._stored.members.get, link.clients)))
        known = [ledger.User(member.name, member.email, member.signed_in) for member in members]
        known += filter(None, map(seen.get, (link.id, *link.clients)))
        user = ledger.User(
            person.name or next((each.name for each in known), link.id),
            next((each.email for each in known if each.email), ""),
            max((each.last_seen for each in known), default=link.created[:10]),
        )
        is_admin = any(self._grants.role_of(member).is_admin for member in members)
        described = self._user(user, self._grants.accounts_for(person), None) | {"linked": link.clients}
        return described | {"source": "linked", "key": None, "group": person.group, "admin": is_admin}

    def _front_end_user(self, user_id: str, user: ledger.User, key: str, grant: Grant | None) -> Json:
        if grant is None:
            described = self._user(user, [Account(user_id, EachUser())], "lapsed")
        else:
            accounts = [Account(user_id, grant.key.each_user), *grant.accounts]
            described = self._user(user, accounts, grant.obstacle(self._day) and "lapsed")
        return described | {"source": "front_end", "key": key, "group": grant and grant.key.group, "admin": False}

    def _user(self, user: ledger.User, accounts: Sequence[Account], obstacle: str | None) -> Json:
        own = accounts[0]
        quotas = {name: getattr(own.terms, name) for name in QUOTAS} | _per_model(own.terms)
        described = {"id": own.id, **user._asdict(), "linked": [], **self._status(accounts, obstacle)}
        return described | quotas | self._used(own.id)

    def _status(self, accounts: Sequence[Account], obstacle: str | None) -> Json:
        over_quota = next((entry.id for entry in accounts if self._is_used_up(entry)), None)
        is_banned = self._stored.bans_any(entry.id for entry in accounts)
        status = obstacle or ("banned" if is_banned else "over_quota" if over_quota else "active")
        return {"status": status, "over_quota": over_quota}

    def _is_used_up(self, entry: Account) -> bool:
        today, this_month = self._spending(entry.id)
        terms = entry.terms
        quotas = ((today.tokens, terms.tokens_per_day), (this_month.tokens, terms.tokens_per_month))
        budgets = ((today.cost, terms.budget_per_day), (this_month.cost, terms.budget_per_month))
        is_spent = any(budget and cost >= money.from_setting(budget) for cost, budget in budgets)
        return is_spent or any(quota and tokens >= quota for tokens, quota in quotas)

    def _spending(self, account_id: str) -> list[ledger.Spending]:
        return [self._spent.get((period, account_id), ledger.NO_SPENDING) for period in (self._day, self._month)]

    def _used(self, account_id: str) -> Json:
        today, this_month = self._spending(account_id)
        return {
            "tokens_today": today.tokens,
            "tokens_this_month": this_month.tokens,
            "cost_today": money.as_number(today.cost),
            "cost_this_month": money.as_number(this_month.cost),
        }


def _per_model(terms: Allowance) -> Json:
    return {"per_model": {glob: limits.model_dump(exclude_none=True) for glob, limits in terms.per_model.items()}}


def _terms_in_force(terms: Key | Group) -> Json:
    """Inside `limits`, null lifts a limit, so only what is set is shown."""
    return terms.model_dump(mode="json", include={*KEY_TERMS, *GROUP_TERMS} - {"limits", "each_user"}) | {
        **_per_model(terms),
        "limits": terms.limits.model_dump(exclude_unset=True),
        "each_user": terms.each_user.model_dump(exclude_unset=True),
    }


def terms_set_by(terms: Key | Group) -> Json:
    return terms.model_dump(mode="json", include={*KEY_TERMS, *GROUP_TERMS}, exclude_unset=True)


def names_of(store: Store, stored: KeysAndBans | None, clients: Iterable[str]) -> dict[str, str]:
    return {user_id: user.name for user_id, user in people_among(store, stored, clients).items()}


def person_in_audit(store: Store, stored: KeysAndBans, client: str) -> Json:
    """Details by which the audit trail can be read and searched, where its target is a person's id."""
    user = people_among(store, stored, [client]).get(client)
    return {"person": f"{user.name} {user.email}".strip()} if user else {}


def people_among(store: Store, stored: KeysAndBans | None, clients: Iterable[str]) -> dict[str, ledger.User]:
    """Those of these clients who are people."""
    ids = [client for client in set(clients) if client.startswith("user:")]
    members = filter(None, map(stored.members.get, ids)) if stored else ()
    return ledger.read_users(store, ids) | {
        each.id: ledger.User(each.name, each.email, each.signed_in) for each in members
    }
