"""The words of compaction: how a model is asked to sum up a conversation, and how it is later given the summary."""

from collections.abc import Iterable

from llm_server.front.dialects.content_blocks.parts import Part

ASK_FOR_SUMMARY = (
    "Sum up this conversation for an assistant who will carry it on and cannot see it. Give the user's goals and "
    "wishes, what has been done and found, the names, numbers and paths that matter, and what remains to do. "
    "Call no tool, and write nothing but the summary."
)


def summary_in(parts: Iterable[Part]) -> str:
    return "".join(part.text for part in parts if part.kind == "text").strip()


def introduced(summary: str) -> str:
    return f"A summary of the conversation so far:\n\n{summary}"
