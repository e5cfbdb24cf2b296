"""Finds settings that are valid, but probably not what the admin meant."""

import itertools
import os
import re
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple
from urllib.parse import urlsplit

from llm_server.settings.document import Place
from llm_server.settings.model import Settings

MOST_DOUBTS = 20
# How LiteLLM, a shell and Windows name a variable. A real secret may begin with $, so only capitals count.
_FOREIGN_VARIABLE = re.compile(r"os\.environ/\w+|\$[A-Z_][A-Z0-9_]*|%[A-Z_][A-Z0-9_]*%")
_SHELL_VARIABLE = re.compile(r"\$([A-Z_][A-Z0-9_]*)")
_SHELLS = ("sh", "bash", "dash", "zsh", "ssh")
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


class Doubt(NamedTuple):
    place: Place
    text: str


def doubts_about_settings(settings: Settings, live_models: Collection[str] = ()) -> list[Doubt]:
    """`live_models` are what the backends list, if all of them have been asked."""
    found = [*_unread_secrets(settings), *_unread_in_commands(settings), *_own_address(settings)]
    if not settings.registration_key and (models := known_models(settings, live_models)):
        found += _unknown_names(settings, models)
    return found[:MOST_DOUBTS]


def known_models(settings: Settings, live_models: Collection[str]) -> list[str]:
    """The cluster's models, or none if only the backends could tell."""
    if not live_models and not all(backend.models for backend in settings.cluster):
        return []
    return sorted({*live_models, *(model for backend in settings.cluster for model in backend.models or ())})


def is_known(glob: str, models: Collection[str], aliases: Collection[str] = ()) -> bool:
    """Whether a name, or a glob, stands for any of these models or aliases."""
    names = (*models, *(model.removesuffix(":latest") for model in models), *aliases)
    is_named = any(name in (glob, glob.removesuffix(":latest")) or fnmatchcase(name, glob) for name in names)
    return is_named or any(fnmatchcase(glob, alias) for alias in aliases)


def no_such_model(glob: str, models: list[str]) -> str:
    return f"No backend has a model that matches {glob!r}. They have: {', '.join(map(repr, models[:20]))}."


def _unread_secrets(settings: Settings) -> Iterator[Doubt]:
    secrets: dict[Place, str | None] = {
        **{(name,): key for name, key in settings.service_keys.items()},
        **{("keys", index, "key"): key.key for index, key in enumerate(settings.keys)},
        **{("cluster", index, "api_key"): backend.api_key for index, backend in enumerate(settings.cluster)},
    }
    if settings.sign_on and settings.sign_on.oidc:
        secrets["sign_on", "oidc", "client_secret"] = settings.sign_on.oidc.client_secret
    for place, secret in secrets.items():
        if secret and _FOREIGN_VARIABLE.fullmatch(secret):
            problem = "It looks like a variable's name, but this very text is the secret, and is easy to guess"
            yield Doubt(place, f"{problem}. To read an environment variable, write ${{NAME}}.")


def _unread_in_commands(settings: Settings) -> Iterator[Doubt]:
    for index, backend in enumerate(settings.cluster):
        for setting, command in (("start", backend.start), ("stop", backend.stop)):
            before_any_shell = itertools.takewhile(lambda word: os.path.basename(word) not in _SHELLS, command or ())
            if found := _SHELL_VARIABLE.search(" ".join(before_any_shell)):
                problem = f"It is run with no shell, so {found[0]} stays as it is"
                yield Doubt(("cluster", index, setting), f"{problem}. To read the variable, write ${{{found[1]}}}.")


def _own_address(settings: Settings) -> Iterator[Doubt]:
    listen = urlsplit(f"//{settings.listen}")
    hosts = (listen.hostname, *(_LOOPBACK if listen.hostname in ("0.0.0.0", "::", *_LOOPBACK) else ()))
    for index, backend in enumerate(settings.cluster):
        url = urlsplit(backend.public_url)
        if url.hostname in hosts and url.port == listen.port and not backend.runs_on:
            problem = "This is the proxy's own address, so requests would go round in a circle"
            yield Doubt(("cluster", index, "backend_url"), f"{problem}. Write the engine's, or change `listen`.")


def _unknown_names(settings: Settings, models: list[str]) -> Iterator[Doubt]:
    for name in settings.aliases:
        if name in models:
            fix = "Give the model another name in its backend's `models`, and point the alias at that"
            yield Doubt(("aliases", name), f"A model has the same name, so this alias is never used. {fix}.")
    real_names: list[tuple[Place, str]] = [
        *((("aliases", name), alias.model) for name, alias in settings.aliases.items()),
        *((("fallbacks", name), name) for name in settings.fallbacks),
    ]
    for place, name in real_names:
        if not is_known(name, models):
            is_alias = name in settings.aliases
            yield Doubt(place, f"{name!r} is an alias. Name its model." if is_alias else no_such_model(name, models))
    for place, names in _names_that_may_be_aliases(settings).items():
        for name in names or ():
            if not is_known(name, models, settings.aliases):
                yield Doubt(place, no_such_model(name, models))


def _names_that_may_be_aliases(settings: Settings) -> dict[Place, tuple[str, ...] | None]:
    return {
        ("default_model",): (settings.default_model,) if settings.default_model else None,
        ("anonymous_models",): settings.anonymous_models,
        **{("fallbacks", name): others for name, others in settings.fallbacks.items()},
        **{("groups", index, "models"): group.models for index, group in enumerate(settings.groups)},
        **{("keys", index, "models"): key.models for index, key in enumerate(settings.keys)},
    }
