"""A plan's figures in plain words, for the command and the admin page alike."""

import itertools
from collections.abc import Iterator, Sequence
from types import MappingProxyType

from llm_server.planner.replay import LEAST_TRAFFIC, MOST_TRAFFIC
from llm_server.protocol.jsonio import Json

CAUSE_NAMES = MappingProxyType(
    {
        "compute": "compute",
        "cache": "cache",
        "loading": "loading",
        "own_limits": "people's own limits",
        "down": "backends that are down",
    }
)
_MEANINGS = MappingProxyType(
    {
        "compute": "waiting for a slot, or being slowed by others in an engine",
        "cache": "waiting for room in a cache, or for prompts to be read again",
        "loading": "waiting for a model to load. Keeping it loaded would help",
        "own_limits": "waiting at their sender's own limit or quota. More engines would not lift those",
        "down": "waiting while no backend could serve them",
    }
)
TRUSTED_ERROR = 0.25
ENOUGH_REQUESTS, ENOUGH_SECONDS = 200, 86400


def duration(seconds: float) -> str:
    return f"{seconds:.{2 if seconds < 1 else 1 if seconds < 100 else 0}f} s"


def engines(count: int) -> str:
    return f"{count} engine{'s' * (count != 1)}"


def too_little(plan: Json, served: int, needed: int) -> str:
    which = f" for {', '.join(plan['models'])}" if plan["models"] else ""
    others = f" It has others for {', '.join(plan['other_models'])}." if plan["other_models"] else ""
    if served >= needed:
        return f"There is too little to go on: no engine of this site has served enough of the requests{which}."
    wanted = f"{needed} requests{which} that your own engines served"
    return f"There is too little to go on: a plan needs {wanted}, and has {served}.{others}"


def answer(plan: Json) -> list[str]:
    observed, reproduced = plan["observed"]["mean_seconds"], plan["reproduced"]["mean_seconds"]
    return [
        _limit(plan["limit"], plan["time_zone"]),
        *(
            _change(f"With {engines(each['engines'])}", each, plan["reproduced"])
            for each in plan["scenarios"]
            if each["engines"] != plan["engines"]
        ),
        *([_change("With twice the cache", more, plan["reproduced"])] if (more := plan["twice_the_cache"]) else []),
        _headroom(**plan["headroom"]),
        f"Replayed on today's {engines(plan['engines'])}, a request takes {duration(reproduced)} on average. "
        f"It really took {duration(observed)}, so the replay is {abs(plan['error']):.0%} off.",
    ]


def _limit(limit: Json, time_zone: str) -> str:
    if (cause := limit["cause"]) is None:
        return f"Nothing limits the site now: requests lose only {sum(limit['shares'].values()):.0%} of their time."
    runs = [list(run) for _, run in itertools.groupby(enumerate(limit["hours"]), lambda pair: pair[1] - pair[0])]
    hours = ", ".join(f"{run[0][1]:02}:00 to {run[-1][1] + 1:02}:00" for run in runs)
    return (
        f"The site is limited by {CAUSE_NAMES[cause]}, mostly from {hours} {time_zone}. "
        f"Requests spend {limit['shares'][cause]:.0%} of their time {_MEANINGS[cause]}."
    )


def _change(condition: str, figures: Json, today: Json) -> str:
    seconds, wait = duration(figures["mean_seconds"]), duration(figures["mean_wait_seconds"])
    now = duration(today["mean_seconds"])
    text = f"{condition}, a request would take {seconds} instead of {now}, and wait in line for {wait} of that."
    if abs(more := figures["requests"] / max(1, today["requests"]) - 1) >= 0.05:
        change = f"{abs(more):.0%} {'more' if more > 0 else 'fewer'}"
        text += f" Agents and scripts wait for their replies, so there would be {change} requests."
    if figures["gave_up_share"] >= 0.01:
        text += f" {figures['gave_up_share']:.0%} would give up before they had a slot."
    return text


def _headroom(wait_seconds: float, times: float) -> str:
    bound = f"more than 1 request in 20 waits over {wait_seconds:g} s for its first token"
    if times >= 1.05:
        amount = f"{times:.2g} times the" if times >= 2 else f"{times - 1:.0%} more"
        roughly = "At least" if times >= MOST_TRAFFIC else "About"
        return f"{roughly} {amount} traffic fits at the busiest time, before {bound}."
    if times >= 1:
        return f"The busiest time is full: with any more traffic, {bound}."
    share = f"About {times:.0%}" if times else f"Not even {LEAST_TRAFFIC:.0%}"
    return f"At the busiest time, {bound} already. {share} of that traffic would fit."


def caveats(plan: Json, fitted: set[str], listed: set[str], unused: Sequence[str]) -> Iterator[str]:
    """The history has the `fitted` engines, and the cluster the `listed` ones, of which some are `unused`."""
    if abs(plan["error"]) > TRUSTED_ERROR:
        advice = "If the engines have changed, try fewer days." if fitted & listed else "Try while the engines run."
        yield f"The replay is too far off to buy anything on. {advice}"
    if plan["requests"] < ENOUGH_REQUESTS:
        yield f"This rests on only {plan['requests']} requests, so take it as a rough guess."
    if plan["until"] - plan["since"] < ENOUGH_SECONDS:
        yield "The history covers less than a day, so it may have missed the busy hours."
    if not fitted & listed:
        yield "No running server lists these engines, so what the config does not state is guessed from the history."
    elif unlisted := sorted(fitted - listed):
        yield f"The cluster no longer has {', '.join(unlisted)}, so the replay gives their requests to the others."
    if unused:
        yield f"The plan leaves out {', '.join(unused)}, where too few requests have run to measure anything."
    if plan["replayed"] < plan["requests"]:
        yield f"A sample of {plan['replayed']:,} of the {plan['requests']:,} requests was replayed."
    if plan["other_models"]:
        yield f"Other engines serve {', '.join(plan['other_models'])}. Name a model to plan for those."
