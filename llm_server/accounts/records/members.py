"""What a person does for themselves: signing in and out, and making and revoking their own keys."""

import dataclasses
import secrets
import time

from llm_server.accounts.records import location, periods, redis_keys
from llm_server.accounts.records.keyring import make_key
from llm_server.accounts.records.keys_and_bans import KeysAndBans, ManagedKey, Member, change_keys_and_bans
from llm_server.accounts.records.store import Store
from llm_server.accounts.records.validation import check_name, is_user_id
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.settings.model import Settings, key_digest

MOST_SESSIONS = 10  # for one person; a further one ends their oldest
MOST_KEYS_A_MONTH = 50  # revoked keys are kept for good, so making them must be bounded
LONGEST_LABEL = 40


def note_sign_in(store: Store, member: Member) -> None:
    """Stores what the provider says of a person today. A second sign-in on the same day changes nothing."""

    def note(stored: KeysAndBans) -> KeysAndBans:
        known = stored.members.get(member.id)
        if known and dataclasses.replace(member, version=known.version) == known:
            return stored
        return stored.with_members([dataclasses.replace(member, version=known.version + 1 if known else 1)])

    change_keys_and_bans(store, note)


def start_session(store: Store, member_id: str, seconds: float) -> str:
    """Returns the cookie, of which only the hash is stored."""
    cookie = f"{member_id}.{secrets.token_urlsafe(32)}"
    name, ends = redis_keys.SESSIONS + member_id, int(time.time() + seconds) + 1
    store.read(  # one transaction
        ("ZREMRANGEBYRANK", name, 0, -MOST_SESSIONS),
        ("ZADD", name, ends, key_digest(cookie)),
        ("EXPIREAT", name, ends),
    )
    return cookie


def whose_session(store: Store, cookie: str) -> str | None:
    member_id = cookie.partition(".")[0]
    if not is_user_id(member_id):
        return None
    ends = store.call("ZSCORE", redis_keys.SESSIONS + member_id, key_digest(cookie))
    return member_id if ends and float(ends) > time.time() else None


def end_session(store: Store, member_id: str, cookie: str) -> None:
    store.call("ZREM", redis_keys.SESSIONS + member_id, key_digest(cookie))


def keys_of(stored: KeysAndBans, member: Member) -> list[ManagedKey]:
    """Those in force, oldest first."""
    own = (key for key in stored.keys.values() if key.owner == member.id and not key.revoked)
    return sorted(own, key=lambda key: (key.created, key.name))


def add_own_key(store: Store, settings: Settings, member: Member, label: str, most: int) -> tuple[str, str]:
    """Returns the key's name, and the key."""
    label = label.strip()
    if not 0 < len(label) <= LONGEST_LABEL or not label.isprintable() or "/" in label:
        raise bad_field("label", f"must be 1 to {LONGEST_LABEL} printable characters, without a slash")
    secret, made = make_key(label, {}, member.id)

    def add(stored: KeysAndBans) -> KeysAndBans:
        own, month = keys_of(stored, member), periods.current()[1]
        if any(label_of(key.name) == label for key in own):
            raise ApiError(409, f"You already have a key named {label!r}. Choose another name.", "name_taken")
        if len(own) >= most:
            raise ApiError(409, f"You may hold {most} keys at once. Revoke one first.", "too_many_keys")
        if sum(key.owner == member.id and key.created >= month for key in stored.keys.values()) >= MOST_KEYS_A_MONTH:
            raise ApiError(429, f"You have made {MOST_KEYS_A_MONTH} keys this month. Ask the admin.", "too_many_keys")
        return stored.with_keys([dataclasses.replace(made, name=_free_name(stored, settings, member, label))])

    name = change_keys_and_bans(store, add)[1].keys[made.sha256].name
    location.note_keys(settings.data_dir)
    return name, secret


def revoke_own_key(store: Store, member: Member, label: str) -> None:
    def revoke(stored: KeysAndBans) -> KeysAndBans:
        if not (found := [key for key in keys_of(stored, member) if label_of(key.name) == label]):
            raise ApiError(404, f"You have no key named {label[:LONGEST_LABEL]!r}.", "not_found")
        return stored.with_keys(key.as_revoked() for key in found)

    change_keys_and_bans(store, revoke)


def label_of(key_name: str) -> str:
    """What its owner called it."""
    return key_name.rpartition("/")[2]


def _free_name(stored: KeysAndBans, settings: Settings, member: Member, label: str) -> str:
    """A name that nobody else's key has ever had, since totals and bans go by a key's name."""
    taken = {key.name for key in stored.keys.values() if key.owner != member.id} | {key.name for key in settings.keys}
    person = (member.email or member.name).replace("/", " ").strip()
    if not person or f"{person}/{label}" in taken:
        person = f"{person} {member.id.removeprefix('user:')}".strip()
    return check_name(f"{person}/{label}")
