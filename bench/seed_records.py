"""Fills a Redis with the records of a large site: `python -m bench.seed_records REDIS_URL`."""

import argparse
from datetime import date, timedelta

from llm_server.accounts.records import audit, ledger, periods
from llm_server.accounts.records.keyring import make_key
from llm_server.accounts.records.keys_and_bans import Edit, ManagedGroup, Member, change_keys_and_bans
from llm_server.accounts.records.store import Store

KEYS, PEOPLE, ROWS, DAYS, GROUPS = 5000, 50_000, 1_100_000, 365, 40
MODELS = ("llama-3-70b", "qwen-coder", "embedder")


def seed(url, keys=KEYS, people=PEOPLE, rows=ROWS):
    """Each key belongs to a member. The other people use one front end. Their usage covers the year up to today."""
    store, today = Store(url, 60), periods.current()[0]
    ids = [f"user:{n:032x}" if n < keys else f"user:webui/{n:016x}" for n in range(people)]
    users = {each: ledger.User(f"Person {n}", f"person{n}@uni.example", today) for n, each in enumerate(ids)}
    records = [ManagedGroup(f"class-{n}", periods.timestamp(), 1, {}) for n in range(GROUPS)]
    for number, each in enumerate(ids[:keys]):
        records.append(Member(each, *users[each][:2], ["students"], today, 1))
        records.append(make_key(f"person{number}@uni.example/laptop", {}, each)[1])
    change_keys_and_bans(store, audit.server_actor(), lambda _: [Edit("", record) for record in records])

    def usage():
        for row in range(rows):
            day = (date.fromisoformat(today) - timedelta(DAYS - 1 - row * DAYS // rows)).isoformat()
            number, prompt = row % people, 1000 + row % 90_001
            key = f"person{number}@uni.example/laptop" if number < keys else "webui"
            source = ledger.Source(key, MODELS[row % 3], ids[number], f"class-{number % GROUPS}", f"gpu{row % 2}")
            counts = ledger.Counts(
                1 + row % 9, prompt, row % 4001, 0, 0, prompt // 2, 0, row % 60_000, prompt * 110_000
            )
            yield (day, source), counts

    ledger.raise_to(store, usage(), users)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    for name, default in (("keys", KEYS), ("people", PEOPLE), ("rows", ROWS)):
        parser.add_argument(f"--{name}", type=int, default=default)
    seed(**vars(parser.parse_args()))
