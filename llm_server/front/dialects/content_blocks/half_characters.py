"""Replaces the half character that is left where a client cut a text inside an emoji, since engines refuse it."""

import re

_HALF = re.compile("[\ud800-\udfff]")
# An escaped backslash and a whole pair are matched only to be stepped over.
_ESCAPED_HALF = re.compile(r"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)


def whole_characters(text: str) -> str:
    return text if text.isascii() else _HALF.sub("\ufffd", text)


def whole_characters_in_json(text: str) -> str:
    """For a call's arguments, which the engine parses, and where the half may be written as an escape."""
    if "\\u" in text:
        text = _ESCAPED_HALF.sub(lambda found: "\ufffd" if found[1] else found[0], text)
    return whole_characters(text)
