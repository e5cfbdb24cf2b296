"""How a request is recorded: its result, what its timeline shows, and the tokens that no engine has counted."""

import time

from llm_server.gateway.catalog import Catalog
from llm_server.gateway.continuation import Transcript
from llm_server.gateway.held_parts import Parts
from llm_server.gateway.prepare import PreparedRequest
from llm_server.gateway.prompt_size import BYTES_PER_TOKEN
from llm_server.protocol.errors import ApiError
from llm_server.protocol.usage import UNREPORTED, Usage, tokens_generated_in, usage_for_slot_time
from llm_server.scheduler.ledger import FEWEST_BYTES_PER_TOKEN
from llm_server.scheduler.overlaps import Overlap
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


def with_estimated_cache(usage: Usage, prepared: PreparedRequest, overlap: Overlap) -> Usage:
    """For the accounts, where the engine gave no count of cached tokens that the client may see.

    The scheduler compares only text, so its guess covers no more tokens than that text can have. A hidden count stands
    only up to the guess or what its sender had sent before, or a person's own usage would tell of another's prompt.
    """
    if usage.cached or not prepared.prefixes:
        return usage
    size, bytes_per_token = (
        prepared.prefixes[-1][1],
        BYTES_PER_TOKEN if prepared.ends_unseen else FEWEST_BYTES_PER_TOKEN,
    )
    likely = min(int(usage.prompt * overlap.cached_share), (overlap.bytes or size) // bytes_per_token)
    if usage.hidden_cached == UNREPORTED:
        return usage._replace(cached=likely)
    return usage._replace(cached=min(usage.hidden_cached, max(likely, usage.prompt * overlap.bytes // size)))
