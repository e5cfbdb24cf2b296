"""Runs background work. Every periodic duty of a front or a daemon goes through `start_loop`."""

import logging
from collections.abc import Callable
from typing import Any, NoReturn

import gevent
from gevent.event import Event

log = logging.getLogger(__name__)


def start_loop(
    name: str,
    one_pass: Callable[[], object],
    seconds: float | Callable[[], float],
    *,
    wake: Event | None = None,
    expected: tuple[type[Exception], ...] = (),
) -> "gevent.Greenlet[..., Any]":
    """Runs `one_pass` now, and again after each pause of `seconds`, until the returned greenlet is killed.

    A failed pass does not end the loop. It is logged, unless it is `expected` or the pass before failed in the same
    way. Setting `wake` cuts the pause short.
    """
    signal = wake or Event()

    def run() -> NoReturn:
        last_failure = None
        while True:
            signal.clear()
            try:
                one_pass()
                last_failure = None
            except expected:
                pass
            except Exception as error:
                if repr(error) != last_failure:
                    log.exception("%s failed, and will be tried again", name)
                last_failure = repr(error)
            gevent.sleep(0)  # a pass that keeps waking itself must not keep the process to itself
            signal.wait(seconds() if callable(seconds) else seconds)

    return gevent.spawn(run)
