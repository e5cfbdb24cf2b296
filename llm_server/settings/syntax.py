"""Finds the line that is really at fault in a YAML file. The parser names the line at which it gave up."""

import contextlib
import re
from collections.abc import Iterable
from typing import Any

import yaml

NO_COLON = "this line needs a colon and a space after its key, as in `key: value`"
_KEY_WITHOUT_COLON = re.compile(r"[\s-]*[a-z][\w-]*(:\S|\s*=|\s+[^:\s]|$)")
MOST_SHOWN_LINES = 24
_KEY = re.compile(r"[\s-]*([\w.-]+):(?=\s|$)")
_BRACKETS = ("[", "]"), ("{", "}")


def explain(error: Exception, text: str) -> str:
    """The line, its key and the fix, for an error of the parser."""
    lines = text.split("\n")
    number, fix = _locate(error, text)
    line = lines[min(number, len(lines) - 1)]
    if "\t" in line:
        fix = "this line has a tab; use spaces"
    elif fix is None and "${" in line and "flow" in (getattr(error, "context", None) or ""):
        fix = 'inside { } or [ ], put quotes around a variable: "${NAME}"'
    elif fix is None and (first := _start_of_block(error, text)) is not None:
        fix = f"this does not fit what begins on line {first + 1}. In these lines, look for a missing dash or colon, "
        return f"line {number + 1}: {fix}and check the indentation:{outline(text, first, number)}"
    elif fix is None:
        problem = getattr(error, "problem", None) or "a character that YAML does not allow"
        fix = f"{problem}; check the indentation, and put quotes around a value with * [ ] {{ }} or ': ' in it"
    key = _KEY.match(line)  # only the key is quoted back: the value may be a secret
    return f"line {number + 1}: {key[1] + ': ' if key else ''}{fix}"


