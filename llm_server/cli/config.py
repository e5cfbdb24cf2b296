"""Commands for the config file."""

from pathlib import Path

import click

from llm_server.cli.common import config_option, load_or_exit
from llm_server.settings.loading import Source


@click.command()
@config_option
def check(config: Path | None) -> None:
    """Check the config file. Needs no Redis and no backend."""
    source = Source.find(config)
    if source.path is None:
        raise click.ClickException("There is no config file to check. Name one with --config.")
    settings = load_or_exit(source).current
    click.echo(f"{source.path} is valid. Backends: {len(settings.cluster)}. Keys: {len(settings.keys)}.")
