"""Tokens that are set aside for open requests, so that a quota holds across fronts and without the records."""

from collections.abc import Sequence
from typing import NamedTuple

from llm_server.protocol import jsonio
from llm_server.queue.link import Link


class QuotaTerms(NamedTuple):
    name: str  # spelled by `redis_keys.safe`
    limit: int
    spent: int  # as far as this front knows
    seconds_to_keep: int


def reserve(
    link: Link, request: str, tokens: int, part: float, quotas: Sequence[QuotaTerms]
) -> tuple[bool, int | None]:
    """Returns whether the tokens were set aside, and which quota is used up, if any. Raises QueueUnavailable."""
    outcome, *used_up = link.call("reserve_quota", link.process, request, tokens, part, jsonio.dumps(list(quotas)))
    return outcome == b"reserved", used_up[0] if used_up else None


def settle(link: Link, request: str, used: int, names: Sequence[str]) -> None:
    """Does not block."""
    link.send("settle_quota", request, used, *names)
