"""Counts a request's tokens with a backend's own tokenizer. That takes no slot, but counts against the rate."""

import contextlib
import secrets
from dataclasses import dataclass

import gevent

from llm_server.accounts.caller import Caller
from llm_server.gateway.catalog import open_to
from llm_server.gateway.live_catalog import LiveCatalog
from llm_server.gateway.prompt_size import read_prompt
from llm_server.protocol import jsonio
from llm_server.protocol.bounds import MAX_COUNTED_BYTES
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind, check_request
from llm_server.queue.front_client import FrontClient
from llm_server.queue.mailbox import Mailbox
from llm_server.queue.messages import Blob, End, MessageKind, Payload
from llm_server.settings.model import Settings

COUNT_SECONDS = 12


@dataclass(frozen=True)
class TokenCount:
    count: int
    tokens: list[int]  # empty unless the backend gave them
    estimated: bool

    @property
    def estimate_mark(self) -> Json:
        """The field that every dialect adds to a count which no engine has made."""
        return {"estimated": True} if self.estimated else {}


def count_tokens(
    queue: FrontClient, catalog: LiveCatalog, settings: Settings, caller: Caller, kind: Kind, body: Json
) -> TokenCount:
    """Counts a chat or completion request in the OpenAI form, or estimates it where no backend can count."""
    request = check_request(kind, body, None, settings.allow_media_urls)
    model = request.body["model"] = catalog.find_model(request.body.get("model"), caller, settings)
    counted, prompt = None, read_prompt(request)
    estimate, is_small = prompt.estimated_tokens, sum(map(len, prompt.blocks)) <= MAX_COUNTED_BYTES
    del prompt  # a copy of the text
    allowed = catalog.current.fitting(open_to(caller, model)._replace(may_use_hosted=False))  # not worth leaving for
    if is_small and (available := [backend for backend in allowed if backend.serves(model)]):
        least_busy = min(available, key=lambda backend: (backend.overflow is not None, backend.busy / backend.slots))
        counted = _ask_owner(queue, least_busy.id, Payload(kind, jsonio.dumps(request.body)))
    if counted is None:
        return TokenCount(estimate, [], estimated=True)
    return TokenCount(counted["count"], counted.get("tokens") or [], estimated=False)


def _ask_owner(queue: FrontClient, backend: str, payload: Payload) -> Json | None:
    call_id, mailbox = secrets.token_hex(12), Mailbox()
    try:
        if queue.ask_for_count(call_id, backend, payload.encode(), mailbox, COUNT_SECONDS):
            with contextlib.suppress(TimeoutError), gevent.Timeout(COUNT_SECONDS, TimeoutError):
                kind, data = mailbox.take()
                if kind is MessageKind.LARGE:
                    kind, data = queue.fetch(Blob.decode(data))
                return jsonio.object_or_none(End.decode(data).reply) if kind is MessageKind.END else None
        return None
    finally:
        queue.release(call_id, mailbox)
