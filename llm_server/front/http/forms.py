"""Reads a multipart request for an engine. Its files stay in memory."""

import io
import re

from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.formparser import MultiPartParser
from werkzeug.http import parse_options_header

from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Upload

MAX_PARTS = 100
MAX_FIELD_BYTES = 2**18


def read_uploads(data: bytes, content_type: str, needed: str) -> tuple[Json, tuple[Upload, ...]]:
    """The fields, with a list for one that is repeated, and the files. One of those must be called `needed`."""
    media_type, options = parse_options_header(content_type)
    if media_type.lower() != "multipart/form-data" or not options.get("boundary"):
        raise ApiError(400, f"Send this request as multipart/form-data, with a file in {needed!r}.", "invalid_body")
    parser = MultiPartParser(lambda **_: io.BytesIO(), MAX_FIELD_BYTES, max_form_parts=MAX_PARTS)  # type: ignore[arg-type]
    try:
        fields, files = parser.parse(io.BytesIO(data), options["boundary"].encode(), len(data))
    except (ValueError, RequestEntityTooLarge):
        raise ApiError(
            400, f"The multipart body is malformed, or has over {MAX_PARTS} parts.", "invalid_body"
        ) from None
    uploads = tuple(
        Upload(name, file.filename or "upload", _media_type(file.mimetype), file.stream.read())
        for name, file in files.items(multi=True)
    )
    if not any(upload.field.removesuffix("[]") == needed and upload.data for upload in uploads):
        raise bad_field(needed, "must be a file that is not empty")
    return {name: values if len(values) > 1 else values[0] for name, values in fields.lists()}, uploads


def _media_type(stated: str) -> str:
    return stated if re.fullmatch(r"[a-z0-9.+-]{1,50}/[a-z0-9.+-]{1,100}", stated) else "application/octet-stream"
