"""Statistics that all fronts add to. They live in the queue's Redis, and start from zero if that loses its data."""

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

from llm_server.protocol import jsonio
from llm_server.queue import redis_keys
from llm_server.queue.reader import Reader, eval_off_link

if TYPE_CHECKING:  # `status` reads these figures, and has no use for gevent
    from llm_server.queue.link import Link

Counts = dict[str, int]

STATUS_SECONDS = 5
_SYSTEM = "|system"


@dataclass(frozen=True, slots=True)
class StatsBatch:
    totals: dict[str, Counts]  # by model; "" where a request had none
    sums: Counts  # for this minute
    maxima: Counts  # the same
    generated: dict[tuple[str, bool], int]  # by model, and whether the key was a system key
    requests_by_client: Counts
    tokens_by_client: Counts


class FrontStatus(NamedTuple):
    """What only a front knows. The counts are by model, and leave out system keys."""

    waiting: Counts
    running: Counts
    config_problem: str | None
    records_problem: str | None
    reasons: Counts  # why requests wait, those of system keys too


@dataclass(frozen=True, slots=True)
class Now:
    public_waiting: Counter[str]
    public_running: Counter[str]
    public_tokens_per_second: dict[str, float]
    tokens_per_second: dict[str, float]
    config_problems: list[str]
    records_problems: list[str]
    reasons: Counter[str]


@dataclass(frozen=True, slots=True)
class ClientTotal:
    client: str
    requests: int
    tokens: int


@dataclass(frozen=True, slots=True)
class Hour:
    now: float  # Unix time on Redis's clock
    minutes: dict[int, Counter[str]]  # by their start, oldest first; the last is still running
    clients: list[ClientTotal]


def add(link: "Link", sender: str, number: int, batch: StatsBatch) -> None:
    """Safe to repeat with the same number."""
    encoded = {
        "totals": _safely_named(batch.totals),
        "sums": batch.sums,
        "maxima": batch.maxima,
        "generated": {redis_keys.safe(model) + _SYSTEM * system: n for (model, system), n in batch.generated.items()},
        "clients": {
            "requests": _safely_named(batch.requests_by_client),
            "tokens": _safely_named(batch.tokens_by_client),
        },
    }
    eval_off_link(link, "stats_add", sender, number, jsonio.dumps(encoded))


def store_status(link: "Link", status: FrontStatus | None) -> None:
    if status is None:
        link.command("DEL", redis_keys.STATS_FRONT + link.process)
    else:
        encoded = jsonio.dumps(status)
        link.command("SET", redis_keys.STATS_FRONT + link.process, encoded, "EX", STATUS_SECONDS)


def read_now(link: Reader) -> Now:
    stored_statuses, periods, span_ms = eval_off_link(link, "stats_now")
    statuses = [FrontStatus(*jsonio.loads(status)) for status in stored_statuses]
    public: Counter[str] = Counter()
    everyone: Counter[str] = Counter()
    for name, tokens in sum(map(_counts, periods), Counter[str]()).items():
        model = unquote(name.removesuffix(_SYSTEM))
        everyone[model] += tokens
        public[model] += 0 if name.endswith(_SYSTEM) else tokens
    return Now(
        public_waiting=sum((Counter(status.waiting) for status in statuses), Counter()),
        public_running=sum((Counter(status.running) for status in statuses), Counter()),
        public_tokens_per_second={model: tokens * 1000 / span_ms for model, tokens in public.items()},
        tokens_per_second={model: tokens * 1000 / span_ms for model, tokens in everyone.items()},
        config_problems=sorted({status.config_problem for status in statuses if status.config_problem}),
        records_problems=sorted({status.records_problem for status in statuses if status.records_problem}),
        reasons=sum((Counter(status.reasons) for status in statuses), Counter()),
    )


def read_hour(link: Reader, leaders: int) -> Hour:
    now_ms, minutes, clients = eval_off_link(link, "stats_hour", leaders)
    return Hour(
        now_ms / 1000,
        {start: _counts(flat) for start, flat in minutes},
        [ClientTotal(unquote(client), requests, tokens) for client, requests, tokens in clients],
    )


def read_totals(link: Reader) -> dict[str, Counter[str]]:
    return {unquote(model): _counts(flat) for model, flat in eval_off_link(link, "stats_totals")}


def _counts(flat: list[bytes]) -> Counter[str]:
    return Counter({name.decode(): int(value) for name, value in zip(flat[::2], flat[1::2], strict=True)})


def _safely_named(values: dict[str, Any]) -> dict[str, Any]:
    return {redis_keys.safe(name): value for name, value in values.items()}
