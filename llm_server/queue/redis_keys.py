"""Every Redis key of the queue. The Lua scripts get these same names as the table `K`.

A name that ends in a colon takes a suffix. `lua/includes/pools.lua` explains pools and groups, `shares.lua`
contests, and `lanes.lua` lanes. Nothing expires unless it says so. Redis may evict what does, so what enforces a rate
or a quota is removed by `sweep.lua` instead.
"""

from urllib.parse import quote

# Raise the number with any change to keys, scripts or inbox entries that an older process could not live with.
LAYOUT = 4
PREFIX = f"{{llm-server}}:{LAYOUT}:"

STATE = PREFIX + "state"  # JSON: the epoch, the last sequence number, what is waiting
LEASES = PREFIX + "leases"  # sorted set: process -> end of its lease
EARLIER_LEASES = tuple(f"{{llm-server}}:{layout}:leases" for layout in range(1, LAYOUT))  # they show an older server
CLOCK = PREFIX + "clock"  # the latest time that a renewal saw, and how far Redis's clock has been set back, in ms
NEWS = PREFIX + "news"  # stream of news for every front, and the channel that announces it. Capped. Expires
INBOX = PREFIX + "inbox:"  # + process. Stream, trimmed by its reader
JOBS_OF = PREFIX + "jobs-of:"  # + process. Set of the jobs that it owns or runs

JOBS = PREFIX + "jobs"  # hash: job -> JSON
PAYLOADS = PREFIX + "payloads"  # hash: waiting job -> what the daemon will be sent
BLOB = PREFIX + "blob:"  # + job, or job/sequence. A large request or reply. Expires

BACKENDS = PREFIX + "backends"  # hash: backend -> JSON that the scheduler reads
BACKEND_NOTES = PREFIX + "backend-notes"  # hash: backend -> JSON that only people and fronts read
DRAINED = PREFIX + "drained"  # JSON: the backends that the records list as drained, and the revision of that list
LISTINGS = PREFIX + "listings"  # hash: backend -> JSON: its models and devices
OFFERS = PREFIX + "offers"  # hash: backend|model -> JSON: that model's part of the listing
ROUTES = PREFIX + "routes"  # hash: model -> JSON: its pool and its group
OPEN = PREFIX + "open:"  # + pool. Sorted set: backend with a free slot -> share in use
HELD_FOR = PREFIX + "held-for:"  # + backend. Set of the jobs that wait for its cache
RESIDENTS = PREFIX + "residents"  # hash: backend -> JSON: its turn on its devices, as its daemon sees it. Expires
REGISTERED = PREFIX + "registered"  # hash: backend -> JSON: a worker that joined by itself, and when it lapses

CLIENT = PREFIX + "client:"  # + share, client or client|user. JSON: counts, limits. Expires when idle and unrated
RATE_ENDS = PREFIX + "rate-ends"  # sorted set: idle client -> the end of its rate's window
QUOTA = PREFIX + "quota:"  # + period:account. Hash: "spent", or a front -> the tokens that it has set aside
RESERVATIONS = PREFIX + "reservations:"  # + period:account. Hash: open request -> its front and its tokens
QUOTA_ENDS = PREFIX + "quota-ends"  # sorted set: period:account -> when those two are removed
SERVED = PREFIX + "served:"  # + contest. Hash: share, share|client or share|client|user -> counter
BACKGROUND_CLIENT = "background:"  # no key: it goes before a client's id, so that its background work is counted apart
LANES = PREFIX + "lanes:"  # + pool. Hash: lane -> jobs waiting in it
LANES_OF = PREFIX + "lanes-of:"  # + contest|share. The same, for one share's jobs
TURNS = PREFIX + "turns:"  # + pool, lane, lane|share or lane|share|client. Sorted set: what comes under it, next first
IDLE_TURNS = PREFIX + "idle-turns:"  # the same tree, for people with nothing running
LINE = PREFIX + "line:"  # + lane|share|client|user. Sorted set: job -> arrival
PARKED = PREFIX + "parked:"  # + client or client|user, and a gate. Sorted set of the turns that wait for it to open
STRAYS = PREFIX + "strays"  # sorted set of the waiting jobs whose model has changed its pool or group
WAITING_FOR = PREFIX + "waiting-for:"  # + model. Sorted set of its jobs: the highest priority first, then the oldest
WAITING_OF = PREFIX + "waiting-of:"  # + client or client|user. Sorted set of its jobs, the first to be shed last
CROWD = PREFIX + "crowd"  # sorted set of waiting clients, the first to lose a job last
CROWD_OF = PREFIX + "crowd-of:"  # + client. The same, of its users

