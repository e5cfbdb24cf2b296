"""A config, a data folder and a backup that earlier releases made, served by this release."""

import json
import os
import shutil
import subprocess
import threading
import tomllib
from types import SimpleNamespace

import openai
import pytest
import requests
from packaging.version import Version

from llm_server.settings.loading import Source
from tests.records.helpers import coming_from, run, run_json, verdict
from tests.support.batches import chat_line, ended, lines_of, start, text_in, wait_for
from tests.support.installs import REPOSITORY
from tests.support.processes import LLM_SERVER, Process
from tests.support.scripted import counting
from tests.support.waiting import free_port, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

BANNED = "203.0.113.7"
ADDED_TO_THE_STARTER = """\
  - {name: in-the-file, key: key-in-the-file}
data_dir: data
trusted_proxies: [127.0.0.1]
aliases: {gpt-4o: m}
"""


class Site:
    """A folder with a config and its data, and one release's commands on it."""

    def __init__(self, folder, code):
        self.folder, self.config, self.url = folder, folder / "config.yml", f"http://127.0.0.1:{free_port()}"
        self._env = {"PYTHONPATH": str(code)}

    def run(self, *words):
        command = [*LLM_SERVER, *words, "--config", self.config]
        return subprocess.check_output(command, cwd=self.folder, env=os.environ | self._env, text=True, timeout=60)

    def __enter__(self):
        command = [*LLM_SERVER, "serve", "--config", self.config, "--listen", self.url]
        self._serve = Process(command, self.folder.with_suffix(".log"), self._env, self.folder)
        wait_until(lambda: "curl http" in self._serve.log or self._serve.popen.poll() is not None, "the greeting", 60)
        assert self._serve.popen.poll() is None, self._serve.log
        return self

    def __exit__(self, *_):
        self._serve.terminate(90)
        assert "Traceback" not in self._serve.log

    def chat(self, key, address="203.0.113.1", model="gpt-4o"):
        body = {"model": model, "messages": [{"role": "user", "content": "hi"}]}
        headers = coming_from(address) | ({"Authorization": f"Bearer {key}"} if key else {})
        return requests.post(f"{self.url}/v1/chat/completions", json=body, headers=headers, timeout=60)

    def admin(self, key, path, body=None):
        url, headers = f"{self.url}/admin/api/{path}", {"Authorization": f"Bearer {key}"}
        response = requests.request("POST" if body else "GET", url, json=body, headers=headers, timeout=60)
        assert response.ok, response.text
        return response.json()


def refusals(site, keys):
    """For a model that a key lacks, a banned address, a spent quota, a revoked key and no key."""
    asked = [site.chat(keys["ann"], model="other"), site.chat(keys["ann"], BANNED)]
    return list(map(verdict, [*asked, *map(site.chat, (keys["spent"], keys["revoked"], None))]))


@pytest.fixture(scope="module")
def before(released, module_rig, tmp_path_factory):
    """What an admin of 0.1.0 leaves behind, and what that release reported of it."""
    site = Site(tmp_path_factory.mktemp("before"), released)
    site.run("init")
    starter = site.config.read_text().replace("http://127.0.0.1:8000", module_rig.backend(("m", "other")).url)
    site.config.write_text(starter + ADDED_TO_THE_STARTER)
    with site:
        admin_key = (site.folder / "data/admin_key").read_text().strip()
        terms = {
            "ann": {"priority": 5, "weight": 2, "models": ["m"], "limits": {"requests_per_minute": 60}},
            "spent": {"tokens_per_month": 1},
            "revoked": {},
        }
        keys = {name: site.admin(admin_key, "keys", {"name": name, **terms[name]})["keys"][0]["key"] for name in terms}
        for key in (*keys.values(), keys["ann"], "key-in-the-file"):
            assert site.chat(key).ok
        site.run("keys", "revoke", "revoked")
        site.admin(admin_key, "bans", {"client": BANNED, "reason": "scraping"})
        wait_until(lambda: sum(row["requests"] for row in site.admin(admin_key, "usage")["usage"]) == 5, "the usage")
        wait_until(lambda: site.chat(keys["revoked"], model="absent").status_code == 401, "the revocation")
        refused = refusals(site, keys)
        assert [status for status, _ in refused] == [403, 403, 429, 401, 401]
        reports = {path: site.admin(admin_key, path) for path in ("keys", "bans", "usage")}
        site.run("backup", "backup.json")
    assert json.loads((site.folder / "backup.json").read_text())["format"] == 1
    # The one corrected result: 0.1.0 called a key active while it refused it for its quota.
    next(key for key in reports["keys"]["keys"] if key["name"] == "spent")["status"] = "over_quota"
    return SimpleNamespace(folder=site.folder, admin_key=admin_key, keys=keys, refusals=refused, reports=reports)


