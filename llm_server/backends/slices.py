"""Embeds or ranks a slice at a time, where an adapter must parse each reply or an engine takes no more."""

from collections.abc import Callable, Generator

from llm_server.protocol import jsonio
from llm_server.protocol.errors import MalformedOutput
from llm_server.protocol.jsonio import Json

INPUTS_PER_SLICE = 64  # at 4,096 dimensions, 5 MB of JSON


def embed_in_slices(
    embed: Callable[[Json], Json], body: Json, size: int = INPUTS_PER_SLICE
) -> Generator[bytes, None, None]:
    """The bytes of one OpenAI reply."""
    inputs, tokens = body.get("input"), 0
    if not isinstance(inputs, list) or len(inputs) <= size or isinstance(inputs[0], int):
        yield jsonio.dumps(embed(body))
        return
    for start in range(0, len(inputs), size):
        reply = embed({**body, "input": inputs[start : start + size]})
        tokens += reply["usage"]["prompt_tokens"]
        items = jsonio.dumps([item | {"index": start + item["index"]} for item in reply["data"]])
        yield (b"," if start else b'{"object":"list","data":[') + items[1:-1]
    yield b'],"usage":%b}' % jsonio.dumps({"prompt_tokens": tokens, "total_tokens": tokens})


def rank_in_slices(rank: Callable[[list[str]], bytes], texts: list[str], size: int) -> Generator[bytes, None, None]:
    """The bytes of one reply of TEI's: a list of scores. A document's score does not depend on the others."""
    scores = []
    for start in range(0, len(texts), size):
        try:
            entries = jsonio.loads(rank(texts[start : start + size]))
            scores += [entry | {"index": start + entry["index"]} for entry in entries]
        except (LookupError, TypeError, ValueError) as error:
            raise MalformedOutput("the reply does not hold a score for each document") from error
    yield jsonio.dumps(scores)
