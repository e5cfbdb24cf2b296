"""Streams of JSON objects that each end in a NUL or a newline. JSON escapes both, so neither occurs inside one."""

from collections.abc import Iterable, Iterator

from llm_server.protocol import jsonio
from llm_server.protocol.errors import MalformedOutput
from llm_server.protocol.jsonio import Json

KEEP_ALIVE = b"\0"
MAX_FRAME_BYTES = 16 * 2**20
MAX_EMPTY_FRAMES = 10_000  # in a row


def frame(value: Json) -> bytes:
    return jsonio.dumps(value) + b"\0"


def read_frames(pieces: Iterable[bytes]) -> Iterator[Json]:
    """Gives the same frames, and the same error after them, wherever the bytes were split."""
    pending, empty_frames = bytearray(), 0
    for piece in pieces:
        for index, part in enumerate(piece.replace(b"\n", b"\0").split(b"\0")):
            if index:
                if pending and not pending.isspace():
                    empty_frames = 0
                    yield _parse(pending, "a frame is not a JSON object")
                elif (empty_frames := empty_frames + 1) > MAX_EMPTY_FRAMES:
                    raise MalformedOutput(f"it sent over {MAX_EMPTY_FRAMES} empty frames in a row")
                pending.clear()
            pending += part
            if len(pending) > MAX_FRAME_BYTES:
                raise MalformedOutput(f"a frame is longer than {MAX_FRAME_BYTES >> 20} MB")
    if pending and not pending.isspace():
        yield _parse(pending, "the stream ended inside a frame")


def _parse(data: bytearray, problem: str) -> Json:
    if (value := jsonio.object_or_none(bytes(data))) is None:
        raise MalformedOutput(problem)
    return value
