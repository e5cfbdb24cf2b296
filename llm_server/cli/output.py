"""How commands print: tables, JSON and warnings."""

import json
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from numbers import Number

import click

from llm_server.protocol.jsonio import Json
from llm_server.runtime.logs import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        click.echo(f"Warning: {warning}", err=True)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_listing(what: str, listed: Sequence[Json], fields: Sequence[str], as_json: bool) -> None:
    """Prints keys, groups or users: these fields, and then their tokens and any costs."""
    if as_json:
        print_json({what: listed})
        return
    fields = [*fields, "tokens_today", "tokens_per_day", "tokens_this_month", "tokens_per_month"]
    costs = ("cost_today", "budget_per_day", "cost_this_month", "budget_per_month")
    fields += [name for name in costs if any(entry[name] for entry in listed)]
    headings = ["ends in" if name == "hint" else name.removeprefix("tokens_").replace("_", " ") for name in fields]
    print_table(headings, [[entry[name] for name in fields] for entry in listed])


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    click.echo("\n".join(table_lines(headings, rows)))


def table_lines(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    """Lines up the columns. Those that hold numbers are set flush right."""
    cells = [[heading.upper() for heading in headings], *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    are_numbers = [any(isinstance(row[index], Number) for row in rows) for index in range(len(headings))]
    for line in cells:
        yield "  ".join(map(_padded, line, widths, are_numbers)).rstrip()


def _padded(text: str, width: int, is_flush_right: bool) -> str:
    padding = " " * (width - _width(text))
    return padding + text if is_flush_right else text + padding


def _width(text: str) -> int:
    """In a terminal's columns, of which a Chinese character takes two and an accent none."""
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.6f}".rstrip("0").rstrip(".")
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else printable(str(value))
