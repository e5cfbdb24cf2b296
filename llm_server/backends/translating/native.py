"""What the adapters for engines with protocols of their own share."""

import contextlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from llm_server.backends.transport import Transport
from llm_server.protocol.errors import MalformedOutput
from llm_server.protocol.frames import read_frames
from llm_server.protocol.jsonio import Json
from llm_server.settings.model import Backend

if TYPE_CHECKING:
    from llm_server.protocol.chat_template import ChatTemplate

GUESSED_CONTEXT = 4096  # the longest reply, where neither the client nor the engine gives a limit
MAX_REPLY_TOKENS = 2**18
SPARE_FRAMES = 1024


@contextlib.contextmanager
def cumulative_frames(transport: Transport, path: str, request: Json, max_tokens: int) -> Iterator[Iterator[Json]]:
    """Reads frames that each repeat the text so far. Their number is limited, since their bytes reach gigabytes."""

    def counted(frames: Iterator[Json]) -> Iterator[Json]:
        for count, frame in enumerate(frames):
            if count >= min(max_tokens, MAX_REPLY_TOKENS) + SPARE_FRAMES:
                raise MalformedOutput(f"it was still sending after {count} frames")
            yield frame

    with contextlib.closing(transport.stream(path, request, most_bytes=math.inf)) as pieces:
        yield counted(read_frames(pieces))


def configured_template(config: Backend) -> "ChatTemplate | None":
    if config.chat_template is None:
        return None
    from llm_server.protocol.chat_template import ChatTemplate

    try:
        return ChatTemplate(config.chat_template)
    except ValueError as error:
        raise MalformedOutput(f"its chat_template is unusable: {error}") from None


def embedding_reply(vectors: Any, inputs: int, tokens: int | None) -> Json:
    if not isinstance(vectors, list) or len(vectors) != inputs or not all(isinstance(v, list) for v in vectors):
        raise MalformedOutput("the reply does not hold one embedding for each input")
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    return {"object": "list", "data": data, "usage": {"prompt_tokens": tokens or 0, "total_tokens": tokens or 0}}
