"""What requests cost, and the budgets, token rates and limits for each model that hold them."""

import codecs
import csv
import io
import time
from decimal import Decimal

import pytest

from llm_server.accounts.records import ledger
from llm_server.accounts.records import redis_keys as names
from tests.front.endpoints.test_infill import QWEN, tokenizer
from tests.records.helpers import ADMIN_KEY, admin, day, new_key, run, run_json, verdict
from tests.support import batches
from tests.support.waiting import wait_until

PRICES = {
    "big-*": {"input": 1000, "output": 100_000},
    "big-2": {"input": 2000, "cached": 0.0375, "output": 100_000},
    "odd": {"input": 0.1, "cached": 0.000001, "output": 0.2},
}
BACKEND = {"models": ["big-1", "big-2", "odd", "free"]}
SETTINGS = {
    "admin_key": ADMIN_KEY,
    "fronts": 2,
    "slots": 4,
    "separate_caches": False,
    "prices": PRICES,
    "timeouts": {"queue": 30},
}
USED_UP = 429, "insufficient_quota"
LONG = "All work and no play. " * 100


def answering(prompt, generated, cached=None, seconds=0):
    details = {} if cached is None else {"prompt_tokens_details": {"cached_tokens": cached}}

    def script(call):
        call.wait(seconds=seconds)
        if call.body.get("stream"):
            call.send("ok", finish="stop")
            call.send_usage(prompt, generated, **details)
            return call.end()
        usage = {"prompt_tokens": prompt, "completion_tokens": generated, **details}
        message = {"role": "assistant", "content": "ok"}
        return call.json({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}], "usage": usage})

    return script


def rows(stack, requests, by="key", **filters):
    """Once that many requests have been stored."""

    def stored():
        text = admin(stack, "GET", "usage", by=by, format="csv", **filters).content
        found = list(csv.DictReader(text.decode("utf-8-sig").splitlines()))
        return sum(int(row["requests"]) for row in found) == requests and found

    return wait_until(stored, "the usage to be stored")


def chat(stack, key, model="big-1", **fields):
    return stack.chat(key=key, model=model, max_tokens=10, **fields)


def test_a_cached_token_counts_a_tenth_and_the_hog_ranks_first(stack, backend):
    agent, hog = new_key(stack, "rank-agent", tokens_per_day=25_000), new_key(stack, "rank-hog")
    backend.script = answering(10_000, 20, cached=9800)
    replies = [chat(stack, agent, "free", front=turn % 2) for turn in range(20)]
    assert all(reply.ok for reply in replies)
    backend.script = answering(30_000, 20, cached=0)
    assert chat(stack, hog, "free").ok
    found = rows(stack, 21, key="rank-*", sort="tokens")
    assert [row["prompt_tokens"] for row in found] == ["30000", "200000"]
    assert found[1]["cached_tokens"] == "196000"
    assert found[1]["estimated_cached_tokens"] == "0"
    left = 25_000 - 20 * 1200
    wait_until(lambda: stack.get("/v1/usage", key=agent).json()["day"]["remaining"] == left, "both fronts' usage")


def test_money_adds_up_exactly_and_a_new_price_leaves_the_past(stack, backend):
    key, backend.script = new_key(stack, "exact"), answering(1003, 7, cached=1000)
    assert all(chat(stack, key, "odd", front=turn % 2).ok for turn in range(30))
    each = (3 * Decimal("0.1") + 1000 * Decimal("0.000001") + 7 * Decimal("0.2")) / 10**6
    assert Decimal(rows(stack, 30, key="exact")[0]["cost"]) == 30 * each
    scraped = f'llm_server_cost_total{{model="odd"}} {float(30 * round(each, 8))}'
    wait_until(lambda: scraped in stack.get("/metrics", key=ADMIN_KEY).text, "the metrics to show it")
    stack.save(prices=PRICES | {"odd": {"output": 1}})
    made = []

    def has_the_new_price():
        made.append(chat(stack, key, "odd").headers["X-Request-Id"])
        return "cost=7e-06" in wait_until(lambda: stack.fronts[0].log.partition(made[-1])[2], "its line in the log")

    wait_until(has_the_new_price, "the new price")
    total = Decimal(rows(stack, 30 + len(made), key="exact")[0]["cost"])
    assert total == (29 + len(made)) * each + Decimal("0.000007")


