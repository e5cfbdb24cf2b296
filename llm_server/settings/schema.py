"""The JSON Schema for editors. `python -m llm_server.settings.schema > config/config.schema.json` renews it."""

import ast
import inspect
import itertools
import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from llm_server.settings.model import Section, Settings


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


if __name__ == "__main__":
    print(schema_text(), end="")
