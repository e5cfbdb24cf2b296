"""Expands a compressed request body."""

import sys
import zlib

from llm_server.protocol.errors import ApiError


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
