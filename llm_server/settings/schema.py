"""The JSON Schema for editors. `python -m llm_server.settings.schema > config/config.schema.json` renews it."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from llm_server.settings.model import Settings


class _ForYaml(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_field_schema(self, schema: Any) -> dict[str, Any]:
        """A list or section may be left empty, which YAML reads as null."""
        field = super().model_field_schema(schema)
        if field.get("type") in ("array", "object"):
            field["type"] = [field["type"], "null"]
        return field


def schema_text() -> str:
    return json.dumps(Settings.model_json_schema(schema_generator=_ForYaml), indent=1) + "\n"


if __name__ == "__main__":
    print(schema_text(), end="")
