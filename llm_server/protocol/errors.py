"""The error that reaches a client. Each dialect renders it in its own shape."""

import math
import re
from typing import Any

from llm_server.protocol import jsonio
from llm_server.protocol.jsonio import Json

UNSUPPORTED = "unsupported_parameter"  # the code of a refusal that another kind of engine might not give


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        *,
        param: str | None = None,
        retry_after: float | None = None,
        original: Json | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param
        self.original = original  # a backend's own error object, passed on as it is
        self.headers = {} if retry_after is None else {"Retry-After": str(max(1, math.ceil(retry_after)))}

    def drop_frames(self) -> None:
        """Once it has been handled. Its frames hold the request's body, and often this error too, which is a cycle."""
        self.__traceback__ = self.__context__ = self.__cause__ = None

    def openai_body(self) -> Json:
        if self.original:
            return {"error": self.original}
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = kinds.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


def bad_field(field: str, problem: str) -> ApiError:
    return ApiError(400, f"'{field}' {problem}.", "invalid_value", param=field)


def is_too_long(error: ApiError) -> bool:
    """Whether the prompt was too long for the model."""
    return error.code == "context_length_exceeded"


def backend_error(status: int | None, body: Json) -> ApiError:
    """Read any engine's error object. Inside a stream there is no status, so its `code` stands in."""
    inner = body.get("error")
    details: Json = inner if isinstance(inner, dict) else body
    code = details.get("code")
    if status is None:
        status = code if isinstance(code, int) and 400 <= code <= 599 else 500
    message: Any = details.get("message") or details.get("detail") or inner or f"The backend answered {status}."
    if not isinstance(message, str):
        message = jsonio.dumps(message).decode()
    usable = isinstance(inner, dict) and inner.get("message") == message
    # The code goes into the log, the history and spans, so a sentence, which may quote a prompt, will not do.
    name = code if isinstance(code, str) and re.fullmatch(r"[\w.:-]{1,64}", code, re.ASCII) else "backend_error"
    return ApiError(status, message, name, original=details if usable else None)


class MalformedOutput(Exception):
    """A backend sent something that its protocol does not allow."""
