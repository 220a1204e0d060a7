"""Axes that come from an input. Every case is computed, and flags that are 0 or 1 pick one."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, combinations, permutations
from typing import cast as as_type

import numpy as np

from qcc.frontend.builders import indexing, layers, views
from qcc.frontend.builders.arithmetic import apply, cast
from qcc.frontend.builders.sizes import dim
from qcc.frontend.graph import Node, constant, solver
from qcc.frontend.onnx.operation import OPERATORS, Operation, Results, key_of, listed
from qcc.frontend.onnx.values import Sizes, Value, as_node, settled
from qcc.support.errors import Error, InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import BOOL, I32, I64
from qcc.symbolic.expr import ZERO, Expr, maximum, minimum, product, total

_MOST_CASES = 8
_AXES_INPUT = {
    "Squeeze": 1,
    "Unsqueeze": 1,
    "CumSum": 1,
    "CumProd": 1,
    "Slice": 3,
    "Pad": 3,
}
"""Which input holds an operator's axes. For a reduction it is input 1."""


def over_axes(op: Operation) -> Results | None:
    """Translates an operator once for each value of its axes, if those are run-time sizes."""
    key = key_of(op.proto)
    number = _AXES_INPUT.get(key, 1 if key.startswith("Reduce") else None)
    if number is None or not op.has(number) or op.is_known(number):
        return None
    axes, shape = list(map(Expr.of, op.sizes(number))), op[number].shape
    rank, is_ordered = len(op[0].shape) + len(axes) * (key == "Unsqueeze"), number == 3
    if (math.perm if is_ordered else math.comb)(rank, len(axes)) > _MOST_CASES:
        raise InvalidValue(f"its axes must be constants, or have at most {_MOST_CASES} cases")
    flags, cases = list[Expr](), list[Results]()
    for case in (permutations if is_ordered else combinations)(range(rank), len(axes)):
        given = views.reshaped(constant(np.array(case, I64)), shape)
        undo = solver().checkpoint()
        try:
            cases.append(listed(OPERATORS[key](op.with_values({number: given}))))
            flags.append(_names(axes, case, rank, is_ordered))
        except Error:
            undo()
    why = f"{op.proto.input[number]!r} must name distinct axes that it can take, of {rank}"
    solver().require(reduce(maximum, flags, ZERO) - 1, why)
    return tuple(chosen(flags, as_type(list[Value], values)) for values in zip(*cases, strict=True))


def _names(axes: Sequence[Expr], case: Sequence[int], rank: int, is_ordered: bool) -> Expr:
    """Returns 1 where the axes are those of the case, and otherwise 0."""
    distances = list[Expr]()
    for place, wanted in enumerate(case):
        among = [axes[place]] if is_ordered else axes
        offsets = (axis - spelling for axis in among for spelling in (wanted, wanted - rank))
        distances.append(reduce(minimum, (maximum(d, -d) for d in offsets)))
    return maximum(1 - reduce(maximum, distances, ZERO), ZERO)


def _picked(flags: Sequence[Expr], sizes: Sequence[Expr]) -> Expr:
    """Returns the flagged one of some sizes. As a maximum it stays one factor of a product."""
    if len(set(sizes)) == 1:
        return sizes[0]
    return reduce(maximum, (f * size for f, size in zip(flags, sizes, strict=True)))


def chosen(flags: Sequence[Expr], values: Sequence[Value]) -> Value:
    nodes = list(map(as_node, values))
    if len({(node.dtype, len(node.shape)) for node in nodes}) > 1:
        shown = " and ".join(f"{node.dtype}{shapes.show(node.shape)}" for node in nodes)
        raise InvalidValue(f"its result would be {shown}")
    if len({node.shape for node in nodes}) > 1:
        return _looked_up(flags, nodes)
    if nodes[0].dtype in (I32, I64) and all(isinstance(value, Sizes) for value in values):
        terms = (as_type(Sizes, v).items * flag for v, flag in zip(values, flags, strict=True))
        return settled(sum(terms), nodes[0].dtype)
    result = nodes[0]
    for flag, node in zip(flags[1:], nodes[1:], strict=True):
        result = apply("select", cast(dim(flag), BOOL), node, result)
    return result


def _looked_up(flags: Sequence[Expr], nodes: Sequence[Node]) -> Node:
    """Chooses among tensors of different shapes, by a lookup in all of their elements."""
    shape = [_picked(flags, sizes) for sizes in zip(*(node.shape for node in nodes), strict=True)]
    counts = [product(node.shape) for node in nodes]
    starts = zip(flags, accumulate([ZERO, *counts]), strict=False)
    flat = [views.reshaped(node, [count]) for node, count in zip(nodes, counts, strict=True)]
    return indexing.refolded(layers.concat(flat, 0), shape, total(f * at for f, at in starts))
