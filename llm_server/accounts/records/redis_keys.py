"""Every Redis key of the records. Read docs/reference/stored-formats.md before you change one.

A name that ends in a colon takes a suffix. A period is a UTC day (2026-03-01) or month (2026-03).
Redis may evict what expires, so nothing does whose loss would open access or forget spending.
"""

PREFIX = "{llm-server-records}:"

META = PREFIX + "meta"  # hash: format, origin, revision, followed, tick, and the two kinds of field below
SPENT_FIELD = "spent:"  # + period. Present until its SPENT and TOUCHED have been removed
ADDRESSES_FIELD = "addresses:"  # + day. Present while SPENT holds IP addresses for that day
KEYS = PREFIX + "keys"  # hash: SHA-256 of a key -> JSON. Entries are never removed
BANS = PREFIX + "bans"  # hash: client -> JSON
GROUPS = PREFIX + "groups"  # hash: name -> JSON
MEMBERS = PREFIX + "members"  # hash: the id of a person who has signed in -> JSON. Entries are never removed
DRAINED = PREFIX + "drained"  # set of the backends that the admin has drained
LINKS = PREFIX + "links"  # hash: the id of a person who is several clients -> JSON
JOIN_TOKENS = PREFIX + "join_tokens"  # hash: SHA-256 of a token -> JSON. Entries are never removed
LOG = PREFIX + "log"  # stream of the latest edits to those tables. An entry's id is its revision
CHANGES = PREFIX + "changes"  # not a key: the channel on which each change to them is announced
AUDIT = PREFIX + "audit"  # sorted set: an entry of the audit trail, as JSON -> its id
AUDITED = PREFIX + "audited:"  # + a day and a group's admin, or a reading of the config. Counts its entries. Expires

DAYS = PREFIX + "days"  # set of the days that have usage
USAGE = PREFIX + "usage:"  # + period. Hash: JSON [key, model, user, group, backend] -> counts, separated by spaces
TOTALS = PREFIX + "totals:"  # + day. The same hash, summed over keys and users
UNSUMMED = PREFIX + "unsummed"  # set of the days from format 1 that the migration has yet to sum
USERS = PREFIX + "users"  # hash: the id of a user who has usage -> JSON
SIGN_INS = PREFIX + "sessions:"  # + member. Sorted set: SHA-256 of a cookie -> when it ends. Expires
SPENT = PREFIX + "spent:"  # + period. Hash: account, or account TAB model -> tokens and cost. Removed once it has ended
TOUCHED = PREFIX + "touched:"  # + period. Sorted set: client -> the tick of its last change. Removed likewise
WRITER = PREFIX + "writer:"  # + front process. The number of its last batch. Expires
