"""`llm-server keys`: the managed keys."""

from pathlib import Path
from typing import Any, BinaryIO

import click

from llm_server.accounts.records import reports
from llm_server.accounts.records.audit import local_actor
from llm_server.accounts.records.class_list import ClassList, read_saved_list
from llm_server.accounts.records.grants import Grants
from llm_server.accounts.records.groups import no_such_group
from llm_server.accounts.records.keyring import LONGEST_GRACE_SECONDS, Keyring, is_glob
from llm_server.accounts.records.keys_and_bans import read_keys_and_bans
from llm_server.accounts.records.listings import Listings
from llm_server.cli.changes import changing_records, warn_about
from llm_server.cli.common import config_option
from llm_server.cli.output import json_option, print_json, print_listing, warn
from llm_server.cli.records import open_records, place_of, reporting_mistakes
from llm_server.cli.terms import changes_in, term_options
from llm_server.protocol.jsonio import Json
from llm_server.settings.loading import Source
from llm_server.settings.model import MEGABYTE

LARGEST_LIST = 32 * MEGABYTE

group_option = click.option("--group", metavar="NAME", help="The group that it belongs to.")
in_group_option = click.option("--in-group", metavar="NAME", help="Only keys of this group; all, if none is named.")


@click.group()
def keys() -> None:
    """Make, list, change, rotate and revoke clients' keys. A running server follows within 2 s."""


@keys.command()
@click.argument("names", nargs=-1)
@click.option("--from", "file", type=click.File("rb"), help="A list of names, or a CSV table of people; - is stdin.")
@click.option("--name-column", metavar="HEADING", help="The table's column that names the keys.")
@group_option
@term_options
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print names and keys as CSV, for a mail merge.")
@config_option
def add(
    names: tuple[str, ...],
    file: BinaryIO | None,
    name_column: str | None,
    as_json: bool,
    as_csv: bool,
    config: Path | None,
    **flags: Any,
) -> None:
    """Make a key for each name, and show it this once.

    A limit that is left out takes the per-IP value, and `none` lifts it. A table's cells override the flags.
    """
    if as_json and as_csv:
        raise click.UsageError("Give either --json or --csv.")
    with reporting_mistakes():
        listed, changes = _read_list(file, name_column) if file else ClassList([], []), changes_in(flags)
    if not names and not listed.keys:
        raise click.UsageError("Give at least one name, or a file of names with --from.")
    with changing_records(config) as (store, settings):
        made = Keyring(store, settings, local_actor()).add([*((name, {}) for name in names), *listed.keys], changes)
        if as_json:
            print_json({"keys": made})
        elif as_csv:
            rows = [(entry["name"], entry["key"]) for entry in made]
            click.echo(b"".join(reports.csv_pieces(["name", "key"], rows)), nl=False)
        elif file is None and len(made) == 1:
            click.echo(made[0]["key"])
        else:
            click.echo("\n".join(f"{entry['name']}\t{entry['key'] or '(as before)'}" for entry in made))
        if any(entry["key"] for entry in made):
            advice = "the key now: only its hash is" if len(made) == 1 else "the keys now: only their hashes are"
            click.echo(f"Copy {advice} stored, in {place_of(store, settings)}.", err=True)
        warn(listed.warnings)
        warn_about(made, settings)


def _read_list(file: BinaryIO, name_column: str | None) -> ClassList:
    if len(data := file.read(LARGEST_LIST + 1)) > LARGEST_LIST:
        raise click.BadParameter(f"the file is over {LARGEST_LIST // MEGABYTE} MB", param_hint="--from")
    return read_saved_list(data, name_column)


@keys.command("list")
@click.option("--in-group", "--group", metavar="NAME", help="Only the keys of this group.")
@json_option
@config_option
def list_keys(in_group: str | None, as_json: bool, config: Path | None) -> None:
    """List the keys, the config file's too. --json shows all their terms."""
    with open_records(config) as (store, settings):
        listed = Listings(store, settings).describe_keys([in_group] if in_group else None)
        if in_group and not listed and Grants(settings, read_keys_and_bans(store)).group(in_group) is None:
            raise no_such_group(in_group)
    if listed or as_json:
        _show(listed, as_json)
    else:
        adding = Source.find(config).command("keys add NAME")
        click.echo(f"There are no {'such ' if in_group else ''}keys. Make one with `{adding}`.")


