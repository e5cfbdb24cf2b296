from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from xml.etree import ElementTree

from bench import chart, page, report
from bench.runner import Run
from bench.targets import TARGETS
from bench.workloads import WORKLOADS
from bench.workloads.overhead import REPLY_CPU


def typical_run(samples, **changes):
    workload = next(workload for workload in WORKLOADS if workload.name == "typical")
    run = Run(replace(workload, **changes), [target for target in TARGETS if target.name in samples], 3)
    for target, values in samples.items():
        for value in values:
            run.results.add(target, {REPLY_CPU: value})
    return run


def test_a_figure_is_judged_by_medians():
    met = typical_run({"litellm": [1000], "llm-server": [90, 100, 500]})
    assert report.missed(met) == []
    assert "| 100 (90 to 500) |" in report.section(met, "")
    assert "| 10 | ≥ 10: met |" in report.verdicts(met)
    assert report.missed(typical_run({"litellm": [1000], "llm-server": [1, 101, 101]})) == [
        "Times less CPU than LiteLLM"
    ]


def test_a_figure_without_its_peer_is_not_called_met():
    assert "| not measured | ≥ 10 |" in report.verdicts(typical_run({"llm-server": [1]}))


def test_a_damaged_reply_or_a_failed_measurement_is_a_miss():
    run = typical_run({"litellm": [1000], "llm-server": [1]})
    run.results.faults["llm-server"]["wrong text"] += 1
    run.results.errors["llm-server"] = "TimeoutError"
    assert report.missed(run) == ["Replies refused or not whole", "The measurement failed"]


def test_a_table_holds_no_verdict():
    assert "MISSED" not in report.section(typical_run({"litellm": [1], "llm-server": [1]}), "")


def test_every_table_on_the_page_is_that_of_a_workload():
    assert set() < set(page.PLACE.findall(page.PAGE.read_text())) <= {workload.name for workload in WORKLOADS}


def test_runs_that_end_together_each_replace_only_their_own_table(tmp_path):
    def text(content_of):
        return "".join(f"Prose\n<!-- workload: {n} -->\n{content_of(n)}\n\n<!-- /workload -->\n" for n in range(20))

    def publish(number):
        page.publish(typical_run({"llm-server": [1]}, name=str(number)), f"new {number}", path)

    path = tmp_path / "page.md"
    path.write_text(text(lambda _: "old"))
    with ThreadPoolExecutor(19) as pool:
        list(pool.map(publish, range(1, 20)))
    assert path.read_text() == text(lambda number: f"new {number}" if number else "old")


def test_a_partial_run_replaces_only_its_own_panels():
    first, old, new = (chart.panel(typical_run({"llm-server": [value]})) for value in (111, 222, 333))
    drawing = chart.with_panels(chart.with_panels("", {"a": first, "b": old}, "ab"), {"b": new}, "ab")
    assert [text for text in ElementTree.fromstring(drawing).itertext() if text.isdigit()] == ["111", "333"]
