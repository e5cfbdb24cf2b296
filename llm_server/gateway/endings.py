"""How a request that did not end whole is recorded: its result, its tokens, and what its timeline shows."""

import time

from llm_server.gateway.catalog import Catalog
from llm_server.gateway.continuation import Transcript
from llm_server.gateway.held_parts import Parts
from llm_server.gateway.prepare import PreparedRequest
from llm_server.protocol.errors import ApiError
from llm_server.protocol.usage import Usage, tokens_generated_in, usage_for_slot_time
from llm_server.telemetry.outcome import Ending, Result


def result_of(error: ApiError | None, transcript: Transcript) -> Result:
    if error is None:
        return "ok"
    if error.code in ("client_left", "cancelled", "slow_client"):
        return "cancelled"
    return "refused" if error.status < 500 and transcript.is_empty else "error"


def ending_of(error: ApiError | None, cause: str) -> Ending:
    """How one attempt ended. The error's message is not kept, since engines quote prompts and replies in theirs."""
    if error is None:
        return Ending()
    return Ending("paused", None) if cause == "paused" else Ending((error.code or "error")[:40], error.status)


def estimated_usage(
    prepared: PreparedRequest,
    result: Result,
    started_at: float | None,
    transcript: Transcript,
    parts: Parts,
    catalog: Catalog,
) -> Usage:
    """What to count where the engine gave no total. `started_at` is when the last attempt got its slot, if it did."""
    request, generated = prepared.request, transcript.tokens
    if (result == "cancelled" or parts.has_begun) and started_at and request.endpoint.reply == "opaque":
        return usage_for_slot_time(time.monotonic() - started_at)
    if not generated and (result != "cancelled" or started_at is None):
        return Usage()
    if started_at and not generated and not request.stream and request.endpoint.generates_text:
        pace = catalog.tokens_per_second(prepared.requirements.model)
        generated = tokens_generated_in(time.monotonic() - started_at, pace, request.max_tokens) * request.work
    first = transcript.first_count
    prompt = first.prompt or prepared.prompt_tokens
    return Usage(prompt, generated, first.cached, estimated=True, hidden_cached=first.hidden_cached)
