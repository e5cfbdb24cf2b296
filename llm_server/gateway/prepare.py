"""A request made ready for the queue: checked, given a model, and measured."""

import copy
import time
from collections.abc import Sequence
from dataclasses import replace
from math import inf
from typing import NamedTuple

from llm_server.accounts.caller import Caller
from llm_server.accounts.limits import Spent, estimates, limits_of, price_of
from llm_server.accounts.records.owners import opaque_id
from llm_server.gateway.catalog import Catalog, open_to
from llm_server.gateway.continuation import Transcript, is_pausable
from llm_server.gateway.live_catalog import LiveCatalog
from llm_server.gateway.model_choice import choose_model
from llm_server.gateway.prompt_size import Prompt, prefix_hashes, read_prompt
from llm_server.protocol.bounds import MAX_PROMPT_LOGPROBS, check_count
from llm_server.protocol.fields import optional
from llm_server.protocol.jsonio import Json
from llm_server.protocol.principal import Principal
from llm_server.protocol.request import LENGTH_FIELDS, LIMIT_NAME, Kind, Request, check_request, encode_body
from llm_server.protocol.support import may_be_left_out
from llm_server.protocol.trace_context import TraceHeaders
from llm_server.protocol.usage import Usage, usage_for_slot_time
from llm_server.queue.messages import Payload
from llm_server.scheduler.backends import BackendState
from llm_server.scheduler.cluster import Requirements
from llm_server.scheduler.jobs import RESTARTABLE, Job
from llm_server.scheduler.limits import Limit, quotas_among
from llm_server.settings.model import Settings

UNBOUNDED_REPLY_TOKENS = 4096  # set aside for a reply that has no max_tokens
ASSUMED_CONTEXT = 32_768  # caps a reply whose model's context is unknown
SLOT_SECONDS = 60  # set aside for audio or images
TEMPLATE_TOKENS = 64


def with_defaults(body: Json, defaults: Json) -> Json:
    """The request's own fields win, and null counts as not set. Template arguments are merged one by one."""
    if not defaults:
        return body
    own = {field: value for field, value in body.items() if value is not None or field not in defaults}
    has_length = any(own.get(field) is not None for field in LENGTH_FIELDS)  # under any of its names
    added = {field: value for field, value in defaults.items() if not (has_length and field in LENGTH_FIELDS)}
    merged = copy.deepcopy(added) | own
    arguments = [fields.get("chat_template_kwargs") for fields in (added, own)]
    if isinstance(arguments[0], dict) and isinstance(arguments[1], dict):
        merged["chat_template_kwargs"] = arguments[0] | arguments[1]
    return merged


def take_cache_salt(request: Request, caller: Caller, settings: Settings) -> str:
    """Empty where all share one cache. A client's own salt can divide its cache, but never lead into another's."""
    if not settings.separate_caches or request.endpoint.reply == "opaque":
        return ""
    whose = caller.principal.group if caller.shares_cache else caller.principal.person
    return opaque_id(whose, request.body.pop("cache_salt", None))


class PreparedRequest(NamedTuple):
    request: Request
    caller: Caller
    principal: Principal  # the caller's, or its batches'
    settings: Settings
    reply_id: str
    shown_model: str  # the name that the client used
    requirements: Requirements
    spent: Spent
    created: int
    pausable: bool
    chosen: Sequence[str]  # the fields that the proxy, not the client, put into the body
    optional_fields: Sequence[str]  # that a backend may leave out
    cache_salt: str
    # Once it is `measured`
    limits: Sequence[Limit] = ()
    most_usage: Usage | None = None  # to set aside, if it has quotas
    prompt_tokens: int = 0  # an estimate
    cache_tokens: int = 0  # that the prompt takes in a KV cache; 0 if an engine will only refuse it
    prefixes: Sequence[tuple[str, int]] = ()
    opening_bytes: int = 0  # of the prompt's tools and system messages
    ends_unseen: bool = False  # in media or a suffix, which the prefixes do not cover
    fewest_tokens: int = 0
    largest_context: int = 0  # of the model's backends; 0 if any is unknown


