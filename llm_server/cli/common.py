"""What several commands share."""

import contextlib
import resource
from collections.abc import Iterator
from pathlib import Path

import click

from llm_server.settings import values
from llm_server.settings.document import ConfigError
from llm_server.settings.live import LiveSettings
from llm_server.settings.loading import Source
from llm_server.settings.model import Settings

# `serve` gives each of its daemons the same instance id, so a new one need not wait out a dead one's lease.
INSTANCE_VARIABLE = "_LLM_SERVER_INSTANCE"

config_option = click.option(
    "--config",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The YAML file. Default: $LLM_SERVER_CONFIG, else config/config.yml if it exists.",
)


def _read_listen(context: click.Context, option: click.Parameter, text: str | None) -> dict[str, str]:
    try:
        return {} if text is None else {"listen": values.listen_address(text)}
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


listen_option = click.option(
    "--listen", "overrides", metavar="HOST:PORT", callback=_read_listen, help="Instead of the config's `listen`."
)


def load_or_exit(source: Source) -> Settings:
    """The file as it is now, for a command."""
    with _reporting_mistakes():
        return source.load()


def follow_or_exit(source: Source) -> LiveSettings:
    """The settings of a server, which keeps the last good ones."""
    with _reporting_mistakes():
        return LiveSettings(source)


@contextlib.contextmanager
def _reporting_mistakes() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise click.ClickException(str(error)) from None


def raise_open_file_limit() -> int:
    """Allows as many open files as it can, since each waiting request is one. Returns the limit now in force."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (2**20, hard, 2**16, 10240):  # macOS reports no hard limit, and then refuses large values
        if wanted > soft:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return wanted
    return soft
