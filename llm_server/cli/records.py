"""Finds the records and the queue, for the commands that read or change them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import click

from llm_server.accounts.records import location, migration
from llm_server.accounts.records.store import RecordsUnavailable, Store, records_url
from llm_server.accounts.records.validation import UnknownName
from llm_server.cli import private_redis
from llm_server.cli.common import load_or_exit
from llm_server.protocol.errors import ApiError
from llm_server.queue import cluster
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.reader import ReadOnlyClient
from llm_server.scheduler.backends import BackendState
from llm_server.settings.loading import Source
from llm_server.settings.model import Settings
from llm_server.settings.values import without_credentials

REDIS_SECONDS, QUEUE_SECONDS = 10, 5
START_THE_SERVER = "Start it, or pass the --config that the server runs with."


@contextlib.contextmanager
def open_records(
    config: Path | None, left_behind: bool = False, to_change: bool = False
) -> Iterator[tuple[Store, Settings]]:
    """Opens the records, whether or not a server runs. A mistake in the block ends the command with its message."""
    source = Source.find(config)
    settings = load_or_exit(source)
    if left_behind and not location.holds_private_records(settings.data_dir):
        raise click.ClickException(f"There are no records in {settings.data_dir}.")
    is_serve_running = private_redis.socket_url(settings.data_dir, private_redis.RECORDS) is not None
    is_private = left_behind or location.should_use_private(settings, is_serve_running)
    redis = (
        private_redis.records_redis(settings.data_dir) if is_private else contextlib.nullcontext(records_url(settings))
    )
    with reporting_mistakes(), redis as url:
        store = Store(url, REDIS_SECONDS)
        is_unused = is_private and not is_serve_running  # only then is it certain that no earlier release uses them
        if is_unused and (to_change or left_behind):  # converting cannot be undone, so a mere look does not do it
            migration.migrate(store)
        try:
            yield store, settings
        except UnknownName as error:
            raise click.ClickException(f"{error.message} `{source.command(error.lister)}` shows the names.") from None


@contextlib.contextmanager
def reporting_mistakes() -> Iterator[None]:
    try:
        yield
    except RecordsUnavailable as error:
        raise click.ClickException(error.cause) from None
    except ApiError as error:
        raise click.ClickException(error.message) from None


@contextlib.contextmanager
def open_queue(settings: Settings) -> Iterator[ReadOnlyClient]:
    """The running server's queue. Without one, or at a mistake in the block, the command ends with a message."""
    url = _queue_url(settings)
    try:
        with reporting_mistakes():
            yield ReadOnlyClient(url, QUEUE_SECONDS)
    except QueueUnavailable as error:
        problem = f"Cannot read Redis at {without_credentials(url)}: {str(error).rstrip('.')}."
        raise click.ClickException(f"{problem} {START_THE_SERVER}") from None


def live_backends(settings: Settings) -> list[BackendState]:
    """None while no server is running."""
    with contextlib.suppress(click.ClickException), open_queue(settings) as queue:
        return cluster.snapshot(queue).backends
    return []


def _queue_url(settings: Settings) -> str:
    if url := settings.redis_url or private_redis.socket_url(settings.data_dir, private_redis.QUEUE):
        return url
    if not location.has_run_separate_roles(settings.data_dir):  # whatever listens on the default port is not ours
        raise click.ClickException(f"No `llm-server serve` is running on {settings.data_dir}. {START_THE_SERVER}")
    return settings.queue_url


def place_of(store: Store, settings: Settings) -> str:
    """Where the records are, in words for the admin: a Redis or a folder."""
    is_shared = store.where == without_credentials(records_url(settings))
    return store.where if is_shared else str(location.private_folder(settings.data_dir))
