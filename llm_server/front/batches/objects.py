"""Files and batches as OpenAI's API shows them."""

from llm_server.protocol.jsonio import Json
from llm_server.records.batches import ENDINGS, Batch, File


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
    prompt, generated, cached = batch.tokens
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
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": prompt + generated,
        },
        "created_at": batch.created,
        "expires_at": batch.deadline,
        **{
            f"{status}_at": batch.reached.get(status)
            for status in ("in_progress", "finalizing", "cancelling", *ENDINGS)
        },
    }
    return shown | {"hold_reason": batch.hold_reason} if batch.hold_reason and batch.status == "in_progress" else shown
