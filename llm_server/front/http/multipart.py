"""Reads a multipart/form-data body."""

import io
from collections.abc import Callable
from typing import IO

from werkzeug.datastructures import FileStorage, MultiDict
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.formparser import MultiPartParser
from werkzeug.http import parse_options_header

from llm_server.protocol.errors import ApiError

MAX_PARTS = 100
MAX_FIELD_BYTES = 2**19


def read_form(
    stream: IO[bytes], content_type: str, open_file: Callable[[], IO[bytes]] = io.BytesIO
) -> tuple[MultiDict[str, str], MultiDict[str, FileStorage]]:
    """The fields and the files. Each file is written, as it arrives, to what `open_file` returns."""
    mimetype, options = parse_options_header(content_type)
    if mimetype.lower() != "multipart/form-data" or not options.get("boundary"):
        raise ApiError(400, "Send this request as multipart/form-data, as `curl -F` does.", "invalid_body")
    parser = MultiPartParser(lambda *_, **__: open_file(), MAX_FIELD_BYTES, max_form_parts=MAX_PARTS)
    try:
        return parser.parse(stream, options["boundary"].encode("latin-1"), None)
    except RequestEntityTooLarge:
        message = f"A form may have {MAX_PARTS} parts, and {MAX_FIELD_BYTES >> 10} KB in a part that has no filename."
        raise ApiError(413, message, "too_large") from None
    except (ValueError, LookupError):
        raise ApiError(400, "The multipart body was cut short or is badly framed.", "invalid_body") from None
