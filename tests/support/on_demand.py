"""Backends that a daemon starts, and what their journal shows."""

import os
import sys
from pathlib import Path

from tests.support.installs import REPOSITORY
from tests.support.waiting import free_port, wait_until

ADMIN_KEY = "admin-key-for-on-demand"


class Journal:
    def __init__(self, folder):
        self.path = Path(folder, "journal")
        self.path.touch()

    def entry(self, name, *options, model=None, port=None, **settings):
        """A `cluster` entry for the slow loader. It is on the device gpu0, unless `settings` say otherwise."""
        port, model = port or free_port(), model or name
        program = [f"PYTHONPATH={REPOSITORY}", sys.executable, "-m", "tests.support.slow_loader"]
        start = [*program, name, self.path, "--port", port, "--model", model, *options]
        basics = {"name": name, "backend_url": f"http://127.0.0.1:{port}", "models": [model], "devices": ["gpu0"]}
        return {**basics, "start": [str(word) for word in start], "concurrent_gens": 2, **settings}

    def _lines(self):
        return [line.split() for line in self.path.read_text().splitlines()]

    def events(self, *kinds):
        """Such as "a start", in order."""
        return [f"{name} {event}" for _, name, event, _ in self._lines() if not kinds or event in kinds]

    def times(self, event):
        return [float(moment) for moment, *words, _ in self._lines() if " ".join(words) == event]

    def wait_for(self, event, count=1):
        wait_until(lambda: len(self.times(event)) >= count, f"{event!r} in the journal", 40)

    def pids(self):
        return [int(pid) for _, _, event, pid in self._lines() if event == "start"]

    def alive(self):
        return [pid for pid in self.pids() if _is_alive(pid)]

    def serving(self):
        """The process that took the last request, unless anything has happened since."""
        return next((int(pid) for _, _, event, pid in self._lines()[-1:] if event == "request"), None)

    def most_at_once(self):
        """Engines that were up and awake together."""
        present, most = set(), 0
        for _, _, event, pid in self._lines():
            if event in ("start", "wake"):
                present.add(pid)
            elif event in ("exit", "sleep"):
                present.discard(pid)
            most = max(most, len(present))
        return most


def _is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def shown(stack, name):
    """A backend as the admin's overview has it."""
    backends = stack.get("/admin/api/overview", key=ADMIN_KEY).json()["backends"]
    return next((backend for backend in backends if backend["name"] == name), {})


def wait_for_state(stack, name, state):
    wait_until(lambda: shown(stack, name).get("state") == state, f"{name} to be {state}", 40)


def order(stack, name, action, **body):
    return stack.post(f"/admin/api/backends/{shown(stack, name)['id']}/{action}", body, key=ADMIN_KEY)
