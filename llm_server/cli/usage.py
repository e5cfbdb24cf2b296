"""`llm-server usage`."""

from pathlib import Path

import click

from llm_server.accounts.records import reports
from llm_server.cli.common import config_option
from llm_server.cli.output import json_option, print_json, print_table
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
    default=",".join(reports.DEFAULT_COLUMNS),
    show_default=True,
    help=f"The columns to keep apart: any of {', '.join(reports.COLUMNS)}.",
)
@click.option("--sort", type=click.Choice(reports.SORTS), help="The largest first. Default: by the columns.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Only the first N rows.")
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV that is safe to open in a spreadsheet.")
@config_option
def usage(
    since: str | None,
    until: str | None,
    by: str,
    sort: str | None,
    limit: int | None,
    as_json: bool,
    as_csv: bool,
    config: Path | None,
    **globs: str | None,
) -> None:
    """Show requests, tokens and errors by day, key and model, or by other columns."""
    if as_json and as_csv:
        raise click.UsageError("Give either --json or --csv.")
    filters = {name: glob for name, glob in globs.items() if glob is not None}
    with open_records(config) as (store, _):
        report = reports.report(store, since, until, by.split(","), filters, sort, limit)
    if as_json:
        print_json(report.as_json())
    elif as_csv:
        click.echo(report.as_csv(), nl=False)
    elif report.rows:
        blanks = ["(anonymous)" if name == "key" else None for name in report.headings]
        shown = [
            [blank if value is None else value for value, blank in zip(row, blanks, strict=True)] for row in report.rows
        ]
        print_table([name.replace("_", " ") for name in report.headings], shown)
    else:
        click.echo(f"There is no such usage from {report.since} to {report.until}.")
