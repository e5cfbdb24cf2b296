"""Warnings about a set-up that would lose records, store prompts or not do what was meant."""

import contextlib
import logging

from llm_server.accounts.records import durability, location
from llm_server.accounts.records.store import RecordsUnavailable, Store
from llm_server.gateway.records_sync import REDIS_SECONDS, RecordsSync
from llm_server.queue.link import Link
from llm_server.settings.document import show_place
from llm_server.settings.model import Settings
from llm_server.settings.warnings import groups_from_elsewhere, warnings_about_settings

log = logging.getLogger(__name__)

SHORTEST_SAFE_KEY = 16


def warn_about_settings(settings: Settings) -> None:
    for place, text in warnings_about_settings(settings):
        log.warning("%s: %s", show_place(place), text)


def warn_about_short_secrets(settings: Settings) -> None:
    named = settings.service_keys
    if not settings.listens_on_loopback or settings.trusted_proxies:
        named |= {f"the key of {key.name!r}": key.key for key in settings.keys}
    if short := [name for name, secret in named.items() if secret and len(secret) < SHORTEST_SAFE_KEY]:
        log.warning(
            "Short enough to be guessed: %s. Use %d characters or more, such as `openssl rand -hex 16` prints.",
            ", ".join(short[:10]),
            SHORTEST_SAFE_KEY,
        )


def warn_about_records(settings: Settings, records: RecordsSync) -> None:
    if not location.was_given_private(settings) and location.holds_private_records(settings.data_dir):
        log.warning(
            "Records are left behind in %s: this front uses %s. To bring them along, stop the server, run "
            "`%s` and `%s`, then remove that folder.",
            location.private_folder(settings.data_dir),
            records.store.where,
            records.source.command("backup --left-behind FILE"),
            records.source.command("restore FILE"),
        )
    records.has_read.wait()
    for place, name in groups_from_elsewhere(settings).items():
        if records.access.grants(settings).group(name) is None:
            log.warning("%s: No group is named %r, so its keys are refused.", show_place(place), name)
    with contextlib.suppress(RecordsUnavailable):  # INFO may be denied
        for risk in durability.risks_to_records(records.store):
            log.warning("%s", risk)


def warn_about_queue(settings: Settings, link: Link) -> None:
    link.connected.wait()
    with contextlib.suppress(RecordsUnavailable):
        for risk in durability.risks_to_queue(Store(settings.queue_url, REDIS_SECONDS)):
            log.warning("%s", risk)
