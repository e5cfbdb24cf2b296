"""text-generation-webui's streaming websocket. Each request is answered by text frames and a `stream_end`."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Iterator

from flask import Blueprint, Response
from wsproto.frame_protocol import CloseReason

from llm_server.accounts.caller import address_id, bearer_token
from llm_server.api.textgen import common
from llm_server.api.textgen.output import read_output
from llm_server.gateway.attempt import KeepAlive, Wait
from llm_server.gateway.inference import Inference
from llm_server.gateway.refusals import StoppedByCaller
from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError
from llm_server.protocol.fields import optional, parse_and_weigh
from llm_server.protocol.jsonio import Json
from llm_server.server.bodies import Held
from llm_server.server.context import RequestContext, current_context, new_request_id
from llm_server.server.errors import answer_errors_with
from llm_server.server.guards import public
from llm_server.server.responses import as_api_error
from llm_server.server.websocket import Detached, WebSocket
from llm_server.settings.model import MEGABYTE
from llm_server.telemetry.outcome import names_in, refused_outcome

MB_BEFORE_A_KEY = 1  # the key may be inside the frame, so this much has to be read from anybody
QUEUE_UPDATE_SECONDS = 0.5
DRAIN_CHECK_SECONDS = 0.5


def routes() -> Blueprint:
    blueprint = public(Blueprint("webui_socket", __name__))  # the key may come in each frame, where it is checked
    answer_errors_with(blueprint, common.kobold_error)
    sockets_by_address: Counter[str] = Counter()

    @blueprint.route("/api/v1/stream", websocket=True)
    def stream() -> Response:
        connection = Connection(current_context())
        with _counted(connection, sockets_by_address):
            connection.run()
        return Detached()

    return blueprint


@contextlib.contextmanager
def _counted(connection: "Connection", sockets: Counter[str]) -> Iterator[None]:
    address, most = address_id(connection.payer.address), current_context().settings.limits.sockets_per_ip
    if most is not None and sockets[address] >= most and not connection.payer.is_system:
        message = f"Your address has {most} websockets open (limits.sockets_per_ip). Close one, or reuse it."
        raise ApiError(429, message, "too_many_sockets", retry_after=1)
    sockets[address] += 1
    try:
        yield
    finally:
        sockets[address] -= 1
        if not sockets[address]:
            del sockets[address]


class Connection:
    def __init__(self, context: RequestContext) -> None:
        self._gateway = context.gateway
        self._context = context
        self._text_frames = 0
        self._details: Json | None = None  # for `stream_end`, if the request asks for status_updates
        self._inference: Inference | None = None
        try:
            self.payer, self._is_known = context.caller, True  # who is charged for the frames that this socket holds
        except ApiError as error:
            if error.status != 401:
                raise
            self.payer, self._is_known = context.gateway.identifier.anonymous(context.environ, context.settings), False
        self._held = Held(context.body_budget, self.payer, context.settings)

    def run(self) -> None:
        self._socket = WebSocket(self, self._gateway.settings.current.timeouts)
        self._socket.on_end = self._abort
        try:
            has_explained = False
            frame = self._socket.receive(DRAIN_CHECK_SECONDS)  # a first request in transit is served even in a drain
            while frame is not None or (frame := self._next_frame()) is not None:
                has_explained = self._serve(frame)
                self._held.grow(-len(frame))
                frame = None
            if (end := self._socket.end) and not has_explained and end.code != "client_left":
                self._text_frames = 0
                self._send_end(end)
        finally:
            self._held.release()
            self._socket.close(CloseReason.GOING_AWAY if self._gateway.is_draining else None)

    def take(self, more: int, message_size: int) -> None:
        settings = self._gateway.settings.current
        if message_size > settings.limits.body_mb * MEGABYTE:
            raise ApiError(413, f"The request is over {settings.limits.body_mb:g} MB (limits.body_mb).", "too_large")
        if not self._is_known and self._held.size + more > MB_BEFORE_A_KEY * MEGABYTE:
            message = f"A socket's first request may have {MB_BEFORE_A_KEY} MB, unless the handshake has the key."
            raise ApiError(413, message, "too_large")
        self._held.grow(more)

    def _next_frame(self) -> bytes | None:
        """The next request. None once the socket has ended, has idled too long, or is idle in a drain."""
        deadline = time.monotonic() + self._gateway.settings.current.timeouts.client
        while (frame := self._socket.receive(0 if self._gateway.is_draining else DRAIN_CHECK_SECONDS)) is None:
            if self._socket.end or self._gateway.is_draining or time.monotonic() > deadline:
                break
        return frame

    def _serve(self, frame: bytes) -> bool:
        """Answers one request. Returns whether the reply has told the client why the socket is ending."""
        gateway = self._gateway
        request_id, caller, failure, self._text_frames = new_request_id(), self.payer, None, 0
        self._details, names, gained = None, {}, Held(self._context.body_budget, caller, gateway.settings.current)
        rated = caller  # a refusal counts against the frame's key only once that has been checked
        try:
            gateway.body_pacer.wait_for_slice(len(frame), caller.principal.account)
            given, weight = parse_and_weigh(frame)
            gained.overdraw(weight)
            names = names_in(given)
            caller = gateway.identifier.presented(self._context.environ, gateway.settings.current, _key_in(given))
            self._details = {"request_id": request_id} if optional(given, "status_updates", bool) else None
            caller = rated = gateway.identifier.identify(
                self._context.environ, gateway.settings.current, _key_in(given)
            )
            self._is_known = True
            wants_places = optional(given, "queue_updates", bool) or self._details
            generation = common.generation_in(gateway, given)
            self._inference = gateway.open(request_id, caller, *generation, traced=self._context.traced)
            del given, generation  # only its bytes are kept while it waits
            gained.release()
            gained.grow_to_fit(self._inference.prepared.request, len(frame))
            self._context.set_busy(True)
            if self._socket.end:
                raise self._socket.end
            self._relay(self._inference, QUEUE_UPDATE_SECONDS if wants_places else math.inf)
        except Exception as error:
            failure = as_api_error(error)
            if failure.status != 401 and not (self._inference and self._inference.rate):
                failure = gateway.rates.count_refused(rated, gateway.settings.current, failure)
            self._abort(failure)
            if self._inference is None:
                gateway.record(refused_outcome(request_id, caller, failure, names))
        finally:
            gained.release()
            if self._inference is not None:
                self._inference.close()
            self._inference = None
        self._send_end(None if isinstance(failure, StoppedByCaller) else failure)
        self._context.set_busy(False)
        return failure is not None and failure is self._socket.end

    def _relay(self, inference: Inference, keep_alive_seconds: float) -> None:
        for item in inference.events(keep_alive_seconds, keep_alive_seconds):
            if isinstance(item, KeepAlive):
                if self._details:
                    self._send(event="status", **_status(inference, item.wait))
                elif item.wait and item.wait.position:
                    seconds = round(item.wait.seconds or 0, 1)
                    self._send(event="queue", position=item.wait.position, estimated_wait=seconds)
                continue
            output = read_output(item)
            if output.finish_reason and self._details:
                self._details["finish_reason"] = output.finish_reason
            if output.reasoning:
                self._send(event="reasoning_stream", text=output.reasoning)
            if output.text:
                self._send(event="text_stream", message_num=self._text_frames, text=output.text)
                self._text_frames += 1

    def _send_end(self, error: ApiError | None) -> None:
        problem = {"error": error.message, "status": error.status, "code": error.code} if error else {}
        if self._details and error and "Retry-After" in error.headers:
            self._details["retry_after"] = int(error.headers["Retry-After"])
        self._send(event="stream_end", message_num=self._text_frames, **problem, **self._details or {})

    def _send(self, **frame: object) -> None:
        self._socket.send(jsonio.dumps(frame).decode())

    def _abort(self, reason: ApiError) -> None:
        if self._inference is not None:
            self._inference.abort(reason)


def _status(inference: Inference, wait: Wait | None) -> Json:
    """Why nothing has come for a moment."""
    if wait is None:
        return {"state": "running" if inference.status == "running" else "waiting"}
    if wait.reason == "down":
        return {"state": "down"}
    state, seconds = "loading" if wait.reason == "loading" else "waiting", wait.seconds and round(wait.seconds, 1)
    return {"state": state, "reason": wait.reason, "position": wait.position, "estimated_wait": seconds}


def _key_in(frame: Json) -> str | None:
    """The key in a request. A browser cannot set headers on a handshake, so clients merge them into the frame."""
    headers = {name.lower(): value for name, value in frame.items() if isinstance(value, str)}
    return headers.get("x-api-key") or bearer_token(headers.get("authorization", "")) or None
