"""`llm-server serve`, as an admin starts it."""

import subprocess

import psutil
import requests
import yaml

from tests.support.processes import LLM_SERVER, Process
from tests.support.waiting import free_port, wait_until


class Serve(Process):
    """`settings` is the rest of the YAML."""

    def __init__(self, folder, backend, env=None, **settings):
        self.data_dir = folder / ("a very long name " * 10) / "data"
        self.path = folder / "config.yml"
        self.save(**settings)
        self.url = f"http://127.0.0.1:{free_port()}"
        flags = ["--config", self.path, "--backend", backend.url, "--listen", self.url]
        super().__init__([*LLM_SERVER, "serve", *flags], folder / "log", env)

    def save(self, **settings):
        self.path.write_text(yaml.safe_dump({"data_dir": str(self.data_dir), **settings}))

    def start(self):
        self.log_path.write_text("")
        super().start()
        wait_until(lambda: "curl http" in self.log or self.popen.poll() is not None, "the greeting", 60)
        assert self.popen.poll() is None, self.log

    def descendants(self):
        return psutil.Process(self.popen.pid).children(recursive=True)

    def child(self, role):
        """The daemon, or the web master."""
        return next(child for child in psutil.Process(self.popen.pid).children() if child.cmdline()[-1:] == [role])

    def run(self, *words):
        """Another command on the same config."""
        return subprocess.run([*LLM_SERVER, *words, "--config", self.path], capture_output=True, text=True, timeout=60)

    def chat(self, key=None, **fields):
        body = {"messages": [{"role": "user", "content": "hi"}], **fields}
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return requests.post(f"{self.url}/v1/chat/completions", json=body, headers=headers, stream=True, timeout=60)
