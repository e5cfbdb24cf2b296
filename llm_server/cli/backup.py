"""`llm-server backup` and `llm-server restore`."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import click

from llm_server.accounts.records import audit, location
from llm_server.accounts.records import backup as backups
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
    """Write the keys' hashes, groups, people, bans, the audit trail and all usage to FILE; - means stdout.

    Files, batches and stored responses are not included.
    """
    if file != "-" and os.path.exists(file):
        if not os.path.isfile(file):
            raise click.ClickException(f"{file} is not a plain file. Write - to print the backup.")
        if not force:
            raise click.ClickException(f"{file} exists. Choose another name, or add --force to replace it.")
    with open_records(config, left_behind) as (store, _):
        taken = backups.take(store)
        try:
            with click.open_file("-", "wb") if file == "-" else replacing(Path(file).resolve()) as target:
                lengths = backups.write(taken, target)
        except OSError as error:
            raise click.ClickException(f"Cannot write {file}: {error.strerror}.") from None
    click.echo(f"Backed up. {_summary(lengths)}", err=True)


@click.command()
@click.argument("file", type=click.File("rb"))
@config_option
def restore(file: BinaryIO, config: Path | None) -> None:
    """Merge a backup into the records. It removes nothing and undoes no revocation."""
    with contextlib.ExitStack() as opened:
        try:
            saved, lengths = opened.enter_context(backups.read(file))
        except ApiError as error:
            raise click.ClickException(f"Nothing was restored from this file. {error.message}") from None
        except OSError as error:
            problem = f"It could not be read and checked, which takes room in TMPDIR: {error.strerror}"
            raise click.ClickException(f"Nothing was restored from this file. {problem}.") from None
        store, settings = opened.enter_context(changing_records(config))
        if lengths["keys"]:
            location.note_keys(settings.data_dir)
        backups.restore(store, saved, audit.local_actor())
        click.echo(f"Restored to {place_of(store, settings)}. {_summary(lengths)}")


def _summary(lengths: Mapping[str, int]) -> str:
    parts = {"keys": "Keys", "groups": "Groups", "bans": "Bans", "usage": "Rows of usage"}
    return " ".join(f"{title}: {lengths[name]}." for name, title in parts.items())
