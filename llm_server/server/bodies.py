"""Request bodies: the room that they may take in one front, and their compressed and multipart forms."""

import io
import re
import sys
import zlib
from collections.abc import Callable
from typing import IO

from werkzeug.datastructures import FileStorage, MultiDict
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.formparser import MultiPartParser
from werkzeug.http import parse_options_header

from llm_server.accounts.caller import Caller
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.jsonio import Json
from llm_server.protocol.request import Request, Upload
from llm_server.scheduler.limits import has_room_for_bytes
from llm_server.settings.model import MEGABYTE, Settings

MAX_PARTS = 100
MAX_FIELD_BYTES = 2**19
SMALL_GROWTH_BYTES = 2**10  # such as the model's name, for which a body that just fits must not be refused


class BodyBudget:
    """The bytes that each account's open requests hold in this front."""

    def __init__(self) -> None:
        self._by_account: dict[str, int] = {}
        self._total = 0

    def hold(self, caller: Caller, size: int, settings: Settings) -> None:
        held, queue = self._by_account.get(caller.principal.account, 0) + size, settings.queue
        if held > queue.max_mb_per_client * MEGABYTE and not caller.is_system:
            message = f"Your open requests exceed {queue.max_mb_per_client:g} MB (queue.max_mb_per_client)."
            raise ApiError(429, message, "queue_limit_exceeded", retry_after=1)
        if not has_room_for_bytes(self._total + size, held, queue.max_mb * MEGABYTE):
            message = f"The server's {queue.max_mb:g} MB for requests are taken (queue.max_mb). Try again shortly."
            raise ApiError(429, message, "queue_full", retry_after=1)
        self.add(caller, size)

    def add(self, caller: Caller, size: int) -> None:
        self._total += size
        if left := self._by_account.pop(caller.principal.account, 0) + size:
            self._by_account[caller.principal.account] = left


class Held:
    """One request's part of the budget. It follows what the request becomes: bytes, objects, and then bytes again."""

    __slots__ = ("_budget", "_caller", "_settings", "size")

    def __init__(self, budget: BodyBudget, caller: Caller, settings: Settings) -> None:
        self._budget, self._caller, self._settings = budget, caller, settings
        self.size = 0

    def grow(self, more: int) -> None:
        """Raises ApiError if there is no room. A negative amount gives room back."""
        if more > 0:
            self._budget.hold(self._caller, more, self._settings)
        else:
            self._budget.add(self._caller, more)
        self.size += more

    def overdraw(self, more: int) -> None:
        """For memory that is taken already. One request may pass the budget so, and then the next is refused."""
        self._budget.hold(self._caller, 0, self._settings)
        self._budget.add(self._caller, more)
        self.size += more

    def grow_to_fit(self, request: Request, sent: int) -> None:
        """Adds what a packed request has gained over the body that was sent."""
        if (growth := request.size - sent) > SMALL_GROWTH_BYTES:
            self.grow(growth)

    def release(self) -> None:
        self.grow(-self.size)


def read_coding(header: str, accepted: tuple[str, ...] = ("gzip", "zstd")) -> str:
    """One of `accepted`, or "" for none. Raises ApiError for any other."""
    coding = header.strip().lower()
    if (name := {"identity": "", "x-gzip": "gzip"}.get(coding, coding)) in ("", *accepted):
        return name
    names = ", ".join(accepted)
    fix = f"Use {names} or none" if accepted else "Send the body uncompressed"
    error = ApiError(415, f"The Content-Encoding {coding[:50]!r} is not supported. {fix}.", "unsupported_encoding")
    error.headers["Accept-Encoding"] = names or "identity"
    raise error


def expand(data: bytes, coding: str, most_bytes: int) -> bytes:
    """Stops one byte past `most_bytes`. Raises ApiError."""
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    expander = zstd.ZstdDecompressor() if coding == "zstd" else zlib.decompressobj(zlib.MAX_WBITS | 16)
    try:
        expanded = expander.decompress(data, most_bytes + 1)
        if len(expanded) > most_bytes or (expander.eof and not expander.unused_data):
            return expanded
    except (zlib.error, zstd.ZstdError):
        pass
    raise ApiError(400, f"The request body is not one whole {coding} stream, as its header says.", "invalid_body")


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
