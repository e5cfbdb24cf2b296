"""Stores a response that its client waits for."""

import contextlib

from llm_server.api.responses.reply import ResponseWriter
from llm_server.gateway.inference import Inference
from llm_server.protocol.jsonio import Json
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.responses import ResponseStore
from llm_server.server.context import RequestContext
from llm_server.tasks.responses.lookup import new_ref
from llm_server.tasks.responses.turn import Turn, room_in


class StoringWriter(ResponseWriter):
    """Stores the response before its client sees it end, so the next request can refer to it through any front."""

    def __init__(self, context: RequestContext, inference: Inference, turn: Turn) -> None:
        prepared = inference.prepared
        self._person, self._ref = prepared.caller.principal.person, new_ref(prepared.caller)
        super().__init__(
            self._ref.id.removeprefix("resp_"), prepared.shown_model, prepared.created, turn.asked, turn.plan
        )
        self._context = context
        self._inputs = turn.inputs

    def snapshot(self, status: str, **fields: object) -> Json:
        response = super().snapshot(status, **fields)
        if response["store"] and status not in ("queued", "in_progress"):
            response["store"] = self._store(response)
        return response

    def _store(self, response: Json) -> bool:
        """Returns whether it was stored. The client gets the reply either way."""
        settings = self._context.settings
        store, seconds = ResponseStore(self._context.gateway.link), settings.responses.keep_hours * 3600
        with contextlib.suppress(QueueUnavailable):
            return store.save(self._ref, self._person, self._inputs, response, room_in(settings), seconds) == "done"
        return False
