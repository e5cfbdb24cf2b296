"""Reads what FastChat's clients send to a worker.

They build chat prompts themselves, from a template that the worker hands out. The proxy hands out one that it can
read back into messages, so that each backend applies its model's own template.
"""

import re

from llm_server.protocol import jsonio
from llm_server.protocol.bounds import MAX_MESSAGES, check_count
from llm_server.protocol.errors import bad_field
from llm_server.protocol.fields import optional, required
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind

DEFAULT_NEW_TOKENS = 256
_TURN = re.compile(r"<\|llm-server:(system|user|assistant)\|>: ?")
_PASSED_ON = (
    *("model", "temperature", "top_p", "min_p", "seed", "stop", "stop_token_ids", "best_of", "use_beam_search", "user"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


def conversation_template() -> Json:
    return {
        "name": "llm-server",
        "system_template": "<|llm-server:system|>: {system_message}",
        "system_message": "",
        "roles": ["<|llm-server:user|>", "<|llm-server:assistant|>"],
        "messages": [],
        "offset": 0,
        "sep_style": 2,  # "role: text", and the only layout in which FastChat accepts content as a list of parts
        "sep": "",
        "sep2": "",
        "stop_str": None,
        "stop_token_ids": None,
    }


def read_prompt(given: Json) -> tuple[Kind, Json]:
    prompt = required(given, "prompt", str)
    if not _TURN.match(prompt):
        return "completion", {"prompt": prompt}
    parts = _TURN.split(prompt, MAX_MESSAGES + 1)
    check_count("prompt", len(parts) // 2, MAX_MESSAGES, "messages")
    turns = zip(parts[1::2], parts[2::2], strict=True)
    messages = [{"role": role, "content": text} for role, text in turns if text or role != "system"]
    if not messages or messages[-1]["role"] != "assistant":
        return "chat", {"messages": messages}
    if not messages[-1]["content"]:
        return "chat", {"messages": messages[:-1]}
    return "chat", {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}


def read_generation(given: Json) -> tuple[Kind, Json, bytes]:
    """The request in the OpenAI form, and the JSON of the text that its reply starts with."""
    for field in ("images", "logprobs"):
        if given.get(field):
            raise bad_field(field, "is not supported on FastChat's routes. Use the proxy's /v1 routes for it")
    kind, body = read_prompt(given)
    body |= {field: given[field] for field in _PASSED_ON if given.get(field) not in (None, [])}
    if (length := optional(given, "max_new_tokens", int)) is not None:
        body["max_tokens"] = length
    if (top_k := optional(given, "top_k", int) or 0) > 0:
        body["top_k"] = top_k
    return kind, body, jsonio.dumps("" if optional(given, "echo", bool) is False else given["prompt"])
