"""A person as a provider describes them: in OIDC claims, or in a reverse proxy's headers."""

import hashlib
import json
from collections.abc import Iterable

from llm_server.accounts.caller import Environ, header_text, is_trusted, parse_address
from llm_server.accounts.records import periods
from llm_server.accounts.records.grants import matches
from llm_server.accounts.records.keys_and_bans import Member
from llm_server.accounts.roster import shown
from llm_server.protocol.jsonio import Json
from llm_server.settings.model import Oidc, Settings, SignOn

MOST_GROUPS = 100
LONGEST_GROUP = 500


class GroupsWithheld(Exception):
    """The provider says that a person has groups, and does not list them."""


def identity_in_claims(claims: Json, oidc: Oidc, sign_on: SignOn) -> Member:
    """The person in OIDC claims. Many providers let people type any email, so only a verified one counts.

    Raises GroupsWithheld.
    """

    def text(claim: str) -> str:
        return value if isinstance(value := claims.get(claim), str) else ""

    groups = _groups_in(claims, oidc)
    listed = [group for group in (groups if isinstance(groups, list | dict) else [groups]) if isinstance(group, str)]
    if not listed and group_rules(sign_on) and _has_unlisted_groups(claims, oidc.groups_claim):
        raise GroupsWithheld
    email = text("email") if claims.get("email_verified", claims.get("xms_edov")) in (True, "true", "1") else ""
    if oidc.trust_email:
        email = text("email") or text("upn")
    name = next(filter(None, map(text, ("name", "preferred_username", "email", "upn", "unique_name"))), "")
    return _member(oidc.issuer, str(claims["sub"]), name, email, listed, sign_on)


def is_enough_for_rules(claims: Json, oidc: Oidc, sign_on: SignOn) -> bool:
    """Whether these claims have all that the rules ask about. With less, a person could lose their place."""
    asks_for_email = any(rule.startswith("email:") for rule in (*sign_on.allow, *sign_on.admins, *sign_on.groups))
    lacks_groups = group_rules(sign_on) and _groups_in(claims, oidc) is None
    return not lacks_groups and not (asks_for_email and claims.keys().isdisjoint(("email", "upn")))


def _groups_in(claims: Json, oidc: Oidc) -> object:
    groups = claims.get(oidc.groups_claim)  # its name may be a URL, with dots of its own
    if groups is None:
        groups = claims
        for part in oidc.groups_claim.split("."):
            groups = groups.get(part) if isinstance(groups, dict) else None
    return groups


def _has_unlisted_groups(claims: Json, groups_claim: str) -> bool:
    """OIDC's `_claim_names` names the claims that are kept elsewhere. Entra ID has two marks of its own as well."""
    elsewhere = set(names) if isinstance(names := claims.get("_claim_names"), dict) else set()
    if claims.get("hasgroups") in (True, "true") or "groups:src1" in claims:
        elsewhere.add("groups")
    return not elsewhere.isdisjoint((groups_claim, groups_claim.partition(".")[0]))


def group_rules(sign_on: SignOn) -> list[str]:
    rules = (*sign_on.allow, *sign_on.admins, *sign_on.groups)
    return [rule for rule in rules if rule != "*" and not rule.startswith("email:")]


def identity_in_headers(environ: Environ, settings: Settings) -> Member | None:
    """The person whom a reverse proxy names. None unless the connection itself comes from a trusted one."""
    sign_on, peer = settings.sign_on, parse_address(environ.get("REMOTE_ADDR") or "127.0.0.1")
    if sign_on is None or sign_on.headers is None or peer is None or not is_trusted(peer, settings):
        return None
    headers = sign_on.headers
    user, name, email, groups = (
        header_text(environ, header).strip() if header else ""
        for header in (headers.user, headers.name, headers.email, headers.groups)
    )
    listed = map(str.strip, groups.split(headers.separator))
    return _member("headers", user, name, email, listed, sign_on) if user else None


def _member(provider: str, subject: str, name: str, email: str, groups: Iterable[str], sign_on: SignOn) -> Member:
    digest = hashlib.sha256(json.dumps([provider, subject]).encode()).hexdigest()[:32]
    email = email if shown(email) == email else ""  # tidied or cut short, it could match another's rule
    rules = group_rules(sign_on)
    usable = sorted({group for group in groups if 0 < len(group) <= LONGEST_GROUP and group.isprintable()})
    # One for each rule comes first, so that a glob's many matches cannot crowd out the group that sets a quota.
    deciding = {next((group for group in usable if matches([rule], "", [group])), None) for rule in rules}
    kept = sorted(usable, key=lambda group: (group not in deciding, not matches(rules, "", [group])))[:MOST_GROUPS]
    name = shown(name) or email or shown(subject) or digest
    return Member(f"user:{digest}", name, email, sorted(kept), periods.current()[0], 1)