def test_engine_time_is_the_time_in_a_slot(stack, backend):
    key, backend.script, began = new_key(stack, "timed"), answering(1, 1, seconds=0.3), time.monotonic()
    assert chat(stack, key, "free").ok
    assert 0.3 <= float(rows(stack, 1, key="timed")[0]["engine_seconds"]) <= time.monotonic() - began + 0.1


def test_the_scheduler_estimates_what_an_engine_does_not_report(stack, backend):
    key, backend.script = new_key(stack, "silent"), answering(1000, 1)
    replies = [chat(stack, key, "free", text=LONG) for _ in range(2)]
    assert "prompt_tokens_details" not in replies[1].json()["usage"]
    (row,) = rows(stack, 2, key="silent")
    assert row["cached_tokens"] == row["estimated_cached_tokens"] == "1000"
    backend.script = answering(1000, 1, cached=0)
    assert chat(stack, key, "free", text=LONG).ok
    assert rows(stack, 3, key="silent")[0]["cached_tokens"] == "1000"


def with_an_image(stack, key, other):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{other}"}}
    return chat(stack, key, "free", messages=[{"role": "user", "content": [{"type": "text", "text": LONG}, image]}])


def with_a_suffix(stack, key, other):
    return stack.post("/v1/completions", {"model": "free", "prompt": LONG, "suffix": other * 2000}, key=key)


@pytest.mark.parametrize("ask", [with_an_image, with_a_suffix])
def test_what_differs_after_the_same_text_is_not_estimated_as_cached(stack, backend, ask):
    key, backend.script = new_key(stack, ask.__name__), answering(3000, 1)
    backend.routes["/tokenize"] = tokenizer(QWEN)
    assert all(ask(stack, key, other).ok for other in ("AAAA", "BBBB"))
    assert int(rows(stack, 2, key=ask.__name__)[0]["cached_tokens"]) == len(LONG) // 4


@pytest.mark.parametrize("stream", [False, True])
def test_a_shared_cache_is_credited_only_for_a_persons_own_prompts(rig, stream):
    backend = rig.backend(owner="somebody")
    backend.script = answering(1000, 1, cached=900)
    stack = rig.stack(backend, admin_key=ADMIN_KEY)
    for name, times in (("ann", 2), ("guesser", 1)):
        key = new_key(stack, name)
        assert all("cached" not in stack.chat(LONG, key=key, stream=stream).text for _ in range(times))
    found = rows(stack, 3)
    assert [row["cached_tokens"] for row in found] == ["900", "0"]
    assert [row["estimated_cached_tokens"] for row in found] == ["900", "0"]


@pytest.mark.parametrize("period", ["day", "month"])
def test_a_groups_budget_is_shared_and_leaves_free_models_open(stack, backend, period):
    backend.script = answering(100, 9)  # which costs 1
    assert admin(stack, "POST", "groups", {"name": period, f"budget_per_{period}": 2}).ok
    first, second = (new_key(stack, f"{period}-{number}", group=period) for number in range(2))
    assert chat(stack, first).ok
    assert chat(stack, second).ok
    refused = chat(stack, first)
    assert verdict(refused) == USED_UP
    assert f"Your group '{period}' has spent" in refused.text
    assert f"budget of 2 (budget_per_{period})" in refused.text
    assert chat(stack, first, "free").ok
    assert stack.get("/v1/usage", key=second).json()["day"]["budget_remaining"] == 0
    rows(stack, 4, group=period)
    listed = next(group for group in run_json(stack.path, "groups", "list")["groups"] if group["name"] == period)
    assert listed["cost_this_month"] == 2
    assert listed["status"] == "over_quota"


def test_a_budget_is_overshot_by_one_request_at_most(stack, backend, background):
    key, backend.script = new_key(stack, "crowd", budget_per_day=2.5), answering(7, 10, seconds=0.1)
    replies = [background(chat, stack, key, front=number % 2) for number in range(10)]
    assert sum(reply.result().ok for reply in replies) == 3


def test_each_person_has_their_own_budget_and_limits_for_a_model(stack, backend):
    backend.script = answering(100, 9)
    flags = ("--each-user", "budget_per_month=1.5", "--each-user", "free:tokens_per_day=100")
    key = run(stack.path, "keys", "add", "portal", "--per-user", *flags).stdout.strip()
    assert [chat(stack, key, user="ann").status_code for _ in range(3)] == [200, 200, 429]
    assert chat(stack, key, "free", user="ann").ok
    assert "each_user.per_model.tokens_per_day" in chat(stack, key, "free", user="ann").text
    assert chat(stack, key, user="bob").ok


