"""A request made ready for the queue: checked, given a model, and measured."""

import time
from typing import TYPE_CHECKING, NamedTuple

from llm_server.front.auth.caller import Caller
from llm_server.front.catalog import Placement, Requirements
from llm_server.front.http.body_budget import MEGABYTE
from llm_server.front.inference.prompt_size import prefix_hashes, read_prompt
from llm_server.protocol import jsonio
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Kind, Request, check_request
from llm_server.queue import redis_keys
from llm_server.queue.messages import RETRY_PRIORITY, without_lifted
from llm_server.settings.model import Settings

if TYPE_CHECKING:
    from llm_server.front.gateway import Gateway


class PreparedRequest(NamedTuple):
    request: Request
    caller: Caller
    settings: Settings
    reply_id: str
    shown_model: str  # the name that the client used
    requirements: Requirements
    prompt_tokens: int  # an estimate
    prefixes: list[tuple[str, int]]
    created: int

    def order(self, body: Json) -> bytes:
        """What the daemon needs to run one attempt."""
        request = self.request
        order = {
            "kind": request.kind,
            "stream": request.stream,
            "id": self.reply_id,
            "model": self.shown_model,
            "sequences": request.sequences,
            "max_tokens": request.max_tokens,
            "prompt_tokens": self.prompt_tokens,
            "body": body,
        }
        try:
            return jsonio.dumps(order, allow_nan=False)
        except OverflowError:
            raise ApiError(400, "The request holds NaN or Infinity, which JSON lacks.", "invalid_json") from None

    def job(
        self, job_id: str, front: str, requirements: Requirements, placement: Placement, size: int, has_had_turn: bool
    ) -> Json:
        """What the scheduler needs."""
        request, caller = self.request, self.caller
        job = {
            "id": job_id,
            "front": front,
            "client": caller.queue_id,
            "user": caller.user,
            "model": redis_keys.safe(requirements.model),
            "priority": caller.priority + RETRY_PRIORITY * (has_had_turn + bool(requirements.continues)),
            "context": placement.context,
            "avoid": placement.avoid,
            "continues": requirements.continues,
            "bytes": size,
            "prompt_cost": self.prompt_tokens * max(1, request.work // request.prompts),
        }
        if self.prefixes:
            job["hashes"] = [digest for digest, _ in self.prefixes]
        if caller.is_system:
            job["system"] = True
        return job

    def terms(self, is_admitted: bool) -> Json:
        """The limits on admission apply once, not to later attempts."""
        caller, queue = self.caller, self.settings.queue
        terms: Json = {"weight": caller.weight, "running": caller.simultaneous_requests}
        if self.prefixes:
            terms["prefix_sizes"] = [size for _, size in self.prefixes]
            terms["warm_wait_ms"] = int(self.settings.scheduler.warm_wait * 1000)
        if not is_admitted:
            terms["per_minute"] = caller.requests_per_minute
            terms["client_requests"] = caller.queued_requests
            terms["client_bytes"] = None if caller.is_system else queue.max_mb_per_client * MEGABYTE
            terms["queue_requests"] = queue.max_requests
            terms["queue_bytes"] = queue.max_mb * MEGABYTE
        return without_lifted(terms)


def prepare(gateway: "Gateway", request_id: str, caller: Caller, kind: Kind, body: Json) -> PreparedRequest:
    settings = gateway.settings.current
    request = check_request(kind, body, caller.max_output_tokens, settings.allow_media_urls)
    name = request.body.get("model")
    model = request.body["model"] = gateway.find_model(name, caller)
    prompt = read_prompt(request)
    tokens_each = prompt.estimated_tokens // request.prompts
    contexts = [backend.contexts[model] for backend in gateway.catalog.models.get(model, ())]
    # The floor costs a pass over the text, so it is worked out only when it could matter.
    may_overflow = any(0 < context < 2 * tokens_each for context in contexts)
    requirements = Requirements(
        model,
        least_context=prompt.fewest_tokens() // request.prompts if may_overflow else 0,
        wanted_context=tokens_each + (request.max_tokens or 0),
    )
    if may_overflow and not gateway.catalog.fitting(requirements):
        message = (
            f"The prompt is too long: {requirements.least_context} tokens > {max(contexts)} maximum "
            f"for the model {model!r}, counted at its lowest. Shorten it."
        )
        field = {"chat": "messages", "completion": "prompt", "embedding": "input"}[kind]
        raise ApiError(400, message, "context_length_exceeded", param=field)
    return PreparedRequest(
        request,
        caller.as_user(request.body.get("user")),
        settings,
        reply_id=("chatcmpl-" if kind == "chat" else "cmpl-") + request_id,
        shown_model=name or model,
        requirements=requirements,
        prompt_tokens=prompt.estimated_tokens,
        prefixes=prefix_hashes(request, prompt, model) if settings.scheduler.affinity else [],
        created=int(time.time()),
    )
