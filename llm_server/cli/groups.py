"""`llm-server groups` and `llm-server users`."""

from pathlib import Path
from typing import Any

import click

from llm_server.accounts.records.groups import Groups
from llm_server.accounts.records.listings import Listings
from llm_server.cli.changes import changing_records, warn_about
from llm_server.cli.common import config_option
from llm_server.cli.output import json_option, print_listing
from llm_server.cli.records import open_records
from llm_server.cli.terms import changes_in, term_options
from llm_server.protocol.jsonio import Json
from llm_server.settings.loading import Source

share_cache_option = click.option(
    "--share-cache/--no-share-cache",
    default=None,
    help="Its members share one prefix cache, so each can test a guess at another's prompt.",
)


@click.group()
def groups() -> None:
    """Make, list, change and remove groups. A group's keys share its quotas and its weight, and inherit the rest."""


@groups.command()
@click.argument("name")
@term_options
@share_cache_option
@json_option
@config_option
def add(name: str, as_json: bool, config: Path | None, **flags: Any) -> None:
    """Make a group. Put keys in it with `keys add --group NAME`."""
    with changing_records(config) as (store, settings):
        made = Groups(store, settings).add(name, changes_in(flags))
        _show([made], as_json)
        warn_about([made], settings)


@groups.command("list")
@json_option
@config_option
def list_groups(as_json: bool, config: Path | None) -> None:
    """List the groups, the config file's too. --json shows all their terms."""
    with open_records(config) as (store, settings):
        listed = Listings(store, settings).describe_groups()
    if listed or as_json:
        _show(listed, as_json)
    else:
        click.echo(f"There are no groups. Make one with `{Source.find(config).command('groups add NAME')}`.")


@groups.command()
@click.argument("name")
@term_options
@share_cache_option
@json_option
@config_option
def update(name: str, as_json: bool, config: Path | None, **flags: Any) -> None:
    """Change a group's terms, and with them what its keys inherit."""
    with changing_records(config) as (store, settings):
        if not (changes := changes_in(flags)):
            raise click.UsageError("Give at least one term to change, such as --priority 5.")
        changed = Groups(store, settings).update(name, changes)
        _show([changed], as_json)
        warn_about([changed], settings)


@groups.command()
@click.argument("name")
@json_option
@config_option
def remove(name: str, as_json: bool, config: Path | None) -> None:
    """Remove a group that has no keys. Its usage stays."""
    with changing_records(config) as (store, settings):
        removed = Groups(store, settings).remove(name)
        if as_json:
            _show([removed], as_json)
        else:
            click.echo(f"Removed the group {name!r}.")


def _show(listed: list[Json], as_json: bool) -> None:
    print_listing("groups", listed, ["name", "status", "source", "keys", "priority", "expires"], as_json)


@click.command()
@json_option
@config_option
def users(as_json: bool, config: Path | None) -> None:
    """List the people behind per-user keys, and those who have signed in."""
    with open_records(config) as (store, settings):
        listed = Listings(store, settings).describe_users()
    if listed or as_json:
        print_listing("users", listed, ["name", "email", "id", "status", "group", "last_seen"], as_json)
    else:
        click.echo("Nobody has used a per-user key, or signed in.")
