"""How a new leader learns the state: from what Redis holds, and from the little that its predecessor saved.

Its inbox has collected every event since its election, and those are applied afterwards. So the state need not be read
at one instant.
"""

import itertools
import time
from collections.abc import Iterator, Mapping

import gevent

from llm_server.protocol import jsonio
from llm_server.queue import cluster, redis_keys, wire
from llm_server.queue.reader import Reader
from llm_server.scheduler import events
from llm_server.scheduler.affinity import Prefix
from llm_server.scheduler.core import Scheduler
from llm_server.scheduler.limits import quotas_among
from llm_server.scheduler.overlaps import Seen

JOBS_AT_A_TIME = 256
BREATH_SECONDS = 0.001  # between those, for this daemon's streams and heartbeats


def state_as_events(link: Reader) -> Iterator[events.Event]:
    """Raises QueueUnavailable."""
    now_ms, _, _, described = link.call("snapshot")
    clock_offset = time.monotonic() - now_ms / 1000
    yield from (events.BackendChanged(wire.read_backend(each, clock_offset)) for each in described)
    yield from _residents(link, clock_offset)
    for ids in (link.command("HKEYS", redis_keys.RUNNING), link.command("ZRANGE", redis_keys.QUEUE, 0, -1)):
        for start in range(0, len(ids), JOBS_AT_A_TIME):
            gevent.sleep(BREATH_SECONDS)
            yield from _jobs(link, cluster.read_jobs(link, ids[start : start + JOBS_AT_A_TIME]))


def _jobs(link: Reader, found: list[wire.StoredJob]) -> Iterator[events.Recovered]:
    counters = {limit.counter for each in found for limit in quotas_among(each.job.limits)}
    used = jsonio.loads(link.call("read_used", *counters)) if counters else {}
    for each in found:
        submitted = events.Submitted(each.job, each.front, each.size, used)
        yield events.Recovered(submitted, each.submitted, each.backend, each.daemon, each.started, each.is_cancelled)


def _residents(link: Reader, clock_offset: float) -> Iterator[events.Event]:
    orders = link.command("HGETALL", redis_keys.ORDERS)
    for key in (redis_keys.RESIDENTS, redis_keys.LEFT_RESIDENTS):
        for daemon, stored in link.command("HGETALL", key).items():
            ms, report = stored.split(b"\n")
            at = int(ms) / 1000 + clock_offset
            yield wire.read_residents(daemon.decode(), report, int(orders.get(daemon, 0)), at)
            if key == redis_keys.LEFT_RESIDENTS:
                yield events.ProcessLeft(daemon.decode(), at)


def to_save(scheduler: Scheduler, most_prefixes: int) -> tuple[bytes, bytes, bytes]:
    """The shares' counters, and the latest of the prefixes and of the prompts that are new since the last call."""
    shares = [(*key, list(served.items())) for key, served in scheduler.waiting.shares_to_save().items()]
    changed, scheduler.affinity.unsaved = scheduler.affinity.unsaved, {}
    latest = dict(itertools.islice(reversed(changed.items()), most_prefixes))
    prompts, scheduler.overlaps.unsaved = scheduler.overlaps.unsaved, {}
    return jsonio.dumps(shares), jsonio.dumps(latest), jsonio.dumps(_shifted(prompts, time.time() - time.monotonic()))


def restore_saved(link: Reader, scheduler: Scheduler) -> None:
    for pool, priority, served in jsonio.loads(link.command("GET", redis_keys.SAVED_SHARES) or b"[]"):
        scheduler.waiting.saved_shares[pool, priority] = {tuple(path): counter for path, counter in served}
    for _, fields in link.command("XRANGE", redis_keys.SAVED_PREFIXES, "-", "+"):
        saved = {
            digest: Prefix(forks, tuple(holders)) for digest, (forks, holders) in jsonio.loads(fields[b""]).items()
        }
        scheduler.affinity.restore(saved, now := time.monotonic())
        scheduler.overlaps.restore(_shifted(jsonio.loads(fields.get(b"prompts", b"{}")), now - time.time()), now)


def _shifted(prompts: Mapping[str, Seen], seconds: float) -> dict[str, Seen]:
    """Between a leader's own clock and Unix time."""
    return {key: (request, backend, started + seconds) for key, (request, backend, started) in prompts.items()}
