"""Loads the Lua scripts and splices in their includes."""

import functools
import hashlib
import re
from dataclasses import dataclass
from importlib.resources import files

from llm_server.queue import messages, redis_keys

Argument = bytes | str | int | float

_INCLUDE = re.compile(r"^--include (\w+)$", re.MULTILINE)


@dataclass(frozen=True)
class Script:
    source: str
    sha: str


@functools.cache
def script(name: str) -> Script:
    included: set[str] = set()

    def splice(match: re.Match[str]) -> str:
        if match[1] in included:
            return ""
        included.add(match[1])
        return _INCLUDE.sub(splice, _read(f"includes/{match[1]}"))

    flags, _, body = _read(name).partition("\n")
    body = _INCLUDE.sub(splice, body)
    keys, kinds = (set(re.findall(rf"\b{table}[.]([a-z_]+)", body)) for table in "KM")
    source = "\n".join((flags, redis_keys.lua_table(keys), messages.lua_table(kinds), body))
    return Script(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest())


def all_scripts() -> list[Script]:
    names = (entry.name for entry in files(__package__).joinpath("lua").iterdir())
    return [script(name.removesuffix(".lua")) for name in names if name.endswith(".lua")]


def _read(name: str) -> str:
    return files(__package__).joinpath(f"lua/{name}.lua").read_text("utf-8")
