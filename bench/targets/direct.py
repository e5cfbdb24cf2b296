"""No proxy: the baseline."""

from bench.targets.base import Target


class Direct(Target):
    name = "direct"
    title = "Direct"
    ready_path = "/v1/models"  # Ollama has no /health

    def install(self):
        return ""

    async def start(self, plan, processes):
        return plan.backend_ports
