"""Reports equal a plain sum of the rows, whether or not they came through the migration from format 1."""

import collections
import functools
import json
from datetime import date, timedelta
from fnmatch import fnmatchcase
from fractions import Fraction

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from llm_server.accounts.records import ledger, migration, reports, slices
from llm_server.accounts.records import redis_keys as names
from llm_server.accounts.records.store import RecordsUnavailable, Store
from tests.records.helpers import ADMIN_KEY, admin, run, run_json
from tests.support.processes import RedisServer
from tests.support.waiting import wait_until

DAYS = ["2025-12-31", "2026-01-01", "2026-01-15", "2026-01-31", "2026-02-01", "2026-02-10"]
ANN, BOB = (f"user:ui/{digit * 16}" for digit in "ab")
USERS = {ANN: ledger.User("Ann", "ann@uni.example", DAYS[0]), BOB: ledger.User("Bob", "", DAYS[0])}
GLOBS = {"key": "a*", "model": "m", "user": "user:ui/a*", "group": "*", "backend": "gpu[2]"}

old_sources = st.sampled_from([ledger.Source(key, model) for key in (None, "a1", "a/é", "b") for model in "mn"])
new_sources = st.builds(
    lambda source, user, group, backend: source._replace(user=user, group=group, backend=backend),
    old_sources,
    *(st.sampled_from(choices) for choices in ([None, ANN, BOB], [None, "g"], [None, "gpu1", "gpu2"])),
)


def rows_of(sources, *more):
    counts = st.tuples(*[st.integers(0, 2**40)] * 5, *more).map(lambda given: ledger.Counts(*given))
    return st.dictionaries(st.tuples(st.sampled_from(DAYS), sources), counts, min_size=1, max_size=12)


def write_as_format_1(client, usage):
    with client.pipeline() as pipeline:
        pipeline.hset(names.META, "format", 1)
        for (day, source), counts in usage.items():
            pipeline.sadd(names.DAYS, day)
            pipeline.hset(names.USAGE + day, json.dumps([source.key, source.model]), " ".join(map(str, counts[:5])))
        pipeline.execute()


def plain_sum(rows, since, until, by, filters):
    sums = collections.defaultdict(lambda: [0] * 9)
    for (day, source), counts in rows:
        row = {"day": day, "month": day[:7], **source._asdict()}
        if since <= day <= until and all(row[name] and fnmatchcase(row[name], GLOBS[name]) for name in filters):
            values = tuple(row[name] for name in by)
            sums[values] = [total + count for total, count in zip(sums[values], counts, strict=True)]
    return dict(sums)


