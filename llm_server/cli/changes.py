"""Changes to the records by a command: whether a running server can see them, whether it has, and what is doubtful."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import click

from llm_server.accounts.records import durability, location, redis_keys
from llm_server.accounts.records.store import Meta, RecordsUnavailable, Store
from llm_server.accounts.records.warnings import warnings_about
from llm_server.cli.output import warn
from llm_server.cli.records import live_backends, open_queue, open_records, place_of
from llm_server.protocol.jsonio import Json
from llm_server.queue import cluster
from llm_server.queue.redis_keys import EARLIER_LEASES
from llm_server.settings.model import Settings
from llm_server.settings.values import without_credentials

SECONDS_TO_FOLLOW = 4
NOW_CLOSED = "From now on every client needs a key. To allow clients without one, set auth_required: false."


@contextlib.contextmanager
def changing_records(config: Path | None) -> Iterator[tuple[Store, Settings]]:
    """Opens the records for a change, unless a running server could not see it. Afterwards, says if none has."""
    with open_records(config, to_change=True) as (store, settings):
        has_fronts, has_earlier_fronts = _running_fronts(settings)
        if has_earlier_fronts or (has_fronts and not _comes_true(store, lambda meta: meta.followed is not None)):
            raise click.ClickException(
                f"Nothing was changed: a running server would not follow the records in {place_of(store, settings)}. "
                "If it is of an earlier release, stop it first. Otherwise, give this command the server's --config."
            )
        was_open = settings.auth_required is None and not _has_keys(settings)
        yield store, settings
        _note_place(store, settings)
        with contextlib.suppress(RecordsUnavailable):  # INFO may be denied
            warn(durability.risks_to_records(store))
        if not _is_in_force(store, has_fronts):
            problem = f"No running server has taken up this change to the records in {place_of(store, settings)}"
            warn([f"{problem}. One that starts on them will. If yours is running, give this command its --config."])
        elif was_open and _has_keys(settings):
            click.echo(NOW_CLOSED, err=True)


def warn_about(changed: Sequence[Json], settings: Settings) -> None:
    """Warns of doubtful terms among these keys or groups."""
    models = [model for backend in live_backends(settings) for model in backend.contexts]
    warn(warnings_about(changed, settings, models))


def _has_keys(settings: Settings) -> bool:
    return bool(settings.keys or settings.sign_on or location.has_had_keys(settings.data_dir))


def _running_fronts(settings: Settings) -> tuple[bool, bool]:
    """Whether any front holds a lease in this release's layout of the queue, and in an earlier one."""
    with contextlib.suppress(click.ClickException), open_queue(settings) as queue:
        now_ms = queue.command("TIME")[0] * 1000
        earlier = (name for leases in EARLIER_LEASES for name in queue.command("ZRANGEBYSCORE", leases, now_ms, "+inf"))
        return bool(cluster.cluster_counts(queue).fronts), any(not name.startswith(b"daemon") for name in earlier)
    return False, False


def _is_in_force(store: Store, has_fronts: bool) -> bool:
    """Waits for a front to say so, if any may be running. One whose queue this command cannot see still listens."""
    with contextlib.suppress(RecordsUnavailable):  # this user may not be allowed to ask
        if has_fronts or any(count for _, count in store.call("PUBSUB NUMSUB", redis_keys.CHANGES)):
            revision = store.read_meta().revision
            return _comes_true(store, lambda meta: meta.followed is not None and meta.followed >= revision)
    return False


def _comes_true(store: Store, condition: Callable[[Meta], bool]) -> bool:
    deadline = time.monotonic() + SECONDS_TO_FOLLOW
    while not (is_true := condition(store.read_meta())) and time.monotonic() < deadline:
        time.sleep(0.02)
    return is_true


def _note_place(store: Store, settings: Settings) -> None:
    """Has a first `serve` fetch the records that went to redis_url."""
    went_to_redis_url = not settings.records_url and store.where == without_credentials(settings.queue_url)
    if went_to_redis_url and location.last_place(settings.data_dir) is None:
        location.note_place(settings.data_dir, location.UNDECIDED)
