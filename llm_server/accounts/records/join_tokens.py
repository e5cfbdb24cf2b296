"""What an admin does with join tokens."""

import dataclasses
import secrets

from pydantic import ValidationError

from llm_server.accounts.records import periods
from llm_server.accounts.records.keys_and_bans import (
    Edit,
    Editor,
    KeysAndBans,
    ManagedToken,
)
from llm_server.accounts.records.validation import UnknownName, refuse_unknown
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.jsonio import Json
from llm_server.settings.model import JoinToken, key_digest

MOST_TOKENS = 1000  # in force


class JoinTokens(Editor):
    def listed(self) -> list[Json]:
        """Those in force."""
        managed = sorted(self._read().tokens_in_force(), key=lambda each: each.name)
        return [*map(_describe, self._settings.join_tokens), *(_describe(each.token, each) for each in managed)]

    def add(self, name: str, terms: Json) -> Json:
        """The answer holds the token itself, which is not stored."""
        secret = f"join-{secrets.token_hex(24)}"
        made = ManagedToken(
            key_digest(secret), name, secret[-4:], periods.timestamp(), None, checked_terms(terms, name=name)
        )

        def add_token(stored: KeysAndBans) -> list[Edit]:
            names = [each.name for each in stored.tokens_in_force()]
            if name in names or self._is_configured(name):
                raise ApiError(409, f"There is already a join token named {name!r}.", "name_taken", param="name")
            if len(names) >= MOST_TOKENS:
                raise ApiError(409, f"There are {MOST_TOKENS:,} join tokens. Revoke one first.", "too_many_tokens")
            return [Edit("join_token.add", made)]

        self._apply(add_token)
        return _describe(made.token, made) | {"token": secret}

    def revoke(self, name: str) -> Json:
        def revoke_token(stored: KeysAndBans) -> list[Edit]:
            if named := [each for each in stored.tokens_in_force() if each.name == name]:  # two, after a restore
                now = periods.timestamp()
                return [Edit("join_token.revoke", dataclasses.replace(each, revoked=now)) for each in named]
            if self._is_configured(name):
                raise ApiError(409, f"The join token {name!r} is in the config file. Remove it there.", "in_config")
            raise UnknownName(f"There is no join token named {name[:200]!r}.", "join-tokens list")

        self._apply(revoke_token)
        return {"name": name, "revoked": True}

    def _is_configured(self, name: str) -> bool:
        return any(token.name == name for token in self._settings.join_tokens)


def checked_terms(terms: Json, *, name: str = "any") -> Json:
    """A managed token's terms, as they are stored."""
    refuse_unknown(terms, "models", "max_workers")
    given = {term: value for term, value in terms.items() if value is not None}
    try:
        token = JoinToken.model_validate({**given, "name": name, "token_sha256": "0" * 64})
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ")
        raise bad_field(str(problem["loc"][0]), f"is not valid: {reason[0].lower()}{reason[1:]}") from None
    return token.model_dump(mode="json", include=set(given))


def _describe(token: JoinToken, managed: ManagedToken | None = None) -> Json:
    return {
        **token.model_dump(mode="json", include={"name", "models", "max_workers"}),
        "source": "managed" if managed else "config",
        "hint": managed and managed.hint,
        "created": managed and managed.created,
    }
