"""Multipart requests to an engine."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from urllib3 import encode_multipart_formdata

from llm_server.protocol import jsonio
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Upload


class Form(NamedTuple):
    data: bytes
    content_type: str


def encode_form(fields: Json, uploads: Iterable[Upload]) -> Form:
    """A list becomes a field that is repeated."""
    parts: list[tuple[str, Any]] = [
        (name, value.encode("utf-8", "replace") if isinstance(value, str) else jsonio.dumps(value))
        for name, values in fields.items()
        for value in (values if isinstance(values, list) else [values])
    ]
    parts += [(upload.field, (upload.filename, upload.data, upload.media_type)) for upload in uploads]
    return Form(*encode_multipart_formdata(parts))
