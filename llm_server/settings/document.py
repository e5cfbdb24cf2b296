"""Reads YAML into plain data and remembers each entry's line.

Every scalar stays text, and the model converts it. So `010`, `1.10` and `no` mean what the setting needs,
not what YAML 1.1 guesses.
"""

import codecs
import re
from collections.abc import Mapping
from typing import Any

import yaml

from llm_server.settings import syntax
from llm_server.settings.values import ADVICE

Place = tuple[str | int, ...]
_MAX_VALUES = 200_000  # anchors can make a small file expand without end
_VARIABLE = re.compile(r"\$(\$?)\{([^{}]*)\}")


class ConfigError(Exception):
    """The message names the file, the line, the key and the fix."""


def show_place(place: Place) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")


class Document:
    def __init__(self, name: str, saved: str, environment: Mapping[str, str]) -> None:
        self.name = name
        self._environment = environment
        self._lines: dict[Place, int] = {(): 1}
        self._budget = _MAX_VALUES
        self._stray_lines: dict[Place, int] = {}
        self._templates: list[yaml.Node] = []
        # Text copied from a web page is indented with no-break spaces; tabs at a line's end are never meant.
        self.data: Any = self._read(re.sub(r"[ \t]+$", "", saved.replace("\u00a0", " "), flags=re.MULTILINE))
        if self._templates:  # there every character counts
            self.data = self._read(syntax.untidied(self._text, saved, self._templates))

    def _read(self, text: str) -> Any:
        self._text, self._lines, self._budget = text, {(): 1}, _MAX_VALUES
        try:
            root = yaml.compose(text, yaml.SafeLoader)
            return None if root is None else self._convert(root, ())
        except (yaml.YAMLError, ValueError, OverflowError) as error:  # the last two: an escape that is no character
            raise ConfigError(f"{self.name}, {syntax.explain(error, text)}") from None
        except RecursionError:
            raise ConfigError(self.problem((), "nests too deeply, or an anchor contains itself")) from None

    def problem(self, place: Place, text: str) -> str:
        """A message about the entry at `place`, with its line."""
        if place in self._stray_lines:
            return f"{self.name}, line {self._stray_lines[place]}: {syntax.NO_COLON}"
        line = next(self._lines[place[:end]] for end in range(len(place), -1, -1) if place[:end] in self._lines)
        return f"{self.name}, line {line}: " + (f"{show_place(place)}: {text}" if place else text)

    def _convert(self, node: yaml.Node, place: Place) -> Any:
        self._budget -= 1
        if self._budget < 0:
            raise ConfigError(self.problem((), f"holds more than {_MAX_VALUES} values; remove nested anchors"))
        self._lines.setdefault(place, node.start_mark.line + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, (*place, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place)
        if node.tag.startswith("!") and not _VARIABLE.search(node.value):  # `!env NAME` would give the text NAME
            problem = f"a YAML tag is not read; put quotes around a value that begins with !. {ADVICE}"
            raise ConfigError(self.problem(place, problem))
        if node.tag.endswith(":null") and not node.value and _grants_models(place):
            raise ConfigError(self.problem(place, "this lists nothing; write [] for no model, or null for all"))
        if place[-1:] == ("chat_template",):
            self._templates.append(node)
        elif place and (stray := syntax.stray_line(node, self._text)):
            self._stray_lines[place] = stray
        if _is_default(place) and getattr(node, "style", "") is None:
            return _as_json_value(self._scalar(node.value, place))  # no model says which type an engine wants
        return None if node.tag.endswith(":null") else self._scalar(node.value, place)

    def _mapping(self, node: yaml.MappingNode, place: Place) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise ConfigError(self.problem(place, "a key must be a plain name; put quotes around { } or [ ]"))
            key = key_node.value
            if key_node.tag.endswith(":merge"):
                sources = self._convert(value_node, (*place, key))
                for source in sources if isinstance(sources, list) else [sources]:
                    if not isinstance(source, dict):
                        raise ConfigError(self.problem((*place, key), "only a mapping can be merged"))
                    merged = source | merged
                continue
            earlier = self._lines.get((*place, key))
            self._lines[(*place, key)] = key_node.start_mark.line + 1
            if key in own:
                fix = "make one of the two, with what you need from both"
                if place:
                    lines = syntax.outline(self._text, self._lines[place] - 1, key_node.start_mark.line)
                    fix = f"if these lines are meant as several entries of a list, each needs its dash:{lines}"
                raise ConfigError(self.problem((*place, key), f"already set on line {earlier}; {fix}"))
            own[key] = self._convert(value_node, (*place, key))
        return merged | own

    def _scalar(self, text: str, place: Place) -> str:
        def expand(match: re.Match[str]) -> str:
            if match[1]:
                return match[0][1:]
            if match[2] not in self._environment:
                is_port = match[2] == "PORT" and place[:1] == ("cluster",)  # llama-swap fills that in
                fix = "choose a port for each backend, and write it" if is_port else "set it, or write the value"
                raise ConfigError(self.problem(place, f"the environment variable {match[2]} is not set; {fix} here"))
            return self._environment[match[2]]

        if place[-1:] == ("chat_template",):
            return text
        if re.fullmatch("[\u201c\u2018].*[\u201d\u2019]", text):  # a word processor's quotes
            text = text[1:-1]
        expanded = _VARIABLE.sub(expand, text)
        return expanded if _is_default(place) else expanded.strip()  # a stop string may be a newline


def _is_default(place: Place) -> bool:
    return place[:1] == ("aliases",) and place[2:3] == ("defaults",)


def _grants_models(place: Place) -> bool:
    """Such a list reads as null, which allows every model, once its last entry is removed."""
    return place == ("anonymous_models",) or (place[:1] in (("keys",), ("groups",)) and place[2:] == ("models",))


def _as_json_value(text: str) -> Any:
    """An unquoted number, true, false or null as that; anything else as text."""
    if text.lower() in ("true", "false", "null", "~", ""):
        return {"true": True, "false": False}.get(text.lower())
    if re.fullmatch(r"[-+]?(\d{1,18}\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", text, re.ASCII):
        return int(text) if text.lstrip("-+").isdigit() else float(text)
    return text


def text_of(raw: bytes) -> str:
    """A file as editors save it, with each line ending in a newline."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = raw.decode("utf-16", "replace")
    else:
        try:
            text = raw.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = raw.decode("cp1252", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
