"""A Llama-family forward pass in numpy. All pieces share each matrix product; only attention is per request."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from llm_server.engine.errors import EngineError
from llm_server.engine.model_files import read_json
from llm_server.engine.runners.interface import (
    Floats,
    Piece,
    arriving_rows,
    cache_capacity,
    leaving_rows,
    packed_rows,
    unpack,
)
from llm_server.engine.runners.llama_weights import Layer, LlamaWeights, rotary_frequencies
from llm_server.engine.runners.stages import WHOLE, Stage

# BLAS works on four rows at a time, and takes longer over three rows than over four.
ROW_GROUP = 4


class NumpyRunner:
    name = "numpy"
    prefill_tokens: int | None = 128

    def __init__(self, folder: Path, stage: Stage = WHOLE) -> None:
        self._stage = stage
        config = read_json(folder / "config.json")
        try:
            self.context_length: int = config["max_position_embeddings"]
            self._heads: int = config["num_attention_heads"]
            self._cached_heads: int = config.get("num_key_value_heads") or self._heads
            self._head_size: int = config.get("head_dim") or config["hidden_size"] // self._heads
            self._epsilon: float = config.get("rms_norm_eps", 1e-6)
            self._frequencies = rotary_frequencies(config, self._head_size)
            self._weights = LlamaWeights(folder, config, stage)
        except KeyError as error:
            raise EngineError(f"{folder / 'config.json'} lacks {error}.") from error
        self.vocabulary_size: int = self._weights.vocabulary_size
        self.generates = self._weights.has_head

    def forward(self, pieces: Sequence[Piece]) -> list[Floats | None]:
        tokens = _padded([token for piece in pieces for token in piece.tokens])
        positions = _padded([position for piece in pieces for position in range(piece.start, piece.end)])
        angles = np.array(positions, np.float32)[:, None, None] * self._frequencies
        rotation = np.cos(angles), np.sin(angles)
        if self._stage.is_first:
            hidden = np.ascontiguousarray(self._weights.embeddings.weight[:, tokens].T)
        else:
            hidden = arriving_rows(pieces)
            hidden = np.pad(hidden, ((0, len(tokens) - len(hidden)), (0, 0)))
        for index, layer in enumerate(self._weights.layers):
            hidden += self._attention(layer, index, self._norm(hidden, layer.attention_norm), rotation, pieces)
            hidden += _mlp(layer, self._norm(hidden, layer.mlp_norm))
        if not self._stage.is_last:
            return leaving_rows(pieces, hidden)
        hidden = self._norm(hidden, self._weights.final_norm)
        last_rows = [rows.stop - 1 for piece, rows in packed_rows(pieces) if piece.wanted == "logits"]
        return unpack(pieces, self._weights.head(hidden[_padded(last_rows)]), hidden)

    def _norm(self, rows: Floats, weight: Floats | None) -> Floats:
        if weight is None:
            return rows
        mean_square = np.vecdot(rows, rows)[..., None] / rows.shape[-1]
        normalised: Floats = rows / np.sqrt(mean_square + self._epsilon) * weight
        return normalised

    def _attention(
        self, layer: Layer, index: int, rows: Floats, rotation: tuple[Floats, Floats], pieces: Sequence[Piece]
    ) -> Floats:
        heads = layer.query_key_value(rows).reshape(len(rows), -1, self._head_size)
        first_key, first_value = self._heads, self._heads + self._cached_heads
        queries = _rotate(self._norm(heads[:, :first_key], layer.query_norm), *rotation)
        queries *= self._head_size**-0.5
        heads[:, first_key:first_value] = _rotate(
            self._norm(heads[:, first_key:first_value], layer.key_norm), *rotation
        )
        attended = np.zeros_like(queries)
        for piece, own in packed_rows(pieces):
            cache = self._extend_cache(piece, index, heads[own, first_key:])
            attended[own] = _attend(queries[own], cache[: self._cached_heads], cache[self._cached_heads :])
        return layer.attention_output(attended.reshape(len(rows), -1))

    def _extend_cache(self, piece: Piece, index: int, keys_and_values: Floats) -> Floats:
        """A layer's cache is one array: the key heads and then the value heads, by token."""
        if index == len(piece.cache):
            piece.cache.append(np.empty((2 * self._cached_heads, 0, self._head_size), np.float32))
        cache: Floats = piece.cache[index]
        if cache.shape[1] < piece.end:
            grown = np.empty((len(cache), cache_capacity(piece.end), self._head_size), np.float32)
            grown[:, : piece.start] = cache[:, : piece.start]
            cache = piece.cache[index] = grown
        cache[:, piece.start : piece.end] = keys_and_values.swapaxes(0, 1)
        return cache[:, : piece.end]


def _padded(values: list[int]) -> list[int]:
    return values if len(values) <= 1 else values + [0] * (-len(values) % ROW_GROUP)


def _rotate(heads: Floats, cos: Floats, sin: Floats) -> Floats:
    half = heads.shape[-1] // 2
    first, second = heads[..., :half], heads[..., half:]
    return np.concatenate((first * cos - second * sin, second * cos + first * sin), axis=-1)


def _attend(queries: Floats, keys: Floats, values: Floats) -> Floats:
    """Queries are (token, head, size) and belong to the last of the cached tokens. Keys are (head, token, size)."""
    count, _, size = queries.shape
    groups, length, _ = keys.shape
    scores = queries.swapaxes(0, 1).reshape(groups, -1, size) @ keys.swapaxes(1, 2)
    if count > 1:
        later = ~np.tri(count, dtype=bool)
        np.copyto(scores.reshape(-1, count, length)[..., -count:], -np.inf, where=later)
    scores -= scores.max(axis=-1, keepdims=True)
    np.exp(scores, out=scores)
    mixed: Floats = scores @ values / scores.sum(axis=-1, keepdims=True)
    return mixed.reshape(-1, count, size).swapaxes(0, 1)


def _mlp(layer: Layer, rows: Floats) -> Floats:
    both = layer.gate_and_up(rows)
    width = both.shape[1] // 2
    half_gate = both[:, :width] / 2
    # SiLU written with tanh, which cannot overflow as exp can.
    activated: Floats = half_gate * (1 + np.tanh(half_gate)) * both[:, width:]
    return layer.down(activated)
