"""Two of the chaos run's engines are started on demand, and share a device."""

import contextlib
import os
import signal
import time

from tests.support.on_demand import Journal
from tests.support.waiting import wait_until

MODELS = ("first-on-demand", "second-on-demand")
SWAP_WAIT = 4


class OnDemand:
    def __init__(self, folder, violations):
        self._journal = Journal(folder)
        self._violations = violations
        options = ("--exit", 0.2, "--stories", 0.04, "--owner", "llamacpp")
        self.entries = [self._journal.entry(model, *options, idle_stop=2) for model in MODELS]

    def kill_engine(self):
        pid = wait_until(self._journal.serving, "an engine to be serving", 60)
        with self._journal.path.open("a") as journal:  # it will have no chance to say so
            journal.write(f"{time.time()} killed exit {pid}\n")
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    def check_what_remains(self):
        if self._journal.most_at_once() > 1:
            self._violations.append(f"engines on one device ran together: {self._journal.events('start', 'exit')}")
        try:
            wait_until(lambda: not self._journal.alive(), "the idle engines to stop")
        except AssertionError as error:
            self._violations.append(str(error))
