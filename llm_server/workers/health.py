"""Recognises a backend's engine, checks it, and decides whether it should get work, and for which models."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gevent

from llm_server.backends.base import Adapter, Description
from llm_server.backends.recognise import adapter_for, refuse_own_front
from llm_server.backends.statuses import UNAVAILABLE
from llm_server.backends.transport import BackendBroke, BackendUnreachable, Transport
from llm_server.protocol.errors import ApiError
from llm_server.queue import cluster
from llm_server.queue.link import Link
from llm_server.settings.model import Backend
from llm_server.workers.faults import BACKEND_FAULTS, describe_fault
from llm_server.workers.reasoning import ReasoningForms

FAILURES_TO_GO_DOWN = 3
SUCCESSES_TO_COME_UP = 2
FAILED_REQUESTS_TO_SUSPECT = 3
MOST_DOUBLINGS = 5

log = logging.getLogger(__name__)

CHECK_TIMEOUT_SECONDS = 5
SECONDS_TO_ASK_AGAIN = 0.2
# With a check every 2 s, this leaves another backend over 5 s to go on with a reply that may pause for 15.
LONGEST_SILENCE_SECONDS = 7


@dataclass
class _Trouble:
    """What has gone wrong with a model since its last good reply."""

    failed_requests: int = 0
    suspensions: int = 0
    suspended_until: float = 0.0


class Health:
    def __init__(self, check_seconds: float) -> None:
        self._check_seconds = check_seconds
        self._has_been_up = False
        self._streak = 0  # checks in a row that disagree with is_up
        self._troubles: defaultdict[str, _Trouble] = defaultdict(_Trouble)
        self.is_up = False  # by its checks
        self.silent_since: float | None = None  # when the checks began to go unanswered
        self.last_error: str | None = None
        self.last_error_at: float | None = None  # Unix time

    @property
    def suspended(self) -> set[str]:
        now = time.monotonic()
        return {model for model, trouble in self._troubles.items() if now < trouble.suspended_until}

    @property
    def is_recovering(self) -> bool:
        return not self.is_up and self._streak > 0

    def note_error(self, reason: str) -> None:
        self.last_error, self.last_error_at = reason, time.time()

    def check_passed(self) -> None:
        self.silent_since = None
        self._streak = 0 if self.is_up else self._streak + 1
        if self._streak >= (SUCCESSES_TO_COME_UP if self._has_been_up else 1):
            self.is_up, self._has_been_up, self._streak = True, True, 0

    def check_failed(self, reason: str, at_once: bool, silent_since: float | None = None) -> None:
        """Counts towards going down. `silent_since` is None if the engine lives and has merely refused the check."""
        self.note_error(reason)
        self.silent_since = silent_since and (self.silent_since or silent_since)
        self._streak = self._streak + 1 if self.is_up else 0
        if at_once or self._streak >= FAILURES_TO_GO_DOWN:
            self.is_up, self._streak = False, 0

    def request_succeeded(self, model: str) -> None:
        self._troubles.pop(model, None)

    def request_failed(self, model: str, reason: str) -> bool:
        """Returns whether the model is now suspect. The fault may still be the clients'."""
        self.note_error(reason)
        trouble = self._troubles[model]
        trouble.failed_requests += 1
        is_suspect = trouble.failed_requests >= (1 if trouble.suspensions else FAILED_REQUESTS_TO_SUSPECT)
        return is_suspect and self.is_up and model not in self.suspended

    def suspend(self, model: str) -> float:
        """Take it out for twice as long as last time. Returns the seconds."""
        trouble = self._troubles[model]
        seconds: float = self._check_seconds * 2 ** min(trouble.suspensions, MOST_DOUBLINGS)
        trouble.suspensions += 1
        trouble.suspended_until = time.monotonic() + seconds
        return seconds


class Checker:
    def __init__(
        self,
        config: Backend,
        link: Link,
        last_output: Callable[[], float],
        connect: Callable[[], Transport],
        accept: Callable[[Description], Description],
    ) -> None:
        """`last_output` gives the time at which the engine last sent anything for a job."""
        self.config = config
        self.health = Health(link.interval)
        self.adapter: Adapter | None = None  # these three are from the last check that passed
        self.description: Description | None = None
        self.reasoning: ReasoningForms | None = None
        self.is_recognised = False  # otherwise the next check asks what kind of engine it is
        self._link = link
        self._interval = link.interval
        self._last_output = last_output
        self._connect = connect
        self._accept = accept
        self._has_timed_out = False
        self._urgent_check: gevent.Greenlet[..., Any] | None = None

    def seconds_between_checks(self) -> float:
        """The pause is short after a timeout, so that an engine which has only stalled is heard once it wakes."""
        return SECONDS_TO_ASK_AGAIN if self._has_timed_out else self._interval

    def forget(self) -> None:
        self.health, self.is_recognised, self._has_timed_out = Health(self._interval), False, False

    def check(self, is_urgent: bool = False) -> bool:
        """Returns whether it answered as it should."""
        began, self._has_timed_out = time.monotonic(), False
        try:
            with gevent.Timeout(CHECK_TIMEOUT_SECONDS, TimeoutError("no answer to a health check")):
                known = self.adapter if self.is_recognised else None
                adapter = known or adapter_for(self.config, self._connect())
                description = self._accept(adapter.describe())
                if not known:
                    refuse_own_front(adapter.transport, lambda: cluster.epoch(self._link))
            self.description = description
            if self.description.is_asleep and (self.config.start or not self.config.devices):
                raise ApiError(503, "someone has put it to sleep")
        except Exception as error:
            if not isinstance(error, BACKEND_FAULTS):
                log.exception("Could not understand backend %s", self.config.label)
            self._check_failed(error, began, is_urgent)
            return False
        if adapter is not self.adapter:
            self.adapter, self.reasoning = adapter, ReasoningForms(adapter)
        self.is_recognised = True
        self.health.check_passed()
        return True

    def _check_failed(self, error: Exception, began: float, is_urgent: bool) -> None:
        is_refused = isinstance(error, BackendUnreachable)
        is_dead = isinstance(error, BackendBroke) or (isinstance(error, ApiError) and error.status in UNAVAILABLE)
        is_certain = is_refused or (is_urgent and is_dead)
        if not is_certain and time.monotonic() - self._last_output() < self._interval:
            self.health.check_passed()  # too busy to answer, but sending tokens
            return
        self.is_recognised = False  # another kind of engine may come back on this address
        self._has_timed_out = isinstance(error, TimeoutError)
        is_silent = is_refused or is_dead or self._has_timed_out
        self.health.check_failed(describe_fault(error), is_certain, began if is_silent else None)

    def has_died(self) -> bool:
        """Checks at once. The jobs that fail together share one check."""
        if self._urgent_check is None or self._urgent_check.dead:
            self._urgent_check = gevent.spawn(self.check, True)
        self._urgent_check.join()
        return self.health.silent_since is not None

    def is_gone(self, now: float) -> bool:
        """Whether it has answered no check and sent nothing for so long that its jobs should go elsewhere."""
        if (since := self.health.silent_since) is None or self.config.is_hosted:
            return False
        return now - max(since, self._last_output()) > LONGEST_SILENCE_SECONDS
