"""Text that clients treat as opaque and send back, such as a signature or the summary of a compacted conversation."""

import base64
from collections.abc import Iterable

from llm_server.api.content_blocks.blocks import Part

_PREFIX = "llm-server.1."  # with the format's version

ASK_FOR_SUMMARY = (
    "Sum up this conversation for an assistant who will carry it on and cannot see it. Give the user's goals and "
    "wishes, what has been done and found, the names, numbers and paths that matter, and what remains to do. "
    "Call no tool, and write nothing but the summary."
)


def seal(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode(errors="replace")).decode()


def unseal(sealed: str | None) -> str | None:
    """The text, or None for what another server made."""
    if not sealed or not sealed.startswith(_PREFIX):
        return None
    try:
        return base64.b64decode(sealed.removeprefix(_PREFIX)).decode()
    except ValueError:
        return None


def summary_in(parts: Iterable[Part]) -> str:
    return "".join(part.text for part in parts if part.kind == "text").strip()


def introduced(summary: str) -> str:
    return f"A summary of the conversation so far:\n\n{summary}"
