"""What must outlast the restart of a worker, of a child of `serve`, or of `serve` itself."""

import os
import shutil
import stat
import subprocess
import tempfile
import time

import psutil
import pytest
import requests

from llm_server.accounts.records import history
from llm_server.accounts.records.store import Store
from llm_server.cli.private_redis import RECORDS, socket_url
from tests.records.helpers import ADMIN_KEY
from tests.support.serve import Serve
from tests.support.waiting import wait_until

ANN, BOB = {"name": "ann", "key": "key-of-ann"}, {"name": "bob", "key": "key-of-bob"}
ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}
REFUSED = "The last good settings stay in force"


@pytest.fixture
def serve(tmp_path, rig):
    started = []

    def start(**settings):
        started.append(Serve(tmp_path, rig.backend(), **settings))
        return started[0]

    yield start
    started[0].terminate()
    assert "Traceback" not in started[0].log


def kill_worker(master):
    (worker,) = master.children()
    worker.kill()
    wait_until(lambda: [child for child in master.children() if child.pid != worker.pid], "a new worker")


def statuses(chat):
    """For no key, Ann's and Bob's, once the front answers again."""
    wait_until(lambda: chat(key=ANN["key"]).status_code not in (502, 503), "the front to serve", 60)
    return [chat(key=key).status_code for key in (None, ANN["key"], BOB["key"])]


@pytest.mark.parametrize("at_start", [[], [ANN, BOB]], ids=["a key was added", "a key was removed"])
def test_a_new_worker_has_the_last_good_settings(rig, at_start):
    stack = rig.stack(rig.backend(), keys=at_start)
    stack.save(keys=[ANN])
    wait_until(lambda: statuses(stack.chat) == [401, 200, 401], "the change to apply")
    stack.path.write_text("keys: [oops")
    wait_until(lambda: REFUSED in stack.fronts[0].log)
    kill_worker(psutil.Process(stack.fronts[0].popen.pid))
    assert statuses(stack.chat) == [401, 200, 401]
    assert {stat.S_IMODE(copy.stat().st_mode) for copy in stack.folder.glob("data/last-good-*")} == {0o600}


def test_a_new_worker_stays_closed_where_no_copy_of_the_settings_can_be_kept(rig, tmp_path):
    (tmp_path / "a file").touch()
    stack = rig.stack(rig.backend(), data_dir=str(tmp_path / "a file" / "data"))
    stack.save(keys=[ANN])
    wait_until(lambda: stack.chat().status_code == 401, "the change to apply")
    stack.path.write_text("keys: [oops")
    wait_until(lambda: REFUSED in stack.fronts[0].log)
    kill_worker(psutil.Process(stack.fronts[0].popen.pid))
    assert statuses(stack.chat) == [401, 401, 401]
    stack.save()
    wait_until(lambda: statuses(stack.chat) == [401, 200, 401], "the mended file to apply")


@pytest.mark.parametrize("damage", ["emptied", "broken", "gone"])
def test_serve_restarts_its_children_with_the_last_good_settings(serve, damage):
    server = serve(keys=[ANN, BOB])
    server.save(keys=[ANN])
    wait_until(lambda: statuses(server.chat) == [401, 200, 401], "the change to apply")
    if damage == "gone":
        server.path.unlink()
    else:
        server.path.write_text({"emptied": "", "broken": "a: [b"}[damage])
    wait_until(lambda: server.log.count(REFUSED) == 2)
    for role in ("web", "daemon"):
        server.child(role).kill()
    wait_until(lambda: server.log.count(REFUSED) == 4, "both to start again, and say why the file is refused", 60)
    assert statuses(server.chat) == [401, 200, 401]


def test_a_file_that_lost_its_keys_opens_nothing_after_a_full_restart_until_it_says_so(serve):
    server = serve(keys=[ANN])
    server.terminate()
    server.save()
    server.start()
    assert statuses(server.chat) == [401, 401, 401]
    assert f"KEY=$(llm-server keys add NAME --config {server.path})" in server.log
    server.save(auth_required=False)
    wait_until(lambda: server.chat().ok, "the proxy to open")


def test_a_drained_backend_stays_drained_and_the_log_says_so(serve):
    server = serve(admin_key=ADMIN_KEY, timeouts={"outage": 0})

    def backend():
        return requests.get(f"{server.url}/admin/api/overview", headers=ADMIN, timeout=30).json()["backends"][0]

    def switch(action):
        assert requests.post(
            f"{server.url}/admin/api/backends/{backend()['id']}/{action}", headers=ADMIN, timeout=30
        ).ok

    switch("drain")
    server.terminate()
    server.start()
    assert backend()["state"] == "drained"
    assert server.chat().status_code == 503
    assert "is still drained" in server.log
    switch("resume")
    server.terminate()
    server.start()
    assert server.chat().ok


def test_a_drain_outlasts_a_redis_that_restarts_empty(rig):
    drained, other = rig.backend(), rig.backend()
    stack = rig.stack(drained, other, admin_key=ADMIN_KEY)
    listed = stack.get("/admin/api/overview", headers=ADMIN).json()["backends"]
    backend_id = next(backend["id"] for backend in listed if backend["url"] == drained.url)
    assert stack.post(f"/admin/api/backends/{backend_id}/drain", {}, headers=ADMIN).ok
    stack.redis.kill()
    stack.redis.start()
    stack.wait_ready()
    wait_until(lambda: stack.chat().ok and len(other.calls) >= 6, "six replies")
    assert drained.calls == []


def assert_commands_work(server):
    assert server.run("keys", "add", name := f"ann{time.monotonic_ns()}").returncode == 0
    assert server.run("keys", "revoke", name).returncode == 0
    wait_until(lambda: server.run("status").returncode == 0, "status to succeed", 60)


@pytest.mark.large
def test_systemd_tmpfiles_leaves_the_sockets_alone(serve, tmp_path):
    with tempfile.TemporaryDirectory() as temp:
        server = serve(env={"TMPDIR": temp})
        bystander = tempfile.mkdtemp(dir=temp)
        (tmp_path / "tmp.conf").write_text(f"e {temp} - - - 0\n")
        subprocess.run(["systemd-tmpfiles", "--clean", tmp_path / "tmp.conf"], check=True)
        assert not os.path.exists(bystander)
        assert_commands_work(server)
        assert "restarting it" not in server.log


def test_serve_makes_its_sockets_again_if_a_cleaner_removes_them(serve):
    server = serve()
    key = server.run("keys", "add", "bob").stdout.strip()
    shutil.rmtree((server.data_dir / "sockets").resolve())
    wait_until(lambda: len(list((server.data_dir / "sockets").glob("*.sock"))) == 2, "both sockets to be back")
    assert_commands_work(server)
    wait_until(lambda: server.chat(key=key).ok, "the proxy to serve again", 60)


def test_the_history_outlasts_a_restart_and_keeps_no_text(serve):
    server, prompt = serve(admin_key=ADMIN_KEY), "my diagnosis is a secret " * 50
    response = server.chat(messages=[{"role": "user", "content": prompt}])
    assert response.json()["choices"]
    server.terminate()  # at once, so that the entry has yet to be sent
    assert f"id={response.headers['X-Request-Id']}" in server.log
    server.start()
    (entry,) = requests.get(f"{server.url}/admin/api/requests", headers=ADMIN, timeout=10).json()["requests"]
    assert entry["id"] == response.headers["X-Request-Id"]
    stored = history.newest_first(Store(socket_url(server.data_dir, RECORDS), 10), ["ok"], (2**53, 0), 0)
    assert [b"secret" in each.data for each in stored] == [False]
