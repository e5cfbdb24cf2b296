"""Runs one line of a batch, and words its result."""

import secrets
from types import MappingProxyType

from llm_server.accounts.caller import Caller
from llm_server.api.content_blocks.serve import TRANSLATED, fitted, whole_reply
from llm_server.api.responses.reply import ResponseWriter
from llm_server.gateway.inference import Inference
from llm_server.gateway.refusals import StoppedByAdmin
from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError
from llm_server.protocol.request import Kind
from llm_server.protocol.usage import Usage
from llm_server.server.bodies import BodyBudget, Held
from llm_server.server.context import new_request_id
from llm_server.tasks.batches.plan import Line
from llm_server.tasks.records import Batch
from llm_server.tasks.responses.lookup import Lookup
from llm_server.tasks.responses.store import ResponseStore
from llm_server.tasks.responses.turn import read_turn
from llm_server.tasks.service import Tasks
from llm_server.telemetry.outcome import Outcome

RESPONSES = "/v1/responses"
KINDS: MappingProxyType[str, Kind] = MappingProxyType(
    {"/v1/chat/completions": "chat", "/v1/completions": "completion", "/v1/embeddings": "embedding", RESPONSES: "chat"}
)
# These say nothing about the line itself. Its model was there when the batch began, and is expected back.
_PASSING = frozenset(
    {
        *("no_backend", "backend_unreachable", "queue_timeout", "queue_unavailable"),
        *("request_lost", "model_load_failed", "records_unavailable", "shutting_down", "cancelled"),
        *("banned", "no_group", "expired_group", "backend_unauthorized", "try_again", "storage_failed"),
    }
)
_BUSY = (408, 429, 503, 529)  # an engine's statuses that say nothing about the line either
_IN_DOUBT = (403, 500, 502, 504)


def obstacle_in(error: ApiError) -> ApiError | None:
    """What a line has to wait out, if its error says nothing about the line itself."""
    if isinstance(error, StoppedByAdmin):
        return None
    if error.code == "model_not_found" and error.original is None:
        return ApiError(404, "No backend that has been heard from has the model.", error.code)
    if error.code in _PASSING and error.original is None:
        return error
    if error.status in (401, 429) and not _is_an_engines(error):
        return error
    return engine_obstacle(error) if error.status in _BUSY else None


def is_in_doubt(error: ApiError) -> bool:
    """Engines answer so both to a line that they cannot handle, and to every line while something is wrong."""
    return _is_an_engines(error) and error.status in _IN_DOUBT


def engine_obstacle(error: ApiError) -> ApiError:
    """Without the engine's words, which may quote a prompt: the records keep it, and the admin sees it."""
    return ApiError(error.status, f"The model's engine answers with the status {error.status}.")


def _is_an_engines(error: ApiError) -> bool:
    return error.original is not None or error.code == "backend_error"


class LineRequest:
    """One try at a line."""

    def __init__(self, tasks: Tasks, batch: Batch, line: Line) -> None:
        self.outcomes: list[Outcome] = []  # not yet charged
        self._tasks = tasks
        self._batch = batch
        self._line = line
        self._id = new_request_id()

    def run(self, budget: BodyBudget) -> tuple[bytes, Usage]:
        """Its reply, or ApiError. Without a reply it counts no tokens, since it may be run again."""
        gateway = self._tasks.gateway
        caller = gateway.identifier.restore(self._batch.caller, gateway.settings.current)
        held, inference = Held(budget, caller, gateway.settings.current), None
        try:
            inference, writer = self._open(caller, held)
            self._line.body.clear()  # it may have long to wait
            response = whole_reply(inference, writer) if writer else None
            reply = jsonio.dumps(response) if response else inference.reply()
            assert inference.usage is not None
            details = response["usage"]["output_tokens_details"] if response else {}
            return reply, inference.usage._replace(reasoning=details.get("reasoning_tokens", inference.usage.reasoning))
        except BaseException as error:
            if inference:
                ended = ApiError(409, "The batch has ended, or another front has it.", "cancelled")
                is_deferred = isinstance(error, ApiError) and error.code != "cancelled" and obstacle_in(error)
                inference.hand_over(ended, bool(is_deferred))
            raise
        finally:
            held.release()
            if inference:
                inference.close()

    def _open(self, caller: Caller, held: Held) -> tuple[Inference, ResponseWriter | None]:
        gateway, batch, body, turn = self._tasks.gateway, self._batch, self._line.body, None
        if batch.endpoint == RESPONSES:
            body |= {"store": False, "background": False}  # a large batch would push out everything else
            turn, chat = read_turn(
                Lookup(ResponseStore(self._tasks), caller, gateway.settings.current, held.grow), body
            )
            body = fitted(gateway, caller, chat)
        kind, chosen, charge = KINDS[batch.endpoint], TRANSLATED if turn else (), self.outcomes.append
        inference = gateway.open(self._id, caller, kind, body, batch.id, chosen=chosen, is_batch=True, charge=charge)
        if turn is None:
            return inference, None
        inference.may_truncate, prepared = turn.may_truncate, inference.prepared
        return inference, ResponseWriter(self._id, prepared.shown_model, prepared.created, turn.asked, turn.plan)

    def result(self, status: int, body: bytes) -> bytes:
        head = jsonio.dumps({"id": f"batch_req_{self._id}", "custom_id": self._line.custom_id, "error": None})
        response = b'{"status_code":%d,"request_id":"%b","body":%b}' % (status, self._id.encode(), body)
        return b'%b,"response":%b}' % (head[:-1], response)


def not_run(line: Line, ending: str) -> bytes:
    """The result of a line that was never answered. `ending` is "cancelled" or "expired"."""
    happened = "was cancelled" if ending == "cancelled" else "reached the end of its completion_window"
    error = {"code": f"batch_{ending}", "message": f"The batch {happened} before this line was answered."}
    result_id = f"batch_req_{secrets.token_hex(12)}"
    return jsonio.dumps({"id": result_id, "custom_id": line.custom_id, "error": error, "response": None})
