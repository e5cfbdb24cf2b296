"""ThunderAgent, a proxy that schedules agents by their cache. It is told where each session begins and ends."""

from bench.client import fetch
from bench.targets.base import Target
from tests.support.installs import python_env

COMMIT = "a7eef77a0e6dc4015efec5465e13a4923f2c8b19"
SECONDS_BETWEEN_LOOKS = 5  # its default


class ThunderAgent(Target):
    name = "thunderagent"
    title = "ThunderAgent"

    def install(self):
        self._program()
        return f"ThunderAgent {COMMIT[:7]}"

    async def start(self, plan, processes):
        for port in plan.ports:
            processes.start(
                *(self._program(), "--host", "127.0.0.1", "--port", port, "--log-level", "warning"),
                *("--backends", ",".join(plan.backend_urls), "--router", "tr", "--use-acting-token-decay"),
                *("--scheduler-interval", SECONDS_BETWEEN_LOOKS / plan.batching.speed),
            )
        return plan.ports

    def fields(self, caller):
        return {"program_id": caller.session or caller.name}

    async def end_session(self, port, session):
        await fetch(port, "/programs/release", {"program_id": session})

    def _program(self):
        source = f"git+https://github.com/ThunderAgent-org/ThunderAgent@{COMMIT}"
        return python_env("thunderagent", source, "uvloop", "httptools") / "bin/thunderagent"
