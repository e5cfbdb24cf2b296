"""Calls that need no slot, but count against the caller's rate: token counts, and stopping a request."""

import contextlib
import secrets
from dataclasses import dataclass

import gevent

from llm_server.front.auth.caller import Caller
from llm_server.front.gateway import Gateway
from llm_server.front.inference import refusals
from llm_server.front.inference.prompt_size import read_prompt
from llm_server.protocol import jsonio
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind, check_request
from llm_server.queue.errors import QueueUnavailable
from llm_server.queue.link import LARGE_BYTES
from llm_server.queue.mailbox import Mailbox
from llm_server.queue.messages import Verdict

COUNT_SECONDS = 12


@dataclass(frozen=True)
class TokenCount:
    count: int
    tokens: list[int]  # empty unless the backend gave them
    estimated: bool


def count_tokens(gateway: Gateway, caller: Caller, kind: Kind, body: Json) -> TokenCount:
    """`body` is a chat or completion request in the OpenAI form."""
    request = check_request(kind, body, None, gateway.settings.current.allow_media_urls)
    model = request.body["model"] = gateway.find_model(request.body.get("model"), caller)
    available = [backend for backend in gateway.catalog.models.get(model, ()) if backend.available]
    backend = min(available, key=lambda backend: backend.busy / backend.slots).id if available else ""
    counted = _ask_owner(gateway, caller, backend, jsonio.dumps({"kind": kind, "body": request.body}))
    if counted is None:
        return TokenCount(read_prompt(request).estimated_tokens, [], estimated=True)
    return TokenCount(counted["count"], counted.get("tokens") or [], estimated=False)


def _ask_owner(gateway: Gateway, caller: Caller, backend: str, order: bytes) -> Json | None:
    link, errand = gateway.link, secrets.token_hex(12)
    mailbox = gateway.mailboxes[errand.encode()] = Mailbox(lambda: None)
    try:
        if len(order) > LARGE_BYTES:
            _run(gateway, caller, "count", errand, b"", "")  # so that a caller over its rate stores nothing
            link.put_blob(errand, order, COUNT_SECONDS)
            verdict = _run(gateway, None, "count", errand, f"{backend} {link.process} ".encode(), backend)
        else:
            verdict = _run(gateway, caller, "count", errand, f"{backend} {link.process} ".encode() + order, backend)
        with contextlib.suppress(TimeoutError), gevent.Timeout(COUNT_SECONDS, TimeoutError):
            kind, data = mailbox.take() if verdict.backend else (b"lost", b"")
            return jsonio.object_or_none(link.take_blob(f"{errand}/1") if kind == b"large-end" else data)
        return None
    finally:
        gateway.mailboxes.pop(errand.encode(), None)


def stop_requests(gateway: Gateway, asker: Caller | None, message: str, **match: str) -> None:
    """On every front, end the requests whose `request`, `client`, `user` and `tag` equal those that are given.

    They end with ApiError(409, message, "cancelled"). `asker` is None for the admin, who has no rate.
    """
    _run(gateway, asker, "stop", "-", jsonio.dumps({"match": match, "message": message}), "*")


def _run(gateway: Gateway, caller: Caller | None, kind: str, errand: str, data: bytes, target: str) -> Verdict:
    client, per_minute = (caller.queue_id, caller.requests_per_minute or "") if caller else ("", "")
    try:
        verdict = Verdict.from_reply(gateway.link.call("send_control", client, per_minute, kind, errand, data, target))
    except QueueUnavailable as error:
        raise refusals.queue_unavailable(error) from None
    if caller and verdict.outcome != "accepted":
        raise refusals.over_limit(verdict, caller, gateway.settings.current, 1)
    return verdict
