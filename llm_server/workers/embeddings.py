"""Embedding formats."""

import base64
import struct

from llm_server.protocol.errors import MalformedOutput
from llm_server.protocol.jsonio import Json


def encode_as_base64(reply: Json) -> None:
    """Convert in place for engines that ignore `encoding_format`: the Node SDK would misread their floats."""
    try:
        for item in reply["data"]:
            if isinstance(vector := item["embedding"], list):
                item["embedding"] = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
    except (KeyError, TypeError, OverflowError, struct.error) as error:
        raise MalformedOutput("the reply holds no list of embeddings") from error
