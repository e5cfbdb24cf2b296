"""Files and batches as OpenAI's API shows them, and the request that creates a batch."""

import re
import time
from types import MappingProxyType

from llm_server.accounts.caller import Caller
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.fields import optional, required
from llm_server.protocol.jsonio import Json
from llm_server.settings.model import MEGABYTE, Settings
from llm_server.tasks.batches import storage
from llm_server.tasks.batches.lines import KINDS
from llm_server.tasks.batches.plan import full_path
from llm_server.tasks.records import ENDINGS, Batch, File

MOST_UNFINISHED, MOST_UNFINISHED_PER_CLIENT = 256, 32
LONGEST_WINDOW = 7 * storage.DAY
_UNITS = MappingProxyType({"s": 1, "m": 60, "h": 3600, "d": storage.DAY})


def file_object(file: File) -> Json:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.bytes,
        "created_at": file.created,
        "expires_at": file.kept_until,
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }


def batch_object(batch: Batch) -> Json:
    prompt, generated, cached, *reasoning = batch.tokens
    shown = {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": batch.model,
        "input_file_id": batch.input_file_id,
        "completion_window": batch.completion_window,
        "status": batch.status,
        "output_file_id": batch.output_file_id,
        "error_file_id": batch.error_file_id,
        "errors": {"object": "list", "data": batch.errors} if batch.errors else None,
        "metadata": batch.metadata,
        "request_counts": {"total": batch.total, "completed": batch.completed, "failed": batch.failed},
        "usage": {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached},
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": sum(reasoning)},
            "total_tokens": prompt + generated,
        },
        "created_at": batch.created,
        "expires_at": batch.deadline,
        **{
            f"{status}_at": batch.reached.get(status)
            for status in ("in_progress", "finalizing", "cancelling", *ENDINGS)
        },
    }
    return shown | {"hold_reason": batch.hold_reason} if batch.hold_reason and not batch.has_ended else shown


def new_batch(body: Json, file: File, caller: Caller, settings: Settings) -> Batch:
    if file.purpose != "batch":
        raise bad_field("input_file_id", "must name a file that was uploaded with the purpose batch")
    if (endpoint := full_path(required(body, "endpoint", str))) not in KINDS:
        raise bad_field("endpoint", f"must be one of {', '.join(KINDS)}")
    window, now = optional(body, "completion_window", str) or "24h", int(time.time())
    deadline = now + _seconds_in(window)
    where = "output_expires_after."
    asked = optional(optional(body, "output_expires_after", dict) or {}, "seconds", int, where)
    return Batch(
        id=Batch.new_id(),
        client=caller.owner.client,
        user=caller.owner.user,
        created=now,
        kept_until=deadline + storage.kept_seconds(settings),
        caller=caller.stored(),
        endpoint=endpoint,
        input_file_id=file.id,
        input_path=file.path,
        completion_window=window,
        deadline=deadline,
        output_seconds=storage.kept_seconds(settings, asked, where + "seconds"),
        longest_line=int(settings.limits.body_mb * MEGABYTE),
        metadata=_metadata(body),
    )


def refuse_too_many(unfinished: list[Batch], caller: Caller) -> None:
    if sum(batch.client == caller.owner.client for batch in unfinished) >= MOST_UNFINISHED_PER_CLIENT:
        problem = f"You have {MOST_UNFINISHED_PER_CLIENT} unfinished batches"
    elif len(unfinished) >= MOST_UNFINISHED:
        problem = f"The server has {MOST_UNFINISHED} unfinished batches"
    else:
        return
    raise ApiError(429, f"{problem}. Wait for one to end.", "batch_limit_exceeded", retry_after=60)


def _seconds_in(window: str) -> int:
    match = re.fullmatch(r"([0-9]{1,6})([smhd])", window)
    if not match or not 0 < (seconds := int(match[1]) * _UNITS[match[2]]) <= LONGEST_WINDOW:
        raise bad_field("completion_window", "must be a time such as 90m, 24h or 3d, and at most 7d")
    return seconds


def _metadata(body: Json) -> Json | None:
    metadata: Json | None = optional(body, "metadata", dict)
    pairs = (metadata or {}).items()
    if len(pairs) > 16 or not all(len(key) <= 64 and isinstance(text, str) and len(text) <= 512 for key, text in pairs):
        raise bad_field("metadata", "may hold 16 strings of up to 512 characters, under keys of up to 64")
    return metadata
