"""Decompositions that PyTorch lacks, written in its own operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional as F

aten = torch.ops.aten
_LONGEST_TABLE = 256


def _encoder_layer(
    x: Tensor, width: int, heads: int, qkv: Tensor, qkv_bias: Tensor, out: Tensor, out_bias: Tensor,
    use_gelu: bool, norm_first: bool, eps: float, gain1: Tensor, shift1: Tensor, gain2: Tensor,
    shift2: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor,
    mask: Tensor | None = None, mask_type: int | None = None,
) -> Tensor:  # fmt: skip
    """The fast path of `nn.TransformerEncoderLayer`, in whose mask any value but 0 hides a key."""
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == 1 and mask.ndim == 2 else mask) == 0

    def attend(y: Tensor) -> Tensor:
        q, k, v = F.linear(y, qkv, qkv_bias).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, mask)
        return F.linear(mixed.transpose(1, 2).flatten(2), out, out_bias)

    def feed_forward(y: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(y, up, up_bias)), down, down_bias)

    for block, gain, shift in (attend, gain1, shift1), (feed_forward, gain2, shift2):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], gain, shift, eps))
        else:
            x = F.layer_norm(x + block(x), [width], gain, shift, eps)
    return x


def _search_sorted(
    sequence: Tensor, values: Tensor, *, out_int32: bool = False, right: bool = False,
    side: str | None = None, sorter: Tensor | None = None,
) -> Any:  # fmt: skip
    """Counts what lies before each value, which suits only the short tables that models have."""
    if not statically_known_true(sequence.shape[-1] <= _LONGEST_TABLE):
        return NotImplemented
    if sorter is not None:  # the order changes no count, but an index out of range is an error
        sequence = sequence.gather(-1, sorter)
    table, value = sequence[..., None, :] if sequence.ndim > 1 else sequence, values[..., None]
    after = table > value if right or side == "right" else table >= value
    return (~after).sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


TABLE: dict[Any, Callable[..., Any]] = {
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    aten.searchsorted.Tensor: _search_sorted,
}
