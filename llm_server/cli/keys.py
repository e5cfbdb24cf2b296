"""`llm-server keys`: the managed keys."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import click

from llm_server.cli.common import config_option
from llm_server.cli.records import json_option, note_change, open_records, place_of, print_json, print_table
from llm_server.protocol.jsonio import Json
from llm_server.records import location
from llm_server.records.keyring import Keyring
from llm_server.records.validation import DEFAULT
from llm_server.settings.model import KeyLimits

NONE = "none"
Command = Callable[..., None]


def _or_word(read: Callable[[str], object], expected: str) -> Callable[[str], object]:
    """An option's type that also takes the words `none` and `default`."""

    def convert(text: str) -> object:
        try:
            return text.lower() if text.lower() in (NONE, DEFAULT) else read(text)
        except ValueError:
            raise click.BadParameter(f"write {expected}, `{NONE}` or `{DEFAULT}`") from None

    return convert


def term_options(command: Command) -> Command:
    number = functools.partial(click.option, type=_or_word(int, "a whole number"), metavar="N")
    weight, text = _or_word(float, "a number"), _or_word(str, "a date")
    options = (
        number("--priority", help="Larger goes first. Default: 0."),
        number("--weight", type=weight, help="Its share of tokens within a priority. Default: 1."),
        click.option("--models", multiple=True, metavar="A,B", help="The models that it may use; globs work."),
        click.option("--expires", type=text, metavar="YYYY-MM-DD", help="The last day, in UTC, on which it works."),
        number("--tokens-per-day", help="Prompt and generated tokens per UTC day."),
        number("--tokens-per-month", help="The same per calendar month."),
        number("--simultaneous-requests", help="Running requests; further ones wait."),
        number("--queued-requests", help="Waiting requests; further ones get 429."),
        number("--requests-per-minute", help="Further ones get 429."),
        number("--max-output-tokens", help="Clamps max_tokens."),
        click.option("--system/--no-system", default=None, help="Lift its limits; keep it out of public figures."),
        click.option("--per-user/--no-per-user", default=None, help="The users of its front end take fair turns."),
    )
    for option in reversed(options):
        command = option(command)
    return command


def _changes(flags: Json) -> Json:
    """The flags that were given, as the admin API takes them."""
    given = {name: value for name, value in flags.items() if value is not None and value != ()}
    if "models" in given:
        models = [name.strip() for listed in given["models"] for name in listed.split(",")]
        if models == [NONE]:
            raise click.BadParameter("write `default` to allow all, or revoke the key", param_hint="--models")
        given["models"] = DEFAULT if models == [DEFAULT] else models
    limits = {name: given.pop(name) for name in KeyLimits.model_fields if name in given}
    changes = {name: None if value in (NONE, DEFAULT) else value for name, value in given.items()}
    if limits:
        changes["limits"] = {name: None if value == NONE else value for name, value in limits.items()}
    return changes


@click.group()
def keys() -> None:
    """Make, list, change and revoke clients' keys. A running server follows within 2 s."""


@keys.command()
@click.argument("names", nargs=-1)
@click.option("--from", "listing", type=click.File("rb"), help="A file with one name on each line; - reads stdin.")
@term_options
@json_option
@config_option
def add(names: tuple[str, ...], listing: BinaryIO | None, as_json: bool, config: Path | None, **flags: Any) -> None:
    """Make a key for each name, and show it this once.

    A limit that is left out takes the per-IP value, and `none` lifts it.
    """
    wanted = [*names, *(_read_names(listing) if listing else ())]
    if not wanted:
        raise click.UsageError("Give at least one name, or a file of names with --from.")
    with open_records(config) as (store, settings):
        was_open = settings.auth_required is None and not settings.keys and not location.has_had_keys(settings.data_dir)
        made = Keyring(store, settings).add(wanted, _changes(flags))
        note_change(store, settings)
    if as_json:
        print_json({"keys": made})
    elif listing is None and len(made) == 1:
        click.echo(made[0]["key"])
    else:
        click.echo("\n".join(f"{entry['name']}\t{entry['key']}" for entry in made))
    click.echo(f"Copy the key now: only its hash is stored, in {place_of(store, settings)}.", err=True)
    if made[0]["status"] == "expired":
        click.echo(f"Warning: {made[0]['expires']} is in the past, so the key has already expired.", err=True)
    if was_open:
        click.echo(
            "From now on every client needs a key. To allow clients without one, set auth_required: false.", err=True
        )


def _read_names(listing: BinaryIO) -> list[str]:
    data = listing.read()
    try:
        text = data.decode(json.detect_encoding(data))  # it knows BOMs and UTF-16, which Windows programs write
    except UnicodeDecodeError:
        raise click.BadParameter("the file is not UTF-8; save it as that", param_hint="--from") from None
    return [name for line in text.splitlines() if (name := line.strip())]


@keys.command("list")
@json_option
@config_option
def list_keys(as_json: bool, config: Path | None) -> None:
    """List the keys, the config file's too. --json shows all their terms."""
    with open_records(config) as (store, settings):
        listed = Keyring(store, settings).list_keys()
    if listed or as_json:
        _show(listed, as_json)
    else:
        click.echo("There are no keys. Make one with `llm-server keys add NAME`.")


@keys.command()
@click.argument("name")
@term_options
@json_option
@config_option
def update(name: str, as_json: bool, config: Path | None, **flags: Any) -> None:
    """Change a key's terms. The key itself stays the same.

    `none` lifts a limit, a quota or the expiry, and `default` takes any term back to its default.
    """
    if not (changes := _changes(flags)):
        raise click.UsageError("Give at least one term to change, such as --priority 5.")
    with open_records(config) as (store, settings):
        changed = Keyring(store, settings).update(name, changes)
    _show([changed], as_json)


@keys.command()
@click.argument("names", nargs=-1, required=True)
@json_option
@config_option
def revoke(names: tuple[str, ...], as_json: bool, config: Path | None) -> None:
    """Revoke keys for good, and end their open requests. Their names may be used again."""
    with open_records(config) as (store, settings):
        revoked = Keyring(store, settings).revoke(names)
    _show(revoked, as_json)


def _show(listed: list[Json], as_json: bool) -> None:
    if as_json:
        print_json({"keys": listed})
        return
    columns = {
        "name": "name",
        "status": "status",
        "source": "source",
        "ends in": "hint",
        "priority": "priority",
        "expires": "expires",
        "today": "tokens_today",
        "per day": "tokens_per_day",
        "this month": "tokens_this_month",
        "per month": "tokens_per_month",
    }
    print_table(list(columns), [[entry[field] for field in columns.values()] for entry in listed])
