"""A constant matrix in a block-scaled format, and the products and lookups that read it.

Every format comes down to `scale * (code - zero) + offset`, with one of each for a run of a row.
So no pass knows a format: it sees narrow constants, and the arithmetic that widens them.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qcc.frontend import eager
from qcc.frontend.builders import conform, layers, quantization, reductions, views
from qcc.frontend.builders.arithmetic import apply, cast
from qcc.frontend.builders.blocks import scaling
from qcc.frontend.graph import Node, constant
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import BF16, F16, F32, FLOATS, I4, I8, Array

_LONGEST_ROUNDED = 128
"""So many activations share a scale at most, so that a huge one spoils few others."""
_SHORTEST_ROUNDED = 16


@dataclass(frozen=True, eq=False, repr=False)
class Weight:
    """A constant (n, k) matrix in a format. `qcc.formats` makes these."""

    codes: Array
    group: int
    """How many elements of a row share a scale. The last group may be short."""
    scale: Array
    nbytes: int
    """The size of the tensors that it was made from."""
    zero: Array = field(default_factory=lambda: np.zeros((), I8))
    offset: Array | None = None
    order: Array | None = None
    """The matrix's column for each column of the codes, if groups are not runs of the matrix."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def __repr__(self) -> str:
        return f"<qcc.formats.Weight {self.shape}, {self.codes.dtype} in groups of {self.group}>"

    def dequantize(self) -> Array:
        """Returns the matrix in float32."""
        return eager.compute(rows(self, None))


def _narrowest(values: Array, tolerance: float = 0) -> Node:
    """Returns floats in 16 bits, if that changes none by more than this share."""
    with np.errstate(all="ignore"):
        for dtype in F16, BF16:
            narrow = values.astype(dtype)
            if np.all(abs(narrow.astype(F32) - values) <= tolerance * abs(values)):
                return constant(narrow)
    return constant(values)


def _dequantized(weight: Weight, ids: Node | None) -> Node:
    """Returns the rows in the codes' own order of columns."""

    def looked_up(node: Node) -> Node:
        return layers.take(node, ids, 0) if ids and node.shape else node

    codes = looked_up(constant(weight.codes))
    block = scaling.checked_block([weight.group], len(codes.shape))

    def per_element(node: Node) -> Node:
        return scaling.spread(looked_up(node), codes.shape, block) if node.shape else node

    scale = cast(per_element(_narrowest(weight.scale)), F32, lazily=True)
    result = quantization.dequantize(codes, scale, per_element(constant(weight.zero)), None, None)
    if weight.offset is None:
        return result
    return apply("add", result, cast(per_element(_narrowest(weight.offset)), F32, lazily=True))


def rows(weight: Weight, ids: Node | None) -> Node:
    """Dequantizes the rows that the indices pick, or all of them."""
    result = _dequantized(weight, ids)
    if weight.order is None:
        return result
    return layers.take(result, constant(np.argsort(weight.order)), -1)


def is_fast(precision: Any) -> bool:
    if not isinstance(precision, str) or precision not in ("exact", "fast"):
        raise InvalidValue(f"precision must be 'exact' or 'fast', got {precision!r}")
    return precision == "fast"


def linear(x: Node, w: Weight | Node, bias: Node | None, fast: bool) -> Node:
    for name, node in ("x", x), ("w", w), ("bias", bias):
        if isinstance(node, Node) and node.dtype not in FLOATS:
            raise InvalidType(f"linear: {name} must be floats, got {node.dtype}")
    shape = w.shape if isinstance(w, Node) else shapes.static(w.shape)
    why = f"linear: x has shape {shapes.show(x.shape)}, and w has shape {shapes.show(shape)}"
    if (
        len(shape) != 2
        or not x.shape
        or (x := conform.to_shape(x, shape[1:], why)).shape[-1] != shape[1]
    ):
        raise InvalidValue(why)
    if isinstance(w, Node):
        result = quantization.matmul(cast(x, F32), cast(views.transpose(w), F32, lazily=True), 0, 0)
    else:
        x = x if w.order is None else layers.take(x, constant(w.order), -1)
        if fast and (size := _rounded_group(w)):
            result = _in_integers(x, w, size)
        else:
            result = quantization.matmul(cast(x, F32), views.transpose(_dequantized(w, None)), 0, 0)
    if bias is None:
        return result
    return apply("add", result, cast(conform.broadcastable(bias, result.shape), F32))


def _rounded_group(w: Weight) -> int | None:
    """Returns the length of the runs that can be multiplied in integers, if there are any."""
    sizes = range(_LONGEST_ROUNDED, _SHORTEST_ROUNDED - 1, -_SHORTEST_ROUNDED)
    fitting = (size for size in sizes if w.group % size == 0 == w.shape[1] % size)
    return next(fitting, None) if w.codes.dtype in (I4, I8) and w.codes.size else None


def _in_integers(x: Node, w: Weight, size: int) -> Node:
    """Rounds each run of x to int8. The zero points and offsets meet the runs' exact sums:

    x . (scale (code - zero) + offset) = scale (x . code) + (offset - scale zero) sum(x)
    """
    (n, k), (runs, codes, scale) = w.shape, _rounded(x, size)

    def per_run(values: Array) -> Node:
        spread = values.repeat(min(w.group, k) // size, 1)[:, : k // size]
        return _narrowest(np.ascontiguousarray(spread.T), tolerance=2**-11)

    shifted = None
    if w.offset is not None or w.zero.any():  # first, so that it is the product that `fuse` stores
        shift = (0 if w.offset is None else w.offset) - w.scale * w.zero.astype(F32)
        shifted = quantization.matmul(reductions.reduce("sum", runs, -1), per_run(shift), 0, 0)
    weights = views.transpose(constant(w.codes.reshape(n, -1, size)), [1, 2, 0])
    acc = cast(quantization.matmul(views.swap_axes(codes, -3, -2), weights, 0, 0), F32)
    terms = apply("mul", acc, cast(views.expand_dims(per_run(w.scale), 1), F32, lazily=True))
    result = reductions.reduce("sum", apply("mul", terms, views.swap_axes(scale, -3, -2)), -3)
    return views.reshape(apply("add", result, shifted) if shifted else result, [*x.shape[:-1], n])


def _rounded(x: Node, size: int) -> tuple[Node, ...]:
    """Returns x in runs, with their codes and scales. Products of one x share these, to merge."""
    if (key := ("rounded", size)) not in (known := x.derived):
        rows = x.shape[:-1] or [1]
        runs = views.reshape(cast(x, F32), [*rows, x.shape[-1] // size, size])
        known[key] = runs, *scaling.quantize_blocks(runs, [size], I8, F32)
    return known[key]
