"""Evaluates the tile language's ops. A local tensor is an array, and a buffer is flat."""

import math

import numpy as np
from xdsl.ir import SSAValue

from qcc.dialects import language
from qcc.dialects.types import dtype_of
from qcc.evaluator.machine import Handlers, Machine, operands
from qcc.evaluator.tensors import shape_of
from qcc.support.errors import InvalidIndex
from qcc.symbolic import folding
from qcc.symbolic.dtypes import I64, Array
from qcc.symbolic.semantics import matmul


def _overlap(
    machine: Machine, op: language.CopyInOp | language.CopyOutOp, whole: SSAValue, tile: Array
) -> tuple[Array, Array]:
    """Returns views of the elements that a tile and the tensor under it have in common."""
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
    (lhs, rhs, *addends), dtype = operands(machine, op), dtype_of(op.result)
    product = matmul(lhs, rhs, dtype, "hf32" in op.properties)
    return sum((addend.astype(dtype) for addend in addends), product)


def _arange(machine: Machine, op: language.ArangeOp) -> Array:
    (start,), shape = machine.indices(op, op.at), shape_of(machine, op.result)
    return np.asarray(np.arange(math.prod(shape), dtype=I64).reshape(shape) + start)


def _take(machine: Machine, op: language.TakeOp) -> Array:
    table = machine[op.table].reshape(shape_of(machine, op.table))
    if not len(table):
        return np.zeros(shape_of(machine, op.result), table.dtype)
    return np.array(table[folding.picked(machine[op.indices], len(table), 1)])


def _check(machine: Machine, op: language.CheckOp) -> None:
    if machine.indices(op, op.at)[0] < 0:
        raise InvalidIndex(op.message.data)


HANDLERS: Handlers = {
    language.ArangeOp: _arange,
    language.TakeOp: _take,
    language.CheckOp: _check,
    language.CopyInOp: _copy_in,
    language.CopyOutOp: _copy_out,
    language.MatmulOp: _matmul,
}
