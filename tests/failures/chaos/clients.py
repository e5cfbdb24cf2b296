"""What all clients of a chaos run share: each repeats its work in a thread, and its verdicts are counted."""

import collections
import threading
import traceback
from random import Random

SECONDS_TO_END = 240
NOT_ACCEPTED = "not accepted"


class Clients:
    """Each of `works` takes a random generator and returns a verdict. They run inside a `with` block."""

    def __init__(self, cluster, seed, works, seconds_between=0):
        self.counts = collections.Counter()
        self._cluster = cluster
        self._seconds_between = seconds_between
        self._lock, self._done = threading.Lock(), threading.Event()
        self._threads = [
            threading.Thread(
                target=self._repeat, args=(work, Random(f"{seed}/{type(self).__name__}/{number}")), daemon=True
            )
            for number, work in enumerate(works)
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join(SECONDS_TO_END)
            if thread.is_alive():
                self._violation("hung", f"a client of {type(self).__name__} is still waiting")

    def _repeat(self, work, random):
        while not self._done.is_set():
            try:
                verdict = work(random)
            except Exception:
                verdict = self._violation("unreadable", traceback.format_exc()[-1500:])
            with self._lock:
                self.counts[verdict] += 1
            self._done.wait(0.2 if verdict == NOT_ACCEPTED else self._seconds_between)

    def _violation(self, verdict, evidence):
        self._cluster.violations.append(f"{verdict}: {evidence}"[:2000])
        return verdict
