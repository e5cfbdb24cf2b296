"""Keeps the overshoot of a quota to one request.

Before a request is queued, the most that it can use is set aside. If the open requests could use up a quota, the next
one waits here until enough of them have ended, and is then either queued or refused. A batch's line that is still
queued hands its tokens back to a live request.
"""

import time
from collections import deque
from typing import NamedTuple

from gevent.event import Event

from llm_server.front import refusals
from llm_server.front.accounts.quotas import quotas_of
from llm_server.front.accounts.usage_buffer import UsageBuffer
from llm_server.front.inference.lifecycle import Inference
from llm_server.front.inference.prepare import PreparedRequest
from llm_server.front.inference.prompt_size import BYTES_PER_TOKEN
from llm_server.protocol.errors import ApiError
from llm_server.protocol.usage import Usage, usage_for_slot_time
from llm_server.queue import quotas, redis_keys
from llm_server.queue.link import Link
from llm_server.queue.messages import Verdict
from llm_server.records import periods

UNBOUNDED_REPLY_TOKENS = 4096  # set aside for a reply that has no max_tokens
ASSUMED_CONTEXT = 32_768  # caps a reply whose model's context is unknown
SLOT_SECONDS = 60  # set aside for audio or images
TEMPLATE_TOKENS = 64
SECONDS_BETWEEN_TRIES = 0.25  # another front's requests end unseen
LONGEST_SLEEP = 1


class Person(NamedTuple):
    client: str
    user: str
    is_background: bool  # their background work has a line of its own


def most_tokens(prepared: PreparedRequest) -> int:
    """What to set aside for a request. No tokenizer makes more than a token of a byte."""
    request = prepared.request
    if request.endpoint.reply == "opaque":
        return usage_for_slot_time(SLOT_SECONDS).generated
    longest = min(request.max_tokens or UNBOUNDED_REPLY_TOKENS, prepared.largest_context or ASSUMED_CONTEXT)
    reply = longest * request.work if request.endpoint.generates_text else 0
    return prepared.prompt_tokens * BYTES_PER_TOKEN + TEMPLATE_TOKENS + reply


class Line:
    """One person's requests under a quota, on this front."""

    def __init__(self) -> None:
        self.waiting: deque[Reservation] = deque()
        self.holding = 0  # that have tokens set aside, or are asking
        self.members = 0


class Reservations:
    def __init__(self, link: Link, usage: UsageBuffer) -> None:
        self.link = link
        self.usage = usage
        self.lines: dict[Person, Line] = {}
        self.first_in_line: set[Reservation] = set()
        self.in_background: dict[Reservation, Inference] = {}

    def admission(self, inference: Inference) -> "Reservation | None":
        if not quotas_of(inference.prepared.caller):
            return None
        reservation = Reservation(self, inference.id, inference.prepared)
        if inference.prepared.background:
            self.in_background[reservation] = inference
        return reservation


class Reservation:
    def __init__(self, reservations: Reservations, request_id: str, prepared: PreparedRequest) -> None:
        self._all = reservations
        self._id = request_id
        self._caller, self._settings, self._tokens = prepared.caller, prepared.settings, most_tokens(prepared)
        self._person = Person(self._caller.id, self._caller.user, prepared.background)
        self._line = reservations.lines.setdefault(self._person, Line())
        self._line.members += 1
        self._names: list[str] = []
        self._is_holding = self._is_in_line = False
        self._woken = Event()

    def is_granted(self) -> bool:
        line = self._line
        self._woken.clear()
        if (not line.waiting or line.waiting[0] is self) and self._reserve():
            self._leave_line()
            return True
        if not self._is_in_line:
            self._join_line()
        if not self._person.is_background:
            self._displace_queued_lines()
        return False

    def _shares_a_quota_with(self, other: "Reservation") -> bool:
        return not set(self._names).isdisjoint(other._names)

    def _displace_queued_lines(self) -> None:
        """They rank below everything, so they could keep their tokens for as long as the engines are busy."""
        for other, inference in self._all.in_background.items() if self._names else ():
            if inference.attempt and inference.attempt.is_waiting and self._shares_a_quota_with(other):
                inference.abort(ApiError(429, "Live requests need what is left of the quota.", "quota_needed"))

    def _is_behind_live_work(self) -> bool:
        live = (first for first in self._all.first_in_line if not first._person.is_background)
        return self._person.is_background and any(map(self._shares_a_quota_with, live))

    def _reserve(self) -> bool:
        """Half of what is left is kept for people who hold nothing, since a group's members share a quota."""
        in_force, line = quotas_of(self._caller), self._line
        terms = [
            quotas.QuotaTerms(
                redis_keys.safe(f"{quota.period}:{quota.account}"),
                quota.tokens,
                self._all.usage.spent(quota.period, quota.account),
                int(periods.end_of(quota.period) - time.time()) + 2,
            )
            for quota in in_force
        ]
        self._names, part = [each.name for each in terms], 0.5 if line.holding else 1
        if self._is_behind_live_work():
            return False
        line.holding += 1
        try:
            self._is_holding, used_up = quotas.reserve(self._all.link, self._id, self._tokens, part, terms)
        finally:
            line.holding -= not self._is_holding
        if used_up is not None:
            raise in_force[used_up].used_up()
        return self._is_holding

    def _join_line(self) -> None:
        waiting, caller, is_background = self._line.waiting, self._caller, self._person.is_background
        for verdict, limit in (
            (Verdict("user_requests", 0, 0, ""), None if is_background else caller.user_limits.queued_requests),
            (Verdict("client_requests", 0, 0, ""), None if is_background else caller.queued_requests),
            (Verdict("queue_requests", 0, 0, ""), self._settings.queue.max_requests),
        ):
            if limit is not None and len(waiting) >= limit:
                raise refusals.over_limit(verdict, caller, self._settings, 1)
        waiting.append(self)
        self._is_in_line = True
        self._all.first_in_line.add(waiting[0])

    def _leave_line(self) -> None:
        if self._is_in_line:
            self._is_in_line, waiting = False, self._line.waiting
            waiting.remove(self)
            self._all.first_in_line.discard(self)
            if waiting:
                self._all.first_in_line.add(waiting[0])
                waiting[0].wake()

    def wait(self) -> None:
        self._woken.wait(SECONDS_BETWEEN_TRIES if self in self._all.first_in_line else LONGEST_SLEEP)

    def wake(self) -> None:
        self._woken.set()

    def close(self, usage: Usage) -> None:
        """Call it before the usage is counted, or Redis could hear of these tokens twice."""
        if self._names:
            quotas.settle(self._all.link, self._id, usage.prompt + usage.generated, self._names)
        self._all.in_background.pop(self, None)
        self._leave_line()
        self._line.holding -= self._is_holding
        self._line.members -= 1
        if not self._line.members:
            del self._all.lines[self._person]
        for first in self._all.first_in_line if self._is_holding else ():
            if self._shares_a_quota_with(first):
                first.wake()
