"""What the commands for keys, usage and backups share: finding the records, and printing them."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from llm_server.cli import private_redis
from llm_server.cli.common import load_or_exit
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.records import durability, location
from llm_server.records.store import RecordsUnavailable, Store, records_url
from llm_server.settings.loading import Source
from llm_server.settings.model import Settings
from llm_server.settings.values import without_credentials

REDIS_SECONDS = 10

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@contextlib.contextmanager
def open_records(config: Path | None, left_behind: bool = False) -> Iterator[tuple[Store, Settings]]:
    """Whether or not a server is running. A mistake inside the block ends the command with its message."""
    settings = load_or_exit(Source.find(config))
    if left_behind and not location.holds_private_records(settings.data_dir):
        raise click.ClickException(f"There are no records in {settings.data_dir}.")
    is_serve_running = private_redis.socket_url(settings.data_dir, private_redis.RECORDS) is not None
    is_private = left_behind or location.are_private(settings, is_serve_running)
    redis = (
        private_redis.records_redis(settings.data_dir) if is_private else contextlib.nullcontext(records_url(settings))
    )
    with reporting_mistakes(), redis as url:
        yield Store(url, REDIS_SECONDS), settings


@contextlib.contextmanager
def reporting_mistakes() -> Iterator[None]:
    try:
        yield
    except RecordsUnavailable as error:
        raise click.ClickException(error.cause) from None
    except ApiError as error:
        raise click.ClickException(error.message) from None


def place_of(store: Store, settings: Settings) -> str:
    is_shared = store.where == without_credentials(records_url(settings))
    return store.where if is_shared else str(location.private_folder(settings.data_dir))


def note_change(store: Store, settings: Settings) -> None:
    """After storing keys: warns if they may not last, and has a first `serve` fetch any that went to redis_url."""
    went_to_redis_url = not settings.records_url and store.where == without_credentials(settings.queue_url)
    if went_to_redis_url and location.last_place(settings.data_dir) is None:
        location.note_place(settings.data_dir, location.UNDECIDED)
    with contextlib.suppress(RecordsUnavailable):
        for risk in durability.risks_to_records(store):
            click.echo(f"Warning: {risk}", err=True)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_listing(what: str, listed: Sequence[Json], fields: Sequence[str], as_json: bool) -> None:
    """Keys, groups or users: these fields, and then their tokens."""
    if as_json:
        print_json({what: listed})
        return
    fields = [*fields, "tokens_today", "tokens_per_day", "tokens_this_month", "tokens_per_month"]
    headings = ["ends in" if name == "hint" else name.removeprefix("tokens_").replace("_", " ") for name in fields]
    print_table(headings, [[entry[name] for name in fields] for entry in listed])


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Columns of numbers are set flush right."""
    cells = [[heading.upper() for heading in headings], *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    are_numbers = [any(isinstance(row[index], int | float) for row in rows) for index in range(len(headings))]
    for line in cells:
        columns = zip(line, widths, are_numbers, strict=True)
        click.echo("  ".join(text.rjust(n) if right else text.ljust(n) for text, n, right in columns).rstrip())


def _cell(value: object) -> str:
    text = "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
    return text if text.isprintable() else repr(text)[1:-1]  # a backend names its own models
