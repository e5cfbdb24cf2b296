"""What the core asks of a runner."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Wanted = Literal["nothing", "logits", "hidden"]

CACHE_BLOCK = 32


def cache_capacity(tokens: int) -> int:
    """A request's cache grows in blocks, and the token budget counts whole blocks."""
    return -(-tokens // CACHE_BLOCK) * CACHE_BLOCK


@dataclass(frozen=True)
class Piece:
    """The next tokens of one request."""

    tokens: Sequence[int]
    start: int
    cache: list[Any]
    """The runner's notes on the request's earlier tokens: empty at first, and the runner's to fill."""
    wanted: Wanted
    arriving: Floats | None = None
    """In a later stage of a pipeline: each token's hidden state, as the stage before left it."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Runner(Protocol):
    name: str
    vocabulary_size: int
    context_length: int
    generates: bool
    prefill_tokens: int | None
    """How many prompt tokens suit one step. None means that a prompt cannot be split."""

    def forward(self, pieces: Sequence[Piece]) -> list[Floats | None]:
        """For each piece, what it wanted: the logits after its last token, the hidden state of each token, or None.

        Any stage of a pipeline but the last gives each piece's hidden states, for the next stage.
        """


def packed_rows(pieces: Sequence[Piece]) -> Iterator[tuple[Piece, slice]]:
    """Where each piece lies when all are laid end to end."""
    row = 0
    for piece in pieces:
        yield piece, slice(row, row + len(piece.tokens))
        row += len(piece.tokens)


def arriving_rows(pieces: Sequence[Piece]) -> Floats:
    return np.concatenate([piece.arriving for piece in pieces if piece.arriving is not None])


def leaving_rows(pieces: Sequence[Piece], hidden: Floats) -> list[Floats | None]:
    return [hidden[rows] for _, rows in packed_rows(pieces)]


def unpack(pieces: Sequence[Piece], logits: Floats | None, hidden: Floats | None) -> list[Floats | None]:
    """`logits` has a row for each piece that wants one; `hidden` has a row for each token."""
    logit_rows = iter(() if logits is None else logits)
    results: list[Floats | None] = []
    for piece, rows in packed_rows(pieces):
        if piece.wanted == "logits":
            results.append(next(logit_rows))
        else:
            results.append(hidden[rows] if piece.wanted == "hidden" and hidden is not None else None)
    return results
