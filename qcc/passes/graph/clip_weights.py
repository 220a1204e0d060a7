"""Lets a CPU with no dot product use its saturating instruction on int8 weights, and stay exact.

Trained weights with one scale have few pairs that could saturate. Those are clipped, and the few
rows of what they lose lengthen K, where they meet the same activations again:

    x @ w = concat(x, x[:, places]) @ concat(clipped, remainder[places])

With a scale for each column, most rows have such a pair, and the product stays as it is. A list for
each column is no help: it needs the rows of x along the vectors, and costs more than is saved.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from qcc.dialects import graph, module
from qcc.dialects.builder import named
from qcc.dialects.types import dtype_of, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.values import Values
from qcc.passes.graph.rewriter import Rewriter
from qcc.passes.graph.splicing import constant
from qcc.passes.settings import Settings
from qcc.symbolic import clipping
from qcc.symbolic.constants import Constant
from qcc.symbolic.dtypes import I8, I64, U8, Array, DType
from qcc.symbolic.expr import Expr
from qcc.symbolic.shapes import static

_FEWEST_COLUMNS, _LONGEST_K = 128, 16384
"""Fewer columns would not repay a copy of x, and a longer K could be refused for overflow."""
_MOST_GROWTH = 1 / 8
"""The instruction saves at least a sixth of the time."""


def clip_weights(program: ModuleOp, settings: Settings) -> None:
    if not any(atom.largest_rhs for atom in settings.target.atoms):
        return
    known, values = kernels.constants(program), Values(program, settings)
    for function in module.bodies(program):
        for op in [op for op in function.body.ops if _has_int8_weights(op, known)]:
            _clip(program, cast(graph.MatmulOp, op), values)
    kernels.remove_unused(program)


def _has_int8_weights(op: Operation, known: set[Operation]) -> bool:
    if not isinstance(op, graph.MatmulOp) or op in known or not kernels.is_constant(op.rhs, known):
        return False
    x, w = memory_of(op.lhs), memory_of(op.rhs)
    if x.dtype not in (I8, U8) or w.dtype != I8 or len(w.shape) != 2:
        return False
    k_size, columns = (size.at({}) for size in w.shape)
    return k_size % 2 == 0 and k_size <= _LONGEST_K and columns >= _FEWEST_COLUMNS


def _clip(program: ModuleOp, op: graph.MatmulOp, values: Values) -> None:
    (*rows, k_size), columns = memory_of(op.lhs).shape, memory_of(op.rhs).shape[1].at({})
    weights = values.of(op.rhs)
    count = max(data.ask(partial(clipping.extra_rows, columns)) for data in weights)
    if not 0 < count <= _MOST_GROWTH * k_size.at({}):
        return
    derive, rewriter = partial(_derived, program, op, weights), Rewriter(op)
    places = derive("places", partial(clipping.places, columns, count), I64, (count,))
    longer, axis, dtype = k_size + count, len(rows), dtype_of(op.lhs)
    shape = longer.at({}), columns
    w = derive("clipped", partial(clipping.with_remainder, columns, count), I8, shape)
    fields = {"axis": axis, "clamped": True}
    again = rewriter.make(graph.TakeOp, [op.lhs, places], dtype, [*rows, Expr.of(count)], **fields)
    x = rewriter.make(graph.ConcatOp, [op.lhs, again], dtype, [*rows, longer], axis=axis)
    op.operands = [x, w]


def _derived(
    program: ModuleOp,
    op: Operation,
    weights: Sequence[Constant],
    name: str,
    function: Callable[[Array], Array],
    dtype: DType,
    shape: tuple[int, ...],
) -> SSAValue:
    """Returns a constant that is derived from an op's weights. In a layer, each call passes its."""
    made = [Constant.derived(dtype, math.prod(shape), function, [data]) for data in weights]
    layer = cast(FuncOp, op.parent_op())
    calls = module.layers(program).get(layer)
    if not calls:
        return constant(op, made[0], dtype, static(shape), name)
    for call, data in zip(calls, made, strict=True):
        call.operands = [*call.operands, constant(call, data, dtype, static(shape), name)]
    marked = [arg.index for arg in layer.args if module.is_constant_argument(arg)]
    argument = layer.body.block.insert_arg(calls[0].operands[-1].type, len(layer.args))
    module.mark_constant_arguments(layer, [*marked, argument.index])
    layer.update_function_type()
    return named(argument, name)
