"""Finds the config file and turns it into Settings."""

import contextlib
import difflib
import json
import logging
import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from llm_server.settings import other_proxies
from llm_server.settings.document import ConfigError, Document, Place, text_of
from llm_server.settings.model import Alias, Backend, Section, Settings
from llm_server.settings.warnings import unused_aliases

log = logging.getLogger(__name__)

CONFIG_VARIABLE = "LLM_SERVER_CONFIG"
_OVERRIDES_VARIABLE = "_LLM_SERVER_OVERRIDES"
DEFAULT_PATH = Path("config/config.yml")
_LOOKALIKES = ("config/config.yaml", "config/config.yml.txt", "config.yml", "config.yaml")
_OUR_SETTING = re.compile(r"^(keys|sign_on|auth_required|records_url):|\bbackend_url:", re.MULTILINE)


@dataclass(frozen=True)
class Source:
    """A config file, and what `serve` adds to it: its flags and its private Redis."""

    path: Path | None = None
    overrides: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def find(cls, flag: Path | None = None) -> "Source":
        named = flag or os.environ.get(CONFIG_VARIABLE) or (DEFAULT_PATH if DEFAULT_PATH.exists() else None)
        # absolute(), not resolve(): a symlink may get a new target.
        return cls(Path(named).absolute() if named else None, json.loads(os.environ.get(_OVERRIDES_VARIABLE, "{}")))

    def environment(self) -> dict[str, str]:
        """The variables that make a child process find this same source."""
        return {CONFIG_VARIABLE: str(self.path or ""), _OVERRIDES_VARIABLE: json.dumps(self.overrides)}

    def overridden(self, **overrides: Any) -> "Source":
        return Source(self.path, self.overrides | overrides)

    def command(self, words: str) -> str:
        """A command line to advise, which acts on this same file from any folder."""
        return f"llm-server {words}" + (f" --config {shlex.quote(str(self.path))}" if self.path else "")

    def read(self) -> bytes:
        try:
            return self.path.read_bytes() if self.path else b""
        except OSError as error:
            advice = f"`{self.command('init')}` writes a starter file"
            raise ConfigError(f"{self.path}: {error.strerror}. {advice}.") from None

    def load(self) -> Settings:
        raw = self.read()
        if self.path is None and (advice := advice_on_lookalike()):
            if any(map(_is_ours, _LOOKALIKES)):  # without its keys, the proxy would be open
                raise ConfigError(f"{DEFAULT_PATH} does not exist. {advice}")
            log.warning("No config file is in use. %s", advice)
        return self.parse(raw)

    @property
    def folder(self) -> Path:
        """Where the file's relative paths start, and where its commands run."""
        return self.path.parent if self.path else Path.cwd()

    def document(self, raw: bytes) -> Document:
        return Document(self._name, text_of(raw), os.environ)

    def parse(self, raw: bytes) -> Settings:
        try:
            document = self.document(raw)
            if self.path and document.data is None:  # perhaps by a full disk
                raise ConfigError(f"{self.path} is empty. Restore it, or write {{}} in it if you mean every default.")
            settings = _validate(document)
        except ConfigError as error:
            text = text_of(raw)
            if (advice := other_proxies.advice_for(self._name, text)) is None:
                raise
            is_partly_ours = re.search(r"^cluster:", text, re.MULTILINE)
            raise ConfigError(f"{error}\n{advice}" if is_partly_ours else advice) from None
        changes = dict(self.overrides)
        cluster = {backend.id: backend for backend in settings.cluster}
        for entry in changes.pop("cluster", ()):
            backend = Backend.model_validate(entry)
            cluster.setdefault(backend.id, backend)
        data_dir = Path(os.path.normpath(self.folder / os.path.expanduser(settings.data_dir)))
        return settings.model_copy(update={**changes, "cluster": tuple(cluster.values()), "data_dir": data_dir})

    @property
    def _name(self) -> str:
        return str(self.path or "config")


def advice_on_lookalike() -> str | None:
    """What to do about a file that is named almost like the default one. It may be another program's."""
    found = max(filter(os.path.isfile, _LOOKALIKES), key=_is_ours, default=None)
    return found and f"If {found} is meant, rename it to {DEFAULT_PATH}, or pass --config {found}."


def _is_ours(name: str) -> bool:
    """Whether a file reads like our config, and not like another program's."""
    with contextlib.suppress(OSError):
        return bool(_OUR_SETTING.search(text_of(Path(name).read_bytes())))
    return False


def _validate(document: Document) -> Settings:
    try:
        settings = Settings.model_validate({} if document.data is None else document.data)
    except ValidationError as error:
        problems = [document.problem(item["loc"], _explain(item)) for item in error.errors()[:10]]
        raise ConfigError("\n".join(problems)) from None
    if unused := next(unused_aliases(settings), None):
        raise ConfigError(document.problem(*unused))
    return settings


def _explain(error: ErrorDetails) -> str:
    kind = error["type"]
    if kind == "extra_forbidden":
        return _suggest(error["loc"])
    plain = {
        "missing": "this key is required; add it",
        "model_type": "expected `key: value` lines here; check for a missing colon, space or indent",
        "dict_type": "expected `name: value` lines here",
        "tuple_type": "expected a list; start each entry with `- `",
        "int_parsing": "write a whole number, such as 8",
        "float_parsing": "write a number, such as 30 or 0.5, with no unit",
        "bool_parsing": "write true or false",
        "string_pattern_mismatch": "write 64 hex digits, as `sha256sum` prints them",
    }
    if error["input"] is None:
        return "has no value; give it one, or remove the line"
    if kind == "greater_than" and error["loc"][-1:] == ("idle_stop",):  # llama-swap's `ttl: 0` means never
        return "must be greater than 0; write null to keep the engine running"
    return plain.get(kind) or error["msg"].removeprefix("Value error, ").replace("Input should be", "must be")


def _suggest(place: Place) -> str:
    known = [*_keys_under(Settings, ()), *_keys_under(Alias, ("aliases",))]
    typed = str(place[-1]).lower().replace("-", "_")
    parent = tuple(part for part in place[:-1] if isinstance(part, str))
    parent = parent[:1] if parent[:1] == ("aliases",) else parent  # an alias's name is the admin's own
    siblings = [path[-1] for path in known if path[:-1] == parent]
    if typed not in siblings and (homes := [path for path in known if path[-1] == typed]):
        return f"unknown key here; it belongs {'under ' + homes[0][-2] if len(homes[0]) > 1 else 'at the top level'}"
    if close := difflib.get_close_matches(typed, siblings, 1, 0.5 if len(typed) > 3 else 0.3):
        return f"unknown key; did you mean {close[0]}?"
    return f"unknown key; the keys here are {', '.join(siblings)}"


def _keys_under(section: type[Section], parent: tuple[str, ...]) -> list[tuple[str, ...]]:
    paths = []
    for key, info in section.model_fields.items():
        paths.append((*parent, key))
        for inner in (info.annotation, *get_args(info.annotation)):
            if isinstance(inner, type) and issubclass(inner, Section):
                paths += _keys_under(inner, (*parent, key))
    return paths
