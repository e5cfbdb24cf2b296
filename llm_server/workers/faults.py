"""Says what a failed call to a backend means for the request: its error, and whether to try again."""

from collections.abc import Callable

from llm_server.backends.transport import BackendUnreachable
from llm_server.protocol.errors import ApiError
from llm_server.queue.messages import Failure

RETRIED_STATUSES = (429, 502, 503, 504)


def failure_for(fault: Exception, has_output: bool, has_died: Callable[[], bool]) -> Failure:
    """`has_died` checks the backend. A 500 is the request's own fault only if the engine has outlived it."""
    if isinstance(fault, BackendUnreachable):
        return Failure(ApiError(502, "The backend could not be reached.", "backend_unreachable"), "refused")
    if isinstance(fault, TimeoutError):
        return Failure(ApiError(504, f"The backend timed out: {fault}.", "backend_timeout"), "broken")
    if not isinstance(fault, ApiError):
        return Failure(ApiError(502, f"The backend failed: {fault}.", "backend_failed"), "broken")
    if fault.status in RETRIED_STATUSES:
        return Failure(fault, "broken" if has_output else "refused")
    if fault.status >= 500 and fault.status != 501 and has_died():
        return Failure(ApiError(502, "The backend failed: its engine has died.", "backend_failed"), "broken")
    return Failure(fault, "final")
