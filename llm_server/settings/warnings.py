"""Finds settings that are valid, but probably not what the admin meant."""

from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple
from urllib.parse import urlsplit

from llm_server.settings.document import Place
from llm_server.settings.model import Allowance, Settings

MOST_WARNINGS = 20
NO_PRICES = "A budget has no effect until the config file has `prices`."
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


class ConfigWarning(NamedTuple):
    place: Place
    text: str


def warnings_about_settings(settings: Settings, live_models: Collection[str] = ()) -> list[ConfigWarning]:
    """`live_models` are what the backends list, if all of them have been asked."""
    found = list(_own_address(settings))
    if not settings.prices:
        found += [ConfigWarning(place, NO_PRICES) for place, terms in _allowances(settings) if _has_budget(terms)][:1]
    if not (settings.registration_key or settings.join_tokens) and (models := known_models(settings, live_models)):
        found += _unknown_names(settings, models)
    return found[:MOST_WARNINGS]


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


def unused_aliases(settings: Settings, models: Collection[str] = ()) -> Iterator[ConfigWarning]:
    """Aliases whose target or defaults would be lost in silence. `models` adds to those that the file names."""
    real = {*models, *(model for backend in settings.cluster for model in backend.models or ())}
    for name, alias in settings.aliases.items():
        if name in real and (alias.model != name or alias.defaults):
            fix = "Give the model another name in its backend's `models`, and point the alias at that"
            yield ConfigWarning(("aliases", name), f"A model has the same name, so this alias is never used. {fix}.")


def groups_from_elsewhere(settings: Settings) -> dict[Place, str]:
    """The groups that the file names and does not define. Each must be a managed one."""
    named: dict[Place, str | None] = {("keys", index, "group"): key.group for index, key in enumerate(settings.keys)}
    if settings.sign_on:
        named |= {("sign_on", "groups", rule): name for rule, name in settings.sign_on.groups.items()}
    defined = {group.name for group in settings.groups}
    return {place: name for place, name in named.items() if name and name not in defined}


def _allowances(settings: Settings) -> Iterator[tuple[Place, Allowance]]:
    for section, entries in (("groups", settings.groups), ("keys", settings.keys)):
        for index, terms in enumerate(entries):
            yield (section, index), terms
            yield (section, index, "each_user"), terms.each_user
    if settings.sign_on:
        yield ("sign_on", "each_user"), settings.sign_on.each_user


def _has_budget(terms: Allowance) -> bool:
    return any(each.budget_per_day or each.budget_per_month for each in (terms, *terms.per_model.values()))


def _own_address(settings: Settings) -> Iterator[ConfigWarning]:
    listen = urlsplit(f"//{settings.listen}")
    hosts = (listen.hostname, *(_LOOPBACK if listen.hostname in ("0.0.0.0", "::", *_LOOPBACK) else ()))
    for index, backend in enumerate(settings.cluster):
        url = urlsplit(backend.public_url)
        if url.hostname in hosts and url.port == listen.port and not backend.runs_on:
            problem = "This is the proxy's own address, so the backend will count as down"
            yield ConfigWarning(
                ("cluster", index, "backend_url"), f"{problem}. Write the engine's, or change `listen`."
            )


def _unknown_names(settings: Settings, models: list[str]) -> Iterator[ConfigWarning]:
    real_names: list[tuple[Place, str]] = [
        *((("aliases", name), alias.model) for name, alias in settings.aliases.items()),
        *((("fallbacks", name), name) for name in settings.fallbacks),
        *((("priorities", name), name) for name in settings.priorities if name not in settings.aliases),
        *((("prices", name), name) for name in settings.prices),
        *(((*place, "per_model", name), name) for place, terms in _allowances(settings) for name in terms.per_model),
    ]
    for place, name in real_names:
        if not is_known(name, models):
            is_alias = name in settings.aliases
            yield ConfigWarning(
                place, f"{name!r} is an alias. Name its model." if is_alias else no_such_model(name, models)
            )
    for place, names in _names_that_may_be_aliases(settings).items():
        for name in names or ():
            if not is_known(name, models, settings.aliases):
                yield ConfigWarning(place, no_such_model(name, models))


def _names_that_may_be_aliases(settings: Settings) -> dict[Place, tuple[str, ...] | None]:
    return {
        ("default_model",): (settings.default_model,) if settings.default_model else None,
        ("anonymous_models",): settings.anonymous_models,
        **{("fallbacks", name): others for name, others in settings.fallbacks.items()},
        **{("groups", index, "models"): group.models for index, group in enumerate(settings.groups)},
        **{("keys", index, "models"): key.models for index, key in enumerate(settings.keys)},
    }