def outline(text: str, first: int, last: int) -> str:
    """Some lines, counted from 0, with their dashes and keys. Values are left out, since they may be secrets."""
    shown = []
    for number, line in enumerate(text.split("\n")[first : last + 1], first + 1):
        if line.strip()[:1] not in ("", "#"):
            kept = key[0] if (key := _KEY.match(line)) else line[: len(line) - len(line.lstrip(" -"))]
            shown.append(f"\n{number:6} | {kept}{' ' * bool(key) + '...' if line != kept else ''}")
    if len(shown) > MOST_SHOWN_LINES:
        shown[MOST_SHOWN_LINES // 2 : -MOST_SHOWN_LINES // 2] = ["\n   ... |"]
    return "".join(shown)


def _start_of_block(error: Exception, text: str) -> int | None:
    """The line of the list or mapping that the parser was reading. For the whole file, that of its latest setting."""
    if not isinstance(error, yaml.MarkedYAMLError) or (stopped := error.problem_mark) is None:
        return None
    tokens = _tokens(text)
    if (begun := error.context_mark) is None:  # a value may have run on into this line
        running_on = (each for each in tokens if each.start_mark.line < stopped.line == each.end_mark.line)
        return next((each.start_mark.line for each in running_on), None)
    keys = (token.start_mark for token in tokens if isinstance(token, yaml.KeyToken) and not begun.column)
    first = max([begun.line, *(key.line for key in keys if not key.column and key.line < stopped.line)])
    return first if first < stopped.line else None


def _locate(error: Exception, text: str) -> tuple[int, str | None]:
    """The line, from 0, and the fix if it is known."""
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        escape = re.search(r"\\U[0-9a-fA-F]{8}", text)
        return text.count("\n", 0, getattr(error, "position", escape.start() if escape else 0)), None
    stopped, begun = error.problem_mark, error.context_mark
    tokens = [token for token in _tokens(text) if token.start_mark.index < stopped.index]
    unclosed_quote = "a quote on this line is never closed"
    for token in tokens:
        runs_on = token.start_mark.line < token.end_mark.line == stopped.line
        if runs_on and getattr(token, "style", None) in ("'", '"'):
            return token.start_mark.line, unclosed_quote  # it ran on to the next quote, which opens another value
    if begun and error.context == "while scanning a quoted scalar":
        return begun.line, unclosed_quote
    if (opener := _unclosed_bracket(tokens, text)) is not None:
        return opener.line, f"the {text[opener.index]} on this line is never closed"
    if begun and error.context == "while scanning a simple key":
        return begun.line, NO_COLON
    last = next((token for token in reversed(tokens) if isinstance(token, yaml.ScalarToken)), None)
    if last is not None and last.plain and (start := last.start_mark).line < stopped.line:
        runs_into_a_key = last.end_mark.line == stopped.line and not _before(start, text).strip(" -")
        if stray := start.line + 1 if runs_into_a_key else _stray_line(last, text, stopped.line):
            return stray - 1, NO_COLON
    line = text.split("\n")[stopped.line]
    return stopped.line, NO_COLON if ":" not in line and _KEY_WITHOUT_COLON.match(line) else None


def _tokens(text: str) -> list[Any]:
    """As many as can be read."""
    scanner: Any = yaml.SafeLoader(text)
    tokens = []
    with contextlib.suppress(yaml.YAMLError, ValueError, OverflowError):
        while scanner.check_token():
            tokens.append(scanner.get_token())
    return tokens + list(scanner.tokens)


def _unclosed_bracket(tokens: Iterable[Any], text: str) -> yaml.Mark | None:
    opened: list[yaml.Mark] = []
    for token in tokens:
        if isinstance(token, yaml.FlowSequenceStartToken | yaml.FlowMappingStartToken):
            opened.append(token.start_mark)
        elif opened and isinstance(token, yaml.FlowSequenceEndToken | yaml.FlowMappingEndToken):
            opened.pop()
    for mark in reversed(opened):
        left, right = next(pair for pair in _BRACKETS if pair[0] == text[mark.index])
        if text.count(left, mark.index) > text.count(right, mark.index):
            return mark
    return None


def stray_line(node: yaml.Node, text: str) -> int | None:
    """The line, from 1, of an entry that lacks its colon, and that YAML has therefore read as (part of) a value."""
    return _stray_line(node, text, node.end_mark.line + 1) if getattr(node, "style", "") is None else None


def _stray_line(scalar: Any, text: str, before: int) -> int | None:
    start, end = scalar.start_mark, scalar.end_mark
    has_own_line = not _before(start, text).strip()
    for offset, line in enumerate(text[start.index : end.index].split("\n")):
        is_alone = offset > 0 or has_own_line
        if is_alone and start.line + offset < before and " " in line.strip().replace(":", " ").replace("=", " "):
            return int(start.line) + offset + 1 if _KEY_WITHOUT_COLON.match(line) else None
    return None


def _before(mark: yaml.Mark, text: str) -> str:
    """What comes before a mark on its line."""
    return text[mark.index - mark.column : mark.index]


def untidied(tidy: str, saved: str, scalars: Iterable[yaml.Node]) -> str:
    """The tidied text, with the contents of some scalars as they were saved. Both texts have the same lines."""
    lines, originals = tidy.split("\n"), saved.split("\n")
    for node in scalars:
        start, end = node.start_mark, node.end_mark
        if getattr(node, "style", None) in ("|", ">"):
            filled = [n for n in range(start.line + 1, end.line + (end.column > 0)) if lines[n].strip()]
            indent = len(lines[filled[0]]) - len(lines[filled[0]].lstrip(" ")) if filled else 0
            for number in range(filled[0], filled[-1] + 1) if filled else ():
                if len(originals[number]) > indent and not lines[number][:indent].strip():
                    lines[number] = " " * indent + originals[number][indent:]
        elif start.line == end.line:
            line, original = lines[start.line], originals[start.line]
            lines[start.line] = line[: start.column] + original[start.column : end.column] + line[end.column :]
    return "\n".join(lines)
