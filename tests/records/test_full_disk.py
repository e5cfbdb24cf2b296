"""Records that cannot be written."""

import resource

import psutil
import pytest

from llm_server.cli.private_redis import find_server
from tests.records.helpers import ADMIN_KEY, admin, new_key, run
from tests.support.processes import RedisServer
from tests.support.waiting import wait_until


@pytest.fixture
def records(tmp_path):
    """A Redis whose writes fail, as on a full disk, once its limit on file sizes is lowered."""
    program = tmp_path / "redis"
    program.write_text(f'#!/bin/sh\ntrap "" XFSZ\nexec "{find_server()}" "$@"\n')
    program.chmod(0o700)
    server = RedisServer(tmp_path, "--appendonly", "yes", program=program)
    yield server
    server.kill()


def limit_files(server, size):
    psutil.Process(server.popen.pid).rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_metrics_the_overview_and_status_say_so_until_there_is_room_again(rig, records):
    stack = rig.stack(rig.backend(), records_url=records.url, admin_key=ADMIN_KEY)
    key = new_key(stack, "ann")

    def gauge_is(value):
        return f"llm_server_records_up {value}" in stack.get("/metrics", key=ADMIN_KEY).text

    assert gauge_is(1)
    limit_files(records, 1)
    records.client.set("the write", "that finds the disk full")
    wait_until(lambda: records.client.info("persistence")["aof_last_write_status"] == "err")
    assert admin(stack, "DELETE", "keys/ann").status_code == 503
    wait_until(lambda: gauge_is(0), "the metrics to show it")
    (problem,) = admin(stack, "GET", "overview").json()["records_problems"]
    assert "cannot be saved" in problem
    assert "File too large" in problem
    assert "Records    Keys, bans and usage cannot be saved" in run(stack.path, "status").output
    assert stack.chat(key=key).ok

    limit_files(records, resource.RLIM_INFINITY)
    wait_until(lambda: gauge_is(1), "the metrics to recover")
    assert admin(stack, "DELETE", "keys/ann").ok
