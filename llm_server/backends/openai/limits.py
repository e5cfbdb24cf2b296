"""Limits that an engine fixes when it starts, and that are read once, since asking would wait behind its work."""

from dataclasses import replace
from typing import NamedTuple

from llm_server.backends.base import Description
from llm_server.backends.openai.checks import optional
from llm_server.backends.reading import positive
from llm_server.backends.transport import Transport


class EngineLimits(NamedTuple):
    slots: int | None
    prompt: int | None  # far below the model's context, if KV memory is short

    def applied_to(self, found: Description) -> Description:
        if longest := self.prompt:
            contexts = {name: min(size or longest, longest) for name, size in found.contexts.items()}
            found = replace(found, contexts=contexts)
        return replace(found, slots=self.slots)


def sglang(transport: Transport) -> EngineLimits:
    """The slots are the admin's, over all ranks. Its "effective" figure is only the size of a pool."""
    info = optional(transport, "/server_info") or optional(transport, "/get_server_info")
    return EngineLimits(positive(info.get("max_running_requests")), positive(info.get("max_req_input_len")))
