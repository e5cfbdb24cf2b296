"""The figures when something else has failed, and their bounds in Redis."""

import subprocess

from llm_server.queue import redis_keys, stats
from llm_server.queue.reader import ReadOnlyClient
from tests.front.monitoring.figures import ADMIN_KEY, once, overview, samples
from tests.support.processes import LLM_SERVER, RedisServer
from tests.support.waiting import wait_until


def test_the_figures_outlive_a_front_a_backend_and_redis(rig):
    backend = rig.backend()
    stack = rig.stack(backend, slots=2, fronts=2, admin_key=ADMIN_KEY)

    def status():
        return subprocess.run([*LLM_SERVER, "status", "--config", stack.path], capture_output=True, text=True)

    assert stack.chat(front=1).ok
    stack.fronts.pop().terminate()
    assert samples(stack)["requests_total", "m", "ok"] == 1  # a front reports before it leaves

    backend.stop()
    state = once(lambda: overview(stack), lambda state: state["backends"][0]["state"] == "down")
    assert samples(stack)["backend_up", backend.url] == 0
    public = once(lambda: stack.get("/api/stats").json(), lambda figures: not figures["available"])
    assert (public["estimated_wait"], public["models"][0]["available"]) == (None, False)
    shown = status()
    assert shown.returncode == 1 and state["backends"][0]["last_error"][:10] in shown.stdout

    stack.redis.kill()
    for route in ("/api/stats", "/admin/api/overview", "/metrics"):
        wait_until(lambda route=route: stack.get(route, key=ADMIN_KEY).status_code == 503, f"a 503 from {route}")
    assert stack.chat().status_code == 503
    shown = status()
    assert shown.returncode == 1 and f"Cannot read Redis at {stack.redis.url}" in shown.stderr

    stack.redis.start()
    wait_until(lambda: stack.get("/metrics", key=ADMIN_KEY).ok, "the front to find Redis again")
    found = once(lambda: samples(stack), lambda found: any(key[0] == "failed_requests_total" for key in found))
    assert [(key[2], count) for key, count in found.items() if key[0] == "failed_requests_total"] == [("503", 1)]


def test_a_repeated_batch_counts_once_and_what_is_stored_is_bounded(tmp_path):
    server = RedisServer(tmp_path)
    try:
        link = ReadOnlyClient(server.url, 10)
        tokens = {f"ip:{number}": number for number in range(1500)}
        requests = dict.fromkeys(tokens, 1) | {"ip:0": 9000}
        models = {f"model {number}": {"ok": 1} for number in range(300)}
        batch = stats.StatsBatch(models, {"ok": 300}, {"wait:longest": 5}, {("model 0", False): 1}, requests, tokens)
        for number in (1, 1, 2):
            stats.add(link, "sender", number, batch)

        hour = stats.read_hour(link, 1)
        assert sum(counts["ok"] for counts in hour.minutes.values()) == 600
        assert max(counts["wait:longest"] for counts in hour.minutes.values()) == 5
        leaders = {total.client: total for total in hour.clients}
        assert (leaders["ip:0"].requests, leaders["ip:1499"].tokens) == (18000, 2998)
        assert len(stats.read_totals(link)) == len(server.client.keys(redis_keys.STATS_TOTALS + "*")) == 200
        assert {server.client.zcard(key) for key in server.client.keys(redis_keys.STATS_CLIENTS + "*")} == {1000}
        assert [key for key in server.client.scan_iter() if server.client.ttl(key) < 0] == []
    finally:
        server.kill()
