"""Reads a multipart request for an engine. Its files stay in memory."""

import io
import re

from llm_server.front.http.multipart import read_form
from llm_server.protocol.errors import bad_field
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Upload


def read_uploads(data: bytes, content_type: str, needed: str) -> tuple[Json, tuple[Upload, ...]]:
    """The fields, with a list for one that is repeated, and the files. One of those must be called `needed`."""
    fields, files = read_form(io.BytesIO(data), content_type)
    uploads = tuple(
        Upload(name, file.filename or "upload", _media_type(file.mimetype), file.stream.read())
        for name, file in files.items(multi=True)
    )
    if not any(upload.field.removesuffix("[]") == needed and upload.data for upload in uploads):
        raise bad_field(needed, "must be a file that is not empty")
    return {name: values if len(values) > 1 else values[0] for name, values in fields.lists()}, uploads


def _media_type(stated: str) -> str:
    return stated if re.fullmatch(r"[a-z0-9.+-]{1,50}/[a-z0-9.+-]{1,100}", stated) else "application/octet-stream"
