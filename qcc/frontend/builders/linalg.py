"""Builds `solve`, `inv` and `det` by Gaussian elimination with partial pivoting, and `cross`.

Matrices are indexed [row, column, batch], so that a vector holds one element of many of them.
As in NumPy, the arithmetic is float64. The elimination is not blocked, so it suits small matrices.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qcc.frontend.builders import (
    arranging,
    checks,
    conform,
    diagonals,
    indexing,
    layers,
    reductions,
    slicing,
    statistics,
    views,
)
from qcc.frontend.builders.arithmetic import apply, call, cast, promote
from qcc.frontend.builders.control import Loop
from qcc.frontend.builders.functions.formula import Term
from qcc.frontend.builders.sizes import dim
from qcc.frontend.graph import Node, solver
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import BOOL, F32, F64, I64, INTEGERS, DType
from qcc.symbolic.expr import ONE, ZERO, Expr, product

_BIAS, _FRACTION_BITS = 1023, 52


def solve(a: Node, b: Node) -> Node:
    a = _square(a, "solve")
    why = f"solve: shapes {shapes.show(a.shape)} and {shapes.show(b.shape)} do not fit"
    if not b.shape:
        raise InvalidValue(why)
    sides = views.expand_dims(b, 1) if len(b.shape) == 1 else b
    sides = conform.ending_in(sides, (a.shape[-1], sides.shape[-1]), why)
    solution = cast(_solved(*conform.for_matmul(a, sides), "solve"), _dtype("solve", a, b))
    return views.squeeze(solution, -1) if len(b.shape) == 1 else solution


def inv(a: Node) -> Node:
    a = _square(a, "inv")
    identity = apply("eq", indexing.positions(a.shape, -2), indexing.positions(a.shape, -1))
    return cast(_solved(a, identity, "inv"), _dtype("inv", a))


def det(a: Node) -> Node:
    a = _square(a, "det")
    upper, sign = _eliminated(_batch_last(a, a.shape[:-2]))
    pivots = _product_in_range(Term(diagonals.diagonal(upper)))
    signed = pivots * Term(views.reshaped(sign, pivots.node.shape)) + 0.0  # never -0.0
    return cast(views.reshaped(signed.node, a.shape[:-2]), _dtype("det", a))


def _product_in_range(x: Term) -> Term:
    """Multiplies each row's mantissas and adds its exponents, so no partial product overflows."""

    def power_of_two(n: Term) -> Term:
        return Term(views.view((n + _BIAS).apply("shl", _FRACTION_BITS).node, F64))

    biased = Term(views.view(abs(x).node, I64)).apply("shr", _FRACTION_BITS)
    exponents = (biased - _BIAS).clip(1 - _BIAS, _BIAS - 1)
    mantissa = Term(reductions.multiplied((x * power_of_two(-exponents)).node, -1))
    exponent = Term(reductions.total(exponents.node, -1)).clip(2 - 2 * _BIAS, 2 * _BIAS)
    return mantissa * power_of_two(exponent // 2) * power_of_two(exponent - exponent // 2)


def _dtype(name: str, *operands: Node) -> DType:
    for operand in operands:
        if operand.dtype not in (F32, F64, BOOL, *INTEGERS):
            raise InvalidType(f"{name} does not take {operand.dtype}; cast it with astype first")
    return F32 if all(operand.dtype == F32 for operand in operands) else F64


def _square(a: Node, name: str) -> Node:
    why = f"{name} takes square matrices, got shape {shapes.show(a.shape)}"
    if a.location:
        raise InvalidType(f"{name} does not work on tiles")
    if len(a.shape) < 2:
        raise InvalidValue(why)
    return conform.ending_in(a, a.shape[-2:-1], why)


def _batch_last(x: Node, batch: Sequence[Expr]) -> Node:
    spread = views.spread_to(cast(x, F64), [*batch, *x.shape[-2:]])
    return views.move_axis(views.reshaped(spread, [product(batch), *x.shape[-2:]]), 0, -1)


def _solved(a: Node, b: Node, name: str) -> Node:
    batch, (order, count) = shapes.broadcast(a.shape[:-2], b.shape[:-2]), b.shape[-2:]
    augmented, _ = _eliminated(layers.concat([_batch_last(x, batch) for x in (a, b)], 1))
    upper = slicing.window(augmented, 1, ZERO, order)
    solution = _back_substituted(upper, slicing.window(augmented, 1, order, count))
    is_regular = call(np.not_equal, diagonals.diagonal(upper), 0)
    message = f"{solver().origin()}{name}: a matrix is singular"
    solution = checks.checked(solution, is_regular, message)
    return views.reshaped(views.move_axis(solution, -1, 0), [*batch, order, count])


def _at(x: Term, axis: int, position: Expr) -> Term:
    return Term(slicing.window(x.node, axis, position, ONE))


def _eliminated(matrices: Node) -> tuple[Node, Node]:
    """Returns the row echelon form, with anything below its diagonal, and the sign of the swaps."""
    order, width, batch = matrices.shape
    signs = views.broadcast_to(cast(1, F64), [ONE, ONE, batch])
    if order == 0:
        return matrices, signs
    loop = Loop(order)
    a, sign = loop.carried(matrices), Term(loop.carried(signs))
    with loop.tracing():
        k = loop.index
        rest = slicing.window(slicing.window(a, 0, k, order - k), 1, k, width - k)
        reduced, is_swapped = _pivoted(Term(rest))
        loop.results = [_updated(a, reduced, k, k), is_swapped.choose(-sign, sign).node]
    echelon, sign = loop.finish()
    return echelon, sign


def _pivoted(a: Term) -> tuple[Term, Term]:
    """Swaps the row with the largest first element to the top, and eliminates that column below.
    Also returns whether the row was another."""
    row, column = Term(indexing.positions(a.node.shape, 0)), _at(a, 1, ZERO).apply("keep")
    best = Term(statistics.position_of("max", abs(column).node, 0, keepdims=True))
    is_best, top_row = row.apply("eq", best), _at(a, 0, ZERO).apply("keep")
    # A sum over the rows needs no gather, and so stays in vectors.
    pivot_row = Term(reductions.reduce("sum", is_best.choose(a, 0).node, 0, keepdims=True))
    pivot = _at(pivot_row, 1, ZERO)
    factors = pivot.apply("eq", 0).choose(0, is_best.choose(_at(column, 0, ZERO), column) / pivot)
    return (row > 0).choose(is_best.choose(top_row, a) - factors * pivot_row, pivot_row), best > 0


def _updated(whole: Node, part: Term, row: Expr, column: Expr) -> Node:
    fields = {"at": [row, column, ZERO]}
    return Node("update_slice", (whole, part.node), whole.dtype, whole.shape, fields)


def _back_substituted(upper: Node, sides: Node) -> Node:
    order = upper.shape[0]
    if order == 0:
        return sides
    loop = Loop(order)
    y, k = loop.carried(sides), order - 1 - loop.index
    with loop.tracing():
        column, rest = (Term(slicing.window(m, 0, ZERO, k + 1)) for m in (upper, y))
        column, row = _at(column, 1, k), Term(indexing.positions(rest.node.shape, 0))
        x = (_at(rest, 0, k) / _at(column, 0, k)).apply("keep")
        loop.results = [_updated(y, (row < dim(k)).choose(rest - column * x, x), ZERO, ZERO)]
    return loop.finish()[0]


def cross(
    a: Node, b: Node, axisa: Any = -1, axisb: Any = -1, axisc: Any = -1, axis: Any = None
) -> Node:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = promote(np.subtract, [a, b])
    (a0, a1, a2), (b0, b1, b2) = _components(a, axisa), _components(b, axisb)
    parts = a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0
    return arranging.stack([part.node for part in parts], axisc)


def _components(x: Node, axis: Any) -> list[Term]:
    x = views.move_axis(x, axis, -1)
    why = f"cross takes vectors of 3 elements, got {x.shape[-1]}"
    x = conform.ending_in(x, [Expr.of(3)], why)
    return [Term(x)[..., number] for number in range(3)]
