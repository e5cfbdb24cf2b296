from xml.etree import ElementTree

from bench import chart, report
from bench.runner import Run
from bench.targets import TARGETS
from bench.workloads import WORKLOADS
from bench.workloads.overhead import REQUEST_CPU


def request_run(samples):
    workload = next(workload for workload in WORKLOADS if workload.name == "requests")
    run = Run(workload, [target for target in TARGETS if target.name in samples], 3)
    for target, values in samples.items():
        for value in values:
            run.results.add(target, {REQUEST_CPU: value})
    return run


def test_a_figure_is_judged_by_medians():
    met = request_run({"litellm": [1200], "llm-server": [90, 100, 500]})
    assert report.missed(met) == []
    assert "| 100 (90 to 500) |" in report.section(met, "")
    assert "| 12 | ≥ 12: met | ≥ 30: not reached |" in report.section(met, "")
    assert report.missed(request_run({"litellm": [1200], "llm-server": [1, 101, 101]})) == [
        "Times less CPU than LiteLLM"
    ]


def test_a_figure_without_its_peer_is_not_called_met():
    assert "| not measured | ≥ 12 | ≥ 30 |" in report.section(request_run({"llm-server": [1]}), "")


def test_a_damaged_reply_or_a_failed_measurement_is_a_miss():
    run = request_run({"litellm": [1200], "llm-server": [1]})
    run.results.faults["llm-server"]["wrong text"] += 1
    run.results.errors["llm-server"] = "TimeoutError"
    assert report.missed(run) == ["Replies refused or not whole", "The measurement failed"]


def test_a_partial_run_replaces_only_its_own_tables():
    empty = f"Before\n{report.START}\n{report.END}\nAfter\n"
    page = report.with_sections(empty, {"a": "first\n\ntable", "c": "old"}, "abc")
    expected = report.with_sections(empty, {"a": "first\n\ntable", "b": "added", "c": "new"}, "abc")
    assert report.with_sections(page, {"c": "new", "b": "added"}, "abc") == expected
    assert expected.startswith("Before\n") and expected.endswith("\nAfter\n")
    assert expected.index("table") < expected.index("added") < expected.index("new")


def test_a_partial_run_replaces_only_its_own_panels():
    first, old, new = (chart.panel(request_run({"llm-server": [value]})) for value in (111, 222, 333))
    drawing = chart.with_panels(chart.with_panels("", {"a": first, "b": old}, "ab"), {"b": new}, "ab")
    assert [text for text in ElementTree.fromstring(drawing).itertext() if text.isdigit()] == ["111", "333"]
