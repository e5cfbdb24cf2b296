"""`llm-server backup` and `llm-server restore`."""

import os
from collections.abc import Sized
from pathlib import Path
from typing import BinaryIO

import click

from llm_server.accounts.records import backup as backups
from llm_server.accounts.records import location
from llm_server.cli.changes import changing_records
from llm_server.cli.common import config_option
from llm_server.cli.records import open_records, place_of
from llm_server.protocol.errors import ApiError
from llm_server.runtime.files import replacing


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True, readable=False))
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
@click.option("--left-behind", is_flag=True, help="Read the records in data_dir, wherever the config now keeps them.")
@config_option
def backup(file: str, force: bool, left_behind: bool, config: Path | None) -> None:
    """Write the keys' hashes, groups, people, bans and all usage to FILE; - means stdout.

    Files, batches and stored responses are not included.
    """
    if file != "-" and os.path.exists(file):
        if not os.path.isfile(file):
            raise click.ClickException(f"{file} is not a plain file. Write - to print the backup.")
        if not force:
            raise click.ClickException(f"{file} exists. Choose another name, or add --force to replace it.")
    with open_records(config, left_behind) as (store, _):
        taken = backups.take(store)
    if file == "-":
        click.echo(backups.encode(taken), nl=False)
    else:
        try:
            with replacing(Path(file).resolve()) as target:
                target.write(backups.encode(taken))
        except OSError as error:
            raise click.ClickException(f"Cannot write {file}: {error.strerror}.") from None
    click.echo(f"Backed up. {_summary(taken)}", err=True)


@click.command()
@click.argument("file", type=click.File("rb"))
@config_option
def restore(file: BinaryIO, config: Path | None) -> None:
    """Merge a backup into the records. It removes nothing and undoes no revocation."""
    try:
        saved = backups.decode(file.read())
    except ApiError as error:
        raise click.ClickException(f"Nothing was restored from this file. {error.message}") from None
    with changing_records(config) as (store, settings):
        backups.restore(store, saved)
        if saved.keys:
            location.note_keys(settings.data_dir)
        click.echo(f"Restored to {place_of(store, settings)}. {_summary(saved)}")


def _summary(saved: backups.Backup) -> str:
    parts: dict[str, Sized] = {
        "Keys": saved.keys,
        "Groups": saved.groups,
        "Bans": saved.bans,
        "Rows of usage": saved.usage,
    }
    return " ".join(f"{name}: {len(part)}." for name, part in parts.items())
