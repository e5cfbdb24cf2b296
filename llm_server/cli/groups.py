"""`llm-server groups` and `llm-server users`."""

from pathlib import Path
from typing import Any

import click

from llm_server.accounts.records.audit import local_actor
from llm_server.accounts.records.groups import Groups
from llm_server.accounts.records.links import Links
from llm_server.accounts.records.listings import Listings
from llm_server.accounts.records.validation import DEFAULT, NONE
from llm_server.cli.changes import changing_records, warn_about
from llm_server.cli.common import config_option
from llm_server.cli.output import json_option, print_json, print_listing
from llm_server.cli.records import open_records
from llm_server.cli.terms import Command, changes_in, term_options
from llm_server.protocol.jsonio import Json
from llm_server.settings.loading import Source

share_cache_option = click.option(
    "--share-cache/--no-share-cache",
    default=None,
    help="Its members share one prefix cache, so each can test a guess at another's prompt.",
)

admins_option = click.option(
    "--admins",
    metavar="A,B",
    type=lambda text: text if text in (NONE, DEFAULT) else [rule.strip() for rule in text.split(",")],
    help="Who may manage its keys and see its usage: sign-on rules such as email:ADDRESS, or key:NAME.",
)


def group_options(command: Command) -> Command:
    return term_options(share_cache_option(admins_option(command)))


@click.group()
def groups() -> None:
    """Make, list, change and remove groups. A group's keys share its quotas and its weight, and inherit the rest."""


@groups.command()
@click.argument("name")
@group_options
@json_option
@config_option
def add(name: str, as_json: bool, config: Path | None, **flags: Any) -> None:
    """Make a group. Put keys in it with `keys add --group NAME`."""
    with changing_records(config) as (store, settings):
        made = Groups(store, settings, local_actor()).add(name, changes_in(flags))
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
@group_options
@json_option
@config_option
def update(name: str, as_json: bool, config: Path | None, **flags: Any) -> None:
    """Change a group's terms, and with them what its keys inherit."""
    with changing_records(config) as (store, settings):
        if not (changes := changes_in(flags)):
            raise click.UsageError("Give at least one term to change, such as --priority 5.")
        changed = Groups(store, settings, local_actor()).update(name, changes)
        _show([changed], as_json)
        warn_about([changed], settings)


@groups.command()
@click.argument("name")
@json_option
@config_option
def remove(name: str, as_json: bool, config: Path | None) -> None:
    """Remove a group that has no keys. Its usage stays."""
    with changing_records(config) as (store, settings):
        removed = Groups(store, settings, local_actor()).remove(name)
        if as_json:
            _show([removed], as_json)
        else:
            click.echo(f"Removed the group {name!r}.")


def _show(listed: list[Json], as_json: bool) -> None:
    print_listing("groups", listed, ["name", "status", "source", "keys", "priority", "expires"], as_json)


@click.group(invoke_without_command=True)
@json_option
@config_option
@click.pass_context
def users(context: click.Context, as_json: bool, config: Path | None) -> None:
    """List the people behind per-user keys, and those who have signed in."""
    if context.invoked_subcommand:
        if config or as_json:
            raise click.UsageError(f"Put --config and --json after `{context.invoked_subcommand}`.")
        return
    with open_records(config) as (store, settings):
        listed = Listings(store, settings).describe_users()
    if listed or as_json:
        _show_users(listed, as_json)
    else:
        click.echo("Nobody has used a per-user key, or signed in.")


@users.command()
@click.argument("clients", nargs=-1)
@click.option("--by-email", is_flag=True, help="Link all who have the same address, person by person.")
@json_option
@config_option
def link(clients: tuple[str, ...], by_email: bool, as_json: bool, config: Path | None) -> None:
    """Make several clients one person, with one group, quota and ban. What each has stored stays its own.

    A client is key:NAME, an id from `llm-server users`, or an email, which stands for all who have it.
    """
    if by_email == bool(clients):
        raise click.UsageError("Name the clients, or else give --by-email.")
    with changing_records(config) as (store, settings):
        links = Links(store, settings, local_actor())
        _show_users(links.link_by_email() if by_email else [links.link(clients)], as_json)


@users.command()
@click.argument("client")
@json_option
@config_option
def unlink(client: str, as_json: bool, config: Path | None) -> None:
    """Make a linked client a person of its own again."""
    with changing_records(config) as (store, settings):
        parted = Links(store, settings, local_actor()).unlink(client)
        if as_json:
            print_json(parted)
        else:
            click.echo(f"{client} is no longer linked.")


def _show_users(listed: list[Json], as_json: bool) -> None:
    linked = ["linked"] if any(entry["linked"] for entry in listed) else []
    if not as_json:
        listed = [entry | {"linked": " ".join(entry["linked"]) or None} for entry in listed]
    print_listing("users", listed, ["name", "email", "id", "status", "group", "last_seen", *linked], as_json)
