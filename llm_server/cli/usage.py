"""`llm-server usage`."""

from pathlib import Path

import click

from llm_server.accounts.records import reports
from llm_server.cli.common import config_option
from llm_server.cli.output import json_option, print_table
from llm_server.cli.records import open_records


@click.command()
@click.option("--since", metavar="YYYY-MM-DD", help=f"The first day. Default: {reports.DEFAULT_DAYS} days are shown.")
@click.option("--until", metavar="YYYY-MM-DD", help="The last day. Default: today, in UTC.")
@click.option("--key", metavar="NAME", help="Only this key. Globs work in all five filters.")
@click.option("--model", metavar="NAME", help="Only this model.")
@click.option("--user", metavar="NAME", help="Only the person with this name, email or id.")
@click.option("--group", metavar="NAME", help="Only this group.")
@click.option("--backend", metavar="NAME", help="Only this backend.")
@click.option(
    "--by",
    help=f"The columns to keep apart: any of {', '.join(reports.COLUMNS)}. "
    f"Default: {','.join(reports.DEFAULT_COLUMNS)}.",
)
@click.option("--statement", metavar="YYYY-MM", help="That month by group, with a row of totals.")
@click.option("--sort", type=click.Choice(list(reports.SORTS)), help="The largest first. Default: by the columns.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Only the first N rows.")
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV that is safe to open in a spreadsheet.")
@config_option
def usage(
    since: str | None,
    until: str | None,
    by: str | None,
    statement: str | None,
    sort: str | None,
    limit: int | None,
    as_json: bool,
    as_csv: bool,
    config: Path | None,
    **globs: str | None,
) -> None:
    """Show requests, tokens, engine time and cost by day, key and model, or by other columns."""
    if as_json and as_csv:
        raise click.UsageError("Give either --json or --csv.")
    filters = {name: glob for name, glob in globs.items() if glob is not None}
    with open_records(config) as (store, _):
        columns = None if by is None else by.split(",")
        report = reports.report(store, since, until, columns, filters, sort, limit, statement=statement)
        if as_json or as_csv:
            for piece in report.json_pieces() if as_json else report.csv_pieces():
                click.echo(piece, nl=False)
        elif rows := list(report.rows):
            _print_rows(report.headings, rows)
        else:
            hint = " For a part of a name, write '*PART*'." if filters else ""
            click.echo(f"There is no such usage from {report.since} to {report.until}.{hint}")


def _print_rows(headings: list[str], rows: list[tuple[object, ...]]) -> None:
    blanks = ["(anonymous)" if name == "key" else None for name in headings]
    shown = [
        [
            blank if value is None and row[0] != reports.TOTAL else value
            for value, blank in zip(row, blanks, strict=True)
        ]
        for row in rows
    ]
    print_table([name.replace("_", " ") for name in headings], shown)
