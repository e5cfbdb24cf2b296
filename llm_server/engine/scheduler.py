"""Decides which requests run in a step, and how many of their tokens."""

from collections import OrderedDict

from llm_server.engine.jobs import Job
from llm_server.engine.runners.interface import cache_capacity


class Scheduler:
    """First come, first served. When the cache outgrows the budget, the newest request gives up its share and waits."""

    def __init__(self, slots: int, token_budget: int, prefill_tokens: int | None) -> None:
        self._slots = slots
        self._token_budget = token_budget
        self._prefill_tokens = prefill_tokens
        self._running: dict[str, Job] = {}
        self._waiting: OrderedDict[str, Job] = OrderedDict()

    def __len__(self) -> int:
        return len(self._running) + len(self._waiting)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._running or request_id in self._waiting

    def add(self, job: Job) -> None:
        self._waiting[job.request_id] = job

    def remove(self, request_id: str) -> None:
        self._running.pop(request_id, None)
        self._waiting.pop(request_id, None)

    def plan(self) -> list[tuple[Job, int]]:
        """Each job of the next step, with the number of tokens that it feeds to the model."""
        room = self._token_budget - sum(map(_cache_needed, self._running.values()))
        while room < 0:
            room += _cache_needed(self._pause_newest())
        self._admit(room)
        return self._share_out_tokens()

    def _pause_newest(self) -> Job:
        request_id, job = self._running.popitem()
        job.drop_cache()
        self._waiting[request_id] = job
        self._waiting.move_to_end(request_id, last=False)
        return job

    def _admit(self, room: int) -> None:
        while self._waiting and len(self._running) < self._slots:
            job = next(iter(self._waiting.values()))
            room -= _cache_needed(job)
            if room < 0:
                return
            self._running[job.request_id] = self._waiting.pop(job.request_id)

    def _share_out_tokens(self) -> list[tuple[Job, int]]:
        """Every stream gets its token. Prompts share the prefill evenly, so a long one does not hold up a short one."""
        if self._prefill_tokens is None:
            return [(job, job.uncached_tokens) for job in self._running.values()]
        plan = [(job, 1) for job in self._running.values() if job.uncached_tokens == 1]
        prompts = [job for job in self._running.values() if job.uncached_tokens > 1]
        left = self._prefill_tokens
        for served, job in enumerate(sorted(prompts, key=lambda job: job.uncached_tokens)):
            size = min(job.uncached_tokens, max(1, left // (len(prompts) - served)))
            plan.append((job, size))
            left -= size
        return plan


def _cache_needed(job: Job) -> int:
    return cache_capacity(len(job.tokens))
