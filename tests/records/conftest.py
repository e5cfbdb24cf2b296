import json

import psutil
import pytest
import requests
import yaml

from llm_server.cli.private_redis import own_data_dir
from tests.records.helpers import comparable, run
from tests.support.processes import LLM_SERVER, Process, RedisServer
from tests.support.waiting import free_port, wait_until


class Site:
    """One config file and its data directory."""

    def __init__(self, folder, **settings):
        folder.mkdir()
        self.folder, self.data_dir, self.config = folder, folder / "data", folder / "config.yml"
        self.url = f"http://127.0.0.1:{free_port()}"
        self.config.write_text(yaml.safe_dump({"listen": self.url, "data_dir": "data", **settings}))
        self.server = None

    def start(self, command="serve", until="/health"):
        self.server = Process([*LLM_SERVER, command, "--config", self.config], self.folder / "log")
        wait_until(lambda: self.get(until).ok, "the server to start", 60)

    def kill_everything(self, sparing=lambda process: False):
        server, self.server = self.server, None
        if server:
            root = psutil.Process(server.popen.pid)
            doomed = [process for process in (root, *root.children(recursive=True)) if not sparing(process)]
            for step in (psutil.Process.suspend, psutil.Process.kill):  # so that none tidies up after another
                for process in doomed:
                    step(process)
            server.popen.wait()

    def get(self, path, key=None, **headers):
        return requests.get(self.url + path, headers={"Authorization": f"Bearer {key or ''}", **headers}, timeout=30)

    def chat(self, key):
        body, headers = {"messages": [{"role": "user", "content": "hi"}]}, {"Authorization": f"Bearer {key}"}
        return requests.post(f"{self.url}/v1/chat/completions", json=body, headers=headers, timeout=30)

    def add_key(self, name, *words):
        return run(self.config, "keys", "add", name, *words).stdout.strip()

    def contents(self):
        return comparable(json.loads(run(self.config, "backup", "-").stdout))


@pytest.fixture
def site(tmp_path):
    sites = []
    yield lambda **settings: sites.append(Site(tmp_path / f"site-{len(sites)}", **settings)) or sites[-1]
    for made in sites:
        made.kill_everything()
        with own_data_dir(made.data_dir):
            pass  # this clears the sockets that were left


@pytest.fixture
def redis(tmp_path):
    server = RedisServer(tmp_path)
    yield server
    server.kill()
