"""What a person does for themselves: signing in and out, and making, rotating and revoking their own keys."""

import dataclasses
import secrets
import time

from llm_server.accounts.records import location, periods, redis_keys
from llm_server.accounts.records.audit import Actor
from llm_server.accounts.records.keyring import make_key, rotation
from llm_server.accounts.records.keys_and_bans import Edit, KeysAndBans, ManagedKey, Member, change_keys_and_bans
from llm_server.accounts.records.store import Store
from llm_server.accounts.records.validation import check_name, is_user_id
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.settings.model import Settings, key_digest

MOST_SIGN_INS = 10  # for one person; a further one ends their oldest
MOST_KEYS_A_MONTH = 50  # revoked keys are kept for good, so making them must be bounded
LONGEST_LABEL = 40


def note_sign_in(store: Store, member: Member) -> None:
    """Stores what the provider says of a person today. A second sign-in on the same day changes nothing."""

    def note(stored: KeysAndBans) -> list[Edit]:
        known = stored.members.get(member.id)
        if known and dataclasses.replace(member, version=known.version) == known:
            return []
        return [Edit("", dataclasses.replace(member, version=known.version + 1 if known else 1))]

    change_keys_and_bans(store, Actor(member.id, member.name), note)


def start_sign_in(store: Store, member_id: str, seconds: float) -> str:
    """Returns the cookie, of which only the hash is stored."""
    cookie = f"{member_id}.{secrets.token_urlsafe(32)}"
    name, ends = redis_keys.SIGN_INS + member_id, int(time.time() + seconds) + 1
    store.read(  # one transaction
        ("ZREMRANGEBYRANK", name, 0, -MOST_SIGN_INS),
        ("ZADD", name, ends, key_digest(cookie)),
        ("EXPIREAT", name, ends),
    )
    return cookie


def whose_cookie(store: Store, cookie: str) -> str | None:
    member_id = cookie.partition(".")[0]
    if not is_user_id(member_id):
        return None
    ends = store.call("ZSCORE", redis_keys.SIGN_INS + member_id, key_digest(cookie))
    return member_id if ends and float(ends) > time.time() else None


def end_sign_in(store: Store, cookie: str) -> None:
    if member_id := whose_cookie(store, cookie):
        store.call("ZREM", redis_keys.SIGN_INS + member_id, key_digest(cookie))


def keys_of(stored: KeysAndBans, member: Member) -> list[ManagedKey]:
    """Those in force, oldest first."""
    own = (key for key in stored.keys_with("owner", member.id) if not key.revoked)
    return sorted(own, key=lambda key: (key.created, key.name))


def add_own_key(store: Store, settings: Settings, by: Actor, member: Member, label: str, most: int) -> tuple[str, str]:
    """Returns the key's name, and the key."""
    label = label.strip()
    if not 0 < len(label) <= LONGEST_LABEL or not label.isprintable() or "/" in label:
        raise bad_field("label", f"must be 1 to {LONGEST_LABEL} printable characters, without a slash")
    secret, made = make_key(label, {}, member.id)

    def add(stored: KeysAndBans) -> list[Edit]:
        own = keys_of(stored, member)
        if any(label_of(key.name) == label for key in own):
            raise ApiError(409, f"You already have a key named {label!r}. Choose another name.", "name_taken")
        if len(own) >= most:
            raise ApiError(409, f"You may hold {most} keys at once. Revoke one first.", "too_many_keys")
        _require_room_this_month(stored, member)
        return [Edit("key.add", dataclasses.replace(made, name=_free_name(stored, settings, member, label)))]

    name = change_keys_and_bans(store, by, add).keys[made.sha256].name
    location.note_keys(settings.data_dir)
    return name, secret


def rotate_own_key(store: Store, by: Actor, member: Member, label: str) -> tuple[str, str]:
    """Returns the key's name, and its new secret. The old one stops at once."""
    secret, made = make_key(label, {})

    def rotate(stored: KeysAndBans) -> list[Edit]:
        _require_room_this_month(stored, member)
        return rotation(stored, _own_key(stored, member, label), made, 0)

    return change_keys_and_bans(store, by, rotate).keys[made.sha256].name, secret


def revoke_own_key(store: Store, by: Actor, member: Member, label: str) -> None:
    change_keys_and_bans(store, by, lambda stored: [Edit("key.revoke", _own_key(stored, member, label).as_revoked())])


def _own_key(stored: KeysAndBans, member: Member, label: str) -> ManagedKey:
    if (found := next((key for key in keys_of(stored, member) if label_of(key.name) == label), None)) is None:
        raise ApiError(404, f"You have no key named {label[:LONGEST_LABEL]!r}.", "not_found")
    return found


def _require_room_this_month(stored: KeysAndBans, member: Member) -> None:
    month = periods.current()[1]
    if sum(key.created >= month for key in stored.keys_with("owner", member.id)) >= MOST_KEYS_A_MONTH:
        raise ApiError(429, f"You have made {MOST_KEYS_A_MONTH} keys this month. Ask the admin.", "too_many_keys")


def label_of(key_name: str) -> str:
    """What its owner called it."""
    return key_name.rpartition("/")[2]


def _free_name(stored: KeysAndBans, settings: Settings, member: Member, label: str) -> str:
    """A name that nobody else's key has ever had, since totals and bans go by a key's name."""
    person = (member.email or member.name).replace("/", " ").strip()
    name = f"{person}/{label}"
    if not person or name in settings.keys_by_name or any(k.owner != member.id for k in stored.keys_with("name", name)):
        person = f"{person} {member.id.removeprefix('user:')}".strip()
    return check_name(f"{person}/{label}")
