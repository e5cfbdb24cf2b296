"""Turns recorded requests into simulated clients.

A request that followed a reply is sent as long after that reply as it really was. An agent or a script keeps working
for as long as it really did, so faster service brings more of its turns. All else arrives when it really arrived.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random
from statistics import fmean, pstdev

from llm_server.planner.history import Record
from llm_server.protocol.principal import Principal
from llm_server.scheduler.limits import Limit
from llm_server.simulator.batcher import NOTHING, Known
from llm_server.simulator.scenario import Client, Request

BLOCKS_PER_PROMPT = 48  # on average. More are slower to replay
LONGEST_GAP = 300  # a request that comes later than this after a reply did not wait for it
LATE_RECORD_SECONDS = 0.05  # by which a reply's end may be noted after its client has sent the next request
KEPT_WAITS = ("loading", "down", "quota")  # more engines of the same kind are not taken to shorten these
FEWEST_MISSED_OVERLAPS = 5  # that chance would have brought, before their absence shows a script
LONGEST_SHIFT = 600  # between a client and its copy
BLOCKS_PER_COPY = 10**9


def block_tokens_for(records: Sequence[Record]) -> int:
    return max(8, round(fmean(each.prompt_tokens for each in records) / BLOCKS_PER_PROMPT))


def requests_for(records: Sequence[Record], block_tokens: int, patience: float) -> dict[str, Request]:
    """By id, with times from the first one's arrival. Blocks that several people may share have negative numbers."""
    requests: dict[str, Request] = {}
    openings: dict[tuple[str, str, int], Sequence[int]] = {}
    new_blocks = itertools.count(1)
    typical_reply = round(fmean([each.generated_tokens for each in records if each.is_whole] or [1]))
    for record in records:
        traits, opening = record.traits, record.tokens_of(record.traits.opening_bytes)
        shared, start = 0, list[int]()
        if opening and traits.cache != "person":  # no overlap between people is recorded, so equal lengths must do
            kind = record.group if traits.cache == "group" else "", record.model, traits.opening_bytes
            if kind not in openings:
                openings[kind] = [-next(new_blocks) for _ in range(opening // block_tokens)]
            shared, start = opening, list(openings[kind])
        if (earlier := requests.get(traits.shares_with)) and (tokens := record.tokens_of(traits.shared_bytes)) > shared:
            shared, start = tokens, list(earlier.blocks[: tokens // block_tokens])
            if shared < record.cached_tokens <= earlier.prompt_tokens + earlier.tokens:  # the reply was cached too
                shared = record.cached_tokens
        count = record.prompt_tokens // block_tokens if traits.prompt_bytes else 0
        requests[record.id] = Request(
            record.arrival - records[0].arrival,
            _client(record),
            record.model,
            max(1, record.prompt_tokens),
            max(1, record.generated_tokens if record.runs else typical_reply),
            record.priority,
            record.is_batch,
            traits.is_pausable,
            [*start[:count], *itertools.islice(new_blocks, max(0, count - len(start)))],
            opening,
            traits.calls_tool,
            block_tokens=block_tokens,
            known=Known(len(start), shared) if start else NOTHING,
            delay=sum(seconds for reason, seconds in record.waits.items() if reason in KEPT_WAITS),
            patience=patience if record.runs else record.seconds,
        )
    return requests


def _client(record: Record) -> Client:
    account = record.traits.account
    principal = Principal(record.group, account, record.user, f"{account} {record.user}")
    amounts = zip((account, principal.user_scope), record.traits.most_running, strict=True)
    limits = [Limit("running", scope, "running", "", amount) for scope, amount in amounts if amount]
    return Client(principal, record.traits.weight, limits)


@dataclass
class Thread:
    """Requests of which each waited for the reply to the one before."""

    records: list[Record]
    keeps_working: bool  # unlike a conversation, whose turns are the same however fast they are served


def threads_in(records: Sequence[Record]) -> list[Thread]:
    by_person = defaultdict(list)
    for record in records:
        by_person[record.person].append(record)
    return [thread for own in by_person.values() for thread in _threads_of_one(own)]


def _threads_of_one(records: Sequence[Record]) -> list[Thread]:
    by_id = {record.id: record for record in records}
    next_turns: dict[str, Record] = {}
    for record in records:
        if (earlier := by_id.get(record.traits.shares_with)) and _is_next_turn(record, earlier):
            next_turns.setdefault(earlier.id, record)
    threads: list[Thread] = []
    awaiting: dict[str, Thread] = {}  # by the id of their next turn
    between_jobs: list[Thread] = []  # that a request with a new prompt may continue
    span = max(each.end for each in records) - records[0].arrival
    is_busy = len(records) * sum(each.seconds for each in records) > FEWEST_MISSED_OVERLAPS * span
    is_script = is_busy and _keeps_a_number_open(records)
    # Too few requests to tell are taken to be one person's, who waits for each answer.
    is_patient = not is_busy and all(_delivered(a) <= b.arrival for a, b in itertools.pairwise(records))
    for record in records:
        if (thread := awaiting.pop(record.id, None)) is None:
            between_jobs = [each for each in between_jobs if each.records[-1].end + LONGEST_GAP > record.arrival]
            ready = [each for each in between_jobs if _could_follow(record, each.records[-1])]
            if thread := max(ready, key=lambda each: each.records[-1].end, default=None):
                between_jobs = [each for each in between_jobs if each is not thread]
            else:
                threads.append(thread := Thread([], is_script))
        thread.records.append(record)
        thread.keeps_working |= record.traits.calls_tool
        if following := next_turns.get(record.id):
            awaiting[following.id] = thread
        elif thread.keeps_working or is_patient:
            between_jobs.append(thread)
    return threads


def _delivered(record: Record) -> float:
    return record.end - min(LATE_RECORD_SECONDS, record.seconds / 4)


def _could_follow(record: Record, earlier: Record) -> bool:
    return _delivered(earlier) <= record.arrival < earlier.end + LONGEST_GAP


def _is_next_turn(record: Record, earlier: Record) -> bool:
    """It has most of what the earlier prompt had beyond its opening."""
    shared, opening = record.traits.shared_bytes, earlier.traits.opening_bytes
    return 2 * shared > opening + earlier.traits.prompt_bytes and _could_follow(record, earlier)


def _keeps_a_number_open(records: Sequence[Record]) -> bool:
    """Whether someone keeps a fixed number of requests open, more steadily than chance or a timer would."""
    ends, levels, gaps = sorted(map(_delivered, records)), [], []
    for index, record in enumerate(records):
        if ended := bisect.bisect(ends, record.arrival):
            levels.append(index - ended)
            gaps.append(min(record.arrival - ends[ended - 1], LONGEST_GAP))
    if not levels:
        return False
    most = sorted(levels)[len(levels) * 9 // 10]
    intervals = [min(b.arrival - a.arrival, LONGEST_GAP) for a, b in itertools.pairwise(records)]
    return fmean(level >= most for level in levels) > 0.6 and pstdev(gaps) < pstdev(intervals)


class Traffic:
    def __init__(self, records: Sequence[Record], block_tokens: int, patience: float) -> None:
        """The `records` are in the order of their arrival. A request waits for a slot for `patience` seconds."""
        self.began = records[0].arrival
        self.seconds = records[-1].arrival - self.began
        self.requests = requests_for(records, block_tokens, patience)
        self._threads = threads_in(records)
        Random(0).shuffle(self._threads)

    def clients(self, times: float = 1) -> list[Iterator[Request]]:
        """So many times the recorded ones. Any beyond them are copies, who are other people and come a little later."""
        chance, count, clients = Random(0), len(self._threads), []
        new_blocks = itertools.count(BLOCKS_PER_COPY * math.ceil(times + 1))
        for index in range(max(1, round(times * count))):
            copy, thread = index // count, self._threads[index % count]
            shift = chance.uniform(0, min(LONGEST_SHIFT, self.seconds / 10)) if copy else 0
            clients.append(self._turns(thread, copy, shift, new_blocks))
        return clients

    def _turns(self, thread: Thread, copy: int, shift: float, new_blocks: Iterator[int]) -> Iterator[Request]:
        records = thread.records
        until = records[-1].end - self.began + shift if thread.keeps_working else math.inf
        last = _copied(self.requests[records[0].id], copy)
        yield last._replace(at=last.at + shift)
        later = [
            _copied(self.requests[record.id], copy)._replace(at=max(0, record.arrival - earlier.end), until=until)
            for earlier, record in itertools.pairwise(records)
        ]
        yield from later
        last = later[-1] if later else last
        for turn in itertools.cycle(later if thread.keeps_working else ()):  # the same steps again, with other text
            kept = last.blocks[: turn.known.blocks]
            blocks = [*kept, *itertools.islice(new_blocks, max(0, len(turn.blocks) - len(kept)))]
            yield (last := turn._replace(blocks=blocks))


def _copied(request: Request, copy: int) -> Request:
    if not copy:
        return request
    client, mark = request.client, f"{copy} "
    group, account, user, person = client.principal
    principal = Principal(mark + group if group == account else group, mark + account, user, mark + person)
    limits = [limit._replace(scope=mark + limit.scope) for limit in client.limits]
    blocks = [block + copy * BLOCKS_PER_COPY * (block > 0) for block in request.blocks]
    return request._replace(client=Client(principal, client.weight, limits), blocks=blocks)
