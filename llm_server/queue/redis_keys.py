"""Every Redis key of the queue. The Lua scripts get these same names as the table `K`.

A name that ends in a colon takes a suffix. Nothing expires unless it says so. Redis may evict what does, so what
enforces a rate or a quota is removed by `sweep.lua` instead.
"""

import functools
from urllib.parse import quote, unquote

# Raise the number with any change to keys, scripts or inbox entries that an older process could not live with.
LAYOUT = 4
PREFIX = f"{{llm-server}}:{LAYOUT}:"

EPOCH = PREFIX + "epoch"  # it differs once Redis has lost its data
LEASES = PREFIX + "leases"  # sorted set: process -> end of its lease
EARLIER_LEASES = tuple(f"{{llm-server}}:{layout}:leases" for layout in range(1, LAYOUT))  # they show an older server
CLOCK = PREFIX + "clock"  # the latest time that a renewal saw, and how far Redis's clock has been set back, in ms
NEWS = PREFIX + "news"  # stream of news for every front, and the channel that announces it. Capped. Expires
INBOX = PREFIX + "inbox:"  # + process. Stream, trimmed by its reader
JOBS_OF = PREFIX + "jobs-of:"  # + process. Set of the jobs that it owns or runs

HEARTBEATS = PREFIX + "heartbeats"  # sorted set: daemon -> when it was last heard
SILENT = PREFIX + "silent"  # set of the daemons that have missed theirs

LEADER = PREFIX + "leader"  # the fencing token: the daemon that runs the scheduler, and the number of its term
TERMS = PREFIX + "terms"  # counts elections
FORECAST = PREFIX + "forecast"  # JSON: the leader's estimates of waits and loads
ANSWER = PREFIX + "answer:"  # + question. List of one: where some jobs stand in line. Expires
SAVED_SHARES = PREFIX + "saved-shares"  # JSON: the shares' counters, for the next leader. Expires
SAVED_PREFIXES = PREFIX + "saved-prefixes"  # stream of prefixes' backends and senders, likewise. Capped. Expires

QUEUE = PREFIX + "queue"  # sorted set: waiting job -> the number of its arrival
ARRIVALS = PREFIX + "arrivals"  # counts them
JOBS = PREFIX + "jobs"  # hash: job -> a line for the scripts, then JSON for the scheduler
PAYLOADS = PREFIX + "payloads"  # hash: waiting job -> what the daemon will be sent
BLOB = PREFIX + "blob:"  # + job, or job/sequence. A large request or reply. Expires
RUNNING = PREFIX + "running"  # hash: running job -> its backend, its daemon, when it started, and any cancel
WAITING_OF = PREFIX + "waiting-of:"  # + a user's scope. Its part of the queue
WAITING_OWNERS = PREFIX + "waiting-owners"  # set of those scopes
WAITING_FOR = PREFIX + "waiting-for"  # hash: model -> jobs waiting
USED = PREFIX + "used"  # hash: the counter of a rate or a quota -> what has been used; see lua/includes/windows.lua
WINDOW_ENDS = PREFIX + "window-ends"  # sorted set: counter -> the end of that window

BACKENDS = PREFIX + "backends"  # hash: backend -> JSON that the scripts read
LISTINGS = PREFIX + "listings"  # hash: backend -> JSON: its models
BACKEND_NOTES = PREFIX + "backend-notes"  # hash: backend -> JSON: its name, its pace and its last error
BUSY = PREFIX + "busy"  # hash: backend -> slots in use
DRAINED = PREFIX + "drained"  # JSON: the backends that the records list as drained, and the revision of that list
REGISTERED = PREFIX + "registered"  # hash: backend -> JSON: a worker that joined by itself, and when it lapses
RESIDENTS = PREFIX + "residents"  # hash: daemon -> when it reported, then JSON: what it loads on demand
LEFT_RESIDENTS = PREFIX + "left-residents"  # the same for dead daemons, with when each was last heard. Expires
ORDERS = PREFIX + "orders"  # hash: daemon -> the number of its last order to load or unload

STATS_MODELS = PREFIX + "stats-models"  # sorted set: model -> when it was last counted. Capped. Expires
STATS_TOTALS = PREFIX + "stats-totals:"  # + model. Hash: counter -> its total. Expires
STATS_MINUTE = PREFIX + "stats-minute:"  # + minute. Hash: counter -> its sum or maximum over all models. Expires
STATS_RECENT = PREFIX + "stats-recent:"  # + period. Hash: model, or model|system -> generated tokens. Expires
STATS_CLIENTS = PREFIX + "stats-clients:"  # + measure:period. Sorted set: client -> requests or tokens. Capped. Expires
STATS_BATCH = PREFIX + "stats-batch:"  # + sender. The number of the last batch that was counted. Expires
STATS_FRONT = PREFIX + "stats-front:"  # + process. JSON: its public requests, and its config's problem. Expires

PLAN = PREFIX + "plan"  # JSON: the latest plan that the admin page asked for. Expires
PLAN_LEASE = PREFIX + "plan-lease"  # present while a front is making one. Expires

TASK_LEASE = PREFIX + "task-lease:"  # + batch or background response. The front that runs it. Expires

UNSTORED = PREFIX + "unstored:"  # + path. A file of a background response with `store: false`. Expires
RESPONSE_NEWS = PREFIX + "response-news"  # not a key: the channel that names a response when it has new events
RESPONSES_OF_0_2 = "{llm-server}:responses:1:"  # see tasks/responses/migration.py


@functools.lru_cache(maxsize=256)
def safe(text: str) -> str:
    """A name from outside, spelled so that it cannot run into a separator."""
    return quote(text, safe=":/", errors="replace")


def unsafe(spelled: bytes) -> str:
    return unquote(spelled)


def lua_table(names: set[str]) -> str:
    entries = (f"{name} = '{globals()[name.upper()]}'" for name in sorted(names))
    return f"local K = {{{', '.join(entries)}}}"
