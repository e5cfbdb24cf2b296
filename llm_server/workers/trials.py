"""Requests that the daemon makes on its own account, in the slot of a job that has ended."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import gevent

from llm_server.backends.base import Adapter
from llm_server.protocol.endpoints import ENDPOINTS
from llm_server.protocol.errors import ApiError
from llm_server.protocol.request import Kind
from llm_server.workers.faults import BACKEND_FAULTS
from llm_server.workers.relay import Relay


class Trials:
    """Runs one trial at a time on a backend."""

    def __init__(self) -> None:
        self._running: gevent.Greenlet[..., Any] | None = None

    def run(self, trial: Callable[[], object]) -> None:
        """Returns once it has ended, or at once if another is running. The caller must hold a slot."""
        if self._running is None:
            self._running = gevent.spawn(trial)
            try:
                self._running.join()
            finally:
                self._running = None

    def abandon(self) -> None:
        """Ends the trial, whose slot is no longer this daemon's. Does not block."""
        if self._running is not None:
            self._running.kill(block=False)


def model_works(adapter: Adapter, kind: Kind, model: str, seconds: float, last_output: Callable[[], float]) -> bool:
    """Tries a tiny request. An engine that is too busy for it passes, as long as it is sending to others."""
    try:
        with gevent.Timeout(seconds, TimeoutError()):
            return _answers_a_tiny_request(adapter, kind, model)
    except ApiError as error:
        status = adapter.explain(error).status
        return status < 500 or status == 501  # it is alive, and merely lacks this kind of request
    except TimeoutError:
        return time.monotonic() - last_output() < seconds
    except BACKEND_FAULTS:
        return False


def _answers_a_tiny_request(adapter: Adapter, kind: Kind, model: str) -> bool:
    if kind == "embedding":
        return "data" in adapter.reply(kind, {"model": model, "input": "Hi"})
    if not ENDPOINTS[kind].generates_text:
        return True  # audio and images have no request that is both tiny and valid everywhere
    prompt = {"messages": [{"role": "user", "content": "Hi"}]} if kind == "chat" else {"prompt": "Hi"}
    relay = Relay("trial", model, 1)
    with contextlib.closing(adapter.stream(kind, {"model": model, "max_tokens": 1, **prompt})) as stream:
        for events in stream:
            relay.feed(events)
    return relay.has_finished if adapter.always_finishes else relay.is_whole
