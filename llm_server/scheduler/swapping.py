"""Decides what is loaded, where there is no room for everything.

The same rules serve engines that share a device, and the models of an engine that can hold only so many.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from llm_server.settings.model import LOWEST_PRIORITY

SHORTEST_LULL, LONGEST_LULL = 0.3, 2.0

# One that is yielding takes no more jobs, and still has some running.
State = Literal["stopped", "loading", "ready", "yielding", "stopping"]


class Contender(NamedTuple):
    """An engine or a model that competes for room. Its times are in seconds."""

    name: str
    devices: Sequence[str]
    state: State
    seconds: float = 0  # in this state
    load_seconds: float = 0  # what its load took, or what its next is expected to take
    waited: float | None = None  # since jobs began to wait for it, or since it was unloaded; None if none wants it
    priority: int = 0  # the highest among those; while it loads, the highest that has wanted it since that began
    quiet: tuple[tuple[int, float], ...] = ()  # for each priority, the time since it last had such work
    must_go: bool = False  # whether or not another wants its place
    is_stuck: bool = False  # it cannot be unloaded


class Plan(NamedTuple):
    load: set[str]
    leave: set[str]  # take no more jobs, and stop once none runs. One that is yielding and not named here resumes


def plan(contenders: Sequence[Contender], room: int, swap_wait: float) -> Plan:
    """`room` is how many contenders that share a device may be loaded together."""
    present = [each for each in contenders if each.state != "stopped"]
    leave = {each.name for each in present if each.must_go and each.state in ("ready", "yielding")}
    staying: list[Contender] = []
    for each in sorted(present, key=_claim_to_stay):
        if each.state == "stopping" or each.name in leave:
            continue
        if each.state != "loading" and not each.is_stuck and len(_in_the_way(each, staying)) >= room:
            leave.add(each.name)  # something other than the proxy has loaded too many
        else:
            staying.append(each)

    load: set[str] = set()
    for challenger in _line(contenders):
        rivals = _in_the_way(challenger, staying)
        needed = max(0, len(rivals) - room + 1)
        in_reach = [rival for rival in rivals if not _outranks(rival, challenger, swap_wait)]
        willing = [rival for rival in in_reach if _gives_way(rival, challenger, swap_wait)]
        is_overdue = (challenger.waited or 0) >= swap_wait and len(in_reach) >= needed
        if len(willing) < needed and not is_overdue:
            continue
        # From here on its devices are kept for it, so one that needs two is not starved by those that need one.
        for victim in sorted(willing, key=lambda rival: (rival.state != "yielding", -_quiet_for(rival)))[:needed]:
            leave.add(victim.name)
            staying.remove(victim)
        staying.append(challenger)
        if not needed and len(_in_the_way(challenger, present)) < room:
            load.add(challenger.name)
            present.append(challenger)
    return Plan(load, leave)


def seconds_until_ready(contender: Contender, contenders: Sequence[Contender], room: int, swap_wait: float) -> float:
    """An estimate for a request that wants this contender now."""
    if contender.state == "loading":
        return max(1, abs(contender.load_seconds - contender.seconds))  # the later it is, the longer it may yet take
    rivals = _in_the_way(contender, (each for each in contenders if each.state != "stopped"))
    stays = sorted(_rest_of_stay(rival, contender, swap_wait) for rival in rivals)
    wait = stays[len(stays) - room] if len(stays) >= room else 0
    ahead = [each for each in _in_the_way(contender, _line(contenders)) if _place(each) < _place(contender)]
    return wait + sum(2 * each.load_seconds for each in ahead) / room + contender.load_seconds


def _line(contenders: Iterable[Contender]) -> list[Contender]:
    return sorted((each for each in contenders if each.state == "stopped" and each.waited is not None), key=_place)


def _place(challenger: Contender) -> tuple[int, float, str]:
    return -challenger.priority, -(challenger.waited or 0), challenger.name


def _in_the_way(contender: Contender, others: Iterable[Contender]) -> list[Contender]:
    devices = set(contender.devices)
    return [other for other in others if other.name != contender.name and not devices.isdisjoint(other.devices)]


def _claim_to_stay(contender: Contender) -> tuple[bool, bool, float, str]:
    is_fixed = contender.state == "loading" or contender.is_stuck
    return not is_fixed, contender.state != "ready", _quiet_for(contender), contender.name


def _quiet_for(resident: Contender, lowest_priority: float = float("-inf")) -> float:
    """Seconds since it last had work of that priority or above."""
    return min((seconds for priority, seconds in resident.quiet if priority >= lowest_priority), default=float("inf"))


def _lull(resident: Contender) -> float:
    """The silence after which it counts as idle. A client's gap between two requests should not cost two loads."""
    return min(max(resident.load_seconds / 4, SHORTEST_LULL), LONGEST_LULL)


def _outranks(resident: Contender, challenger: Contender, swap_wait: float) -> bool:
    if resident.is_stuck or resident.state == "stopped":  # the latter is a challenger that is ahead in the line
        return True
    if challenger.priority < LOWEST_PRIORITY:  # a batch waits out the pauses in a conversation too
        return _quiet_for(resident, LOWEST_PRIORITY) < max(swap_wait, _lull(resident))
    return _quiet_for(resident, challenger.priority + 1) < _lull(resident)


def _gives_way(resident: Contender, challenger: Contender, swap_wait: float) -> bool:
    if resident.state != "ready":
        return resident.state == "yielding" or _is_load_given_up(resident, challenger)
    return _rest_of_stay(resident, challenger, swap_wait) <= 0


def _is_load_given_up(resident: Contender, challenger: Contender) -> bool:
    """A load that only a batch wants keeps no person waiting. It may well hang."""
    return resident.state == "loading" and resident.priority < LOWEST_PRIORITY <= challenger.priority


def _rest_of_stay(resident: Contender, challenger: Contender, swap_wait: float) -> float:
    if resident.state in ("yielding", "stopping") or _is_load_given_up(resident, challenger):
        return 0
    patience = swap_wait - (challenger.waited or 0)
    if resident.state == "loading":
        return max(patience, max(0, resident.load_seconds - resident.seconds) + resident.load_seconds)
    if _quiet_for(resident, min(challenger.priority, LOWEST_PRIORITY)) >= _lull(resident):
        return 0  # it is idle, or has only a batch's work
    has_equal_work = _quiet_for(resident, challenger.priority) < _lull(resident)
    return max(0, resident.load_seconds - resident.seconds, patience if has_equal_work else 0)
