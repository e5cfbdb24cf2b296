"""How commands print: tables, JSON and warnings."""

import json
from collections.abc import Iterable, Iterator, Sequence

import click

from llm_server.protocol.jsonio import Json

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        click.echo(f"Warning: {warning}", err=True)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_listing(what: str, listed: Sequence[Json], fields: Sequence[str], as_json: bool) -> None:
    """Prints keys, groups or users: these fields, and then their tokens."""
    if as_json:
        print_json({what: listed})
        return
    fields = [*fields, "tokens_today", "tokens_per_day", "tokens_this_month", "tokens_per_month"]
    headings = ["ends in" if name == "hint" else name.removeprefix("tokens_").replace("_", " ") for name in fields]
    print_table(headings, [[entry[name] for name in fields] for entry in listed])


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    click.echo("\n".join(table_lines(headings, rows)))


def table_lines(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    """Lines up the columns. Those that hold numbers are set flush right."""
    cells = [[heading.upper() for heading in headings], *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    are_numbers = [any(isinstance(row[index], int | float) for row in rows) for index in range(len(headings))]
    for line in cells:
        columns = zip(line, widths, are_numbers, strict=True)
        yield "  ".join(text.rjust(n) if right else text.ljust(n) for text, n, right in columns).rstrip()


def printable(text: str) -> str:
    """Escapes whatever could steer the terminal. Model names and errors come from backends."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else printable(str(value))
