"""`llm-server usage`."""

import csv
import io
from pathlib import Path

import click

from llm_server.cli.common import config_option
from llm_server.cli.records import json_option, open_records, print_json, print_table
from llm_server.records import ledger

FORMULA_STARTS = ("=", "+", "-", "@")


@click.command()
@click.option("--since", metavar="YYYY-MM-DD", help=f"The first day. Default: {ledger.DEFAULT_DAYS} days are shown.")
@click.option("--until", metavar="YYYY-MM-DD", help="The last day. Default: today, in UTC.")
@click.option("--key", metavar="NAME", help="Only this key.")
@click.option("--model", metavar="NAME", help="Only this model.")
@click.option("--by", default=",".join(ledger.COLUMNS), show_default=True, help="The columns to keep apart.")
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV that is safe to open in a spreadsheet.")
@config_option
def usage(by: str, as_json: bool, as_csv: bool, config: Path | None, **filters: str | None) -> None:
    """Show requests, tokens and errors by day, key and model."""
    if as_json and as_csv:
        raise click.UsageError("Give either --json or --csv.")
    columns = [name.strip() for name in by.split(",")]
    with open_records(config) as (store, _):
        report = ledger.report(store, **filters, by=columns)
    headings = [*(name for name in ledger.COLUMNS if name in columns), *ledger.COUNTS]
    rows = [[entry[name] for name in headings] for entry in report["usage"]]
    if as_json:
        print_json(report)
    elif as_csv:
        click.echo(_as_csv(headings, rows), nl=False)
    elif rows:
        shown = [["(anonymous)" if value is None else value for value in row] for row in rows]
        print_table([name.replace("_", " ") for name in headings], shown)
    else:
        click.echo(f"There is no such usage from {report['since']} to {report['until']}.")


def _as_csv(headings: list[str], rows: list[list[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(headings)
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows([_defused(value) for value in row] for row in rows)
    return text.getvalue().encode()


def _defused(value: object) -> object:
    """A spreadsheet runs a cell that looks like a formula, and in many locales it starts a cell at each semicolon."""
    if not isinstance(value, str):
        return value
    parts = (value if value.isprintable() else repr(value)[1:-1]).split(";")
    return ";".join(f"'{part}" if part.lstrip(' "').startswith(FORMULA_STARTS) else part for part in parts)
