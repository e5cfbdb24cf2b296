"""The errors for the queue's own limits and outages. Each names its setting."""

from llm_server.front.auth.caller import Caller
from llm_server.protocol.errors import ApiError
from llm_server.queue.errors import QueueOutOfMemory, QueueUnavailable
from llm_server.queue.messages import TurnNote, Verdict
from llm_server.settings.model import Settings

KEY_STAYS_HOME = "A hosted API has it, but your key's prompts stay on this site (overflow: false)."
ENGINE_UNHEARD = (
    "An engine on this site has not been heard from, and may have the model, so nothing answers in its place. "
    "Ask the admin to start it, to list its `models`, or to correct its `runs_on`."
)
OTHER_VECTORS = "A backend that knows it by another name is not used for embeddings, since its vectors may differ."


class StoppedByCaller(ApiError):
    """A client has cancelled its own request."""


def over_limit(verdict: Verdict, caller: Caller, settings: Settings, seconds_to_next_slot: float) -> ApiError:
    if verdict.outcome == "per_minute":
        message = f"You have made {caller.requests_per_minute} requests this minute (requests_per_minute)."
        return ApiError(429, message, "rate_limit_exceeded", retry_after=verdict.window_seconds)
    if verdict.outcome == "user_per_minute":
        limit = caller.user_limits.requests_per_minute
        message = f"You have made {limit} requests this minute (each_user.limits.requests_per_minute)."
        return ApiError(429, message, "rate_limit_exceeded", retry_after=verdict.window_seconds)
    if verdict.outcome == "user_requests":
        limit = caller.user_limits.queued_requests
        message = (
            f"You already have {limit} requests waiting (each_user.limits.queued_requests). Wait for one to finish."
        )
    elif verdict.outcome == "client_requests" and caller.user:
        message = (
            f"The users of this key have {caller.queued_requests} requests waiting (queued_requests), "
            "and nobody has more than you. Wait for one to finish."
        )
    elif verdict.outcome == "client_requests":
        setting = "queued_requests" if caller.key else "queued_requests_per_ip"
        message = f"You already have {caller.queued_requests} requests waiting ({setting}). Wait for one to finish."
    elif verdict.outcome == "client_bytes":
        message = f"Your waiting requests exceed {settings.queue.max_mb_per_client:g} MB (queue.max_mb_per_client)."
    elif verdict.outcome == "queue_bytes":
        message = f"The queue is full at {settings.queue.max_mb:g} MB (queue.max_mb). Try again shortly."
        return ApiError(429, message, "queue_full", retry_after=seconds_to_next_slot)
    else:
        return queue_full(settings, seconds_to_next_slot)
    return ApiError(429, message, "queue_limit_exceeded", retry_after=seconds_to_next_slot)


def queue_full(settings: Settings, retry_after: float) -> ApiError:
    message = f"The queue is full at {settings.queue.max_requests} requests (queue.max_requests). Try again shortly."
    return ApiError(429, message, "queue_full", retry_after=retry_after)


def queue_unavailable(error: QueueUnavailable) -> ApiError:
    problem = "is out of memory" if isinstance(error, QueueOutOfMemory) else "is unavailable"
    return ApiError(503, f"The queue's Redis {problem}. Try again shortly.", "queue_unavailable", retry_after=2)


def no_backend(model: str | None, settings: Settings, advice: str = "Try again later.") -> ApiError:
    subject = f"The model {model!r} has had no working backend" if model else "No backend has been working"
    message = f"{subject} for over {settings.timeouts.outage:g} s (timeouts.outage). {advice}"
    return ApiError(503, message, "no_backend", retry_after=10)


def load_failed(model: str, turn: TurnNote) -> ApiError:
    message = f"The model {model!r} could not be loaded: {turn.error}. The admin page has the details."
    return ApiError(503, message, "model_load_failed", retry_after=turn.retry_in)


def waited_too_long(settings: Settings, retry_after: float) -> ApiError:
    message = f"No slot came free within {settings.timeouts.queue:g} s (timeouts.queue). Try again later."
    error = ApiError(503, message, "queue_timeout", retry_after=retry_after)
    error.headers["x-should-retry"] = "false"  # an SDK would only queue it again
    return error


def client_left() -> ApiError:
    return ApiError(499, "The client closed the connection.", "client_left")


def rate_headers(verdict: Verdict, caller: Caller) -> dict[str, str]:
    limit = min(filter(None, (caller.requests_per_minute, caller.user_limits.requests_per_minute)), default=None)
    if limit is None:
        return {}
    return {
        "x-ratelimit-limit-requests": str(limit),
        "x-ratelimit-remaining-requests": str(verdict.requests_left),
        "x-ratelimit-reset-requests": f"{verdict.window_seconds:g}s",
    }