def as_far_as(new, old):
    """`new` without the fields that `old` lacks."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {name: as_far_as(new[name], old[name]) for name in new.keys() & old.keys()}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(as_far_as, new, old))
    return new


def test_the_data_folder_is_served_whole(before, tmp_path):
    with Site(shutil.copytree(before.folder, tmp_path / "site"), REPOSITORY) as site:
        reports = {path: site.admin(before.admin_key, path) for path in before.reports}
        assert as_far_as(reports, before.reports) == before.reports
        assert verdict(site.chat(before.keys["ann"])) == (200, None)
        assert verdict(site.chat("key-in-the-file")) == (200, None)
        assert refusals(site, before.keys) == before.refusals


def test_the_batches_of_a_real_0_2_0_open_whole_and_an_unfinished_one_goes_on(release, rig, tmp_path):
    backend, go_on, lines = rig.backend(), threading.Event(), [chat_line(number) for number in range(20)]
    (folder := tmp_path / "site").mkdir()
    settings = {"data_dir": "data", "keys": [{"name": "ann", "key": "ann"}], "cluster": [{"backend_url": backend.url}]}
    (folder / "config.yml").write_text(json.dumps(settings))
    with Site(folder, release("0.2.0")) as site:
        client = openai.OpenAI(base_url=f"{site.url}/v1", api_key="ann")
        finished = ended(client, start(client, [chat_line("a"), chat_line("b") | {"body": {"messages": []}}]))
        backend.script = lambda call: (int(call.text) < 10 or call.wait(go_on), call.count())
        unfinished = wait_for(client, start(client, lines), lambda batch: batch.request_counts.completed == 10)
        files = {file.id: (file, client.files.content(file.id).content) for file in client.files.list()}
    backend.forget()
    with Site(shutil.copytree(folder, tmp_path / "upgraded"), REPOSITORY) as site:
        client = openai.OpenAI(base_url=f"{site.url}/v1", api_key="ann")
        assert client.batches.retrieve(finished.id) == finished
        assert {name: (client.files.retrieve(name), client.files.content(name).content) for name in files} == files
        results = lines_of(client, ended(client, unfinished).output_file_id)
        assert [(each["custom_id"], text_in(each)) for each in results] == [(str(n), counting(3)) for n in range(20)]
        assert sorted(int(call.text) for call in backend.calls) == list(range(10, 20))


def test_the_backup_restores_into_an_empty_folder(before, tmp_path):
    config = shutil.copy(before.folder / "config.yml", tmp_path)
    run(config, "restore", before.folder / "backup.json")
    assert as_far_as(run_json(config, "usage"), before.reports["usage"]) == before.reports["usage"]
    assert as_far_as(run_json(config, "keys", "list"), before.reports["keys"]) == before.reports["keys"]
    run(config, "backup", tmp_path / "again.json")
    assert BANNED in (tmp_path / "again.json").read_text()


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
@pytest.mark.parametrize("name", ["config/config.example.yml", "deploy/config/config.yml"])
def test_the_released_configs_load(release, version, name):
    assert Source(release(version) / name).load().model_fields_set


def test_the_version_is_higher_so_that_pip_upgrades(release):
    roots = (release("0.2.0"), REPOSITORY)
    old, new = (tomllib.loads((root / "pyproject.toml").read_text())["project"] for root in roots)
    assert Version(new["version"]) > Version(old["version"])
