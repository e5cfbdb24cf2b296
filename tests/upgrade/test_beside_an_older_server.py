"""This release's commands change nothing while a real server of an earlier release runs, or when they only read."""

import os
import subprocess

import pytest
import requests
import yaml

from llm_server.accounts.records import redis_keys
from tests.records.helpers import run
from tests.support.processes import LLM_SERVER, Process, RedisServer
from tests.support.waiting import free_port, wait_until

pytestmark = pytest.mark.slow


class OlderSite:
    def __init__(self, folder, code, **settings):
        self.folder, self.config, self.url = folder, folder / "config.yml", f"http://127.0.0.1:{free_port()}"
        self.config.write_text(yaml.safe_dump({"listen": self.url, "data_dir": "data", **settings}))
        self._env, self.server = {"PYTHONPATH": str(code)}, None

    def run(self, *words):
        command = [*LLM_SERVER, *words, "--config", self.config]
        return subprocess.check_output(command, cwd=self.folder, env=os.environ | self._env, text=True, timeout=60)

    def start(self, role):
        self.server = Process([*LLM_SERVER, role, "--config", self.config], self.folder / "log", self._env, self.folder)
        wait_until(lambda: self.status("none"), "the server to start", 60)

    def status(self, key):
        return requests.get(f"{self.url}/v1/usage", headers={"Authorization": f"Bearer {key}"}, timeout=30).status_code


@pytest.fixture
def older(release, tmp_path):
    sites = []
    yield lambda version, **settings: sites.append(OlderSite(tmp_path, release(version), **settings)) or sites[0]
    if sites[0].server:
        sites[0].server.terminate(60)


@pytest.fixture
def redis(tmp_path):
    server = RedisServer(tmp_path)
    yield server
    server.kill()


@pytest.mark.parametrize(("version", "role"), [("0.1.0", "serve"), ("0.1.0", "web"), ("0.2.0", "serve")])
def test_a_revocation_is_refused_and_the_server_still_follows_its_records(redis, older, version, role):
    site = older(version, **({"redis_url": redis.url} if role == "web" else {}))
    key = site.run("keys", "add", "ann").strip()
    site.start(role)
    wait_until(lambda: site.status(key) == 200, "the key to work")
    refused = run(site.config, "keys", "revoke", "ann", succeeds=False)
    assert "stop it" in refused.stderr.lower()
    assert refused.stdout == ""
    site.run("keys", "revoke", "ann")
    wait_until(lambda: site.status(key) == 401, "the older command's revocation")


def test_empty_records_are_not_given_a_format_that_the_server_cannot_read(redis, older):
    site = older("0.1.0", redis_url=redis.url)
    site.start("web")
    wait_until(lambda: redis.client.exists("{llm-server}:1:leases"), "the front's lease")
    assert "stop it" in run(site.config, "keys", "add", "ann", succeeds=False).stderr
    assert redis.client.keys(redis_keys.PREFIX + "*") == []


def test_with_no_server_running_a_command_converts_private_records(older):
    site = older("0.1.0")
    site.run("keys", "add", "ann")
    assert "revoked" in run(site.config, "keys", "revoke", "ann").stdout


def test_commands_that_only_read_leave_the_way_back_open(older):
    site = older("0.2.0")
    site.run("groups", "add", "lab")
    site.config.write_text(site.config.read_text() + "keys: [{name: ann, key: key-of-ann, group: lab}]\n")
    run(site.config, "check")
    assert "lab" in run(site.config, "backup", "-").stdout
    assert "lab" in site.run("backup", "-")


def test_a_backup_that_comes_too_late_leaves_records_that_it_cannot_read_as_they_are(older):
    site = older("0.1.0")
    site.run("keys", "add", "ann")
    assert "earlier release" in run(site.config, "backup", "-", succeeds=False).stderr
    assert "ann" in site.run("backup", "-")
    assert "ann" in run(site.config, "backup", "--left-behind", "-").stdout
