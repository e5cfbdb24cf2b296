"""Turns messages into a prompt with the model's own Jinja template."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from jinja2 import TemplateError

from llm_server.engine.errors import InvalidRequest
from llm_server.engine.model_files import read_json
from llm_server.protocol.chat_template import compile_template

Message = Mapping[str, str]


@dataclass(frozen=True)
class ChatTemplate:
    source: str | None
    special_tokens: Mapping[str, str]

    @classmethod
    def read(cls, folder: Path) -> Self:
        config, own_file = read_json(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
        source = own_file.read_text("utf-8") if own_file.exists() else config.get("chat_template")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name in ("bos_token", "eos_token", "pad_token", "unk_token")
            if (token := config.get(name))
        }
        return cls(source, special_tokens)

    def render(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        if self.source is None:
            raise InvalidRequest("This model has no chat template. Send a prompt to /v1/completions.", "messages")
        fixed = {"messages": messages, "add_generation_prompt": add_generation_prompt, "tools": None, "documents": None}
        try:
            return compile_template(self.source).render({**(variables or {}), **self.special_tokens, **fixed})
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise InvalidRequest(f"The model's chat template refused the messages: {error}", "messages") from error

    def render_unfinished(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> str:
        """The prompt up to the last character of the last message, so that the model goes on from there."""
        # A marker finds that place even in a template that trims the message or repeats its text.
        marker = secrets.token_hex(16)
        last = {**messages[-1], "content": messages[-1]["content"] + marker}
        prompt, found, _ = self.render([*messages[:-1], last], False, variables).rpartition(marker)
        if not found:
            raise InvalidRequest("The model's chat template drops the last message, so it cannot go on.", "messages")
        return prompt
