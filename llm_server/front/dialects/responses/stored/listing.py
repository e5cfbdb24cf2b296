"""A response's input as `input_items` lists it: every item with its id and type, and text as parts."""

from llm_server.protocol import jsonio
from llm_server.protocol.jsonio import Json


def listed_item(default_id: str, data: bytes) -> Json:
    item: Json = jsonio.loads(data)
    if not isinstance(item.get("id"), str) or not item["id"]:
        item["id"] = default_id
    item["type"] = item.get("type") or "message"
    if item["type"] in ("message", "function_call", "function_call_output"):
        item["status"] = item.get("status") or "completed"
    if item["type"] == "message" and isinstance(text := item.get("content"), str):
        is_reply = item["role"] == "assistant"
        item["content"] = [
            {"type": "output_text", "text": text, "annotations": []}
            if is_reply
            else {"type": "input_text", "text": text}
        ]
    return item
