"""Takes records from format 1 to format 2, by summing each old day. Nothing else can use them until it has ended.

Each day is one script, so the work may stop anywhere, and any number of fronts may share it.
"""

import logging

from llm_server.accounts.records import ledger, redis_keys
from llm_server.accounts.records.store import FORMAT, Store

log = logging.getLogger(__name__)


def migrate(store: Store) -> None:
    """Runs it to its end, if there is anything to do."""
    found = store.call("HGET", redis_keys.META, "format")
    if found == b"1":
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
