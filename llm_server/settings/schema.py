"""Makes the JSON Schema for editors, and the manual's page of settings.

`python -m llm_server.settings.schema` renews both files.
"""

import ast
import functools
import inspect
import itertools
import json
import re
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from llm_server.runtime.shipped import shipped
from llm_server.settings import model
from llm_server.settings.live import NEEDS_RESTART, NEEDS_RESTART_IN_SECTIONS
from llm_server.settings.model import Section, Settings

_INTRODUCTION = """# Settings

<!-- Made by `python -m llm_server.settings.schema`. Change llm_server/settings/model.py, not this page. -->

These are all the settings of [the config file](../configuration.md). A saved change applies within 2 s, unless it is
marked as needing a restart. [The example file](../../config/config.example.yml) shows how they nest.
"""
# The page's headings. A section's table leaves out what it inherits from another that is listed here.
_HEADINGS: dict[type[Section], str] = {
    Settings: "The top level",
    model.Backend: "`cluster`",
    model.Alias: "`aliases`",
    model.Price: "`prices`",
    model.Limits: "`limits`",
    model.Queue: "`queue`",
    model.Timeouts: "`timeouts`",
    model.Scheduler: "`scheduler`",
    model.Batches: "`batches`",
    model.Responses: "`responses`",
    model.History: "`history`",
    model.Key: "`keys`",
    model.Group: "`groups`",
    model.Terms: "Terms of keys and groups",
    model.Quotas: "Quotas and budgets",
    model.KeyLimits: "Limits of a key or a person",
    model.ModelLimits: "`per_model`",
    model.EachUser: "`each_user`",
    model.JoinToken: "`join_tokens`",
    model.SignOn: "`sign_on`",
    model.Oidc: "`sign_on.oidc`",
    model.TrustedHeaders: "`sign_on.headers`",
}
_RESTARTS = {
    *((Settings, name) for name in NEEDS_RESTART),
    *((Settings.model_fields[section].annotation, name) for section, name in NEEDS_RESTART_IN_SECTIONS),
}


class _ForYaml(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_field_schema(self, schema: Any) -> dict[str, Any]:
        """A list or section may be left empty, which YAML reads as null."""
        field = super().model_field_schema(schema)
        if field.get("type") in ("array", "object"):
            field["type"] = [field["type"], "null"]
        return field

    def model_schema(self, schema: Any) -> dict[str, Any]:
        described = super().model_schema(schema)
        for name, text in _descriptions(schema["cls"]).items():
            if name in described["properties"]:
                described["properties"][name]["description"] = text
        return described


@functools.cache
def _descriptions(section: type[Section]) -> dict[str, str]:
    """The string under each setting. Pydantic could read them, but would do so at the start of every process."""
    found = {}
    for base in reversed([base for base in section.__mro__ if issubclass(base, Section)]):
        for pair in itertools.pairwise(ast.iter_child_nodes(ast.parse(inspect.getsource(base)).body[0])):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    found[name] = inspect.cleandoc(text)
    return found


def schema_text() -> str:
    return json.dumps(Settings.model_json_schema(schema_generator=_ForYaml), indent=1) + "\n"


def _link(section: type[Section], text: str) -> str:
    anchor = re.sub(r"[^\w ]", "", _HEADINGS[section]).lower().replace(" ", "-")
    return f"[{text}](#{anchor})"


def _values(schema: dict[str, Any]) -> str:
    """What a setting takes, in a few words."""
    match schema:
        case {"anyOf": choices}:
            return " or ".join(_values(choice) for choice in choices if choice.get("type") != "null")
        case {"$ref": path}:
            return _link(getattr(model, path.rpartition("/")[2]), "section")
        case {"enum": words}:
            return ", ".join(f"`{word}`" for word in words)
        case {"minimum": least, "maximum": most}:
            return f"{least:,} to {_large(most)}"
        case {"exclusiveMinimum": least, "maximum": most}:
            return f"over {least:,}, to {_large(most)}"
        case {"items": {"$ref": path}} | {"additionalProperties": {"$ref": path} | {"anyOf": [*_, {"$ref": path}]}}:
            return _link(getattr(model, path.rpartition("/")[2]), _container(schema))
        case {"additionalProperties": {"maximum": _} as each}:
            return f"{_container(schema)}, each {_values(each)}"
        case {"items": _} | {"additionalProperties": _}:
            return _container(schema)
        case {"type": "boolean"}:
            return "true, false"
        case _:
            return str(schema.get("format", "text"))


def _large(number: int) -> str:
    return re.sub(r"^1((?:,000){2,})$", lambda zeros: f"10<sup>{zeros[1].count('0')}</sup>", f"{number:,}")


def _container(schema: dict[str, Any]) -> str:
    most = schema.get("maxItems") or schema.get("maxProperties")
    return ("list" if "items" in schema else "mapping") + (f" of up to {most}" if most else "")


def _row(section: type[Section], name: str, schema: dict[str, Any]) -> str:
    meaning, _, default = schema["description"].partition(" Default: ")
    value = schema.get("default")
    if section.model_fields[name].is_required():
        default = "required"
    elif not default and value not in (None, []) and not isinstance(value, dict):
        default = f"`{value if isinstance(value, str) else json.dumps(value)}`"
    restart = " **Needs a restart.**" if (section, name) in _RESTARTS else ""
    return f"| `{name}` | {_values(schema)} | {default.removesuffix('.')} | {meaning}{restart} |\n"


def _table(section: type[Section]) -> str:
    schema = section.model_json_schema(schema_generator=_ForYaml)
    base = next((base for base in section.__mro__[1:] if base in _HEADINGS), Section)
    sentences = [schema.get("description", "")]
    if base is not Section:
        sentences.append(f"The {_link(base, _HEADINGS[base].lower())} can be set here too.")
    rows = (_row(section, *field) for field in schema["properties"].items() if field[0] not in base.model_fields)
    table = f"| Setting | Takes | Default | Meaning |\n|---|---|---|---|\n{''.join(rows)}"
    return "\n\n".join(filter(None, [f"## {_HEADINGS[section]}", " ".join(sentences).strip(), table]))


def page_text() -> str:
    return "\n".join([_INTRODUCTION, *map(_table, _HEADINGS)])


if __name__ == "__main__":
    shipped("config/config.schema.json").write_text(schema_text(), "utf-8")
    shipped("docs/reference/settings.md").write_text(page_text(), "utf-8")
