"""Runs one line of a batch, and words its result."""

import secrets
from types import MappingProxyType

from llm_server.accounts.caller import Caller
from llm_server.api.content_blocks.serve import TRANSLATED, fitted, whole_reply
from llm_server.api.responses.reply import ResponseWriter
from llm_server.gateway.core import Gateway
from llm_server.gateway.inference import Inference
from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind
from llm_server.protocol.usage import Usage
from llm_server.queue.responses import ResponseStore
from llm_server.tasks.batches.plan import Line
from llm_server.tasks.batches.records import Batch
from llm_server.tasks.responses.turn import read_turn

RESPONSES = "/v1/responses"
KINDS: MappingProxyType[str, Kind] = MappingProxyType(
    {"/v1/chat/completions": "chat", "/v1/completions": "completion", "/v1/embeddings": "embedding", RESPONSES: "chat"}
)
# These say nothing about the line itself. Its model was there when the batch began, and is expected back.
_PASSING = frozenset(
    {
        *("no_backend", "backend_unreachable", "model_not_found", "queue_timeout", "queue_unavailable"),
        *("request_lost", "model_load_failed", "records_unavailable", "shutting_down", "cancelled"),
        *("banned", "no_group"),
    }
)


def is_worth_waiting_out(error: ApiError) -> bool:
    return error.code in _PASSING or (error.status in (401, 429) and error.original is None)


class LineRequest:
    """One try at a line. Making it raises ApiError, or else it must be closed."""

    def __init__(self, gateway: Gateway, batch: Batch, caller: Caller, request_id: str, body: Json) -> None:
        self._writer: ResponseWriter | None = None
        if batch.endpoint == RESPONSES:
            body |= {"store": False, "background": False}  # a large batch would push out everything else
            turn, chat = read_turn(ResponseStore(gateway.link), caller, gateway.settings.current, body)
            body = fitted(gateway, caller, chat)
        chosen = TRANSLATED if batch.endpoint == RESPONSES else ()
        self.inference: Inference = gateway.open(
            request_id, caller, KINDS[batch.endpoint], body, batch.id, chosen=chosen, is_batch=True
        )
        prepared = self.inference.prepared
        if batch.endpoint == RESPONSES:
            self._writer = ResponseWriter(request_id, prepared.shown_model, prepared.created, turn.asked, turn.plan)
            self.inference.may_truncate = turn.may_truncate

    def reply(self) -> tuple[bytes, Usage]:
        inference = self.inference
        reply = jsonio.dumps(whole_reply(inference, self._writer)) if self._writer else inference.reply()
        assert inference.usage is not None
        return reply, inference.usage


def result_of(line: Line, request_id: str, status: int, body: bytes) -> bytes:
    head = jsonio.dumps({"id": f"batch_req_{request_id}", "custom_id": line.custom_id, "error": None})
    response = b'{"status_code":%d,"request_id":"%b","body":%b}' % (status, request_id.encode(), body)
    return b'%b,"response":%b}' % (head[:-1], response)


def not_run(line: Line, ending: str) -> bytes:
    """The result of a line that was never answered. `ending` is "cancelled" or "expired"."""
    happened = "was cancelled" if ending == "cancelled" else "reached the end of its completion_window"
    error = {"code": f"batch_{ending}", "message": f"The batch {happened} before this line was answered."}
    result_id = f"batch_req_{secrets.token_hex(12)}"
    return jsonio.dumps({"id": result_id, "custom_id": line.custom_id, "error": error, "response": None})
