"""Reads a command that is to be run with no shell."""

import itertools
import os
import re
import shlex
from collections.abc import Sequence
from typing import Any

from llm_server.settings.placeholders import refuse_placeholder

_OPERATOR = re.compile(r"&&?|\|\|?|;|[0-9&]?>.*|<")
_ASSIGNMENT = re.compile(r"[A-Za-z_][A-Za-z0-9_]*=")
_HOME = re.compile(rf"^({_ASSIGNMENT.pattern}|)~(?=/)")
_VARIABLE = re.compile(r"\$([A-Z_][A-Z0-9_]*)")
_NAMED_SECRET = re.compile(r"(?<!\S)([\w-]*(?:key|secret|password))[ =](\S+)", re.IGNORECASE)
_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh", "fish", "ssh", "su")


def program_of(words: Sequence[str]) -> str:
    """The program that a command runs, past any variables that are set for it."""
    rest = [word for word in words[1:] if not _ASSIGNMENT.match(word)]
    is_plain = words[0] == "env" and rest and not rest[0].startswith("-")
    return rest[0] if is_plain and not any(word.startswith("PATH=") for word in words) else words[0]


def command(given: Any) -> Any:
    """Its words, from a list or from text as one would paste it into a terminal."""
    words = _split(given) if isinstance(given, str) else given
    if not isinstance(words, list | tuple) or not all(isinstance(word, str) for word in words):
        raise ValueError("write a command, or a list of its words")
    if not words or not words[0] or any("\0" in word for word in words):
        raise ValueError("write a program and its arguments, such as llama-server -m model.gguf --port 9001")
    before_any_shell = " ".join(itertools.takewhile(lambda word: os.path.basename(word) not in _SHELLS, words))
    if found := _VARIABLE.search(before_any_shell):  # `--api-key $KEY` would make that text the key
        raise ValueError(f"it is run with no shell, so {found[0]} stays as it is; write ${{{found[1]}}}, or use sh -c")
    for name, value in _NAMED_SECRET.findall(before_any_shell):
        refuse_placeholder(value, f"the value of {name}")
    words = [_HOME.sub(lambda found: found[1] + os.path.expanduser("~"), word) for word in words]
    return ["env", *words] if _ASSIGNMENT.match(words[0]) else words


def _split(text: str) -> list[str]:
    lines = (line.removesuffix("\\") for line in map(str.rstrip, text.splitlines()) if line.lstrip()[:1] != "#")
    try:
        words = shlex.split(" ".join(lines))
    except ValueError:
        raise ValueError("a quotation mark is not closed") from None
    if operator := next(filter(_OPERATOR.fullmatch, words), None):
        raise ValueError(f"it is run with no shell, so {operator!r} means nothing; use a script, or a list of words")
    # YAML joins the lines of a plain value, which leaves each line's backslash in front of a space.
    return [word.removeprefix(" ") for word in words]