@pytest.fixture(scope="module")
def shared_redis(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    yield server
    server.kill()


@settings(max_examples=80, phases=[Phase.generate])
@given(
    old=rows_of(old_sources),
    new=rows_of(new_sources, *[st.integers(0, 2**40)] * 3, st.integers(0, 10**25)),
    later=rows_of(old_sources, *[st.integers(0, 2**40)] * 3, st.integers(0, 10**25)),
    period=st.lists(st.sampled_from(DAYS), min_size=2, max_size=2).map(sorted),
    by=st.lists(st.sampled_from(reports.COLUMNS), unique=True, max_size=3),
    filters=st.lists(st.sampled_from(reports.FILTERS), unique=True, max_size=2),
)
def test_a_report_is_the_sum_of_its_rows(shared_redis, old, new, later, period, by, filters):
    shared_redis.client.flushall()
    write_as_format_1(shared_redis.client, old)
    store, rows = Store(shared_redis.url, 5), list(old.items())

    def check():
        report, sums = reports.report(store, *period, by, {name: GLOBS[name] for name in filters}), {}
        for row in (dict(zip(report.headings, row, strict=True)) for row in report.rows):
            row |= {"engine_ms": round(row["engine_seconds"] * 1000), "cost": Fraction(row["cost"]) * 10**12}
            values = tuple(row["user_id" if name == "user" else name] for name in by)
            sums[values] = [row[name] for name in ledger.Counts._fields]
        assert sums == plain_sum(rows, *period, by, filters)

    migration.migrate(store)
    check()
    ledger.add_batch(store, "front", 1, ledger.UsageBatch(new, users=USERS))
    rows += new.items()
    check()
    ledger.raise_to(store, old.items(), {})  # as restoring a backup from before the upgrade does
    check()
    ledger.raise_to(store, later.items(), {})
    stored = dict(ledger.read_usage(store))
    before = {row: functools.reduce(ledger.Counts.plus, (c for r, c in rows if r == row)) for row, _ in rows}
    assert stored == before | {row: tuple(map(max, c, before.get(row, c))) for row, c in later.items()}
    rows[:] = stored.items()
    check()


def test_a_day_that_two_fronts_sum_at_once_counts_once(shared_redis, monkeypatch):
    shared_redis.client.flushall()
    write_as_format_1(shared_redis.client, {(DAYS[0], ledger.Source("a", "m")): [1] * 5})
    slow, other = Store(shared_redis.url, 5), Store(shared_redis.url, 5)
    meanwhile, write = [lambda: None, lambda: migration.migrate(other)], slow.write
    monkeypatch.setattr(slow, "write", lambda *arguments: (meanwhile.pop(0)(), write(*arguments)))
    migration.migrate(slow)
    assert meanwhile == []
    assert list(reports.report(other, DAYS[0], DAYS[0], by=[]).rows) == [(1, 1, 1, 1, 1, 0, 0, 0, 0)]


@pytest.mark.parametrize("has_begun", [False, True])
@pytest.mark.parametrize("use", [reports.report, ledger.try_a_write])
def test_nothing_uses_the_records_before_the_migration_has_ended(shared_redis, has_begun, use):
    shared_redis.client.flushall()
    write_as_format_1(shared_redis.client, {(DAYS[0], ledger.Source("a", "m")): [1] * 5})
    store = Store(shared_redis.url, 5)
    if has_begun:
        store.write("migrate", [], "", {})
    with pytest.raises(RecordsUnavailable) as refusal:
        use(store)
    assert "earlier release's format" in refusal.value.cause


def test_the_migration_survives_killing_the_front_and_redis_half_way(rig, tmp_path):
    redis = RedisServer(tmp_path, "--appendonly", "yes", "--appendfsync", "always")
    days = [(date(2024, 1, 1) + timedelta(number)).isoformat() for number in range(600)]
    usage = {(day, ledger.Source(f"k{n}", "m")): ledger.Counts(1, n, 2) for day in days for n in range(4)}
    write_as_format_1(redis.client, usage)
    stack = rig.stack(redis=redis, daemons=0, admin_key=ADMIN_KEY, ready=False)
    wait_until(lambda: 0 < redis.client.scard(names.UNSUMMED) < 590, "the migration to be under way", 60)
    redis.kill()
    stack.fronts[0].kill()
    redis.start()
    assert wait_until(lambda: [redis.client.scard(names.UNSUMMED)], "Redis to load") != [0]
    stack.fronts[0].start()
    wait_until(lambda: admin(stack, "GET", "usage").ok, "the migration to end", 60)
    assert dict(ledger.read_usage(Store(redis.url, 5))) == usage
    for day in days:  # so that only the sums can answer
        redis.client.delete(names.USAGE + day)
    period = {"since": days[0], "until": days[-1]}
    assert [row["requests"] for row in admin(stack, "GET", "usage", by="key", **period).json()["usage"]] == [600] * 4
    assert [row["requests"] for row in admin(stack, "GET", "usage", by="day", **period).json()["usage"]] == [4] * 600


def test_the_command_sorts_filters_and_keeps_its_released_columns(site, shared_redis):
    shared_redis.client.flushall()
    usage = {
        (DAYS[1], ledger.Source("ui", "m", ANN, "g", "gpu1")): ledger.Counts(9, 1, 1),
        (DAYS[1], ledger.Source("ui", "m", BOB, "g", "gpu2")): ledger.Counts(1, 50, 50),
        (DAYS[1], ledger.Source("[x]", "m")): ledger.Counts(1, 500, 500),
    }
    ledger.raise_to(Store(shared_redis.url, 5), usage.items(), USERS)
    words = (site(records_url=shared_redis.url).config, "usage", "--until", DAYS[1])

    def column(name, *more):
        return [row[name] for row in run_json(*words, *more)["usage"]]

    released = "day,key,model,requests,prompt_tokens,generated_tokens,errors,estimated"
    assert run(*words, "--csv").stdout.startswith(f"\ufeff{released},cached_tokens,cost,")
    assert column("email", "--by", "user", "--user", "ANN") == ["ann@uni.example"]
    assert column("requests") == [1, 10]
    assert column("user", "--by", "user", "--sort", "tokens") == [None, "Bob", "Ann"]
    assert column("user", "--by", "user", "--user", "*", "--sort", "requests", "--limit", "1") == ["Ann"]
    assert column("backend", "--by", "backend", "--user", "*@uni.example") == ["gpu1"]
    assert column("month", "--by", "month", "--key", "[x]") == ["2026-01"]


def test_rows_beyond_one_run_are_sorted_through_files(monkeypatch):
    monkeypatch.setattr(slices, "ROWS_PER_RUN", 7)
    rows = [[number * 37 % 10, f"é{number}", 10**25] for number in range(50)]
    assert list(slices.sorted_in_runs(rows, lambda row: row[0])) == sorted(rows, key=lambda row: row[0])
