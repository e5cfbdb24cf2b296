"""Says what a failed call to a backend means: the request's error, whether to try again, and a line for the admin."""

from collections.abc import Callable

from llm_server.backends.statuses import TRY_AGAIN
from llm_server.backends.transport import BackendBroke, BackendUnreachable
from llm_server.protocol.errors import ApiError, MalformedOutput
from llm_server.queue.messages import Failure

BACKEND_FAULTS = (ApiError, BackendUnreachable, BackendBroke, MalformedOutput, TimeoutError)


def failure_for(fault: Exception, has_output: bool, has_died: Callable[[], bool]) -> Failure:
    """What the front is told. A 500 is the request's own fault only if the engine outlives it, as `has_died` checks."""
    if isinstance(fault, BackendUnreachable):
        return Failure(ApiError(502, "The backend could not be reached.", "backend_unreachable"), "refused")
    if isinstance(fault, TimeoutError):
        return Failure(ApiError(504, f"The backend timed out: {fault}.", "backend_timeout"), "broken")
    if not isinstance(fault, ApiError):
        return Failure(ApiError(502, f"The backend failed: {fault}.", "backend_failed"), "broken")
    # A gateway reports a crash with 502 or 504. An engine that is still loading answers 503, and fails its checks too.
    if fault.status >= 500 and fault.status not in (501, 503) and has_died():
        return Failure(ApiError(502, "The backend failed: its engine has died.", "backend_failed"), "broken")
    if fault.status in TRY_AGAIN:
        return Failure(fault, "broken" if has_output else "refused")
    return Failure(fault, "final")


def describe_fault(error: Exception, quote: bool = True) -> str:
    """A few words for the admin. Pass `quote=False` for an answer to a client's request, which may hold the prompt."""
    if not isinstance(error, ApiError):
        return str(error) or type(error).__name__
    if error.code == "backend_unauthorized":
        return "it answered 401; check its api_key"
    if error.status in (401, 403):
        return f"it answered {error.status}; check its api_key"
    return f"it answered {error.status}" + (f": {error.message[:200]}" if quote else "")
