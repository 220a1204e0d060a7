"""Quantizes and dequantizes by blocks of the last axes. A last block may be short."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from qcc.frontend.builders import (
    absmax,
    arranging,
    conform,
    quantization,
    reductions,
    slicing,
    views,
)
from qcc.frontend.builders.arithmetic import apply, cast
from qcc.frontend.builders.sizes import as_integer
from qcc.frontend.graph import Node
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic import dtypes, shapes
from qcc.symbolic.dtypes import E8M0, F32, FLOATS, I8, I16, NARROW, DType
from qcc.symbolic.expr import ZERO, Expr, ceildiv


def checked_block(block: Any, rank: int) -> list[int]:
    """Returns a block's size along each axis."""
    if not isinstance(block, tuple | list) or not 0 < len(block) <= rank:
        raise InvalidValue(f"block must be a tuple of 1 to {rank} sizes, got {block!r}")
    if min(sizes := [as_integer(size, "a block's size") for size in block]) < 1:
        raise InvalidValue(f"a block's sizes must be positive, got {block}")
    return [1] * (rank - len(sizes)) + sizes


def _fitted(block: Sequence[int], shape: shapes.Shape) -> list[int]:
    """A block is never longer than its axis, so that padding stays smaller than the tensor."""
    return [min(size, axis.constant or size) for size, axis in zip(block, shape, strict=True)]


def counts(shape: shapes.Shape, block: Sequence[int]) -> shapes.Shape:
    return tuple(map(ceildiv, shape, block))


def spread(scale: Node, shape: shapes.Shape, block: Sequence[int], name: str = "scale") -> Node:
    """Views one number for each block as one for each element."""
    wanted = counts(shape, block)
    why = f"{name}: expected shape {shapes.show(wanted)} for blocks of {shapes.show(block)}, got "
    why += shapes.show(scale.shape)
    if (
        len(scale.shape) != len(shape)
        or (scale := conform.to_shape(scale, wanted, why)).shape != wanted
    ):
        raise InvalidValue(why)
    for axis, size in enumerate(_fitted(block, shape)):
        scale = slicing.window(arranging.repeat(scale, size, axis), axis, ZERO, shape[axis])
    return scale


def _magnitudes(x: Node, block: Sequence[int]) -> Node:
    block = _fitted(block, x.shape)
    pairs = list(zip(counts(x.shape, block), map(Expr.of, block), strict=True))
    widths = [(0, count * size - own) for (count, size), own in zip(pairs, x.shape, strict=True)]
    whole = arranging.pad(apply("abs", x), widths)
    blocks = views.reshape(whole, [size for pair in pairs for size in pair])
    return reductions.reduce("max", blocks, list(range(1, 2 * len(pairs), 2)))


def quantize_blocks(x: Node, block: Any, dtype: Any, scale_dtype: Any) -> tuple[Node, Node]:
    codes, kept = dtypes.as_dtype(dtype), dtypes.as_dtype(scale_dtype)
    if x.dtype not in FLOATS or not _is_signed_code(codes) or kept not in (*FLOATS, E8M0):
        raise InvalidType(
            "quantize_blocks takes floats, and gives signed codes of up to 16 bits, with scales "
            f"that are floats or {E8M0}; got {x.dtype}, {codes} and {kept}"
        )
    x, sizes = cast(x, F32), checked_block(block, len(x.shape))
    to_elements = partial(spread, shape=x.shape, block=sizes)
    quotient, scale = absmax.normalize(x, _magnitudes(x, sizes), codes, kept, to_elements)
    return quantization.to_codes(quotient, 0, codes), scale


def _is_signed_code(dtype: DType) -> bool:
    if dtype in dtypes.NARROW_FLOATS:
        return dtype != E8M0
    return dtype in (I8, I16, *NARROW) and dtypes.integer_range(dtype)[0] < 0


def dequantize_blocks(q: Node, scale: Node, zero_point: Node, *, block: Any) -> Node:
    sizes = checked_block(block, len(q.shape))
    zero = spread(zero_point, q.shape, sizes, "zero_point") if zero_point.shape else zero_point
    return quantization.dequantize(q, spread(scale, q.shape, sizes), zero, None, None)
