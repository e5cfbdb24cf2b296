"""What an engine says of how busy it is, and of its cache. Each function sums over its ranks."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from llm_server.backends.base import Description, Load
from llm_server.backends.transport import Transport
from llm_server.protocol.errors import ApiError, MalformedOutput
from llm_server.scheduler.backends import Cache, CacheCounts

_RUNNING, _WAITING, _PREEMPTED = "vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:num_preemptions_total"
_MEMORY = ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc")  # its new name, and its old
_CACHE, _OFFLOAD = "vllm:cache_config_info", "vllm:kv_offload_config_info"
_ASKED, _FOUND = "vllm:prefix_cache_queries_total", "vllm:prefix_cache_hits_total"
_FOUND_OFFLOADED = "vllm:external_prefix_cache_hits_total"
_MOST_PARSED = 2**17  # the parser is slow, and would hold up every stream


@contextlib.contextmanager
def _reading(route: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
        raise MalformedOutput(f"{route} has the wrong shape") from error


def _samples(transport: Transport, *names: str) -> defaultdict[str, list[Sample]]:
    lines = transport.read("/metrics").decode("utf-8", "replace").splitlines()
    samples, wanted = defaultdict(list), "\n".join(line for line in lines if line.startswith(names))
    if len(wanted) > _MOST_PARSED:
        raise MalformedOutput(f"/metrics has over {_MOST_PARSED >> 10} KB about its load and its cache")
    for family in text_string_to_metric_families(wanted):
        for sample in family.samples:
            samples[sample.name].append(sample)
    return samples


def _total(*samples: list[Sample]) -> int:
    return int(sum(sample.value for each in samples for sample in each))


def vllm(transport: Transport) -> Load | None:
    with _reading("/metrics"):
        found = _samples(transport, _RUNNING, _WAITING, _PREEMPTED, *_MEMORY)
        if not (found[_RUNNING] and found[_WAITING]):
            return None
        memory = max((sample.value for name in _MEMORY for sample in found[name]), default=0)
        return Load(_total(found[_RUNNING]), _total(found[_WAITING]), memory, _total(found[_PREEMPTED]))


def with_vllm_cache(transport: Transport, description: Description) -> Description:
    """Older versions state only blocks. That overstates a hybrid model's cache, which its hits then show."""
    with contextlib.suppress(ApiError, MalformedOutput), _reading("/metrics"):
        found = _samples(transport, _CACHE, _OFFLOAD, _ASKED, _FOUND, _FOUND_OFFLOADED)
        ranks = [sample.labels for sample in found[_CACHE] if sample.labels.get("enable_prefix_caching") != "False"]
        blocks = (int(each["block_size"]) * int(each["num_gpu_blocks"]) for each in ranks)
        tokens = _label_total(found[_CACHE], "kv_cache_size_tokens") or next(blocks, 0)
        cache = Cache(tokens, _label_total(found[_OFFLOAD], "cpu_kv_cache_size_tokens"))
        counts = CacheCounts(_total(found[_ASKED]), _total(found[_FOUND], found[_FOUND_OFFLOADED]))
        if ranks and tokens > 0:
            return replace(description, cache=cache, cache_counts=counts if found[_ASKED] else None)
    return description


def _label_total(samples: list[Sample], label: str) -> int:
    return sum(int(value) for sample in samples if (value := sample.labels.get(label, "")).isdecimal())


def sglang(transport: Transport) -> Load | None:
    if not (ranks := transport.get("/v1/loads").get("loads")):
        return None
    with _reading("/v1/loads"):
        running, waiting = (sum(int(rank[name]) for rank in ranks) for name in ("num_running_reqs", "num_waiting_reqs"))
        return Load(running, waiting, max(float(rank.get("token_usage") or 0) for rank in ranks))


def with_sglang_cache(transport: Transport, description: Description) -> Description:
    with contextlib.suppress(ApiError, MalformedOutput), _reading("/v1/loads"):
        if (tokens := sum(int(rank["max_total_num_tokens"]) for rank in transport.get("/v1/loads")["loads"])) > 0:
            return replace(description, cache=Cache(tokens))
    return description
