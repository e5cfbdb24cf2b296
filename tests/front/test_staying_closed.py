"""A proxy is open only on loopback and before it has had keys, or where its config says so."""

import re
import shlex
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import redis
import requests
import yaml

from tests.records.helpers import run
from tests.support.installs import REPOSITORY
from tests.support.processes import LLM_SERVER, Process
from tests.support.waiting import free_port, wait_until

ANN = {"name": "ann", "key": "key-of-ann"}


class Front(Process):
    """One more front for `stack`, with a config file and a home of its own. `lines` are that file's settings."""

    def __init__(self, stack, folder):
        self.path, self.port, self.log_path = folder / "a folder" / "config.yml", free_port(), folder / "log"
        self.path.parent.mkdir()
        self.lines = {"redis_url": stack.redis.url, "records_url": f"{stack.redis.url}/1"}
        self.lines |= {"listen": f"127.0.0.1:{self.port}", "data_dir": str(folder / "data")}
        self.command, self.env, self.cwd = [*LLM_SERVER, "web", "--config", str(self.path)], {}, None

    def save(self, **changes):
        """None removes a line."""
        self.lines = {name: value for name, value in (self.lines | changes).items() if value is not None}
        self.path.write_text(yaml.safe_dump(self.lines))

    def start(self):
        super().start()
        wait_until(lambda: self.get("/ready").ok, "the front to be ready", 60)

    def restart(self, **changes):
        self.kill()
        self.save(**changes)
        self.start()

    def reload(self, **changes):
        reloads = self.log.count("Reloaded")
        self.save(**changes)
        wait_until(lambda: self.log.count("Reloaded") > reloads, "the change to apply")

    def get(self, route="/v1/models", key=None, host=None):
        headers = {"Authorization": key and f"Bearer {key}", "Host": host}
        return requests.get(f"http://127.0.0.1:{self.port}{route}", headers=headers, timeout=30)

    def status(self, **options):
        return self.get(**options).status_code


@pytest.fixture
def front(stack, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "home"))
    front = Front(stack, tmp_path)
    yield front
    front.kill()
    redis.Redis.from_url(f"{stack.redis.url}/1").flushdb()
    assert "Traceback" not in front.log


@pytest.mark.parametrize("line", ["keys", "auth_required", "sign_on"])
def test_a_file_that_loses_data_dir_and_its_demand_for_keys_stays_closed_until_it_says_otherwise(front, line):
    sign_on = {"allow": "*", "headers": {"user": "X-User"}}
    front.save(**{line: {"keys": [ANN], "auth_required": True, "sign_on": sign_on}[line]}, trusted_proxies="127.0.0.1")
    front.start()
    front.restart(**{line: None}, data_dir=None)
    assert front.status() == 401
    front.reload(auth_required=False)
    assert front.status() == 200


@pytest.mark.parametrize("also_lost", ["the config's folder", "the home folder"])
def test_a_file_that_loses_the_way_to_its_managed_keys_stays_closed(front, tmp_path, also_lost):
    front.save()
    front.start()
    assert front.status() == 200
    run(front.path, "keys", "add", "ann")
    wait_until(lambda: front.status() == 401, "the key to close the proxy")
    front.kill()
    shutil.rmtree(front.path.parent if also_lost == "the config's folder" else tmp_path / "home", ignore_errors=True)
    front.path.parent.mkdir(exist_ok=True)
    front.restart(data_dir=None, records_url=None)
    assert front.status() == 401
    wait_until(lambda: "If it has lost a line, such as data_dir, restore it" in front.log, "the reason")


def test_another_config_on_the_same_machine_stays_open(front):
    front.save(keys=[ANN], data_dir=None)
    front.start()
    front.path = front.path.with_name("other.yml")
    front.command[-1] = str(front.path)
    front.restart(keys=None)
    assert front.status() == 200


def test_removing_the_last_key_ends_it_and_opens_nothing(front):
    front.save(keys=[ANN])
    front.start()
    assert front.status(key=ANN["key"]) == 200
    front.reload(keys=None)
    assert (front.status(), front.status(key=ANN["key"])) == (401, 401)
    front.restart()
    assert (front.status(), front.status(key=ANN["key"])) == (401, 401)
    assert "Clients need a managed key" in run(front.path, "check").output


def test_serve_does_not_start_on_an_empty_file(tmp_path):
    (path := tmp_path / "config.yml").touch()
    server = Process([*LLM_SERVER, "serve", "--config", path, "--listen", f"127.0.0.1:{free_port()}"], tmp_path / "log")
    try:
        assert server.popen.wait(15) == 1
    finally:
        server.terminate()
    assert f"{path} is empty" in server.log


def test_beyond_loopback_a_key_is_needed_and_the_log_s_command_makes_one(front):
    front.save(listen=f"0.0.0.0:{front.port}")
    front.start()
    refusal = front.get(host="llm.example.org")
    assert refusal.status_code == 401
    assert "llm-server keys add" in refusal.text
    assert "auth_required: false" in refusal.text

    advice = wait_until(lambda: re.search(r"Make a key with `llm-server (.+?)`", front.log), "the advice")[1]
    made = subprocess.run([*LLM_SERVER, *shlex.split(advice)], capture_output=True, text=True, check=True)
    assert front.status(key=made.stdout.strip(), host="llm.example.org") == 200


def test_beyond_loopback_only_auth_required_opens_the_proxy(front):
    front.save(listen=f"0.0.0.0:{front.port}")
    front.start()
    front.reload(listen=f"127.0.0.1:{front.port}")  # the socket stays as it is
    assert front.status() == 401
    front.reload(auth_required=False)
    assert front.status(host="llm.example.org") == 200
    front.reload(auth_required=None)
    assert front.status() == 401


def test_the_address_that_gunicorn_is_given_counts_through_an_edit_and_a_sighup(front):
    front.command = [sys.executable, "-m", "gunicorn", "server:app", "--bind", f"0.0.0.0:{front.port}"]
    front.env, front.cwd = {"LLM_SERVER_CONFIG": str(front.path)}, REPOSITORY
    front.save()
    front.start()
    assert front.status() == 401
    front.reload(default_model="m")
    assert front.status() == 401

    master = psutil.Process(front.popen.pid)
    (worker,) = master.children()
    master.send_signal(signal.SIGHUP)
    wait_until(lambda: not worker.is_running(), "a new worker to take over", 60)
    assert front.status() == 401
