"""A request made ready for the queue: checked, given a model, and measured."""

import dataclasses
import time
from typing import NamedTuple

from llm_server.front.auth.caller import Caller
from llm_server.front.catalog import Placement, Requirements
from llm_server.front.inference.cache_salt import take_cache_salt
from llm_server.front.inference.continuation import Prefill
from llm_server.front.inference.defaults import with_defaults
from llm_server.front.inference.model_choice import choose_model
from llm_server.front.inference.pauses import would_go_on_unchanged
from llm_server.front.inference.prompt_size import prefix_hashes, read_prompt
from llm_server.front.live_catalog import LiveCatalog
from llm_server.protocol.fields import optional
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import CHOSEN_FIELDS, LIMIT_NAME, Kind, Request, check_request, encode_body
from llm_server.queue import redis_keys
from llm_server.queue.costs import BACKGROUND_PRIORITY
from llm_server.queue.messages import Job, Limits, Payload
from llm_server.settings.model import MEGABYTE, Settings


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
    opening_bytes: int = 0  # of the prompt's tools and system messages
    pausable: bool = False
    background: bool = False  # it ranks below all live work, and is counted apart from it
    fewest_tokens: int = 0
    chosen: tuple[str, ...] = ()
    cache_salt: str = ""
    largest_context: int = 0  # of the model's backends; 0 if any is unknown

    def payload(self, body: Json | bytes, requirements: Requirements, prefill: Prefill | None = None) -> Payload:
        """What the daemon needs to run one attempt. A reply that has begun has a `prefill`, and goes on as events."""
        request = self.request
        return Payload(
            kind=request.kind,
            body=encode_body(body),
            stream=request.stream or prefill is not None,
            reply_id=self.reply_id,
            shown_model=self.shown_model,
            sequences=request.sequences,
            max_tokens=request.max_tokens,
            prompt_tokens=self.prompt_tokens,
            uploads=request.uploads,
            pausable=self.pausable,
            resumed=bool(requirements.paused_on),
            background=self.background,
            unseen=not request.stream,
            fewest_tokens=self.fewest_tokens,
            chosen=self.chosen,
            cache_salt=self.cache_salt,
            resumes_reasoning=bool(prefill and prefill.reasoning),
            model=requirements.model,
            priority=BACKGROUND_PRIORITY if self.background else self.caller.priority,
        )

    def job(self, job_id: str, requirements: Requirements, placement: Placement, has_had_turn: bool) -> Job:
        """What the scheduler needs."""
        request, caller = self.request, self.caller
        apart = redis_keys.BACKGROUND_CLIENT if self.background else ""
        is_retry, is_resumed = has_had_turn and not requirements.paused_on, bool(requirements.paused_on)
        can_start_over = self.background and not request.stream and request.endpoint.generates_text
        return Job(
            id=job_id,
            client=apart + caller.queue_id,
            share=apart + caller.share_id,
            user=caller.user,
            person=caller.person,
            model=redis_keys.safe(requirements.model),
            priority=caller.priority,
            background=self.background or None,
            rank=1 + bool(requirements.continues) if is_retry else None,
            resumed=requirements.paused_on or None,
            pausable="afresh" if can_start_over else request.kind if self.pausable else None,
            context=placement.context,
            avoid=placement.avoid,
            overflow=placement.overflow,
            hosted=placement.hosted or None,
            continues=requirements.continues,
            prompt_cost=0 if is_resumed else self.prompt_tokens * max(1, request.work // request.prompts),
            hashes=[digest for digest, _ in self.prefixes] or None,
            system=caller.is_system or None,
        )

    def limits(self, is_admitted: bool) -> Limits:
        """The terms of one attempt. The limits on admission apply to the first alone."""
        caller, queue = self.caller, self.settings.queue
        limits = Limits(
            weight=caller.weight,
            running=None if self.background else caller.simultaneous_requests,
            user_running=None if self.background else caller.user_limits.simultaneous_requests,
            opening_bytes=self.opening_bytes or None,
            prefix_sizes=[size for _, size in self.prefixes] or None,
            warm_wait_ms=int(self.settings.scheduler.warm_wait * 1000),
        )
        if is_admitted:
            return limits
        if self.background:
            return limits._replace(queue_requests=queue.max_requests, queue_bytes=queue.max_mb * MEGABYTE)
        return limits._replace(
            user_per_minute=caller.user_limits.requests_per_minute,
            user_requests=caller.user_limits.queued_requests,
            per_minute=caller.requests_per_minute,
            client_requests=caller.queued_requests,
            client_bytes=None if caller.is_system else queue.max_mb_per_client * MEGABYTE,
            queue_requests=queue.max_requests,
            queue_bytes=queue.max_mb * MEGABYTE,
        )


def prepare(
    catalog: LiveCatalog, settings: Settings, request_id: str, caller: Caller, kind: Kind, body: Json
) -> PreparedRequest:
    """Checks a request, finds its model and measures it. Raises ApiError."""
    body = with_defaults(body, catalog.current.defaults_for(optional(body, "model", str), settings))
    request = check_request(kind, body, caller.max_output_tokens, settings.allow_media_urls)
    name = request.body.get("model")
    model = request.body["model"] = choose_model(catalog, settings, caller, kind, name)
    is_substitute = catalog.current.resolve(name, caller, settings) != model and bool(
        name or request.endpoint.generates_text
    )
    prompt = read_prompt(request)
    tokens_each = prompt.estimated_tokens // request.prompts
    usable = catalog.current.fitting(Requirements(model, 0, 0, may_use_hosted=caller.may_overflow))
    contexts = [backend.contexts[model] for backend in usable]
    # The floor costs a pass over the text, so it is worked out only when it could matter.
    may_be_too_long = any(0 < context < 2 * tokens_each for context in contexts)
    fewest_tokens = prompt.fewest_tokens() // request.prompts if may_be_too_long else 0
    fits_somewhere = any(not 0 < context < fewest_tokens for context in contexts)
    chosen, salt = _take_chosen_fields(request, caller), take_cache_salt(request, caller, settings)
    requirements = Requirements(
        model,
        least_context=fewest_tokens if fits_somewhere else 0,  # if not, that is for an engine to say
        wanted_context=tokens_each + (request.max_tokens or 0),
        asked_model=catalog.current.target_of(name, settings) if is_substitute else "",
        may_use_hosted=caller.may_overflow,
        is_embedding=kind == "embedding",
    )
    return PreparedRequest(
        request,
        caller,
        settings,
        reply_id=("chatcmpl-" if kind == "chat" else "cmpl-") + request_id,
        shown_model=model if is_substitute else name or model,
        requirements=requirements,
        prompt_tokens=prompt.estimated_tokens,
        prefixes=prefix_hashes(request, prompt, model + salt) if settings.scheduler.affinity else [],
        created=int(time.time()),
        opening_bytes=prompt.opening_bytes,
        pausable=settings.scheduler.pause and would_go_on_unchanged(request),
        fewest_tokens=fewest_tokens,
        chosen=chosen,
        cache_salt=salt,
        largest_context=max(contexts, default=0) if all(contexts) else 0,
    )


def prepare_for_background(
    catalog: LiveCatalog, settings: Settings, request_id: str, caller: Caller, kind: Kind, body: Json
) -> PreparedRequest:
    """Nobody waits for it, so it takes no other model's answer, and costs nothing at a hosted API if it need not."""
    settings = settings.model_copy(update={"fallbacks": {}}) if settings.fallbacks else settings
    prepared = prepare(catalog, settings, request_id, caller, kind, body)
    requirements = dataclasses.replace(prepared.requirements, is_background=True)
    return prepared._replace(requirements=requirements, background=True)


def _take_chosen_fields(request: Request, caller: Caller) -> tuple[str, ...]:
    named = request.body.pop(CHOSEN_FIELDS, None)
    chosen = list(map(str, named[:16])) if isinstance(named, list) else []
    if request.max_tokens and (caller.max_output_tokens or any(a.per_day or a.per_month for a in caller.accounts)):
        chosen += [LIMIT_NAME, "max_tokens"] if request.max_tokens == caller.max_output_tokens else [LIMIT_NAME]
    return tuple(chosen)