RUNNING = PREFIX + "running:"  # + pool. Sorted set: running job -> priority
PAUSABLE = PREFIX + "pausable:"  # + pool. Sorted set of those that could be paused: lowest priority, then newest
PAUSING = PREFIX + "pausing:"  # + pool. The job that has been asked to pause. Expires
VISIT = PREFIX + "visit:"  # + pool. JSON: who used it last, and until when it counts as shared. Expires

WARM = PREFIX + "warm"  # hash: prefix hash -> how many prompts forked there, and its backends. Expires
WARM_BEFORE = PREFIX + "warm-before"  # the generation before it. Expires

STATS_MODELS = PREFIX + "stats-models"  # sorted set: model -> when it was last counted. Capped. Expires
STATS_TOTALS = PREFIX + "stats-totals:"  # + model. Hash: counter -> its total. Expires
STATS_MINUTE = PREFIX + "stats-minute:"  # + minute. Hash: counter -> its sum or maximum over all models. Expires
STATS_RECENT = PREFIX + "stats-recent:"  # + period. Hash: model, or model|system -> generated tokens. Expires
STATS_CLIENTS = PREFIX + "stats-clients:"  # + measure:period. Sorted set: client -> requests or tokens. Capped. Expires
STATS_BATCH = PREFIX + "stats-batch:"  # + sender. The number of the last batch that was counted. Expires
STATS_FRONT = PREFIX + "stats-front:"  # + process. JSON: its public requests, and its config's problem. Expires
HISTORY = PREFIX + "history:"  # + kind. Stream of ended requests, as JSON. Capped. Expires
HISTORY_LAST = PREFIX + "history-last"  # the id of the latest entry in any of them. Expires

TASK_LEASE = PREFIX + "task-lease:"  # + batch or background response. The front that runs it. Expires

# Stored responses have a format of their own, so that they outlast a change to the queue's. All of these expire.
RESPONSES_PREFIX = "{llm-server}:responses:1:"
RESPONSES = RESPONSES_PREFIX + "of:"  # + client. Hash: see lua/includes/responses.lua
RESPONSE_ITEMS = RESPONSES_PREFIX + "items:"  # + client. Sorted set of each item's name, followed by its digest
RESPONSE_AGES = RESPONSES_PREFIX + "ages:"  # + client. Sorted set: response that has ended -> when
RESPONSE_BYTES = RESPONSES_PREFIX + "bytes"  # sorted set: client, or * for all -> what its responses take up
RESPONSE_EXPIRY = RESPONSES_PREFIX + "expiry"  # sorted set: "response client" -> when it is removed
RESPONSES_RUNNING = RESPONSES_PREFIX + "running"  # set of "response client", for those that run in the background
RESPONSE_EVENTS = RESPONSES_PREFIX + "events:"  # + response. List of runs of its events
RESPONSE_CHUNKS = RESPONSES_PREFIX + "chunks:"  # + response. List of the engine's chunks for each run, while it runs
RESPONSE_NEWS = RESPONSES_PREFIX + "news"  # not a key: the channel on which new events are announced


def safe(text: str) -> str:
    """A name from outside, spelled so that it cannot run into a separator."""
    return quote(text, safe=":/", errors="replace")


def lua_table(names: set[str]) -> str:
    entries = (f"{name} = '{globals()[name.upper()]}'" for name in sorted(names))
    return f"local K = {{{', '.join(entries)}}}"
