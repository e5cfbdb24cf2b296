"""The users behind per_user keys: how a request names one, their ids, and the bound on how many one key can name."""

import collections
import contextlib
import json
import re
from collections.abc import Iterable
from typing import NamedTuple

from llm_server.accounts.records import periods
from llm_server.protocol.jsonio import Json
from llm_server.settings.model import Key

OTHERS = "others"  # in place of a hash: everyone beyond max_users
OTHERS_NAME = "(further users)"
LONGEST_NAME = 100
USER_FIELDS = ("user", "safety_identifier")  # of a body in OpenAI's form, in order
LONGEST_CLAUDE_CODE_ID = 2000


class Claim(NamedTuple):
    """Whom a front end says that a request is for. The name and the email are only ever shown."""

    user: str = ""
    name: str = ""
    email: str = ""


def claim_in_body(body: Json) -> Claim:
    user = next((text for field in USER_FIELDS if isinstance(text := body.get(field), str) and text), "")
    if "session" in user and len(user) <= LONGEST_CLAUDE_CODE_ID and (person := _claude_codes_person(user)):
        return Claim(f"claude-code:{person}", f"Claude Code {person[:8]}")
    return Claim(user)


def _claude_codes_person(user: str) -> str:
    """Claude Code's `metadata.user_id` changes with each session. Its account, or else its installation, does not."""
    if earlier_form := re.fullmatch(r"user_(\w+?)_account_([\w-]*)_session_[\w-]+", user):
        return earlier_form[2] or earlier_form[1]
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(parts := json.loads(user), dict) and "session_id" in parts:
            return str(parts.get("account_uuid") or parts.get("device_id") or "")
    return ""


def user_id(key_name: str, user: str) -> str:
    return f"user:{key_name}/{user}"


def shown(text: str) -> str:
    """A name from outside, fit for one line of a page, a log or a table."""
    printable = "".join(letter if letter.isprintable() else " " for letter in text[:LONGEST_NAME])
    return " ".join(printable.split())


class Roster:
    """The users that each key has named this month, on this front or, a second later, on any."""

    def __init__(self) -> None:
        self._month = ""
        self._users: dict[str, set[str]] = collections.defaultdict(set)  # key name -> hashes

    def has_room_for(self, key: Key, user: str) -> bool:
        """Takes a place for the user, if they have none and one is free."""
        users = self._this_month()[key.name]
        if len(users) < key.max_users:
            users.add(user)
        return user in users

    def learn(self, accounts: Iterable[str]) -> None:
        """Takes note of the users among accounts that the records have counted this month."""
        users = self._this_month()
        for account in accounts:
            key, _, user = account.removeprefix("user:").rpartition("/")
            if account.startswith("user:") and key and user != OTHERS:
                users[key].add(user)

    def _this_month(self) -> dict[str, set[str]]:
        if (month := periods.current()[1]) != self._month:
            self._month = month
            self._users.clear()
        return self._users
