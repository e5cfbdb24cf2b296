"""The `context` of /api/generate: numbers that a client sends back to go on with a conversation.

Ollama's are token ids, which no other engine could read. These are the conversation's text, three bytes to a number.
"""

import itertools
from typing import Any

from llm_server.protocol import jsonio
from llm_server.protocol.errors import bad_field
from llm_server.protocol.jsonio import Json

MAX_BYTES = 300_000
_MARK = 2**24 + 1  # above any token id and any three bytes. Its last digit is the format's version


def pack(messages: list[Json], answer: str) -> list[int]:
    """The texts of the user and the model in turn. The oldest pairs go if there are too many bytes."""
    texts = [*(_text_of(message["content"]) for message in messages if message["role"] != "system"), answer]
    sizes = itertools.accumulate(len(jsonio.dumps(text)) + 1 for text in reversed(texts))
    kept = sum(size < MAX_BYTES for size in sizes) // 2 * 2
    data = jsonio.dumps(texts[len(texts) - kept :]) + b"  "
    return [_MARK, *(int.from_bytes(data[start : start + 3]) for start in range(0, len(data) - 2, 3))]


def _text_of(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def unpack(numbers: list[Any] | None) -> list[str]:
    if not numbers:
        return []
    try:
        texts = jsonio.loads(b"".join(int.to_bytes(number, 3) for number in numbers[1 : MAX_BYTES // 3 + 2]))
    except (TypeError, OverflowError, ValueError):
        texts = None
    if numbers[0] != _MARK or not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise bad_field("context", "must be one that this server gave. Leave it out, or use /api/chat")
    return texts
