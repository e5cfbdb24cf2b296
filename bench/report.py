"""Turns results into Markdown: the figures for the page, and the checks for the terminal."""

import math
from statistics import mean, median

from bench.workloads.base import OURS, Bound, Check, NotMeasured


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
    labels = [check.label for check in checks_of(run) if _fails(check.must, _value(check))]
    return labels + (["The measurement failed"] if OURS in run.results.errors else [])


def section(run, conditions):
    results, targets = run.results, run.targets
    figures = dict.fromkeys(figure for samples in results.samples.values() for figure in samples)
    rows = [[figure, *(_cell(results.samples.get(t.name, {}).get(figure)) for t in targets)] for figure in figures]
    notes = []
    for target in targets:
        if faults := results.faults[target.name]:
            commonest = _code(faults.most_common(1)[0][0])
            notes.append(f"- {target.title} failed {faults.total():,} replies in all, most often with {commonest}.")
        if error := results.errors.get(target.name):
            notes.append(f"- {target.title} **could not be measured**: {_code(error)}.")
    method = "One run" if run.repeats == 1 else f"Median (least to most) of {run.repeats} runs"
    if len(targets) > 1:
        method += ", targets at once" if run.workload.at_once else ", targets in turn"
    if results.cores_busy:
        method += f", machine {mean(results.cores_busy):.0f}% busy"
    parts = [
        f"### {run.workload.title}",
        run.workload.description,
        _table(["", *(target.title for target in targets)], rows) if rows else "",
        "\n".join(notes),
        f"<sub>`./run bench {run.workload.name}`. {method}. {conditions}.</sub>",
    ]
    return "\n\n".join(filter(None, parts))


def verdicts(run):
    rows = []
    for check in checks_of(run):
        value = _value(check)
        shown = "not measured" if value is None else number(value)
        rows.append([check.label, shown, _verdict(check.must, value), _verdict(check.aim, value, "not reached")])
    return _table(["llm-server", "Measured", "Must reach", "Aim"], rows)


def _fails(bound, value):
    return bound is not None and value is not None and not bound.holds(value)


def _value(check):
    try:
        return check.value()
    except NotMeasured:
        return None


def _verdict(bound, value, failure="MISSED"):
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
    return "`" + " ".join(text.replace("`", "'").split())[:120] + "`"


def _table(head, rows):
    lines = [head, ["---", *["--:"] * (len(head) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
