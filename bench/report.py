"""Turns results into Markdown, and puts it in its place in the page."""

import math
import re
from statistics import median

from bench.workloads.base import OURS, Bound, Check, NotMeasured
from bench.workloads.overhead import REDIS_REQUEST_CPU, REDIS_TOKEN_CPU

START, END = "<!-- results -->", "<!-- /results -->"
SECTION = re.compile(r"<!-- section: (\S+) -->\n(.*?)\n*(?=<!-- section: |\Z)", re.DOTALL)


def number(value):
    """Three significant digits, or the whole number where that has more."""
    if math.isinf(value):
        return "∞"
    if value == int(value) or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.{2 - math.floor(math.log10(abs(value)))}f}"


def checks_of(run):
    results = run.results

    def faults():
        if OURS not in results.samples:
            raise NotMeasured
        return results.faults[OURS].total()

    return [*run.workload.checks(results), Check("Replies refused or not whole", faults, Bound(most=0))]


def missed(run):
    """The labels of the required figures that llm-server did not reach."""
    labels = [check.label for check in checks_of(run) if _verdict(check.must, _value(check)).endswith("MISSED**")]
    return labels + (["The measurement failed"] if OURS in run.results.errors else [])


def section(run, conditions):
    results, targets = run.results, run.targets
    figures = dict.fromkeys(figure for samples in results.samples.values() for figure in samples)
    rows = [[figure, *(_cell(results.samples.get(t.name, {}).get(figure)) for t in targets)] for figure in figures]
    verdicts = []
    for check in checks_of(run):
        value = _value(check)
        shown = "not measured" if value is None else number(value)
        verdicts.append([check.label, shown, _verdict(check.must, value), _verdict(check.aim, value, "not reached")])
    notes = []
    for target in targets:
        notes += [
            f"- {target.title}, {count:,} of its replies: {_code(fault)}" for fault, count in _faults(run, target)
        ]
        if error := results.errors.get(target.name):
            notes.append(f"- {target.title} **FAILED**: {_code(error)}")
    repeats = "One run" if run.repeats == 1 else f"Median (least to most) of {run.repeats} interleaved runs"
    parts = [
        f"### {run.workload.title}",
        run.workload.description,
        _table(["", *(target.title for target in targets)], rows) if rows else "",
        _table(["llm-server", "Measured", "Must reach", "Aim"], verdicts) if OURS in [t.name for t in targets] else "",
        "\n".join(notes),
        f"<sub>`./run bench {run.workload.name}`. {repeats}. {conditions}.</sub>",
    ]
    return "\n\n".join(filter(None, parts))


def capacity(runs):
    """The calculation of how many engines one Redis can serve, if this run measured both of its inputs."""
    results = {run.workload.name: run.results for run in runs}
    try:
        per_request = results["requests"].median(REDIS_REQUEST_CPU)
        per_token = results["tokens"].median(REDIS_TOKEN_CPU)
    except (KeyError, NotMeasured):
        return None
    rows = []
    for rate, length in ((100, 300), (1000, 300), (1000, 30), (5000, 300)):
        microseconds = rate * per_token + rate / length * per_request
        rows.append([number(rate), number(length), number(microseconds / 1000), number(500_000 // microseconds)])
    head = ["An engine's tokens a second", "Tokens a reply", "Redis's CPU, ms a second", "Engines on half a core"]
    note = "Calculated from Redis's parts per request and per token above, not measured."
    return f"### Engines per Redis\n\n{note}\n\n{_table(head, rows)}"


def with_sections(page, sections, order):
    """The page with these {name: Markdown} sections replaced or added, and its other sections kept."""
    before, started, rest = page.partition(START)
    old, ended, after = rest.partition(END)
    if not (started and ended):
        raise ValueError(f"The page needs the lines {START} and {END}, in that order.")
    merged = dict(SECTION.findall(old)) | sections
    body = "".join(f"<!-- section: {name} -->\n{merged[name]}\n\n" for name in order if name in merged)
    return f"{before}{START}\n{body}{END}{after}"


def _faults(run, target):
    return run.results.faults[target.name].most_common(3)


def _value(check):
    try:
        return check.value()
    except NotMeasured:
        return None


def _verdict(bound, value, failure="**MISSED**"):
    if bound is None:
        return ""
    if bound.least is not None and bound.most is not None:
        wanted = f"{number(bound.least)} to {number(bound.most)}"
    else:
        wanted = f"≥ {number(bound.least)}" if bound.most is None else f"≤ {number(bound.most)}"
    return wanted if value is None else f"{wanted}: {'met' if bound.holds(value) else failure}"


def _cell(values):
    if not values:
        return ""
    spread = f" ({number(min(values))} to {number(max(values))})" if min(values) != max(values) else ""
    return number(median(values)) + spread


def _code(text):
    return "`" + " ".join(text.replace("`", "'").split())[:200] + "`"


def _table(head, rows):
    lines = [head, ["---", *["--:"] * (len(head) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
