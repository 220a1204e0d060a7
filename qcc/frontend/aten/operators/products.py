"""Matrix products, in floats and with quantized weights."""

import numpy as np

from qcc.frontend.aten import weights
from qcc.frontend.aten.operation import Declined, Operation, converted, operator
from qcc.frontend.builders import arranging, contractions, quantization, views
from qcc.frontend.builders.arithmetic import apply, call
from qcc.frontend.builders.blocks.linear import linear
from qcc.frontend.builders.blocks.routed import ragged_matmul
from qcc.frontend.graph import Node
from qcc.symbolic.dtypes import FLOATS
from qcc.symbolic.precision import EXACT, FAST


def _unflattened(x: Node) -> Node:
    """Undoes ATen's merging of a batch with the rows, across which an epilogue could not fuse."""
    source = x.operands[0] if x.op == "reshape" else x
    return source if len(source.shape) > 2 and source.shape[-1] == x.shape[-1] else x


def _product(op: Operation, a: Node, b: Node) -> Node:
    """Gives float32 at least, or integers that wrap."""
    if a.dtype not in FLOATS and a.dtype.itemsize > 1:
        rows, columns = "m" * (len(a.shape) > 1), "n" * (len(b.shape) > 1)
        return contractions.einsum(f"...{rows}k,...k{columns}->...{rows}{columns}", [a, b])
    if op.fast and (weight := weights.recognized(b)):
        return linear(a, weight, None, FAST)
    return quantization.matmul(a, b, 0, 0)


@operator("bmm mv dot vdot matmul")
def product(op: Operation) -> Node:
    return _product(op, op[0], op[1])


@operator("mm _int_mm")
def matrix_product(op: Operation) -> Node:
    return _product(op, _unflattened(op[0]), op[1])


@operator("_grouped_mm.default transformers::grouped_mm_fallback")
def grouped_product(op: Operation) -> Node:
    if (len(op[0].shape), len(op[1].shape)) != (2, 3) or op.get("bias"):
        raise Declined("qcc takes groups of rows, by a stack of matrices, and no bias")
    return ragged_matmul(op[0], op[1], arranging.diff(arranging.pad(op["offs"], (1, 0))))


@operator("linear")
def layer(op: Operation) -> Node:
    result = _product(op, op[0], views.transpose(op[1]))
    return apply("add", result, converted(op[2], result.dtype)) if op[2] else result


@operator("addmm baddbmm addmv")
def accumulated(op: Operation) -> Node:
    is_bias = op.name == "addmm" and len(op[0].shape) < 2
    result = _product(op, _unflattened(op[1]) if is_bias else op[1], op[2])

    def scaled(term: Node, name: str) -> Node:
        return term if op[name] == 1 else call(np.multiply, term, converted(op[name], term.dtype))

    result = scaled(result, "alpha")
    if op["beta"] == 0:  # and then a NaN in the addend is ignored
        return result
    return apply("add", result, scaled(converted(op[0], result.dtype), "beta"))


@operator("_weight_int8pack_mm")
def by_int8(op: Operation) -> Node:
    return linear(
        _unflattened(op[0]), weights.by_row(op[1], op[2]), None, FAST if op.fast else EXACT
    )


@operator("_weight_int4pack_mm_for_cpu")
def by_int4(op: Operation) -> Node:
    return linear(
        _unflattened(op[0]),
        weights.from_int4_pack(op[1], op[2], op[3]),
        None,
        FAST if op.fast else EXACT,
    )
