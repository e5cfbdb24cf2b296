"""Takes records from format 1 to format 2.

Any write makes them format 2 (see lua/common.lua). What is left is to sum the old days, which only makes reports
faster. Each day is one script, so the work may stop anywhere, and any number of fronts may share it.
"""

from llm_server.records import ledger, redis_keys
from llm_server.records.store import Store


def sum_a_day(store: Store) -> bool:
    """Returns whether there was one to do."""
    if (found := store.call("SRANDMEMBER", redis_keys.UNSUMMED)) is None:
        return False
    day = found.decode()
    with store.parsing():
        fields = ledger.read_hash(store, redis_keys.USAGE + day)
        rows = [(name.decode(), ledger.Source.decode(name).encode_total()) for name in fields]
    store.write("sum_day", [], len(rows), ledger.hashes_of(day) | {"rows": rows})
    return True
