"""The flags for a key's or a group's terms."""

import functools
from collections.abc import Callable

import click

from llm_server.accounts.records.cells import TERM_COLUMNS, read_terms, read_value
from llm_server.accounts.records.validation import DEFAULT, MODEL_LIMITS, NONE
from llm_server.protocol.jsonio import Json
from llm_server.settings.model import KeyLimits

Command = Callable[..., None]
EACH_USER_TERMS = tuple(name.removeprefix("each_user.") for name in TERM_COLUMNS if name.startswith("each_user."))


def _or_word(read: Callable[[str], object], expected: str) -> Callable[[str], object]:
    """An option's type that also takes the words `none` and `default`."""

    def convert(text: str) -> object:
        try:
            return text.lower() if text.lower() in (NONE, DEFAULT) else read(text)
        except ValueError:
            raise click.BadParameter(f"write {expected}, `{NONE}` or `{DEFAULT}`") from None

    return convert


def term_options(command: Command) -> Command:
    number = functools.partial(click.option, type=_or_word(int, "a whole number in plain digits"), metavar="N")
    decimal, text = _or_word(float, "a number"), _or_word(str, "a date")
    options = (
        number("--priority", help="Larger goes first. Default: 0."),
        number("--weight", type=decimal, help="Its share of tokens within a priority. Default: 1."),
        click.option("--models", multiple=True, metavar="A,B", help="The models that it may use; globs work."),
        click.option("--expires", type=text, metavar="YYYY-MM-DD", help="The last day, in UTC, on which it works."),
        number("--tokens-per-day", help="Prompt and generated tokens per UTC day. A cached one counts as a tenth."),
        number("--tokens-per-month", help="The same per calendar month."),
        number("--budget-per-day", type=decimal, help="In the currency of `prices`, per UTC day."),
        number("--budget-per-month", type=decimal, help="The same per calendar month."),
        click.option(
            "--per-model",
            multiple=True,
            metavar="GLOB:TERM=N",
            help="A quota, a budget or a rate for some models, such as 'big-*:tokens_per_day=100000'. May be repeated.",
        ),
        number("--simultaneous-requests", help="Running requests; further ones wait."),
        number("--queued-requests", help="Waiting requests; further ones get 429."),
        number("--requests-per-minute", help="Further ones get 429."),
        number("--tokens-per-minute", help="Further requests wait."),
        number("--max-output-tokens", help="Clamps max_tokens."),
        click.option("--system/--no-system", default=None, help="Lift its limits; keep it out of public figures."),
        click.option("--overflow/--no-overflow", default=None, help="Let its requests go to a hosted backend."),
        click.option("--joined/--no-joined", default=None, help="Let them go to joined workers. Default: as overflow."),
        click.option("--per-user/--no-per-user", default=None, help="The users of its front end take fair turns."),
        click.option(
            "--each-user",
            multiple=True,
            metavar="[GLOB:]TERM=N",
            help="A quota, a budget or a limit for each user, such as tokens_per_day=200000. It may be repeated.",
        ),
        number("--max-users", help="Users that a per-user key may name in a month. Default: 2000."),
    )
    for option in reversed(options):
        command = option(command)
    return command


def changes_in(flags: Json) -> Json:
    """The flags that were given, as the admin API takes them."""
    given = {name: value for name, value in flags.items() if value is not None and value != ()}
    if "models" in given:
        models = [name.strip() for listed in given["models"] for name in listed.split(",")]
        if models == [NONE]:
            raise click.BadParameter("write `default` to allow all, or revoke the key", param_hint="--models")
        given["models"] = DEFAULT if models == [DEFAULT] else models
    if "each_user" in given:
        given["each_user"] = _each_user(given["each_user"])
    if "per_model" in given:
        given["per_model"] = _per_model(given["per_model"], "--per-model")
    limits = {name: given.pop(name) for name in KeyLimits.model_fields if name in given}
    changes = {name: None if value in (NONE, DEFAULT) else value for name, value in given.items()}
    if limits:
        changes["limits"] = {name: None if value == NONE else value for name, value in limits.items()}
    return changes


def _each_user(assignments: tuple[str, ...]) -> object:
    if assignments == (DEFAULT,):
        return DEFAULT
    for_models = tuple(assignment for assignment in assignments if ":" in assignment)
    cells = {}
    for assignment in (each for each in assignments if each not in for_models):
        term, _, value = assignment.partition("=")
        if (term := term.replace("-", "_")) not in EACH_USER_TERMS or not value:
            raise click.BadParameter(
                f"write TERM=N, with one of {', '.join(EACH_USER_TERMS)}", param_hint="--each-user"
            )
        cells[f"each_user.{term}"] = value
    each_user = read_terms(cells, delimiter="").get("each_user", {})
    return each_user | ({"per_model": _per_model(for_models, "--each-user")} if for_models else {})


def _per_model(assignments: tuple[str, ...], flag: str) -> object:
    if assignments in ((DEFAULT,), (NONE,)):
        return DEFAULT
    per_model: Json = {}
    for assignment in assignments:
        glob, _, rest = assignment.rpartition(":")  # a model's name may have colons too
        term, _, value = rest.partition("=")
        if (term := term.replace("-", "_")) not in MODEL_LIMITS or not (glob and value):
            raise click.BadParameter(f"write GLOB:TERM=N, with one of {', '.join(MODEL_LIMITS)}", param_hint=flag)
        per_model.setdefault(glob, {})[term] = read_value(term, value, delimiter="")
    return per_model
