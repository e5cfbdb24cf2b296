"""Two of the chaos run's engines are started on demand, and share a device under a steady client each."""

import collections
import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import requests

from tests.support.clients import events, text_of
from tests.support.on_demand import Journal
from tests.support.scripted import counting
from tests.support.waiting import wait_until

MODELS = ("first-on-demand", "second-on-demand")
SWAP_WAIT = 4
TOKENS = 40


class OnDemand:
    def __init__(self, folder, violations):
        self._journal = Journal(folder)
        self._violations = violations
        self._whole = collections.Counter()
        self.entries = [self._journal.entry(model, "--exit", 0.2, idle_stop=2) for model in MODELS]

    @contextlib.contextmanager
    def asked_of(self, stack):
        done = threading.Event()
        with ThreadPoolExecutor() as pool:
            clients = [pool.submit(self._ask_until, done, stack, model) for model in MODELS]
            try:
                yield
            finally:
                done.set()
        for client in clients:
            client.result()

    def _ask_until(self, done, stack, model):
        """Through the first front, which no fault kills."""
        while not done.is_set():
            try:
                response = stack.chat("0.02", model=model, stream=True, max_tokens=TOKENS)
                if response.status_code == 503 and "x-ratelimit-limit-requests" not in response.headers:
                    done.wait(0.2)  # it was not accepted
                    continue
                chunks = list(events(response)) if response.ok else [response.json()]
            except requests.RequestException as error:
                chunks = [{"error": repr(error)}]
            if text_of(chunks) == counting(TOKENS) and chunks[-1] == "[DONE]":
                self._whole[model] += 1
            else:
                self._violations.append(f"a reply from {model} was not whole: {text_of(chunks)!r}, {chunks[-1:]}")

    def kill_engine(self):
        pid = wait_until(self._journal.serving, "an engine to be serving", 60)
        with self._journal.path.open("a") as journal:  # it will have no chance to say so
            journal.write(f"{time.time()} killed exit {pid}\n")
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    def check_what_remains(self):
        if self._journal.most_at_once() > 1:
            self._violations.append(f"engines on one device ran together: {self._journal.events('start', 'exit')}")
        if min(self._whole[model] for model in MODELS) < 2:
            self._violations.append(f"a model that is started on demand was starved: {self._whole}")
        try:
            wait_until(lambda: not self._journal.alive(), "the idle engines to stop")
        except AssertionError as error:
            self._violations.append(str(error))
