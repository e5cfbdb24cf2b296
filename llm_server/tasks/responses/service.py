"""What all stored and background responses in one front process share."""

import contextlib

import flask

from llm_server.gateway.core import Gateway
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.response_news import ResponseNews
from llm_server.queue.responses import Ref, ResponseStore
from llm_server.runtime.loops import start_loop
from llm_server.tasks.leases import TakenOver, Tasks
from llm_server.tasks.responses.background import BackgroundResponse

SWEEP_SECONDS = 5


def current_responses() -> "StoredResponses":
    responses: StoredResponses = flask.current_app.extensions["responses"]
    return responses


class StoredResponses:
    def __init__(self, gateway: Gateway) -> None:
        self.store = ResponseStore(gateway.link)
        self.news = ResponseNews(gateway.settings.current.queue_url, self.store)
        self.tasks = Tasks(gateway, "background responses", self.store.running, self._resume)
        self._gateway = gateway
        gateway.on_start.append(self._start)

    def _start(self) -> None:
        start_loop("Expiring responses", self.store.drop_expired, SWEEP_SECONDS, expected=(QueueUnavailable,))

    def _resume(self, task: str) -> None:
        if seized := BackgroundResponse.seize(self._gateway, Ref.of_task(task)):
            response, chat, caller = seized
            response.resume(chat, caller)
            del seized, chat  # only its bytes are kept while it waits
            response.run()

    def cancel(self, ref: Ref) -> None:
        """Ends a background response, whether or not its holder is alive. The news only frees its slot sooner."""
        while seized := BackgroundResponse.seize(self._gateway, ref, to_cancel=True):
            with contextlib.suppress(TakenOver):
                seized[0].cancel()
        self._gateway.cancel(None, "The response was cancelled.", tag=ref.id)
