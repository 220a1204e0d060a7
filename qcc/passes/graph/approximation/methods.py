"""The ways to compute a float product, and what each costs on a target.

A cost is in cycles for each row of the result. So it depends on neither the rows nor the batch, and
the choice that follows from it cannot make one row's bits depend on the others.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from qcc.frontend.builders import quantization
from qcc.frontend.builders.arithmetic import cast
from qcc.frontend.builders.blocks import linear
from qcc.frontend.graph import Node
from qcc.library import scaled_int16, split_bfloat16, winograd
from qcc.library.operands import Operands
from qcc.passes.analysis.problem import estimate
from qcc.passes.graph.approximation.products import Product
from qcc.symbolic.dtypes import BF16, F32, I16, DType
from qcc.symbolic.precision import EXACT, FAST
from qcc.targets import Atom, Target

WORTH_IT = 0.9
"""A method's cost must be at most this share of the exact one's."""
_ROUNDING_OPS, _ROW_CYCLES, _SCALING_OPS = 10, 10, 3
"""To round a vector of activations, to find a row's step, and to scale a vector of sums."""
_TRANSFORM_OPS = 4
"""For a vector of one point, for each pixel of a tile's side. Loads and stores are included."""
_MOST_WINOGRAD_CHANNELS, _USUAL_IMAGE = 1024, 56


@dataclass(frozen=True)
class Method:
    name: str
    build: Callable[[Product], Node]
    cycles: Callable[[Product, Target], float] = lambda product, target: math.inf
    is_lossy: bool = True


def none_faster(target: Target) -> str:
    return f"{target.name} has no faster method for it"


def rate(target: Target, dtype: DType) -> float:
    """Returns how many products of a type one core adds up in a cycle, or 0 if it has no atom."""

    def own_rate(atom: Atom) -> float:
        adds_apart = atom.intrinsic is not None and atom.scratch_registers > 0
        return math.prod(atom.shape) / atom.cycles / (1.5 if adds_apart else 1)

    atoms = (a for a in target.atoms if a.default and a.dtypes[0] == dtype and not a.hf32)
    return max(map(own_rate, atoms), default=0)


def multiplying(terms: float, target: Target, dtype: DType) -> float:
    return terms / rate(target, dtype) if rate(target, dtype) else math.inf


def pointwise(elements: float, instructions: float, target: Target) -> float:
    return elements * F32.itemsize / target.vector_bytes * instructions / target.core.pointwise


def in_int16(channels: int, taps: int, columns: int, target: Target) -> float:
    groups, _ = scaled_int16.groups_of(channels)
    rounding = pointwise(channels, _ROUNDING_OPS, target) + groups * _ROW_CYCLES
    scaling = pointwise(taps * groups * columns, _SCALING_OPS, target)
    return multiplying(taps * channels * columns, target, I16) + rounding + scaling


def _as_written(product: Product, precision: str = EXACT) -> Node:
    given = product.operands
    if product.rounded is not None:
        return linear.product(given.x, product.rounded, precision, given.arrange, given.pick)
    return _plain(given)


def _plain(given: Operands) -> Node:
    return quantization.matmul(given.arrange(given.x, 1), given.pick(given.w), 0, 0)


def _in_tf32(product: Product) -> Node:
    given = product.operands
    x, w = given.arrange(cast(given.x, F32), 1), given.pick(cast(given.w, F32))
    return quantization.matmul(x, w, 0, 0, hf32=True)


def _in_three_bfloat16(product: Product, target: Target) -> float:
    rounding = pointwise(3 * product.operands.channels, _ROUNDING_OPS, target)
    return multiplying(3 * product.terms, target, BF16) + rounding


def _winograd(tile: int, dtype: DType) -> Method:
    points, multiply = (tile + 2) ** 2, scaled_int16.product if dtype == I16 else _plain

    def cycles(product: Product, target: Target) -> float:
        """Each image reads all weights, which have grown, so a small one waits for them."""
        op, channels, columns = product.convolution, product.operands.channels, product.columns
        if not (op and op.is_plain(winograd.TAPS, rank=2)) or channels > _MOST_WINOGRAD_CHANNELS:
            return math.inf
        counts = [estimate(count, _USUAL_IMAGE) for count, *_ in op.axes]
        tiles = math.prod(math.ceil(count / tile) for count in counts)
        if dtype == I16:
            each = in_int16(channels, 1, columns, target)
        else:
            each = multiplying(channels * columns, target, F32)
        reading = channels * columns * dtype.itemsize / target.core.bytes_from[-1]
        transforming = pointwise(channels + columns, _TRANSFORM_OPS * tile, target)
        return points * (max(tiles * each, reading) + tiles * transforming) / math.prod(counts)

    name = f"Winograd F({tile}x{tile}, 3x3)" + " in scaled int16" * (dtype == I16)
    return Method(
        name, lambda p: winograd.convolution(p.operands, p.padding, tile, multiply), cycles
    )


WINOGRAD = _winograd(4, F32), _winograd(2, F32), _winograd(2, I16)
"""Tiles of 4 would make int16's error three times as large, and more in their corners."""
AS_WRITTEN = Method(
    "exact", _as_written, lambda p, target: multiplying(p.terms, target, F32), is_lossy=False
)
ROUNDED_ACTIVATIONS = Method("rounded activations", lambda product: _as_written(product, FAST))
TF32 = Method("TF32", _in_tf32)
INT16 = Method(
    "scaled int16",
    lambda product: scaled_int16.product(product.operands),
    lambda p, target: in_int16(p.operands.channels, p.operands.taps, p.columns, target),
)
THREE_BFLOAT16 = Method(
    "three bfloat16 products",
    lambda p: split_bfloat16.three_products(p.operands),
    _in_three_bfloat16,
)
ONE_BFLOAT16 = Method("bfloat16 activations", lambda p: split_bfloat16.one_product(p.operands))