def test_a_limit_for_some_models_counts_them_together_from_the_start_of_its_period(stack, backend):
    key, backend.script = new_key(stack, "picky"), answering(50, 10)
    assert all(chat(stack, key, model).ok for model in ("big-1", "big-2", "free"))
    rows(stack, 3, key="picky")
    flags = ("--per-model", "big-*:tokens_per_month=121", "--per-model", "odd:requests_per_minute=1")
    run(stack.path, "keys", "update", "picky", *flags)
    assert chat(stack, key).ok
    assert "121 tokens on 'big-*' (per_model.tokens_per_month)" in chat(stack, key, "big-2").text
    assert chat(stack, key, "free").ok
    assert [chat(stack, key, "odd").status_code for _ in range(2)] == [200, 429]
    assert stack.get("/v1/usage", key=key).json()["per_model"]["big-*"]["month"]["tokens"] == 180
    changed = admin(stack, "PATCH", "keys/picky", {"per_model": {"big-*": None}}).json()
    assert changed["per_model"] == {"odd": {"requests_per_minute": 1}}
    assert chat(stack, key).ok


def test_a_token_rate_makes_a_request_wait_and_admits_a_larger_prompt(stack, backend):
    key, backend.script = new_key(stack, "fast", limits={"tokens_per_minute": 600}), answering(610, 10)
    began, first = time.monotonic(), chat(stack, key, "free", text=LONG * 3)
    assert first.headers["x-ratelimit-limit-tokens"] == first.headers["x-ratelimit-remaining-tokens"] == "600"
    second = chat(stack, key, "free")
    assert second.ok
    assert time.monotonic() - began >= 2  # for the 20 tokens that the first was over
    assert int(second.headers["x-ratelimit-remaining-tokens"]) == 0
    assert 50 < float(second.headers["x-ratelimit-reset-tokens"].removesuffix("s")) <= 62
    refused = chat(stack, key, "free")  # which would have to wait a minute
    assert verdict(refused) == (429, "rate_limit_exceeded")
    assert "600 tokens a minute (tokens_per_minute)" in refused.text
    assert 45 < int(refused.headers["Retry-After"]) <= 63


def test_a_wait_for_a_rate_that_runs_out_names_the_rate(rig, background):
    backend = rig.backend()
    backend.script = lambda call: call.wait()
    stack = rig.stack(backend, slots=4, limits={"tokens_per_minute": 50}, timeouts={"queue": 2.5})
    background(stack.chat)
    wait_until(lambda: backend.open_calls, "the first request to take all of the rate")
    assert verdict(stack.chat()) == (429, "rate_limit_exceeded")


def test_a_reply_that_fails_over_is_not_charged_as_cached(rig):
    def script(call):
        if call.counted_so_far:
            call.send(" 2", finish="stop")
            call.send_usage(102, 1, prompt_tokens_details={"cached_tokens": 100})
            return call.end()
        for text in (" 0", " 1"):
            call.send(text)
        wait_until(lambda: call.has_been_read, "the proxy to have the first tokens")
        return call.reset()

    backends = [rig.backend(), rig.backend()]
    for each in backends:
        each.script = script
    stack = rig.stack(*backends, admin_key=ADMIN_KEY)
    assert "[DONE]" in stack.chat(stream=True).text
    (row,) = rows(stack, 1)
    assert row["prompt_tokens"] == "100"
    assert row["cached_tokens"] == "0"


def test_what_format_2_had_counted_goes_on(rig, redis):
    row = ledger.Source("ann", "m").encode()
    redis.client.hset(names.META, "format", 2)
    redis.client.sadd(names.DAYS, day())
    for period in (day(), day()[:7]):
        redis.client.hset(names.USAGE + period, row, "1 60 30 0 0")
        redis.client.hset(names.SPENT + period, "key:ann", 90)
    terms = {"tokens_per_month": 200, "per_model": {"m": {"tokens_per_day": 100}}}
    stack = rig.stack(rig.backend(), redis=redis, keys=[{"name": "ann", "key": "key-of-ann", **terms}])
    assert stack.chat(key="key-of-ann").ok
    assert verdict(stack.chat(key="key-of-ann")) == USED_UP
    assert stack.get("/v1/usage", key="key-of-ann").json()["month"]["remaining"] == 100


