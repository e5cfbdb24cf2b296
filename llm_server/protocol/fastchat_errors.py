"""FastChat reports a failure as `{"text": message, "error_code": number}`, in a reply whose status is 200."""

from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json

_TOO_LONG = 40303
_INVALID, _INTERNAL = 40001, 50001
# The first pair with a given status is the one that is written.
_STATUSES = (
    *((_INVALID, 400), (40302, 400), (_TOO_LONG, 400)),
    *((40102, 401), (40101, 401), (40103, 403), (40301, 404)),
    *((42901, 429), (42902, 429), (42903, 503), (50005, 503), (50006, 504)),
)


def raise_if_failed(reply: Json) -> Json:
    if not (number := reply.get("error_code")):
        return reply
    status = next((status for known, status in _STATUSES if known == number), 500)
    message = str(reply.get("text") or "The worker failed.")[:2000]
    raise ApiError(status, message, "context_length_exceeded" if number == _TOO_LONG else "backend_error")


def failure_body(error: ApiError) -> Json:
    other = _INVALID if error.status < 500 else _INTERNAL
    number = next((number for number, status in _STATUSES if status == error.status), other)
    return {
        "text": error.message,
        "error_code": _TOO_LONG if error.code == "context_length_exceeded" else number,
    }
