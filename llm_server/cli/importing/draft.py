"""Our config as it is put together from another proxy's, with notes on all that does not carry over."""

import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import yaml
from pydantic import ValidationError

from llm_server.protocol.jsonio import Json
from llm_server.settings.document import Document, show_place
from llm_server.settings.model import Settings

MOST_NAMED = 5  # in one note


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(
    str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)
)


def some(names: Iterable[str]) -> str:
    listed = list(dict.fromkeys(names))
    return ", ".join(listed[:MOST_NAMED]) + (f" and {len(listed) - MOST_NAMED} more" if listed[MOST_NAMED:] else "")


class Draft:
    """A translation takes each key that it understands out of the other file, and hands the rest to `leave_out`.

    No note quotes a value, since that may be a secret.
    """

    def __init__(self) -> None:
        self.config: Json = {"cluster": []}
        self.notes: list[str] = []
        self.reading = ""  # the part of the other file, for an error
        self._left_out: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def put(self, *place: str, value: Any) -> None:
        if value is not None:
            section = self.config
            for name in place[:-1]:
                section = section.setdefault(name, {})
            section[place[-1]] = value

    def name_for(self, model: str, defaults: Json) -> str:
        """The real name for a model. One with defaults is reached through an alias, which takes its own name."""
        if not defaults:
            return model
        self.put("aliases", model, value={"model": f"{model}-plain", "defaults": defaults})
        return f"{model}-plain"

    def add_alias(self, name: str, model: str, defaults: Json | None = None) -> None:
        """`model` may be an alias itself, whose defaults then hold too."""
        target = self.config.get("aliases", {}).get(model, model)
        target = target if isinstance(target, dict) else {"model": target, "defaults": {}}
        merged = target["defaults"] | (defaults or {})
        self.put("aliases", name, value=target | {"defaults": merged} if merged else target["model"])

    def real_name(self, model: str) -> str:
        target = self.config.get("aliases", {}).get(model, model)
        return str(target["model"] if isinstance(target, dict) else target)

    def leave_out(self, prefix: str, rest: Json, needless: Collection[str] = (), of: str = "") -> None:
        for key, value in rest.items():
            if value not in ({}, [], ""):
                why = "Not needed here" if key in needless else "Not carried over"
                self._left_out[why][prefix + key] += [of] if of else []

    def finish(self) -> str:
        """The config's text. An entry that it could not load with is left out, with a note."""
        while problem := _first_problem(self.config):
            self._drop(*problem)
        text = _as_text(self.config)
        if not self.config["cluster"]:
            self.note("The result has no backend. Add your engines under `cluster`.")
        for why, keys in sorted(self._left_out.items()):
            self.notes += (f"{why}: {key}" + (f" (of {some(of)})" if of else "") for key, of in keys.items())
        if variables := _variables(text):
            self.note(f"Set these environment variables for the server: {', '.join(variables)}.")
        return text

    def _drop(self, place: list[Any], why: str) -> None:
        """A backend, a key or an alias goes as a whole, since the rest of it could do the wrong thing."""
        name, section = place[0], self.config[place[0]]
        if isinstance(section, list) and not place[1:]:  # one entry repeats another
            place.append(next(at for at in range(len(section)) if _first_problem({name: section[: at + 1]})))
        dropped = section.pop(place[1]) if place[1:] else self.config.pop(name)
        label = f" ({dropped['name']})" if isinstance(dropped, dict) and "name" in dropped else ""
        self.note(f"Left out {show_place(tuple(place[:2]))}{label}: {': '.join([*map(str, place[2:3]), why])}.")


def _as_text(config: Json) -> str:
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


def _first_problem(config: Json) -> tuple[list[Any], str] | None:
    text = _as_text(config)
    # A number can stand for any variable: an address, a port, a key or a count.
    environment = {name: str(zlib.crc32(name.encode()) % 60_000 + 1) for name in _variables(text)}
    try:
        Settings.model_validate(Document("the result", text, environment).data)
    except ValidationError as error:
        first = error.errors()[0]
        return list(first["loc"]), first["msg"].removeprefix("Value error, ")
    return None


def _variables(text: str) -> list[str]:
    return sorted(set(re.findall(r"(?<!\$)\$\{([^{}]*)\}", text)))
