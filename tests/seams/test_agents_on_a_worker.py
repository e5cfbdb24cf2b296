"""Coding agents on a joined worker, under a budget, across a leader's death and a reload of the config."""

import json
import subprocess
import threading
import time
from decimal import Decimal

import anthropic
import pytest

from tests.front.monitoring.figures import once
from tests.records.helpers import ADMIN_KEY, admin, new_key, run_json, verdict
from tests.support.joining import start_worker, wait_joined
from tests.support.processes import LLM_SERVER
from tests.support.scripted import counting
from tests.support.waiting import wait_until

OLD_PRICE, NEW_PRICE = {"input": 3, "cached": 1, "output": 70}, {"input": 5, "cached": 2, "output": 110}
WORDS, GENERATED = 8, 9  # of a reply, which ends in a tool call
TOOL_CALL = [{"index": 0, "id": "c", "type": "function", "function": {"name": "run", "arguments": "{}"}}]


class CachingEngine:
    """It has cached the last prompt of each agent, and says so as vLLM does. Replies stop halfway while it is held."""

    def __init__(self, backend):
        self.goes_on, self.prompts, backend.script = threading.Event(), {}, self._answer
        self.goes_on.set()

    def _answer(self, call):
        name, prompt = call.text[:3], len(call.text) // 4 + 20 * len(call.body["messages"])
        cached, self.prompts[name] = self.prompts.get(name, 0), prompt
        call.send("", role="assistant")
        for number in range(WORDS):
            if number == WORDS // 2:
                call.wait(self.goes_on)
            call.send(f" {number}")
        call.send(tool_calls=TOOL_CALL)
        call.send(finish="tool_calls")
        call.send_usage(prompt, GENERATED, prompt_tokens_details={"cached_tokens": cached})
        call.end()


# Each agent yields a turn's text, and its prompt, cached and generated tokens, as its own client tells them.


def chat_agent(stack, key, task):
    client, messages = stack.openai(key), [{"role": "user", "content": task}]
    while True:
        asked = {"model": "m", "messages": messages, "stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = client.chat.completions.create(**asked)
        text, usage = "".join(chunk.choices[0].delta.content or "" for chunk in chunks), last.usage
        cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else 0
        yield text, usage.prompt_tokens, cached, usage.completion_tokens
        messages += [{"role": "assistant", "content": text, "tool_calls": TOOL_CALL}]
        messages += [{"role": "tool", "tool_call_id": "c", "content": "The result"}]


def anthropic_agent(stack, key, task):
    client = anthropic.Anthropic(base_url=stack.url, api_key=key, max_retries=0, timeout=60)
    messages = [{"role": "user", "content": task}]
    while True:
        with client.messages.stream(model="m", max_tokens=99, messages=messages) as stream:
            reply = stream.get_final_message()
        (text, call), cached = reply.content, reply.usage.cache_read_input_tokens or 0
        yield text.text, reply.usage.input_tokens + cached, cached, reply.usage.output_tokens
        messages += [{"role": "assistant", "content": reply.content}]
        messages += [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "Done"}]}]


def responses_agent(stack, key, task):
    client, asked = stack.openai(key), {"input": task}
    while True:
        reply = [*client.responses.create(model="m", stream=True, **asked)][-1].response
        usage = reply.usage
        yield reply.output_text, usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens
        result = {"type": "function_call_output", "call_id": reply.output[-1].call_id, "output": "The result"}
        asked = {"input": [result], "previous_response_id": reply.id}


def cost_of(turn, price):
    _, prompt, cached, generated = turn
    return Decimal((prompt - cached) * price["input"] + cached * price["cached"] + generated * price["output"]) / 10**6


@pytest.fixture
def site(rig):
    """The worker's cache holds two sessions. The first daemon leads."""
    backend = rig.backend()
    stack = rig.stack(admin_key=ADMIN_KEY, prices={"m": OLD_PRICE})
    stack.wait_for_leader()
    stack.add_daemon()
    token = admin(stack, "POST", "join-tokens", {"name": "lab", "models": ["m"]}).json()["token"]
    flags = "--slots", "8", "--cache-tokens", "100000"
    worker = start_worker(stack.folder, stack.url, backend.url, "node", *flags, token=token)
    try:
        wait_joined(stack, worker, "lab/node")
        yield stack, backend
    finally:
        worker.kill()


