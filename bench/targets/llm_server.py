"""This project, with its limits on and set high."""

import io
import re
import shutil
import subprocess
import sys
import tarfile
from contextlib import suppress

import yaml

from bench.client import Connection
from bench.load import KEY_HOLDERS, until
from bench.targets.base import LONG_QUEUE, LONG_WAIT_SECONDS, Target, Unavailable, key_of
from tests.support.installs import REPOSITORY, cache_folder


class LlmServer(Target):
    name = "llm-server"
    title = "llm-server"
    ready_path = "/ready"

    def source(self):
        return REPOSITORY

    def install(self):
        banner = subprocess.run([self._redis(), "--version"], capture_output=True, text=True, check=True).stdout
        return f"{banner.split()[0]} {banner.partition('v=')[2].split()[0]}"

    async def start(self, plan, processes):
        if plan.redis_port:
            await self._start_redis(plan.redis_port, processes)
        for port in plan.ports:
            config = processes.folder / f"llm-server-{port}.yml"
            config.write_text(yaml.safe_dump(self._config(plan, port, processes.folder)))
            for role in ("web", "daemon") if plan.redis_port else ("serve",):
                processes.start(
                    sys.executable, "-m", "llm_server", role, "--config", config, PYTHONPATH=str(self.source())
                )
        return plan.ports

    def _config(self, plan, port, folder):
        limits = {
            "simultaneous_requests_per_ip": LONG_QUEUE,
            "queued_requests_per_ip": LONG_QUEUE,
            "requests_per_minute": 10_000_000,
        }
        keys = [
            {"name": caller.name, "key": key_of(caller), "priority": caller.priority, "weight": caller.weight}
            for caller in KEY_HOLDERS
        ]
        return {
            "listen": f"127.0.0.1:{port}",
            "data_dir": str(folder / "data"),
            **({"redis_url": f"redis://127.0.0.1:{plan.redis_port}"} if plan.redis_port else {}),
            "cluster": [
                {
                    "backend_url": url,
                    "concurrent_gens": None if plan.batching and not plan.batching.has_slots else plan.slots,
                }
                for url in plan.backend_urls
            ],
            "limits": limits,
            "queue": {"max_requests": LONG_QUEUE},
            "timeouts": {"queue": LONG_WAIT_SECONDS},
            "keys": keys,
            "auth_required": False,
            "separate_caches": False,  # the other targets let all their clients share one
            "trusted_proxies": ["127.0.0.1"],
            **plan.settings,
        }

    async def _start_redis(self, port, processes):
        async def listening():
            processes.require_alive()
            with suppress(OSError):
                (await Connection.open(port)).close()
                return True

        processes.start(self._redis(), "--bind", "127.0.0.1", "--port", port, "--save", "")
        await until(listening, 10, "Redis to listen")

    def _redis(self):
        if program := shutil.which("redis-server") or shutil.which("valkey-server"):
            return program
        raise Unavailable("Neither redis-server nor valkey-server is on PATH. `./run bench` installs one.")


class LastRelease(LlmServer):
    """It runs only when it is named, to show what a change has cost or gained."""

    name = "release"
    title = "llm-server 0.2.0"
    commit = "45edd4f"

    def source(self):
        return cache_folder() / f"release-{self.commit}"

    def install(self):
        if not self.source().exists():
            archive = subprocess.run(["git", "archive", self.commit, "llm_server"], cwd=REPOSITORY, capture_output=True)
            if archive.returncode:
                raise Unavailable(f"This checkout lacks the commit {self.commit}. Run `git fetch --unshallow`.")
            with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
                files.extractall(self.source(), filter="data")
        return super().install()


class WithoutTicks(LlmServer):
    """Reads every token as it comes, to show what the ticks gain. No setting does that, so it runs a changed copy."""

    name = "no-ticks"
    title = "llm-server without ticks"

    def source(self):
        return cache_folder() / self.name

    def install(self):
        shutil.rmtree(self.source(), ignore_errors=True)
        shutil.copytree(REPOSITORY / "llm_server", self.source() / "llm_server")
        module = self.source() / "llm_server/backends/connection.py"
        changed, count = re.subn(r"(?m)^_PROMPT_READS = \d+", '_PROMPT_READS = float("inf")', module.read_text())
        if not count:
            raise Unavailable(f"{module.name} has changed, so this target no longer switches the ticks off.")
        module.write_text(changed)
        return super().install()


class WithoutOwnTransport(LlmServer):
    """Calls its engines through `requests`, as it calls a hosted API, to show what its own transport gains."""

    name = "no-transport"
    title = "llm-server with `requests`"

    def _config(self, plan, port, folder):
        config = super()._config(plan, port, folder)
        return config | {"cluster": [backend | {"hosted": True} for backend in config["cluster"]]}
