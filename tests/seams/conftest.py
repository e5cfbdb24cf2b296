"""One cluster with every feature on. Its first front has two web processes."""

from types import SimpleNamespace

import pytest

from llm_server.queue import redis_keys
from tests.conftest import Rig
from tests.failures.stories import Engine
from tests.support.on_demand import Journal
from tests.support.waiting import wait_until

ADMIN_KEY = "admin-key-for-the-seams"
SETTINGS = {
    "admin_key": ADMIN_KEY,
    "groups": [{"name": "class", "tokens_per_month": 10**9}],
    "keys": [
        {"name": "ann", "key": "ann", "group": "class"},
        {"name": "counted", "key": "counted", "group": "class", "tokens_per_day": 10**8},
        {"name": "urgent", "key": "urgent", "priority": 1},
        *({"name": name, "key": name, "tokens_per_day": 100} for name in ("frugal", "thrifty")),
    ],
    "default_model": "m",
    "fallbacks": {"fragile": ["m"]},
    "scheduler": {"swap_wait": 1},
    "timeouts": {"keep_alive": 0.6},
}


@pytest.fixture(scope="package")
def _cluster(tmp_path_factory):
    with Rig(tmp_path_factory) as rig:
        journal = Journal(tmp_path_factory.mktemp("journal"))
        engine, fragile = (Engine(models=[model], owner="llamacpp").start() for model in ("m", "fragile"))
        options = ("--stories", 0.1, "--owner", "llamacpp")
        started = [journal.entry(name, *options, concurrent_gens=32) for name in ("first", "second")]
        stack = rig.stack(engine, fragile, *started, slots=1, fronts=0, ready=False, **SETTINGS)
        stack.add_front(web_processes=2)
        stack.add_front()
        yield SimpleNamespace(stack=stack, engine=engine, fragile=fragile, journal=journal)
        engine.stop()
        fragile.stop()


@pytest.fixture
def cluster(_cluster):
    """`engine` and `fragile` have one slot each. The models `first` and `second` take turns on a device."""
    redis = _cluster.stack.wait_ready().redis.client
    wait_until(lambda: redis.zcard(redis_keys.LEASES) >= 4, "both web processes of the first front to join", 60)
    yield _cluster
    _cluster.engine.forget()
    _cluster.fragile.forget()
    _cluster.stack.wait_idle()
