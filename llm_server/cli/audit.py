"""`llm-server audit`: who changed what, and when."""

import json
from pathlib import Path

import click

from llm_server.accounts.records.audit import DEFAULT_LIMIT, LARGEST_LIMIT, search
from llm_server.cli.common import config_option
from llm_server.cli.output import json_option, print_json, print_table
from llm_server.cli.records import open_records
from llm_server.protocol.jsonio import Json


@click.command()
@click.argument("text", default="")
@click.option("--since", default="", metavar="YYYY-MM-DD", help="The first day, in UTC.")
@click.option("--until", default="", metavar="YYYY-MM-DD", help="The last day.")
@click.option("--limit", type=click.IntRange(1, LARGEST_LIMIT), default=DEFAULT_LIMIT, show_default=True, metavar="N")
@click.option("--before", type=click.IntRange(1), metavar="ID", help="Only entries older than this one.")
@json_option
@config_option
def audit(
    text: str, since: str, until: str, limit: int, before: int | None, as_json: bool, config: Path | None
) -> None:
    """Show who changed what, newest first. TEXT keeps the entries in which it occurs."""
    with open_records(config) as (store, _):
        found = search(store, text, since, until, before, limit)
    if as_json:
        print_json(found)
    elif found["entries"]:
        print_table(["time", "by", "from", "action", "target", "changes"], list(map(_row, found["entries"])))
        if found["next"]:
            click.echo(f"There are older entries. Add --before {found['next']} to see them.", err=True)
    else:
        click.echo("The audit trail has no such entry.")


def _row(entry: Json) -> list[object]:
    def side(change: Json, name: str) -> str:
        return json.dumps(change[name], ensure_ascii=False) if name in change else "-"

    changes = ", ".join(
        f"{field}: {side(change, 'old')} -> {side(change, 'new')}"
        if "old" in change
        else f"{field}: {side(change, 'new')}"
        for field, change in entry["changes"].items()
    )
    who = entry["by_name"] if entry["by"].startswith("user:") else entry["by"]
    return [entry["time"], who, entry["from"] or None, entry["action"], entry["target"], changes]
