"""Passes on an embeddings reply. A large one goes an entry at a time, so that it is never held or parsed whole."""

import base64
import struct
from collections.abc import Callable, Iterator

from llm_server.protocol import jsonio
from llm_server.protocol.entries import PART_BYTES, EntryReader
from llm_server.protocol.errors import MalformedOutput, backend_error
from llm_server.protocol.jsonio import Json


def relay_embeddings(
    pieces: Iterator[bytes], body: Json, model: str, send: Callable[[bytes], None]
) -> tuple[bytes, Json]:
    """Returns the bytes that have not been sent, and the reply's fields, of which `usage` is one."""
    wants_base64, reader = body.get("encoding_format") == "base64", EntryReader(pieces)
    if not reader.read_beyond(PART_BYTES):
        reply: Json = _checked(reader.buffer) | {"model": model}
        if wants_base64:
            reply["data"] = list(map(_in_base64, reply["data"]))
        return jsonio.dumps(reply), reply
    before, part, separator = reader.skip_to_list(), bytearray(b'{"data":['), b""
    for entry in reader.entries():
        if len(part) > PART_BYTES:
            send(bytes(part))
            part.clear()
        part += separator
        part += jsonio.dumps(_in_base64(jsonio.object_or_none(entry))) if wants_base64 and b"[" in entry else entry
        separator = b","
    reader.read_beyond(PART_BYTES)
    fields = _checked(before + b"]" + reader.buffer) | {"model": model}
    del fields["data"]
    return b"%b],%b" % (bytes(part), jsonio.dumps(fields)[1:]), fields


def _checked(data: bytes | bytearray) -> Json:
    if (reply := jsonio.object_or_none(bytes(data))) is None:
        raise MalformedOutput("the reply is not a JSON object")
    if reply.get("error") or reply.get("object") == "error":
        raise backend_error(None, reply)
    if not isinstance(reply.get("data"), list):
        raise MalformedOutput("the reply has no results")
    return reply


def _in_base64(entry: Json | None) -> Json:
    """Encodes the floats of an engine that ignores `encoding_format`, which the Node SDK would misread."""
    if not isinstance(entry, dict) or "embedding" not in entry:
        raise MalformedOutput("the reply holds no list of embeddings")
    if not isinstance(vector := entry["embedding"], list):
        return entry
    try:
        return entry | {"embedding": base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()}
    except (OverflowError, struct.error) as error:
        raise MalformedOutput("an embedding is not a list of numbers") from error
