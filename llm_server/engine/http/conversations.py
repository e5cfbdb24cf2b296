"""Conversation templates, from which FastChat's clients build their prompts."""

from pathlib import Path
from typing import Any

from llm_server.engine.errors import EngineError
from llm_server.engine.model_files import read_json

# FastChat's numbers for its separator styles.
TWO_SEPARATORS, NO_COLON, LLAMA_2, CHATML = 2, 4, 7, 9


def load_conversation(name: str) -> dict[str, Any]:
    """A built-in template, or a JSON file with the fields of FastChat's Conversation."""
    defaults: dict[str, Any] = {
        "name": Path(name).stem if name.endswith(".json") else name,
        "system_template": "{system_message}",
        "system_message": "",
        "roles": ["", ""],
        "messages": [],
        "offset": 0,
        "sep_style": NO_COLON,
        "sep": "",
        "sep2": None,
        "stop_str": None,
        "stop_token_ids": None,
    }
    built_in = _built_in()
    if name in built_in:
        return defaults | built_in[name]
    if not Path(name).is_file():
        raise EngineError(f"Unknown --conv-template {name}. Give a JSON file or one of: {', '.join(built_in)}.")
    given: dict[str, Any] = read_json(Path(name))
    if given.keys() - defaults.keys():
        raise EngineError(f"{name} may hold only these keys: {', '.join(defaults)}.")
    return defaults | given


def _built_in() -> dict[str, dict[str, Any]]:
    instructions = {"roles": ["[INST]", "[/INST]"], "sep_style": LLAMA_2, "sep": " "}
    return {
        "chatml": {
            "system_template": "<|im_start|>system\n{system_message}",
            "system_message": "You are a helpful assistant.",
            "roles": ["<|im_start|>user", "<|im_start|>assistant"],
            "sep_style": CHATML,
            "sep": "<|im_end|>",
            "stop_str": "<|im_end|>",
        },
        "llama-2": {
            **instructions,
            "system_template": "[INST] <<SYS>>\n{system_message}\n<</SYS>>\n\n",
            "sep2": " </s><s>",
        },
        "mistral": {**instructions, "system_template": "[INST] {system_message}\n", "sep2": "</s>"},
        "vicuna_v1.1": {
            "system_message": "You are a helpful assistant.",
            "roles": ["USER", "ASSISTANT"],
            "sep_style": TWO_SEPARATORS,
            "sep": " ",
            "sep2": "</s>",
        },
        "zephyr": {
            "system_template": "<|system|>\n{system_message}",
            "roles": ["<|user|>", "<|assistant|>"],
            "sep_style": CHATML,
            "sep": "</s>",
            "stop_str": "</s>",
        },
        "raw": {},
    }
