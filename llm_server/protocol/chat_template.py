"""A Jinja chat template, in the dialect that Hugging Face models ship."""

import json
from datetime import datetime
from functools import lru_cache
from typing import NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, meta, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llm_server.protocol.errors import bad_field
from llm_server.protocol.jsonio import Json


class ChatTemplate:
    def __init__(self, source: str) -> None:
        """Raises ValueError, with the fix."""
        try:
            self._template = compile_template(source)
            unset = meta.find_undeclared_variables(self._template.environment.parse(source))
        except TemplateSyntaxError as error:
            raise ValueError(f"line {error.lineno} of the template is not valid Jinja: {error.message}") from None
        if "eos_token" in unset:
            raise ValueError('start the template with the model\'s end token, as in {% set eos_token = "</s>" %}')

    def prompt(self, messages: list[Json]) -> str:
        """Ends where the assistant's reply begins."""
        try:
            # The engine's tokenizer adds the first token itself.
            return self._template.render(messages=messages, add_generation_prompt=True, bos_token="", tools=None)
        except (TemplateError, TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise bad_field("messages", f"was refused by the model's chat template: {error}") from None


class _GenerationTag(Extension):
    """{% generation %} marks text for training, and has no effect on a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@lru_cache(maxsize=4)
def compile_template(source: str) -> Template:
    """With the options and helpers that Hugging Face templates are written for."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    helpers = {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
    return environment.from_string(source, helpers)


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)
