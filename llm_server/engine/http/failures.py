"""An error in each protocol's form."""

from dataclasses import dataclass
from typing import Self

from llm_server.engine.errors import EngineError, EngineStopped, InvalidRequest


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    @classmethod
    def of(cls, error: InvalidRequest | EngineError) -> Self:
        if isinstance(error, InvalidRequest):
            return cls(404 if error.code == "model_not_found" else 400, str(error), error.param, error.code)
        return cls(503 if isinstance(error, EngineStopped) else 500, str(error))

    def for_openai(self) -> dict[str, object]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def for_fastchat(self) -> dict[str, object]:
        if self.code == "context_length_exceeded":
            return {"text": self.message, "error_code": 40303}
        return {"text": self.message, "error_code": {400: 40001, 401: 40102, 413: 40001}.get(self.status, 50001)}
