"""What an admin does to make several clients one person."""

import collections
from collections.abc import Sequence

from llm_server.accounts.records import ledger, periods
from llm_server.accounts.records.bans import require_known
from llm_server.accounts.records.grants import Grants
from llm_server.accounts.records.keys_and_bans import (
    Edit,
    Editor,
    KeysAndBans,
    Link,
)
from llm_server.accounts.records.listings import Listings, person_in_audit
from llm_server.accounts.records.owners import opaque_id
from llm_server.accounts.records.slices import in_slices
from llm_server.accounts.records.validation import UnknownName, is_user_id
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.jsonio import Json

MOST_CLIENTS = 20  # of one person


class Links(Editor):
    def link(self, named: Sequence[object]) -> Json:
        """Makes these one person, with all whom they are linked to already. An email stands for all who have it."""
        texts = [text for text in named if isinstance(text, str)]
        if not 0 < len(texts) == len(named) <= MOST_CLIENTS:
            raise bad_field("clients", f"must hold 1 to {MOST_CLIENTS} strings")
        emails = {text for text in texts if "@" in text and not text.startswith(("key:", "user:"))}
        known = self._by_email() if emails else {}
        if unknown := [email for email in emails if email.casefold() not in known]:
            raise UnknownName(f"No key or person has the address {unknown[0][:200]!r}.", "users", "clients")
        clients = [client for text in texts for client in (known[text.casefold()] if text in emails else [text])]
        if len(set(clients)) < 2:
            raise bad_field("clients", f"must name two or more, and only {clients[0][:200]!r} was found")

        def join(stored: KeysAndBans) -> list[Edit]:
            for client in clients:
                self._require_one_person(stored, client)
            earlier = {link.id: link for link in filter(None, map(stored.link_of.get, clients))}
            joined = list(dict.fromkeys([*(each for link in earlier.values() for each in link.clients), *clients]))
            if len(joined) > MOST_CLIENTS:
                raise bad_field("clients", f"would make a person of more than {MOST_CLIENTS} clients")
            return self._named(stored, _replacing(list(earlier.values()), joined, "person.link"))

        stored = self._apply(join)
        return Listings(self._store, self._settings, stored).describe_link(stored.link_of[clients[0]])

    def link_by_email(self) -> list[Json]:
        """Links all who have one address, for each address. Returns the people whom that changed."""
        link_of = self._read().link_of
        return [
            self.link(clients)
            for clients in self._by_email().values()
            if 1 < len(clients) <= MOST_CLIENTS
            and len({link_of[client].id if client in link_of else client for client in clients}) > 1
        ]

    def unlink(self, client: str) -> Json:
        """Makes a client its own person again."""

        def part(stored: KeysAndBans) -> list[Edit]:
            if (link := stored.link_of.get(client)) is None:
                raise UnknownName(f"{client[:200]!r} is linked to nobody.", "users", "client")
            rest = [each for each in link.clients if each != client] if client in link.clients else []
            return self._named(stored, _replacing([link], rest, "person.unlink"))

        self._apply(part)
        return {"client": client, "linked": False}

    def _named(self, stored: KeysAndBans, edits: list[Edit]) -> list[Edit]:
        return [edit._replace(details=person_in_audit(self._store, stored, edit.record.id)) for edit in edits]

    def _by_email(self) -> dict[str, list[str]]:
        """The clients that have each address: keys that are named by it, sign-ins, and front ends' users."""
        stored, found = self._read(), collections.defaultdict(list)
        grants = Grants(self._settings, stored)
        for name in in_slices([*(key.name for key in self._settings.keys), *stored.by_name]):
            if "@" in name and (key := grants.personal_key(name)):
                found[key.name.casefold()].append(f"key:{key.name}")
        for member in list(stored.members.values()):
            found[member.email.casefold()].append(member.id)
        for user_id, user in in_slices(ledger.read_users(self._store).items()):
            if "/" in user_id:
                found[user.email.casefold()].append(user_id)
        return {email: list(dict.fromkeys(clients)) for email, clients in found.items() if email}

    def _require_one_person(self, stored: KeysAndBans, client: str) -> None:
        if not client.startswith("key:") and (not is_user_id(client) or client.endswith("/others")):
            raise bad_field("clients", f"must hold key:NAME, a person's id or an email, not {client[:200]!r}")
        if client in stored.links and client not in stored.links[client].clients:
            raise bad_field(
                "clients", f"must name one of the keys of {client}, such as {stored.links[client].clients[0]}"
            )
        require_known(self._store, self._settings, stored, client)
        if client.startswith("key:") and not Grants(self._settings, stored).personal_key(client.removeprefix("key:")):
            problem = f"{client} cannot be linked: it is revoked, per_user, or a signed-in person's"
            raise ApiError(409, f"{problem}. Link the person who uses it, by their id.", "not_one_person")


def _replacing(earlier: list[Link], clients: list[str], action: str) -> list[Edit]:
    """The edits that put one link of these clients, if there are two or more, in place of the earlier ones."""
    if len(clients) < 2:
        return [Edit(action, link, removes=True) for link in earlier]
    # Under an id that has usage already, so that it goes on counting: a sign-in's, or else a front end's user's.
    users = sorted(filter(is_user_id, clients), key=lambda user: "/" in user)
    person = users[0] if users else f"user:{opaque_id(clients[0])}"
    created = min((link.created for link in earlier), default=periods.timestamp())
    ended = [Edit(action, link, removes=True) for link in earlier if link.id != person]
    return [*ended, Edit(action, Link(person, clients, created))]
