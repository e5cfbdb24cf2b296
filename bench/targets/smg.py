"""SMG, the gateway from the SGLang project, with cache-aware routing and its priority scheduler."""

import json
from contextlib import suppress

from bench.client import fetch
from bench.load import until
from bench.targets.base import LONG_QUEUE, LONG_WAIT_SECONDS, Target
from tests.support.installs import python_env
from tests.support.waiting import free_port

VERSION = "1.13.0"
CLASSES = ("system", "interactive", "default", "bulk")


class SMG(Target):
    name = "smg"
    title = "SMG"
    ready_path = "/readiness"
    preempts = False

    def install(self):
        self._program()
        return f"SMG {VERSION}"

    async def start(self, plan, processes):
        # The default reservations exceed a small cluster's slots, which would turn the scheduler off.
        queue = {
            "reserved_floor": 0,
            "reserved_per_slot": 0.0,
            "queue_size": LONG_QUEUE,
            "queue_timeout_secs": LONG_WAIT_SECONDS,
            "starvation_threshold_secs": LONG_WAIT_SECONDS,
            "can_preempt": False,
        }
        config = processes.folder / "priorities.yml"
        classes = dict.fromkeys(CLASSES, queue) | {"interactive": queue | {"can_preempt": self.preempts}}
        config.write_text(json.dumps({"classes": classes}))
        for port in plan.ports:
            processes.start(
                *(self._program(), "launch", "--host", "127.0.0.1", "--port", port),
                *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
                *("--policy", "cache_aware", "--backend", "vllm", "--max-concurrent-requests", plan.total_slots),
                *("--priority-scheduler-enabled", "--priority-scheduler-config", config),
                *("--priority-scheduler-default-max-class", "interactive"),
                *("--disable-tokenizer-autoload", "--history-backend", "none", "--log-level", "warn"),
                *("--health-check-interval-secs", 2),
                HF_HUB_OFFLINE="1",
            )
        for port in plan.ports:
            await self._register_workers(plan, port, processes)
        return plan.ports

    def headers(self, caller):
        return super().headers(caller) | ({"X-SMG-Priority": "interactive"} if caller.priority else {})

    async def _register_workers(self, plan, port, processes):
        """Through its API, since only there can a worker be given the slot count that the scheduler goes by."""

        async def healthy_workers():
            processes.require_alive()
            with suppress(OSError):
                return sum(
                    worker["is_healthy"] for worker in json.loads((await fetch(port, "/workers")).body)["workers"]
                )

        async def listening():
            return await healthy_workers() is not None

        async def registered():
            return await healthy_workers() == len(plan.backend_urls)

        await until(listening, 60, "SMG to listen")
        for url in plan.backend_urls:
            worker = {"url": url, "models": [{"id": plan.model}], "labels": {"max_running_requests": str(plan.slots)}}
            reply = await fetch(port, "/workers", worker)
            if reply.status >= 300:
                raise RuntimeError(f"SMG refused a worker: {reply.body.decode()}")
        await until(registered, 60, "SMG to find its workers")

    def _program(self):
        return python_env("smg", f"smg=={VERSION}") / "bin/smg"


class PreemptingSMG(SMG):
    """Lets callers with a priority pre-empt, and ranks anonymous callers among them."""

    name = "smg-preempting"
    title = "SMG, pre-empting"
    preempts = True

    def headers(self, caller):
        return super().headers(caller) | ({"X-SMG-Priority": "interactive"} if caller.address else {})
