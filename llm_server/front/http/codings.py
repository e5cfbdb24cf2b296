"""Expands a compressed request body."""

import sys
import zlib

from llm_server.protocol.errors import ApiError


def read_coding(header: str) -> str:
    """`gzip`, `zstd`, or "" for none. Raises ApiError for any other."""
    coding = header.strip().lower()
    if coding in ("", "identity", "gzip", "x-gzip", "zstd"):
        return coding.removeprefix("x-").removeprefix("identity")
    message = f"The Content-Encoding {coding[:50]!r} is not supported. Use gzip, zstd or none."
    error = ApiError(415, message, "unsupported_encoding")
    error.headers["Accept-Encoding"] = "gzip, zstd"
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
