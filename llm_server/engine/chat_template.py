"""Turns messages into a prompt with the model's own Jinja template."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn, Self

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llm_server.engine.errors import InvalidRequest
from llm_server.engine.model_files import read_json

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
            return _compile(self.source).render({**(variables or {}), **self.special_tokens, **fixed})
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


class _GenerationTag(Extension):
    """{% generation %} marks text for training, and has no effect on a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@lru_cache(maxsize=4)
def _compile(source: str) -> Template:
    """With the options and helpers that Hugging Face templates are written for."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    helpers = {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
    return environment.from_string(source, helpers)


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)