@pytest.mark.slow
@pytest.mark.timeout(600)  # a plan gets only the CPU that the other tests leave
def test_every_reply_is_whole_and_the_money_the_waits_and_the_records_agree(site, background):
    stack, backend = site
    engine = CachingEngine(backend)
    assert admin(stack, "POST", "groups", {"name": "team", "budget_per_month": 100}).ok
    kinds = {"ann": chat_agent, "bob": anthropic_agent, "cyd": responses_agent}
    keys = {name: new_key(stack, name, group="team") for name in kinds}
    agents = {name: agent(stack, keys[name], f"{name} " * 40_000) for name, agent in kinds.items()}

    def audit():
        return [entry["action"] for entry in reversed(run_json(stack.path, "audit")["entries"])]

    def cyd_has_waited():
        return sum(
            each["waits"].get("cache", 0) for each in admin(stack, "GET", "overview").json()["queue"]["requests"]
        )

    turns = [(name, next(agents[name]), OLD_PRICE) for _ in range(2) for name in ("ann", "bob")]
    engine.goes_on.clear()
    under_way = {name: background(next, agents[name]) for name in ("ann", "bob")}
    wait_until(lambda: len(backend.open_calls) == 2, "two turns to be halfway")
    under_way["cyd"] = background(next, agents["cyd"])
    wait_until(lambda: cyd_has_waited() > 3, "the third agent to have waited for room")
    leader, killed_at = stack.leader(), time.monotonic()
    stack.daemons[0].kill()
    stack.save(prices={"m": NEW_PRICE})
    wait_until(lambda: stack.leader() not in ("", leader) and stack.waiting() == 1, "a new leader")
    stack.wait_for_leader()
    leaderless = time.monotonic() - killed_at
    wait_until(lambda: "config.reload" in audit(), "the reload")
    assert len(backend.open_calls) == 2
    engine.goes_on.set()
    turns += [(name, turn.result(), OLD_PRICE) for name, turn in under_way.items()]
    later = {name: background(lambda agent: [next(agent) for _ in range(5)], agents[name]) for name in agents}
    turns += [(name, turn, NEW_PRICE) for name, some in later.items() for turn in some.result()]

    assert [turn[0] for _, turn, _ in turns] == [counting(WORDS)] * len(backend.calls)
    assert sum(turn[2] > 40_000 for _, turn, _ in turns) == len(turns) - len(agents)

    expected = sorted((name, *turn[1:], cost_of(turn, price)) for name, turn, price in turns)
    total = sum(each[-1] for each in expected)
    history = once(lambda: admin(stack, "GET", "requests").json()["requests"], lambda found: len(found) >= len(turns))
    counts = "key", "prompt_tokens", "cached_tokens", "generated_tokens"
    assert sorted((*map(each.get, counts), Decimal(str(each["cost"]))) for each in history) == expected
    assert {(each["outcome"], each["attempts"], each["backend"]) for each in history} == {("ok", 1, "lab/node")}
    (row,) = once(
        lambda: run_json(stack.path, "usage", "--by", "group,backend")["usage"],
        lambda rows: sum(row["requests"] for row in rows) >= len(turns),
    )
    assert (row["group"], row["backend"], row["requests"], row["cost"]) == ("team", "lab/*", len(turns), float(total))
    assert row["cached_tokens"] == sum(each["cached_tokens"] for each in history)
    assert stack.get("/v1/usage", key=keys["ann"]).json()["month"]["budget_remaining"] == float(100 - total)

    held = min((each for each in history if each["key"] == "cyd"), key=lambda each: each["time"])
    assert held["waits"]["cache"] > 3
    assert held["waits"].get("down", 0) < leaderless + 1.5  # the front hears of a wait once a second
    assert all(sum(each["waits"].values()) == pytest.approx(each["waited_seconds"], abs=1) for each in history)

    command = [*LLM_SERVER, "plan", "--config", stack.path, "--engines", "1", "--json"]
    plan = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (plan["requests"], plan["engines"], plan["fits"][0]["backend"]) == (len(turns), 1, "lab/node")
    mean = sum(each["seconds"] for each in history) / len(history)
    assert plan["observed"]["mean_seconds"] == pytest.approx(mean, abs=0.01)
    assert plan["limit"]["shares"]["cache"] > 0

    # The queue's own count of the money is as exact as the records'.
    for budget, answer in ((total, (429, "insufficient_quota")), (total + Decimal("0.000001"), (200, None))):
        assert admin(stack, "PATCH", "groups/team", {"budget_per_month": float(budget)}).ok
        with stack.chat(key=keys["ann"], model="m", stream=True) as reply:
            assert verdict(reply) == answer
    assert [action for action in audit() if action != "config.load"] == [
        *("join_token.add", "group.add", "key.add", "key.add", "key.add"),
        *("config.reload", "group.update", "group.update"),
    ]
    stack.wait_idle()
