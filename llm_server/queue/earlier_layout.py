"""Keeps this release off the backends while a daemon of 0.1.0 uses them.

The two count slots under different keys, so together they would give a backend twice its slots.
"""

import logging

from llm_server.queue.link import Link

log = logging.getLogger(__name__)


class EarlierDaemons:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._count = 0

    def are_running(self) -> bool:
        """One that drains still counts. Logs each change in their number."""
        before, self._count = self._count, int(self._link.call("count_earlier_daemons"))
        if self._count and self._count != before:
            log.warning("Waiting for the daemons of 0.1.0 on this Redis to stop (%d left)", self._count)
        return self._count > 0
