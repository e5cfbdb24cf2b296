"""`llm-server plan`, and the admin's routes for plans and for a month's charts, on requests that were really served."""

import json
import subprocess
import time

import pytest

from llm_server.accounts.records import charts
from llm_server.accounts.records.store import Store
from llm_server.telemetry import history
from llm_server.telemetry.outcome import Traits
from tests.front.monitoring.figures import ADMIN_KEY, once
from tests.support.processes import LLM_SERVER
from tests.support.waiting import wait_until

ANN, BOB = "ann-0123456789-0123456789", "bob-0123456789-0123456789"
BACKEND = {"models": ("m", "n")}
SETTINGS = {
    "admin_key": ADMIN_KEY,
    "separate_caches": False,
    "default_model": "m",
    "groups": [{"name": "lab"}],
    "keys": [{"name": "ann", "key": ANN, "group": "lab"}, {"name": "bob", "key": BOB}],
}
ESSAY = "All about the surprise party. " * 40


def command(stack, *words):
    return subprocess.run([*LLM_SERVER, "plan", "--config", stack.path, *words], capture_output=True, text=True)


def recorded(stack, *responses):
    ids = [response.headers["X-Request-Id"] for response in responses]
    found = once(
        lambda: {each.id: each for each in history.read(Store(stack.redis.url, 5), 0)},
        lambda found: found.keys() >= set(ids),
    )
    return [found[each] for each in ids]


def test_with_too_little_it_says_so(stack):
    made = json.loads(command(stack, "--json", "--model", "never asked for").stdout)
    assert (made["scenarios"], "too little to go on" in made["answer"][0]) == ([], True)


def test_the_history_links_a_persons_turns_but_confirms_no_guess_at_anothers(stack, backend):
    def calls_a_tool(call):
        call.send(
            tool_calls=[{"index": 0, "id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}]
        )
        call.send(finish="tool_calls")
        call.end()

    first, guess = stack.chat(ESSAY, key=ANN), stack.chat(ESSAY, key=BOB)
    backend.script = calls_a_tool
    turns = [("user", ESSAY), ("assistant", "Yes."), ("user", "Go on.")]
    second = stack.chat(key=ANN, stream=True, messages=[{"role": role, "content": text} for role, text in turns])
    assert "tool_calls" in second.text
    entries = recorded(stack, first, guess, second)
    one, others, two = (Traits(*entry.traits) for entry in entries)
    assert (two.shares_with, two.shared_bytes, two.calls_tool) == (entries[0].id, len(ESSAY), True)
    assert one._replace(account="key:bob") == others
    assert (others.shares_with, others.shared_bytes, others.calls_tool) == ("", 0, False)


@pytest.mark.slow
@pytest.mark.timeout(600)  # a plan gets only the CPU that the other tests leave
def test_the_command_and_the_api_give_the_same_plan(stack):
    recorded(stack, *(stack.chat(key=ANN, max_tokens=5 + number) for number in range(25)))
    made = json.loads(command(stack, "--engines", "2,4", "--wait", "0.001", "--json").stdout)
    assert [(each["engines"], each["mean_seconds"] > 0) for each in made["scenarios"]] == [(2, True), (4, True)]
    assert (made["engines"], made["fits"][0]["slots"], made["headroom"]["wait_seconds"]) == (1, 2, 0.001)
    assert any("rough guess" in caveat for caveat in made["caveats"])

    asked = {"engines": "2, 4", "wait": "0.001"}
    assert [stack.post("/admin/api/plan", asked, key=ADMIN_KEY).status_code for _ in range(2)] == [202, 409]
    wait_until(lambda: not stack.get("/admin/api/plan", key=ADMIN_KEY).json()["running"], "the plan", 300)
    shown = stack.get("/admin/api/plan", key=ADMIN_KEY).json()
    assert (shown["latest"]["plan"], shown["latest"]["asked"]) == (made, asked)

    text = command(stack, "--wait", "0.001").stdout
    assert all(words in text for words in ("With 2 engines, a request would take", "What happened", "###"))


@pytest.mark.parametrize(
    "asked", [{"engines": "0"}, {"engines": "2,x"}, {"engines": 2}, {"wait": "nan"}, {"days": "400"}, {"model": "\0"}]
)
def test_a_bad_question_is_refused_at_once(stack, asked):
    response = stack.post("/admin/api/plan", asked, key=ADMIN_KEY)
    assert (response.status_code, response.json()["error"]["param"]) == (400, *asked)


def test_the_charts_reach_back_a_month_by_model_and_group(stack):
    def served(query):
        shown = stack.get(f"/admin/api/charts?{query}", key=ADMIN_KEY).json()
        return sum(bar["requests"]["ok"] for bar in shown["bars"])

    def add(number, days_ago, longest):
        counts = {"ok": 100, "wait:count": 100, "wait:sum": 50 * 10**6, "wait:longest": longest * 10**6}
        hour = int(time.time() // 3600) - 24 * days_ago
        charts.add(Store(stack.redis.url, 5), "test", number, hour, {charts.Series("n"): counts})

    for key in (ANN, ANN, BOB):
        assert stack.chat(key=key, model="n").ok
    once(lambda: served("model=n"), lambda count: count == 3)
    for write in ((1, 29, 9), (1, 29, 9), (2, 29, 4), (3, 33, 1)):  # one is sent twice, and one is too old
        add(*write)
    assert [served(each) for each in ("model=n&group=lab", "model=n&days=7", "model=n&days=30")] == [2, 3, 203]
    assert served("group=lab") < served("")
    month = stack.get("/admin/api/charts?days=30&model=n", key=ADMIN_KEY).json()
    assert next(bar["wait"] for bar in month["bars"] if bar["wait"]) == {"count": 200, "mean": 0.5, "longest": 9}
    assert (len(month["bars"]) * month["bar_seconds"], "n" in month["models"], month["groups"]) == (
        30 * 86400,
        True,
        ["lab"],
    )
    assert stack.get("/admin/api/charts?days=32", key=ADMIN_KEY).status_code == 400
