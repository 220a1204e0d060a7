"""The tile language's ops. A local tensor is an array, and a buffer is flat."""

import numpy as np
from xdsl.ir import SSAValue

from qcc.dialects import language
from qcc.dialects.types import dtype_of
from qcc.evaluator.machine import Handlers, Machine
from qcc.evaluator.tensors import matmul, shape_of
from qcc.symbolic.dtypes import Array


def _overlap(
    machine: Machine, op: language.CopyInOp | language.CopyOutOp, whole: SSAValue, tile: Array
) -> tuple[Array, Array]:
    """Views of the elements that a tile and the tensor under it have in common."""
    array = machine[whole].reshape(shape_of(machine, whole))
    tile = tile[(None,) * (array.ndim - tile.ndim)]
    for axis, offset in enumerate(machine.indices(op, op.at)):
        first = max(offset, 0)
        stop = max(min(offset + tile.shape[axis], array.shape[axis]), first)
        before = (slice(None),) * axis
        array, tile = array[*before, first:stop], tile[*before, first - offset : stop - offset]
    return array, tile


def _copy_in(machine: Machine, op: language.CopyInOp) -> Array:
    result = np.full(shape_of(machine, op.result), op.fill.data.array)
    source, target = _overlap(machine, op, op.source, result)
    target[...] = source
    return result


def _copy_out(machine: Machine, op: language.CopyOutOp) -> None:
    target, source = _overlap(machine, op, op.buffer, np.asarray(machine[op.value]))
    target[...] = source


def _matmul(machine: Machine, op: language.MatmulOp) -> Array:
    added = (machine[value].astype(dtype_of(op.result)) for value in op.inputs[2:])
    return sum(added, matmul(machine, op))


HANDLERS: Handlers = {
    language.CopyInOp: _copy_in,
    language.CopyOutOp: _copy_out,
    language.MatmulOp: _matmul,
}
