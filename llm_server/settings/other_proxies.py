"""Recognises the config files of the proxies that people come from, to say how to convert them."""

import re
import shlex

from llm_server.runtime.shipped import shipped

# Keys that we lack and that nobody would guess. A file with `models` or `groups` alone may be a mistaken one of ours.
_TELLTALE_KEYS = (
    ("LiteLLM", "model_list|litellm_params|litellm_settings|general_settings|router_settings|environment_variables"),
    ("llama-swap", "cmd|cmdStop|healthCheckTimeout|startPort|globalTTL|macros|peers|apiKeys|useModelName"),
)


def advice_for(name: str, text: str) -> str | None:
    """What to tell someone whose refused file is another proxy's, if it is.

    It reads text and not YAML, since such a file often fails before it is data, as on llama-swap's ${PORT}.
    """
    for number, line in enumerate(re.sub(r"#.*", "", text).split("\n"), 1):
        for proxy, keys in _TELLTALE_KEYS:
            if found := re.search(rf"""(?:^[\s-]*|[{{,]\s*)["']?({keys})["']?\s*:""", line):
                return (
                    f"{name}, line {number}: {found[1]} is a setting of {proxy}, whose files llm-server does not read. "
                    f"`llm-server import {shlex.quote(name)}` converts it. "
                    f"For the whole move, see {shipped('docs/from-litellm-or-llama-swap.md')}"
                )
    return None
