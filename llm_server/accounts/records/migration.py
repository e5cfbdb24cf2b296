"""Takes records of an earlier format to this one. Nothing else can use those of format 1 until their days are summed.

Each day is one script, so the work may stop anywhere, and any number of fronts may share it. What format 2 stored is
valid as it is, since a row reads as if its missing counts were 0.
"""

import logging

from llm_server.accounts.records import ledger, redis_keys
from llm_server.accounts.records.store import EARLIER_FORMATS, FORMAT, Store

log = logging.getLogger(__name__)


def migrate(store: Store) -> None:
    """Runs it to its end, if there is anything to do."""
    found = store.call("HGET", redis_keys.META, "format")
    if found in EARLIER_FORMATS:
        log.info("Converting the records to format %d. Earlier releases can no longer use them.", FORMAT)
        store.write("migrate", [], "", {})
    elif found != b"%d" % FORMAT:
        return
    while unsummed := store.call("SRANDMEMBER", redis_keys.UNSUMMED):
        with store.parsing():
            day = unsummed.decode()
            fields = ledger.read_hash(store, redis_keys.USAGE + day)
            rows = [(name.decode(), ledger.Source.decode(name).encode_total()) for name in fields]
        store.write("migrate", [], "", ledger.hashes_of(day) | {"rows": rows})
    if found in EARLIER_FORMATS:
        ledger.raise_spending(store)  # which was not kept by model