def test_a_fallback_has_its_own_price_and_limits(rig):
    backend, away = rig.backend(), rig.backend(started=False)
    stack = rig.stack(
        backend,
        {"backend_url": away.url, "models": ["away"]},
        ready=False,
        admin_key=ADMIN_KEY,
        fallbacks={"away": ["m"]},
        prices={"m": {"output": 100_000}},
    ).wait_ready(1)
    key = new_key(stack, "ann", per_model={"m": {"budget_per_day": 1}})
    assert chat(stack, key, "away").ok
    assert verdict(chat(stack, key, "away")) == USED_UP


def test_a_request_that_falls_back_after_it_began_leaves_one_models_limits_for_the_others(rig, background):
    paid, own = rig.backend(), rig.backend(models=["own"])
    settings = {"admin_key": ADMIN_KEY, "fallbacks": {"own": ["m"]}, "prices": {"m": {"output": 100_000}}}
    stack = rig.stack(paid, own, slots=8, timeouts={"queue": 10}, **settings)
    spent = new_key(stack, "spent", budget_per_day=0)
    shared = new_key(stack, "shared", budget_per_day=1, tokens_per_day=10**6)
    limited = new_key(stack, "limited", per_model={"own": {"tokens_per_day": 10}})
    own.script, paid.script = lambda call: call.wait(), answering(1, 10, seconds=0.2)
    replies = [background(chat, stack, key, "own") for key in (spent, limited, *[shared] * 3)]
    wait_until(lambda: len(own.open_calls) == 5, "all to begin")
    own.stop()
    verdicts = [verdict(reply.result()) for reply in replies]
    assert verdicts[:2] == [USED_UP, (200, None)]
    assert sorted(verdicts[2:]) == [(200, None), USED_UP, USED_UP]
    own.forget()
    own.start()
    stack.wait_ready()
    assert wait_until(lambda: chat(stack, limited, "own").json()["model"] == "own", "nothing to be set aside still")


def test_a_refusal_names_a_budget_in_a_small_currency_exactly(stack, backend):
    key, backend.script = new_key(stack, "won", budget_per_day=45_000_000.5), answering(1, 10**9)
    assert chat(stack, key).ok
    assert "budget of 45000000.5 " in chat(stack, key).text


def test_a_batch_is_charged_and_has_no_token_rate(stack, backend):
    key, backend.script = new_key(stack, "bulk", limits={"tokens_per_minute": 1}), answering(100, 9)
    with stack.openai(key) as client:
        batch = batches.start(client, [batches.chat_line(number, model="big-1") for number in range(3)])
        assert batches.ended(client, batch).request_counts.completed == 3
    assert rows(stack, 3, key="bulk")[0]["cost"] == "3"


def test_a_statement_opens_in_excel_with_its_groups_and_total(stack, backend):
    backend.script = answering(3, 1)
    for group in ("Année 1", "=2+2"):
        assert admin(stack, "POST", "groups", {"name": group}).ok
        assert chat(stack, new_key(stack, f"bill {group}", group=group)).ok
    rows(stack, 2, key="bill *")
    printed = run(stack.path, "usage", "--statement", day()[:7], "--key", "bill *", "--csv").stdout_bytes
    assert printed == admin(stack, "GET", "usage", statement=day()[:7], key="bill *", format="csv").content
    assert printed.startswith(codecs.BOM_UTF8)
    found = list(csv.DictReader(io.StringIO(printed.decode("utf-8-sig"))))
    assert [row["month"] for row in found] == [day()[:7], day()[:7], "Total"]
    assert [row["group"] for row in found] == ["'=2+2", "Année 1", ""]
    assert [row["cost"] for row in found] == ["0.103", "0.103", "0.206"]


@pytest.mark.parametrize(
    ("terms", "says"),
    [
        ({"budget_per_day": -1}, "budget_per_day"),
        ({"budget_per_month": 0.1234567}, "6 decimals"),
        ({"budget_per_month": "20"}, "must be a number"),
        ({"per_model": {"m": {"tokens": 1}}}, "is not one of"),
        ({"per_model": {"m": 5}}, "per_model.m"),
        ({"per_model": {"a\tb": {"tokens_per_day": 1}}}, "printable"),
        ({"per_model": {f"m{number}": {"tokens_per_day": 1} for number in range(33)}}, "at most 32"),
        ({"limits": {"tokens_per_minute": 0}}, "tokens_per_minute"),
    ],
)
def test_bad_terms_are_refused_by_name(stack, terms, says):
    refused = admin(stack, "POST", "keys", {"name": "bad", **terms})
    assert refused.status_code == 400
    assert says in refused.json()["error"]["message"]
