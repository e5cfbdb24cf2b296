"""What a workload consists of, and what running it yields."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median, quantiles

from bench.deployment import Cluster

OURS, RELEASE = "llm-server", "release"
PROXIES = ("haproxy", "litellm", "smg", OURS)
EVERYONE = ("direct", *PROXIES)


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    description: str
    # With a cluster, `measure` gets a Load on a deployment of it. Without, it gets a function that opens a Load on a
    # new deployment of any cluster. It returns {figure: value}.
    cluster: Cluster | None
    measure: Callable
    checks: Callable  # Results -> Checks
    targets: tuple[str, ...]
    repeats: int = 3
    on_request: tuple[str, ...] = ()  # further targets, run only when named
    is_in_process: bool = False  # it imports this checkout's code, so it cannot measure the last release
    charted: str | None = None  # a figure
    at_once: bool = False  # its targets mostly wait, so they are measured at the same time
    redeploys: bool = False  # each repeat gets a new deployment of `cluster`
    needs: str | None = None  # an option of the command line, without which it cannot run
    # Reads or installs things before anything is measured. It gets the options, and returns `measure`'s keywords.
    prepare: Callable = lambda options: {}
    most_seconds: float | None = 360  # for one measurement

    @property
    def possible_targets(self):
        return {*self.targets, *self.on_request, *([] if self.is_in_process else [RELEASE])}


class NotMeasured(Exception):
    """A check needs a figure that this run lacks."""


@dataclass
class Results:
    """One workload's outcome, by target name."""

    samples: dict = field(default_factory=lambda: defaultdict(lambda: defaultdict(list)))  # then by figure
    faults: dict = field(default_factory=lambda: defaultdict(Counter))  # replies that were not whole
    errors: dict = field(default_factory=dict)  # what stopped the measurement
    cores_busy: list = field(default_factory=list)  # in each repeat, as a percentage of the whole machine

    def add(self, target, figures):
        for figure, value in figures.items():
            self.samples[target][figure].append(value)

    def values(self, figure, target=OURS):
        if values := self.samples.get(target, {}).get(figure):
            return values
        raise NotMeasured

    def median(self, figure, target=OURS):
        return median(self.values(figure, target))

    def at_worst(self, figure, bound):
        """A check that holds in every repeat."""
        worst = max if bound.least is None else min
        return Check(f"{figure}, in the worst run", lambda: worst(self.values(figure)), bound)

    def typically(self, figure, must, aim=None):
        """A check of the median."""
        return Check(figure, lambda: self.median(figure), must, aim)

    def times_less(self, figure, peer):
        """The peer's median over ours."""
        return ratio(self.median(figure, peer), self.median(figure))

    def lead(self, figure, best=min):
        """How many times better ours is than the best peer's: 1 is a tie."""
        peers = [self.median(figure, name) for name in self.samples if name not in (OURS, RELEASE, "direct")]
        if not peers:
            raise NotMeasured
        return ratio(min(peers), self.median(figure)) if best is min else ratio(self.median(figure), max(peers))


@dataclass(frozen=True)
class Bound:
    least: float | None = None
    most: float | None = None

    def holds(self, value):
        return (self.least is None or value >= self.least) and (self.most is None or value <= self.most)


@dataclass(frozen=True)
class Check:
    label: str
    value: Callable  # takes nothing; may raise NotMeasured
    must: Bound | None = None
    aim: Bound | None = None


def first_check(results, figure, best=min):
    return Check(f"Lead over the best peer, times: {figure}", lambda: results.lead(figure, best), aim=Bound(least=1))


def ratio(numerator, denominator):
    return numerator / denominator if denominator > 0 else float("inf")


def percentile_99(values):
    return quantiles(values, n=100, method="inclusive")[-1]