@keys.command()
@click.argument("names", nargs=-1)
@in_group_option
@group_option
@term_options
@json_option
@config_option
def update(names: tuple[str, ...], in_group: str | None, as_json: bool, config: Path | None, **flags: Any) -> None:
    """Change the terms of keys, given by name or by a glob. The keys themselves stay the same.

    `none` lifts a limit, a quota or the expiry, and `default` takes any term back to its default. In a group, both
    give a quota or the expiry back to the group.
    """
    _require_keys(names, in_group)
    with changing_records(config) as (store, settings):
        if not (changes := changes_in(flags)):
            raise click.UsageError("Give at least one term to change, such as --priority 5.")
        changed = Keyring(store, settings, local_actor()).update(names, changes, in_group)
        _show(changed, as_json)
        warn_about(changed, settings)


@keys.command()
@click.argument("names", nargs=-1)
@click.option("--in-group", "--group", metavar="NAME", help="Only keys of this group; all, if none is named.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask before a glob revokes several keys.")
@json_option
@config_option
def revoke(names: tuple[str, ...], in_group: str | None, yes: bool, as_json: bool, config: Path | None) -> None:
    """Revoke keys for good, by name or by a glob, and end their open requests. Their names may be used again."""
    _require_keys(names, in_group)
    with changing_records(config) as (store, settings):
        keyring = Keyring(store, settings, local_actor())
        if not yes and any(map(is_glob, names)):
            found = [entry["name"] for entry in keyring.find(names, in_group)]
            if len(found) > 1 and not set(found) <= set(names):
                _confirm_revoking(found)
            names = tuple(found)  # so that a key which is made meanwhile is spared
        _show(keyring.revoke(names, in_group), as_json)


def _confirm_revoking(names: list[str]) -> None:
    click.echo("\n".join(names), err=True)
    try:
        click.confirm(f"Revoke these {len(names):,} keys for good?", abort=True, err=True)
    except click.Abort:
        raise click.ClickException("No key was revoked. To revoke them with no question, add --yes.") from None


@keys.command()
@click.argument("name")
@click.option(
    "--grace",
    type=click.FloatRange(0, LONGEST_GRACE_SECONDS),
    default=0,
    metavar="SECONDS",
    help="How long the old secret goes on working. Default: 0.",
)
@click.option("--adopt", is_flag=True, help="Make a managed key of one that is in the config file.")
@click.option("--reclaim", is_flag=True, help="Open what the key had stored before a group's admin rotated it.")
@json_option
@config_option
def rotate(name: str, grace: float, adopt: bool, reclaim: bool, as_json: bool, config: Path | None) -> None:
    """Give a key a new secret, and show it this once. The key keeps its terms, its usage and what it has stored."""
    with changing_records(config) as (store, settings):
        rotated = Keyring(store, settings, local_actor()).rotate(name, grace, adopt, reclaim)
        if as_json:
            print_json(rotated)
        else:
            click.echo(rotated["key"])
        old = f"works until {rotated['grace_ends']}" if grace else "no longer works"
        click.echo(f"Copy the key now: only its hash is stored. The old one {old}.", err=True)
        if name in settings.keys_by_name:
            warn([f"The key {name!r} is now a managed one. Delete its entry from the config file."])


def _require_keys(names: tuple[str, ...], group: str | None) -> None:
    if not names and group is None:
        raise click.UsageError("Say which keys: give names, a glob such as 'cs101-*', or --in-group NAME.")


def _show(listed: list[Json], as_json: bool) -> None:
    group = ["group"] if any(entry["group"] for entry in listed) else []
    print_listing("keys", listed, ["name", "status", "source", "hint", *group, "priority", "expires"], as_json)
