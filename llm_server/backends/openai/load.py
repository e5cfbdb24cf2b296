"""How busy an engine says that it is. Each function sums over its ranks, and returns None if it does not say."""

from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families

from llm_server.backends.base import Load
from llm_server.backends.transport import Transport
from llm_server.protocol.errors import MalformedOutput

_RUNNING, _WAITING, _PREEMPTED = "vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:num_preemptions_total"
_MEMORY = ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc")  # its new name, and its old


def vllm(transport: Transport) -> Load | None:
    lines = transport.read("/metrics").decode("utf-8", "replace").splitlines()
    wanted = "\n".join(line for line in lines if line.startswith((_RUNNING, _WAITING, _PREEMPTED, *_MEMORY)))
    values: defaultdict[str, list[float]] = defaultdict(list)
    try:
        for family in text_string_to_metric_families(wanted):
            for sample in family.samples:
                values[sample.name].append(sample.value)
        if not (values[_RUNNING] and values[_WAITING]):
            return None
        memory = max((value for name in _MEMORY for value in values[name]), default=0)
        return Load(int(sum(values[_RUNNING])), int(sum(values[_WAITING])), memory, int(sum(values[_PREEMPTED])))
    except (ValueError, OverflowError) as error:
        raise MalformedOutput("/metrics is not in Prometheus's format") from error


def sglang(transport: Transport) -> Load | None:
    if not (ranks := transport.get("/v1/loads").get("loads")):
        return None
    try:
        running, waiting = (sum(int(rank[name]) for rank in ranks) for name in ("num_running_reqs", "num_waiting_reqs"))
        return Load(running, waiting, max(float(rank.get("token_usage") or 0) for rank in ranks))
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
        raise MalformedOutput("/v1/loads has the wrong shape") from error
