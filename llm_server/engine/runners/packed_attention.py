"""An attention function for transformers that serves several requests laid end to end, each with its own cache."""

from collections.abc import Sequence
from typing import Any

import torch

from llm_server.engine.runners.interface import Piece, cache_capacity, packed_rows


def packed_attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: None,
    *,
    pieces: Sequence[Piece],
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **unused: Any,
) -> tuple[Any, None]:
    """Tensors come as (1, head, token, size), and the result goes as (1, token, head, size)."""
    attended = []
    for piece, rows in packed_rows(pieces):
        keys = _extend_cache(piece, 2 * module.layer_idx, key[:, :, rows])
        values = _extend_cache(piece, 2 * module.layer_idx + 1, value[:, :, rows])
        visible = _visible(piece, sliding_window, query.device)
        attended.append(_attend(query[:, :, rows], keys, values, visible, scaling, softcap))
    return torch.cat(attended, dim=2).transpose(1, 2).contiguous(), None


def _extend_cache(piece: Piece, index: int, new: Any) -> Any:
    while index >= len(piece.cache):  # a later stage of a pipeline starts past the first layer
        piece.cache.append(new.new_empty(1, new.shape[1], 0, new.shape[3]))
    cache = piece.cache[index]
    if cache.shape[2] < piece.end:
        grown = new.new_empty(1, new.shape[1], cache_capacity(piece.end), new.shape[3])
        grown[:, :, : piece.start] = cache[:, :, : piece.start]
        cache = piece.cache[index] = grown
    cache[:, :, piece.start : piece.end] = new
    return cache[:, :, : piece.end]


def _visible(piece: Piece, window: int | None, device: Any) -> Any:
    """Which cached tokens each new token may see; None where that is all of them."""
    window = window or piece.end
    if len(piece.tokens) == 1 and window >= piece.end:
        return None
    positions = torch.arange(piece.end, device=device)
    distance = positions[piece.start :, None] - positions
    return (distance >= 0) & (distance < window)


def _attend(query: Any, keys: Any, values: Any, visible: Any, scaling: float | None, softcap: float | None) -> Any:
    if softcap is None:
        return torch.nn.functional.scaled_dot_product_attention(
            query, keys, values, attn_mask=visible, scale=scaling, enable_gqa=True
        )
    keys, values = (cached.repeat_interleave(query.shape[1] // cached.shape[1], dim=1) for cached in (keys, values))
    scores = torch.tanh(query @ keys.mT * ((scaling or query.shape[3] ** -0.5) / softcap)) * softcap
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    return scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values
