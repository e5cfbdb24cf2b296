"""What becomes of a request once an attempt has failed: it is finished, tried again or failed. No I/O."""

from typing import Literal, NamedTuple

from llm_server.gateway import truncation
from llm_server.gateway.continuation import MAX_PAUSES, Transcript
from llm_server.gateway.prepare import Plan
from llm_server.protocol.errors import UNSUPPORTED, ApiError, is_too_long
from llm_server.protocol.usage import Usage
from llm_server.queue.messages import REASONING_NOT_RESUMED, Failure
from llm_server.scheduler.cluster import Cluster

MAX_BACKEND_FAILURES = 5
MAX_BACKENDS_BROKEN = 2  # so a request that crashes engines takes down two at most
MAX_LOSSES = 10
FIRST_BACK_OFF_SECONDS = 0.1


class Setbacks(NamedTuple):
    """What has gone wrong with a request so far."""

    backend_failures: int = 0
    broken: frozenset[str] = frozenset()  # the backends that died on it
    losses: int = 0
    pauses: int = 0
    cuts: int = 0  # of a prompt that was too long
    declines: int = 0

    @property
    def attempts(self) -> int:
        return 1 + self.backend_failures + self.losses + self.cuts + self.declines


class Situation(NamedTuple):
    plan: Plan  # of the attempt that has failed
    backend: str  # on which it ran, if it did
    setbacks: Setbacks
    transcript: Transcript
    seen: Literal["nothing", "events", "parts"]  # what the client has of the reply
    may_truncate: bool
    age: float = 0  # seconds since the request arrived


class Finish(NamedTuple):
    """Nothing was missing but the reply's end."""

    last_events: bytes
    usage: Usage


class TryAgain(NamedTuple):
    plan: Plan
    setbacks: Setbacks
    transcript: Literal["keep", "drop", "rewrite"] = "keep"  # to rewrite is to have the engine write its start again
    after_seconds: float = 0


class Fail(NamedTuple):
    error: ApiError


def next_step(failure: Failure, now: Situation, cluster: Cluster) -> Finish | TryAgain | Fail:
    plan, setbacks, transcript = now.plan, now.setbacks, now.transcript
    if now.seen == "parts":
        return Fail(failure.error)
    if failure.cause == "moved":
        if transcript.is_empty:
            return TryAgain(plan, setbacks)
        failure = failure._replace(cause="lost")
    if elsewhere := _passed_on(failure, now, cluster):
        failure, now = failure._replace(cause="declined"), now._replace(plan=elsewhere)
    elif shorter := _shortened(failure, now):
        return TryAgain(shorter, setbacks._replace(cuts=setbacks.cuts + 1))
    if finish := _finish_if_whole(plan, transcript):
        return finish
    cannot_reason_on = failure.error.code == REASONING_NOT_RESUMED and transcript.has_only_reasoned
    if cannot_reason_on or failure.cause == "in_doubt":
        return _try_again(failure._replace(cause="lost"), now, cluster, "rewrite")
    return _try_again(failure, now, cluster, "keep")


def _passed_on(failure: Failure, now: Situation, cluster: Cluster) -> Plan | None:
    """The plan without the backend that has failed, if that one's answer says nothing about the others'.

    That holds for any error of a hosted or overflow backend, and for an option that one of our own engines lacks.
    """
    backend, needs = cluster.backends.get(now.backend), now.plan.requirements
    if backend is None or failure.cause not in ("final", "refused", "broken"):
        return None
    needs = needs._replace(declined_by=f"{needs.declined_by} {backend.id}".strip())
    if backend.hosted or (backend.overflow is not None and failure.cause != "broken"):
        # After a passing fault it is asked again, rather than wait for an engine that is down.
        others = cluster.fitting(needs) if failure.cause == "final" else cluster.serving(needs)
    elif failure.error.code == UNSUPPORTED:
        others = [other for other in cluster.serving(needs) if other.overflow is None]
    else:
        return None
    return now.plan._replace(requirements=needs) if others else None


def _shortened(failure: Failure, now: Situation) -> Plan | None:
    may_cut = now.may_truncate and now.seen == "nothing" and now.setbacks.cuts < truncation.MAX_CUTS
    if may_cut and is_too_long(failure.error) and (shorter := truncation.shortened(now.plan.prepared)):
        return now.plan._replace(prepared=shorter, requirements=now.plan.requirements._replace(least_context=0))
    return None


def _finish_if_whole(plan: Plan, transcript: Transcript) -> Finish | None:
    request, last_events = plan.prepared.request, b""
    if transcript.is_empty:
        return None
    if not transcript.has_finished(request):
        is_at_length = request.work == 1 and request.max_tokens is not None and transcript.tokens >= request.max_tokens
        if not is_at_length or transcript.obstacle(request):
            return None
        last_events = transcript.length_reached(request)
    prompt_tokens = transcript.prompt_tokens or plan.prepared.prompt_tokens
    return Finish(last_events, Usage(prompt_tokens, transcript.tokens, estimated=True))


