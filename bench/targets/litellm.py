"""LiteLLM's proxy: one worker, no database, nothing fetched or reported."""

import json

from bench.targets.base import LONG_QUEUE, LONG_WAIT_SECONDS, Target
from tests.support.installs import python_env

VERSION = "1.108.22"
MASTER_KEY = "sk-bench-master-0123456789abcdef"  # keys of its own for each caller would need PostgreSQL
LOCAL_COPIES = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")


class LiteLLM(Target):
    name = "litellm"
    title = "LiteLLM"
    ready_path = "/health/liveliness"

    def install(self):
        self._program()
        return f"LiteLLM {VERSION}"

    async def start(self, plan, processes):
        config = processes.folder / "litellm.yml"
        config.write_text(json.dumps(self._config(plan)))
        variables = {f"LITELLM_LOCAL_{name}": "True" for name in LOCAL_COPIES}
        variables |= {"LITELLM_TELEMETRY_DISABLED": "true", "LITELLM_MODE": "PRODUCTION", "LITELLM_LOG": "ERROR"}
        for port in plan.ports:
            address = ("--host", "127.0.0.1", "--port", port, "--keepalive_timeout", LONG_WAIT_SECONDS)
            processes.start(self._program(), "--config", config, "--num_workers", 1, *address, **variables)
        return plan.ports

    def headers(self, caller):
        # An anonymous caller holds one conversation, which LiteLLM keeps on one engine only if it is named.
        session = {"X-LiteLLM-Session-Id": caller.name} if caller.address else {}
        return {"Authorization": f"Bearer {MASTER_KEY}"} | session

    def fields(self, caller):
        return {"priority": 0} if caller.priority else {}

    def _config(self, plan):
        deployments = [
            {"model": f"hosted_vllm/{plan.model}", "api_base": f"{url}/v1", "api_key": "none"}
            for url in plan.backend_urls
        ]
        router = {"num_retries": 3, "routing_strategy": "simple-shuffle"}
        if len(deployments) > 1:
            router |= {"routing_strategy": "least-busy", "optional_pre_call_checks": ["session_affinity"]}
        return {
            "model_list": [{"model_name": plan.model, "litellm_params": deployment} for deployment in deployments],
            "router_settings": router,
            "litellm_settings": {"request_timeout": LONG_WAIT_SECONDS},
            "general_settings": {
                "master_key": MASTER_KEY,
                "disable_spend_logs": True,
                "cancel_on_disconnect": True,
                # Its queue. A deployment's max_parallel_requests would refuse the excess instead.
                "max_in_flight_requests_per_worker": plan.total_slots,
                "max_queued_requests_per_worker": LONG_QUEUE,
                "admission_queue_timeout_seconds": LONG_WAIT_SECONDS,
            },
        }

    def _program(self):
        return python_env("litellm", f"litellm[proxy]=={VERSION}") / "bin/litellm"
