"""Decides which of a model's backends its waiting jobs call for. No I/O."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from llm_server.queue.cluster import BackendView
from llm_server.queue.turns import Waiting


class Demand(NamedTuple):
    """The waiting jobs, and the backends that could take them."""

    waiting: Sequence[Waiting]
    backends: Mapping[str, BackendView]  # in the order of the config
    youngest_job: Callable[[str], float]  # the seconds for which a model's last job to start has run

    def priority_for(self, backend: str, models: frozenset[str], load_seconds: float | None) -> int | None:
        """The highest among the jobs that want these models of this backend. `load_seconds` is None once it serves."""
        return max(
            (
                jobs.priority
                for jobs in self.waiting
                if jobs.model in models
                and backend in jobs.backends
                and (load_seconds is None or self._justifies(jobs, backend, load_seconds))
            ),
            default=None,
        )

    def _justifies(self, jobs: Waiting, backend: str, load_seconds: float) -> bool:
        """Whether to load it for these jobs: it can be ready first, or their line would outlast its load."""
        model = jobs.model
        able = [each for each in self.backends.values() if each.id in jobs.backends and model not in each.withheld]
        able = [each for each in able if each.overflow is None or each.id == backend]
        able.sort(key=lambda each: (turn.state != "loading", turn.ready_in) if (turn := each.turn_for(model)) else ())
        ahead = able[: next((place for place, each in enumerate(able) if each.id == backend), len(able))]
        if not ahead:
            return True
        serving = [each for each in ahead if each.turn_for(model) is None]
        if any(each.busy < max(1, each.slots - max(1, each.reserved)) for each in serving):
            return False  # those who wait are held by limits of their own
        line = sum(each.jobs for each in self.waiting if each.model == model and backend in each.backends)
        line -= sum(each.slots for each in ahead if each not in serving)
        pace = max(self.youngest_job(model) if serving else 0, *(each.seconds_per_request or 0 for each in ahead))
        return line * pace > load_seconds * sum(each.slots for each in ahead)
