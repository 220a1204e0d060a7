"""Evaluates the `tile` dialect. A tile is a matrix, or a scalar that fills it; a buffer is flat."""

from collections.abc import Sequence

import numpy as np
from xdsl.ir import SSAValue

from qcc.dialects import tile
from qcc.dialects.base import Op, expect
from qcc.dialects.fields import Exprs
from qcc.dialects.types import dtype_of, memory_of, tile_of
from qcc.evaluator.machine import (
    Handlers,
    Machine,
    gather,
    indirect_offset,
    no_effect,
    operands,
    predicate_mask,
    scatter,
    unspecified,
)
from qcc.evaluator.tensors import initialize_reductions
from qcc.symbolic.dtypes import U8, Array
from qcc.symbolic.semantics import matmul


def _broadcast_value(machine: Machine, value: SSAValue) -> Array:
    return np.broadcast_to(machine[value], tile_of(value).shape)


def _valid(machine: Machine, op: tile.BoundedOp) -> tuple[slice, ...]:
    shape = op.tile_type.data.shape
    limits = machine.indices(op, op.valid) if op.valid else shape
    expect(op.may_be_empty or min(limits) >= 1, f"{op.name} has no valid part")
    return tuple(slice(max(0, min(*pair))) for pair in zip(limits, shape, strict=True))


def _access(
    machine: Machine, op: Op, buffer: SSAValue, at: Exprs, part: Sequence[slice]
) -> tuple[Op, Array, Array, Array]:
    """Returns the arguments of `gather` or `scatter` for an access to part of a tile."""
    shape = [axis.stop for axis in part]
    offset, axes = Exprs((memory_of(buffer).offset(at.data),)), np.indices(shape, sparse=True)
    positions = np.broadcast_to(machine.indices(op, offset, axes)[0], shape)
    moved = indirect_offset(machine, op, lambda _: _broadcast_value(machine, op.operands[1])[*part])
    return op, machine[buffer], positions + moved, predicate_mask(machine, op, axes)


def _load(machine: Machine, op: tile.LoadOp) -> Array:
    part, result = _valid(machine, op), unspecified(tile_of(op.result).shape, dtype_of(op.result))
    result[part] = gather(*_access(machine, op, op.buffer, op.at, part))
    if (storage := memory_of(op.buffer).storage) and storage.nibble:
        half = Exprs((storage.half(op.at.data),))
        (halves,) = machine.indices(op, half, np.indices(result.shape, sparse=True))
        return (result.view(U8) >> 4 * np.asarray(halves, U8) & 15).view(result.dtype)
    return result


def _store(machine: Machine, op: tile.StoreOp) -> None:
    part = _valid(machine, op)
    scatter(
        *_access(machine, op, op.buffer, op.at, part), _broadcast_value(machine, op.value)[part]
    )


def _copy(machine: Machine, op: tile.CopyOp) -> None:
    """Completes an asynchronous copy at once. Only the PTX simulator checks waits and barriers."""
    part, moved = _valid(machine, op), np.zeros(op.tile_type.data.shape, dtype_of(op.source))
    moved[part] = gather(*_access(machine, op, op.source, op.at, part))
    whole = [slice(size) for size in moved.shape]
    scatter(*_access(machine, op, op.buffer, op.to, whole), moved)


def _mask(machine: Machine, op: tile.MaskOp) -> Array:
    part, result = _valid(machine, op), np.zeros(tile_of(op.result).shape, dtype_of(op.result))
    result[part] = _broadcast_value(machine, op.value)[part]
    return result


def _slice(machine: Machine, op: tile.SliceOp) -> Array:
    return _broadcast_value(machine, op.value)[:, op.start.data :][:, : tile_of(op.result).shape[1]]


def _contract(machine: Machine, op: tile.ContractOp) -> Array:
    product = matmul(
        _broadcast_value(machine, op.lhs), _broadcast_value(machine, op.rhs), dtype_of(op.result)
    )
    return machine[op.acc] + product


def _alloc(machine: Machine, op: tile.AllocOp) -> Array:
    memory = memory_of(op.result)
    return unspecified([machine.number(memory.elements)], memory.dtype)


def _parallel(machine: Machine, op: tile.ParallelOp) -> None:
    machine.threads = op.thread_count
    initialize_reductions(machine, op)
    for task in range(machine.indices(op, op.extents)[0]):
        machine.memories.pop("scratch", None)
        machine.run(op.block, [task])


HANDLERS: Handlers = {
    tile.ParallelOp: _parallel,
    tile.CallOp: lambda m, op: m.run(m.kernels[op.routine.data].body.block, operands(m, op)),
    tile.GuardedOp: lambda m, op: m.run(op.block),
    tile.AllocOp: _alloc,
    tile.LoadOp: _load,
    tile.StoreOp: _store,
    tile.CopyOp: _copy,
    tile.MaskOp: _mask,
    tile.SliceOp: _slice,
    tile.PrefetchOp: no_effect,
    tile.ContractOp: _contract,
    tile.FoldOp: lambda m, op: m[op.parts],
}
