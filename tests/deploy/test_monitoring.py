"""The Grafana dashboard and the alert rules, against the metrics of a running server."""

import contextlib
import json
import re

import pytest
import requests
import yaml

from tests.front.monitoring.figures import ADMIN_KEY
from tests.support.installs import REPOSITORY, program
from tests.support.processes import Process
from tests.support.waiting import free_port, wait_until

FOLDER = REPOSITORY / "deploy/monitoring"
DASHBOARD = json.loads((FOLDER / "grafana-dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
RULES = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]


def test_every_metric_that_they_name_is_in_the_reference():
    documented = set(re.findall(r"`(\w+)`", (REPOSITORY / "docs/reference/metrics.md").read_text()))
    named = re.findall(r"llm_server_(\w+)", " ".join([*QUERIES, *(rule["expr"] for rule in RULES)]))
    assert {name.removesuffix("_bucket") for name in named} <= documented


@contextlib.contextmanager
def prometheus(folder, stack):
    """The real one, with the rules' minutes shortened to seconds. Yields a function that runs a query."""
    rules = [
        rule | {"for": "0s", "expr": re.sub(r"\[\d+m\]", "[30s]", rule["expr"]).replace("> 10", "> 0.01")}
        for rule in RULES
    ]
    job = {"job_name": "llm-server", "authorization": {"credentials": ADMIN_KEY}}
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["quick.yml", str(FOLDER / "alerts.yml")],
        "scrape_configs": [job | {"static_configs": [{"targets": [stack.url.removeprefix("http://")]}]}],
    }
    (folder / "quick.yml").write_text(
        yaml.safe_dump(
            {"groups": [{"name": "quick", "rules": [each | {"labels": {"quick": "yes"}} for each in rules]}]}
        )
    )
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}", f"--web.listen-address={address}"
    server = Process([program("prometheus"), *flags], folder / "prometheus.log")

    def query(text):
        text = text.replace("$model", ".*").replace("$__rate_interval", "1m")
        answer = requests.get(f"http://{address}/api/v1/query", {"query": text}, timeout=10).json()
        return [each for each in answer["data"]["result"] if each["value"][1] != "NaN"]

    try:
        wait_until(lambda: requests.get(f"http://{address}/-/ready", timeout=5).ok, "Prometheus")
        wait_until(lambda: query("llm_server_processes"), "the first scrape")
        yield query
    finally:
        server.kill()


@pytest.mark.large
@pytest.mark.timeout(600)
def test_in_a_real_prometheus_each_panel_has_data_and_each_alert_fires_for_its_fault(rig, tmp_path, background):
    backend = rig.backend()
    entry = {"backend_url": backend.url, "concurrent_gens": 1, "cache_tokens": 50_000}
    stack = rig.stack(entry, admin_key=ADMIN_KEY)
    with prometheus(tmp_path, stack) as query:

        def firing():
            return {each["metric"]["alertname"] for each in query('ALERTS{alertstate="firing"}')}

        def expect(name, poke=lambda: None):
            assert name in {rule["alert"] for rule in RULES} - fired
            wait_until(lambda: (poke(), name in firing())[1], name, 60)
            fired.add(name)

        def crowd():
            replies = [background(lambda: stack.chat(stream=True, max_tokens=10).text) for _ in range(3)]
            assert all(reply.result() for reply in replies)

        fired = set()
        assert not firing()
        backend.script = lambda call: call.count(before_token=lambda _: call.wait(seconds=0.01))
        expect("LlmServerShortOfCapacity", crowd)
        assert firing() == fired
        backend.script = lambda call: call.json({"error": {"message": "no"}}, 500)
        expect("LlmServerRequestsFail", stack.chat)
        wait_until(lambda: all(map(query, QUERIES)), "data in every panel")
        stack.save(limitz={})
        expect("LlmServerConfigRefused")
        backend.stop()
        expect("LlmServerBackendDown")
        stack.daemons[0].kill()
        expect("LlmServerHasNoDaemon")
        stack.redis.client.hset("{llm-server-records}:meta", "format", 99)
        expect("LlmServerRecordsDown")
        stack.fronts[0].kill()
        expect("LlmServerUnreachable")
    assert fired == {rule["alert"] for rule in RULES}
