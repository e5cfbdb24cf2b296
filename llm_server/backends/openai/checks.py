"""What each engine's health check asks beyond its model list. None of it loads a model or takes a slot.

Each check gets the entries of that list and what they say, and returns all that is known.
"""

import itertools
import re
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import quote

from llm_server.backends.base import Description
from llm_server.backends.openai import load
from llm_server.backends.reading import dig, positive
from llm_server.backends.statuses import get_if_served
from llm_server.backends.transport import Transport
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.scheduler.backends import Cache

LLAMA_CPP_DEFAULT_SLOTS = 4
_CONTEXT_KEYS = ("max_model_len", "context_length", "max_context_length", "context_window", "max_input_tokens")
_REASONS = re.compile("think|reasoning|analysis|thought", re.IGNORECASE)  # in the template of a model that can


def listed_contexts(entries: list[Json]) -> dict[str, int]:
    """Each model's context length, or 0. A LoRA adapter states none, and has its parent's."""
    own = {entry["id"]: positive(next(filter(None, map(entry.get, _CONTEXT_KEYS)), None)) for entry in entries}
    return {entry["id"]: own[entry["id"]] or own.get(str(entry.get("parent"))) or 0 for entry in entries}


def listed_only(transport: Transport, entries: list[Json], found: Description) -> Description:
    return found


def vllm(transport: Transport, entries: list[Json], found: Description) -> Description:
    """Asks the engine's core, since the model list still answers when that has died, and /health when it is paused."""
    try:
        transport.read("/health_generate?timeout_s=1")
    except ApiError as error:
        if error.status != 503:  # an older version
            get_if_served(transport, "/health")
        elif get_if_served(transport, "/is_sleeping").get("is_sleeping") is True:
            return replace(found, is_asleep=True)
        elif "timed out" not in error.message:  # which it does in the middle of a long step
            raise
    return load.with_vllm_cache(transport, found)


def sglang(transport: Transport, entries: list[Json], found: Description) -> Description:
    get_if_served(transport, "/ready")  # its /health generates a token
    return load.with_sglang_cache(transport, found)


class EngineLimits(NamedTuple):
    """Fixed when an engine starts, and read once, since asking would wait behind its work."""

    slots: int | None
    prompt: int | None  # far below the model's context, if KV memory is short

    def applied_to(self, found: Description) -> Description:
        if longest := self.prompt:
            contexts = {name: min(size or longest, longest) for name, size in found.contexts.items()}
            found = replace(found, contexts=contexts)
        return replace(found, slots=self.slots)


def sglang_limits(transport: Transport) -> EngineLimits:
    """The slots are the admin's, over all ranks. Its "effective" figure is only the size of a pool."""
    info = get_if_served(transport, "/server_info") or get_if_served(transport, "/get_server_info")
    return EngineLimits(positive(info.get("max_running_requests")), positive(info.get("max_req_input_len")))


def llama_cpp(transport: Transport, entries: list[Json], found: Description) -> Description:
    """Reads each model's context and slots. A router has a server for each, and only a loaded one can be asked."""
    contexts, slots, unloaded, lacks, caches = {}, [], [], {}, []
    for entry in entries:
        name, status = entry["id"], dig(entry, "status", "value")
        props: Json = {}
        if status is None:
            props = get_if_served(transport, "/props")
        elif status == "loaded":
            props = get_if_served(
                transport, f"/props?model={quote(transport.names.theirs(name), safe='')}&autoload=false"
            )
        else:
            unloaded.append(name)
        context = dig(props, "default_generation_settings", "n_ctx") or dig(entry, "meta", "n_ctx")
        stated_context, stated_slots = _stated_in(dig(entry, "status", "args"))
        contexts[name] = positive(context) or found.contexts[name] or stated_context
        slots.append(positive(props.get("total_slots")) or stated_slots)
        if props and (count := slots[-1]) and contexts[name]:
            # Its default slots share one pool, and each states the whole size. Nothing tells them from `-np 4`.
            caches.append(Cache(contexts[name] * (1 if count == LLAMA_CPP_DEFAULT_SLOTS else count), is_strict=True))
        can = {
            "tools": dig(props, "chat_template_caps", "supports_tools"),
            "vision": dig(props, "modalities", "vision"),
            "thinking": bool(_REASONS.search(str(template))) if (template := props.get("chat_template")) else None,
        }
        lacks[name] = [ability for ability, stated in can.items() if stated is False]
    found = replace(found, lacks=lacks, cache=caches[0] if len(caches) == 1 else None)
    if dig(entries, 0, "status"):  # a max_instances of 0 is no limit
        found = replace(found, max_loaded=positive(get_if_served(transport, "/props").get("max_instances")))
    return replace(found, contexts=contexts, slots=min(filter(None, slots), default=None), unloaded=tuple(unloaded))


def _stated_in(arguments: object) -> tuple[int, int | None]:
    """A slot's context and the slots, from the arguments with which a router would start a model."""
    words = list(map(str, arguments)) if isinstance(arguments, list) else []
    numbers = {flag: int(word) for flag, word in itertools.pairwise(words) if re.fullmatch("[0-9]{1,9}", word)}
    context = numbers.get("--ctx-size") or numbers.get("-c") or 0
    slots = numbers.get("--parallel") or numbers.get("-np") or None
    is_shared = slots is None or "--kv-unified" in words or "-kvu" in words
    return context if is_shared else context // (slots or 1), slots


def tgi(transport: Transport, entries: list[Json], found: Description) -> Description:
    get_if_served(transport, "/health")  # its router outlives a shard
    return _from_info(get_if_served(transport, "/info"), "max_total_tokens", found)


def tei(transport: Transport, entries: list[Json], found: Description) -> Description:
    get_if_served(transport, "/health")
    info = get_if_served(transport, "/info")
    return replace(_from_info(info, "max_input_length", found), most_inputs=positive(info.get("max_client_batch_size")))


def _from_info(info: Json, context_key: str, found: Description) -> Description:
    name = info.get("served_model_name") or info.get("model_id")
    names = list(found.contexts) or ([name] if isinstance(name, str) else [])
    contexts = dict.fromkeys(names, positive(info.get(context_key)) or 0)
    return replace(found, contexts=contexts, slots=positive(info.get("max_concurrent_requests")))