def _try_again(
    failure: Failure, now: Situation, cluster: Cluster, fate: Literal["keep", "drop", "rewrite"]
) -> TryAgain | Fail:
    prepared, transcript, is_pause = now.plan.prepared, now.transcript, failure.cause == "paused"
    if failure.cause == "final":
        return Fail(failure.error)
    if now.seen == "nothing" and not transcript.is_empty and not _is_worth_continuing(failure, now, cluster):
        transcript, fate = Transcript(), "drop"
    if transcript.tokens and not prepared.settings.failover and not is_pause:
        return _cannot_continue(failure, "failover is off")
    if not transcript.is_empty and (obstacle := transcript.obstacle(prepared.request)):
        return _cannot_continue(failure, obstacle)
    setbacks = _with(now.setbacks, failure, now.backend)
    if _are_too_many(setbacks):
        return _give_up(failure.error)
    if setbacks.pauses >= MAX_PAUSES and not prepared.requirements.is_batch:
        prepared = prepared._replace(pausable=False)
    requirements = now.plan.requirements._replace(
        continues=prepared.request.kind if transcript.tokens and not transcript.has_only_reasoned else "",
        failed_on="" if failure.cause in ("lost", "paused", "declined") else now.backend,
    )
    keeps_place = failure.cause == "declined" and not transcript.tokens
    plan = Plan(prepared, requirements, paused_on=now.backend if is_pause else "", age=now.age if keeps_place else 0)
    if _nobody_could_continue(failure, plan, cluster):
        return _cannot_continue(failure, "no backend of this model is known to continue replies")
    return TryAgain(plan, setbacks, fate, _back_off_seconds(failure, plan, setbacks, cluster))


def _is_worth_continuing(failure: Failure, now: Situation, cluster: Cluster) -> bool:
    """For a reply of which nobody has seen the start, so that it could as well begin again."""
    prepared, transcript = now.plan.prepared, now.transcript
    is_allowed = prepared.settings.failover or failure.cause == "paused"
    if not (is_allowed and transcript.tokens) or failure.error.code == REASONING_NOT_RESUMED:
        return False
    continuing = prepared.requirements._replace(continues=prepared.request.kind)
    return not transcript.obstacle(prepared.request) and bool(cluster.serving(continuing))


def _with(setbacks: Setbacks, failure: Failure, backend: str) -> Setbacks:
    if failure.cause == "paused":
        return setbacks._replace(pauses=setbacks.pauses + 1)
    if failure.cause == "lost":
        return setbacks._replace(losses=setbacks.losses + 1)
    if failure.cause == "declined":  # at most once by each backend
        return setbacks._replace(declines=setbacks.declines + 1)
    broken = setbacks.broken | {backend} if failure.cause == "broken" else setbacks.broken
    return setbacks._replace(backend_failures=setbacks.backend_failures + 1, broken=broken)


def _are_too_many(setbacks: Setbacks) -> bool:
    return (
        setbacks.losses >= MAX_LOSSES
        or setbacks.backend_failures >= MAX_BACKEND_FAILURES
        or len(setbacks.broken) >= MAX_BACKENDS_BROKEN
    )


def _nobody_could_continue(failure: Failure, plan: Plan, cluster: Cluster) -> bool:
    if failure.cause == "lost" and not all(backend.contexts for backend in cluster.backends.values()):
        return False  # Redis has lost its data, and has not heard of every backend again
    needs = plan.requirements
    return bool(needs.continues) and needs.model in cluster.models and not cluster.fitting(needs)


def _back_off_seconds(failure: Failure, plan: Plan, setbacks: Setbacks, cluster: Cluster) -> float:
    """None if another backend can take it; else longer each time."""
    if failure.cause in ("paused", "declined"):
        return 0
    if failure.cause == "lost":
        return FIRST_BACK_OFF_SECONDS * (setbacks.losses - 1)
    has_others = any(backend.id != plan.requirements.failed_on for backend in cluster.serving(plan.requirements))
    return 0 if has_others else FIRST_BACK_OFF_SECONDS * 2.0 ** (setbacks.backend_failures - 1)


def _give_up(error: ApiError) -> Fail:
    error.headers["x-should-retry"] = "false"
    if error.status == 429:
        error.headers["Retry-After"] = "1"
    return Fail(error)


def _cannot_continue(failure: Failure, obstacle: str) -> Fail:
    error = failure.error
    message = f"{error.message} The reply cannot be continued, because {obstacle}."
    return Fail(ApiError(error.status, message, error.code))
