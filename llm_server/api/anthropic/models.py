"""The model list in the shape that Anthropic's SDKs read. Its route is OpenAI's too, so the fields are added."""

from collections.abc import Mapping

from llm_server.protocol.errors import bad_field
from llm_server.protocol.jsonio import Json

VERSION_HEADER = "anthropic-version"  # by which its clients are known
_UNKNOWN = ("capabilities", "deprecated_at", "retires_at", "line", "max_tokens", "allowed_fallback_models")


def described(entry: Json) -> Json:
    """An entry of OpenAI's model list, with Anthropic's fields added."""
    facts = {"type": "model", "display_name": entry["id"], "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    return entry | facts | {"max_input_tokens": entry["max_model_len"]} | dict.fromkeys(_UNKNOWN)


def page(entries: list[Json], query: Mapping[str, str]) -> Json:
    """The page of the list that the query asks for. Without a `limit` it holds them all."""
    ids, limit = [entry["id"] for entry in entries], query.get("limit", "")
    if limit and not (limit.isdecimal() and len(limit) < 10 and int(limit) > 0):
        raise bad_field("limit", "must be a whole number of at least 1")
    for field in ("after_id", "before_id"):
        if field in query and query[field] not in ids:
            raise bad_field(field, "must be the id of a model in the list")
    start = ids.index(query["after_id"]) + 1 if "after_id" in query else 0
    rest = entries[start : ids.index(query["before_id"]) if "before_id" in query else None]
    size = int(limit or len(rest))
    data = list(map(described, rest[-size:] if "before_id" in query else rest[:size]))
    edges = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
    return {"object": "list", "data": data, "has_more": len(data) < len(rest), **edges}
