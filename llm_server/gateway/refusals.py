"""The errors for outages and waits that are too long. Each names its setting."""

from types import MappingProxyType

from llm_server.protocol.errors import ApiError
from llm_server.queue.connection import QueueOutOfMemory, QueueUnavailable
from llm_server.scheduler.backends import LoadState
from llm_server.scheduler.jobs import Reason
from llm_server.settings.model import Settings

KEY_STAYS_HOME = "A hosted API has it, but your key's prompts stay on this site (overflow: false)."
KEY_AVOIDS_WORKERS = "A joined worker has it, but your key's prompts stay off those (joined: false)."
WORKERS_AWAY = "Its workers are all away. Try again later, or send a batch, which waits for them."
NO_WORKER = "No worker has joined with it. Check its name against /v1/models, or try again later."
ENGINE_UNHEARD = (
    "An engine on this site has not been heard from, and may have the model, so nothing answers in its place. "
    "Ask the admin to start it, to list its `models`, or to correct its `runs_on`."
)
OTHER_VECTORS = "A backend that knows it by another name is not used for embeddings, since its vectors may differ."

_AWAITED = MappingProxyType(
    {
        "cache": "No room came free in an engine's cache",
        "loading": "The model was not loaded",
        "own_limit": "You are at your limit of simultaneous requests, and this one's turn did not come",
        "quota": "Your quota or token rate left no room for this request",
        "down": "No backend came back",
    }
)


class StoppedByAdmin(ApiError):
    """The admin has cancelled this very request, so nothing sends it again."""


class StoppedByCaller(ApiError):
    """A client has cancelled its own request."""


def queue_unavailable(error: QueueUnavailable) -> ApiError:
    problem = "is out of memory" if isinstance(error, QueueOutOfMemory) else "is unavailable"
    return ApiError(503, f"The queue's Redis {problem}. Try again shortly.", "queue_unavailable", retry_after=2)


def no_backend(model: str | None, settings: Settings, advice: str = "Try again later.") -> ApiError:
    subject = f"The model {model!r} has had no working backend" if model else "No backend has been working"
    message = f"{subject} for over {settings.timeouts.outage:g} s (timeouts.outage). {advice}"
    return ApiError(503, message, "no_backend", retry_after=10)


def load_failed(model: str, load: LoadState) -> ApiError:
    message = f"The model {model!r} could not be loaded: {load.error}. The admin page has the details."
    return ApiError(503, message, "model_load_failed", retry_after=load.retry_in)


def waited_too_long(settings: Settings, reason: Reason, retry_after: float) -> ApiError:
    awaited = _AWAITED.get(reason, "No slot came free")
    message = f"{awaited} within {settings.timeouts.queue:g} s (timeouts.queue). Try again later."
    error = ApiError(503, message, "queue_timeout", retry_after=retry_after)
    error.headers["x-should-retry"] = "false"  # an SDK would only queue it again
    return error


def no_room_in_time(settings: Settings, expected: float) -> ApiError:
    """`Retry-After` is when the line will be short enough, if nobody else joins it."""
    longest = settings.timeouts.queue
    message = (
        f"The engines' caches are full of other sessions. This one would wait about {expected:.0f} s for room, and may "
        f"wait {longest:g} s (timeouts.queue). Try again later, or run fewer agents at once."
    )
    return ApiError(503, message, "queue_timeout", retry_after=expected - longest)


def client_left() -> ApiError:
    return ApiError(499, "The client closed the connection.", "client_left")
