"""Recognises a backend's engine and checks its health."""

import logging
import time
from collections.abc import Callable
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
from llm_server.workers.health import Health
from llm_server.workers.reasoning import ReasoningForms

log = logging.getLogger(__name__)

CHECK_TIMEOUT_SECONDS = 5
SECONDS_TO_ASK_AGAIN = 0.2
# With a check every 2 s, this leaves another backend over 5 s to go on with a reply that may pause for 15.
LONGEST_SILENCE_SECONDS = 7


class Checker:
    def __init__(
        self, config: Backend, link: Link, last_output: Callable[[], float], connect: Callable[[], Transport]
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
        self._has_timed_out = False
        self._urgent_check: gevent.Greenlet[..., Any] | None = None

    def seconds_between_checks(self) -> float:
        """The pause is short after a timeout, so that an engine which has only stalled is heard once it wakes."""
        return SECONDS_TO_ASK_AGAIN if self._has_timed_out else self._interval

    def forget(self) -> None:
        self.health, self.is_recognised, self._has_timed_out = Health(self._interval), False, False

    def check(self, is_urgent: bool = False) -> None:
        began, self._has_timed_out = time.monotonic(), False
        try:
            with gevent.Timeout(CHECK_TIMEOUT_SECONDS, TimeoutError("no answer to a health check")):
                known = self.adapter if self.is_recognised else None
                adapter = known or adapter_for(self.config, self._connect())
                description = adapter.describe()
                if not known:
                    refuse_own_front(adapter.transport, lambda: cluster.epoch(self._link))
            self.description = description
            if self.description.is_asleep and (self.config.start or not self.config.devices):
                raise ApiError(503, "someone has put it to sleep")
        except Exception as error:
            if not isinstance(error, BACKEND_FAULTS):
                log.exception("Could not understand backend %s", self.config.label)
            self._check_failed(error, began, is_urgent)
            return
        if adapter is not self.adapter:
            self.adapter, self.reasoning = adapter, ReasoningForms(adapter)
        self.is_recognised = True
        self.health.check_passed()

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