class Plan(NamedTuple):
    """What one attempt at a request asks for."""

    prepared: PreparedRequest
    requirements: Requirements  # the request's own, and what the last attempt has added
    paused_on: str = ""  # the backend that the last attempt gave up
    age: float = 0  # of a request that goes back to its place in line, since a backend has declined it

    def job(self, job_id: str, is_first: bool, has_started_before: bool, written: int) -> Job:
        """What the scheduler needs. The limits on being admitted hold for the first attempt alone.

        `written` are the tokens of its reply so far.
        """
        prepared, request, caller = self.prepared, self.prepared.request, self.prepared.caller
        can_start_over = self.requirements.is_batch and not request.stream and request.endpoint.generates_text
        most = prepared.most_usage
        return Job(
            job_id,
            prepared.principal,
            self.requirements,
            prepared.limits if is_first else _lasting(prepared.limits),
            priority=caller.priority,
            weight=caller.weight,
            prompt_cost=0 if self.paused_on else prepared.prompt_tokens * max(1, request.work // request.prompts),
            estimates=most and estimates(most, price_of(self.requirements.model, prepared.settings)),
            has_started_before=has_started_before,
            rank=1 + bool(self.requirements.continues)
            if has_started_before and not (self.paused_on or self.age)
            else 0,
            paused_on=self.paused_on,
            pausable=RESTARTABLE if can_start_over else request.kind if prepared.pausable else "",
            prefixes=prepared.prefixes,
            opening_bytes=prepared.opening_bytes,
            prompt_tokens=prepared.cache_tokens and prepared.cache_tokens + written,
            most_reply_tokens=(request.max_tokens or ASSUMED_CONTEXT) * request.sequences,
            age=self.age,
        )

    def payload(self, transcript: Transcript, traced: TraceHeaders | None = None) -> Payload:
        """What the daemon needs. A reply that has begun goes on as events."""
        prepared, request, has_begun = self.prepared, self.prepared.request, not transcript.is_empty
        return Payload(
            kind=request.kind,
            body=encode_body(transcript.continued(request) if has_begun else request.content),
            stream=request.stream or has_begun,
            reply_id=prepared.reply_id,
            shown_model=prepared.shown_model,
            sequences=request.sequences,
            max_tokens=request.max_tokens,
            prompt_tokens=prepared.prompt_tokens,
            uploads=request.uploads,
            pausable=prepared.pausable,
            resumed=bool(self.paused_on),
            is_batch=self.requirements.is_batch,
            unseen=not request.stream,
            fewest_tokens=prepared.fewest_tokens,
            chosen=prepared.chosen,
            cache_salt=prepared.cache_salt,
            traced=traced,
            resumes_reasoning=has_begun and bool(transcript.prefill(request).reasoning),
        )


def prepare(
    catalog: LiveCatalog,
    settings: Settings,
    spent: Spent,
    request_id: str,
    caller: Caller,
    kind: Kind,
    body: Json,
    chosen: Sequence[str] = (),
    is_batch: bool = False,
) -> PreparedRequest:
    """Checks a request, finds its model and measures it. Raises ApiError."""
    if is_batch and settings.fallbacks:  # nobody waits for it, so it takes no other model's answer
        settings = settings.model_copy(update={"fallbacks": {}})
    defaults = catalog.current.defaults_for(optional(body, "model", str), settings)
    body = with_defaults(body, defaults)
    request = check_request(kind, body, caller.max_output_tokens, settings.allow_media_urls, defaults)
    if request.endpoint.model_kind == "image" and not body.get("response_format"):
        chosen = [*chosen, "response_format"]
    body = request.body
    name = body.get("model")
    model = body["model"] = choose_model(catalog, settings, caller, kind, name)
    is_substitute = catalog.current.resolve(name, caller, settings) != model and bool(
        name or request.endpoint.generates_text
    )
    if settings.priorities:
        caller = replace(caller, priority=catalog.current.priority_for(caller, name, model, settings))
    salt = take_cache_salt(request, caller, settings)
    requirements = open_to(caller, model)._replace(
        asked_model=catalog.current.target_of(name, settings) if is_substitute else "",
        is_batch=is_batch,
        is_embedding=kind == "embedding",
    )
    prepared = PreparedRequest(
        request,
        caller,
        caller.principal.in_batch() if is_batch else caller.principal,
        settings,
        reply_id=("chatcmpl-" if kind == "chat" else "cmpl-") + request_id,
        shown_model=model if is_substitute else name or model,
        requirements=requirements,
        spent=spent,
        created=int(time.time()),
        pausable=settings.scheduler.pause and is_pausable(request),
        chosen=chosen,
        optional_fields=may_be_left_out(body),
        cache_salt=salt,
    )
    return measured(prepared, catalog.current)


def measured(prepared: PreparedRequest, catalog: Catalog) -> PreparedRequest:
    """With all that depends on its model: its limits, the backends that would do, and its size in their caches."""
    request, caller, settings, model = prepared.request, prepared.caller, prepared.settings, prepared.requirements.model
    prompt = read_prompt(request)
    _check_prompt_logprobs(request, prompt)
    tokens_each = prompt.estimated_tokens // request.prompts
    usable = catalog.fitting(open_to(caller, model))
    contexts = [backend.contexts[model] for backend in usable]
    # The floor costs a pass over the text, so it is worked out only when it could matter.
    may_be_too_long = min(filter(None, contexts), default=inf) < 2 * tokens_each
    fewest_tokens = prompt.fewest_tokens() // request.prompts if may_be_too_long else 0
    largest_context = max(contexts, default=0) if all(contexts) else 0
    fits_somewhere = bool(contexts) and not 0 < largest_context < fewest_tokens
    limits, chosen = limits_of(caller, prepared.principal, settings, model=model), prepared.chosen
    has_quotas = bool(quotas_among(limits))
    if request.max_tokens and (caller.max_output_tokens or has_quotas):
        chosen = [*chosen, LIMIT_NAME, *(["max_tokens"] if request.max_tokens == caller.max_output_tokens else [])]
    unsure = []  # many hosted APIs would begin a new message, with no sign of it
    if request.body.get("continue_final_message") and any(backend.overflow is None for backend in usable):
        unsure = [each.id for each in usable if each.overflow is not None and request.kind not in each.continues]
    return prepared._replace(
        requirements=prepared.requirements._replace(
            least_context=fewest_tokens if fits_somewhere else 0,  # if not, that is for an engine to say
            wanted_context=tokens_each + (request.max_tokens or 0),
            declined_by=" ".join(unsure),
        ),
        limits=limits,
        most_usage=_most_usage(request, prompt, largest_context) if has_quotas else None,
        prompt_tokens=prompt.estimated_tokens,
        cache_tokens=_cache_tokens(request, prompt, usable) if fits_somewhere or not usable else 0,
        prefixes=prefix_hashes(request, prompt, model + prepared.cache_salt) if settings.scheduler.affinity else [],
        opening_bytes=prompt.opening_bytes,
        ends_unseen=prompt.ends_unseen,
        fewest_tokens=fewest_tokens,
        chosen=chosen,
        largest_context=largest_context,
    )


def _lasting(limits: Sequence[Limit]) -> list[Limit]:
    return [*quotas_among(limits), *(limit for limit in limits if limit.meter == "running")]


def _check_prompt_logprobs(request: Request, prompt: Prompt) -> None:
    """Each token of the prompt comes back with its alternatives, at some 50 bytes for each."""
    body = request.body
    field = "logprobs" if body.get("echo") and body.get("prompt_logprobs") is None else "prompt_logprobs"
    if (alternatives := body.get(field)) is not None:
        entries = prompt.estimated_tokens * (alternatives + 1) * (request.sequences // request.prompts)
        check_count(field, entries, MAX_PROMPT_LOGPROBS, "entries over all tokens of the prompt")


def _cache_tokens(request: Request, prompt: Prompt, backends: Sequence[BackendState]) -> int:
    """The closer count costs a pass over the text, which is worth it where too low a count would fail requests."""
    if not request.endpoint.generates_text:
        return 0
    model = request.body["model"]  # an engine says what its cache is like only once it has been loaded
    may_be_strict = any(each.cache.is_strict if each.cache else each.pending_load(model) for each in backends)
    return prompt.likely_tokens() + TEMPLATE_TOKENS if may_be_strict else prompt.estimated_tokens


def _most_usage(request: Request, prompt: Prompt, largest_context: int) -> Usage:
    """What to set aside in a quota: a realistic count of the prompt, and the longest reply."""
    if request.endpoint.reply == "opaque":
        return usage_for_slot_time(SLOT_SECONDS)
    longest = min(request.max_tokens or UNBOUNDED_REPLY_TOKENS, largest_context or ASSUMED_CONTEXT)
    return Usage(prompt.likely_tokens() + TEMPLATE_TOKENS, longest * request.work * request.endpoint.generates_text)
