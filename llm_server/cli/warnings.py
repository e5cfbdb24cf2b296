"""What a command warns of once it has changed keys or groups."""

import contextlib
from collections.abc import Sequence

import click

from llm_server.cli.output import warn
from llm_server.cli.records import place_of, queue_url_of
from llm_server.protocol.jsonio import Json
from llm_server.queue import cluster
from llm_server.queue.errors import QueueUnavailable
from llm_server.queue.reader import ReadOnlyClient
from llm_server.records import redis_keys
from llm_server.records.doubts import doubts_about
from llm_server.records.store import RecordsUnavailable, Store
from llm_server.settings.model import Settings

QUEUE_SECONDS = 2


def warn_about(changed: Sequence[Json], store: Store, settings: Settings) -> None:
    """Warns of doubtful terms among these keys or groups, and if no running server will see the change."""
    models, fronts = [], 0
    with contextlib.suppress(click.ClickException, QueueUnavailable):  # no server is running
        queue = ReadOnlyClient(queue_url_of(settings), QUEUE_SECONDS)
        models = [model for backend in cluster.snapshot(queue, []).backends for model in backend.contexts]
        fronts = cluster.cluster_counts(queue).fronts
    warn(doubts_about(changed, settings, models))
    if not fronts and not _is_followed(store):
        problem = f"No running server uses the records in {place_of(store, settings)}"
        warn([f"{problem}. That is fine before it starts. If one is running, give this command its --config."])


def _is_followed(store: Store) -> bool:
    """Whether any front listens for changes to these records, even one whose queue this command cannot see."""
    with contextlib.suppress(RecordsUnavailable):  # this user may not be allowed to ask
        return any(count for _, count in store.call("PUBSUB NUMSUB", redis_keys.CHANGES))
    return False
