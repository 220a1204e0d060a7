"""Evaluates the `tile` dialect. A tile is a matrix, or a scalar that fills it; a buffer is flat."""

from collections.abc import Sequence

import numpy as np
from xdsl.ir import SSAValue

from qcc.dialects import tile
from qcc.dialects.base import expect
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
    unpacked,
    unspecified,
)
from qcc.evaluator.tensors import initialize_reductions, reduce_groups
from qcc.symbolic.dtypes import Array
from qcc.symbolic.expr import Expr, axis
from qcc.symbolic.layout import Digit, coordinates, count, primes, within_groups
from qcc.symbolic.semantics import matmul


def _broadcast_value(machine: Machine, value: SSAValue) -> Array:
    return np.broadcast_to(machine[value], tile_of(value).shape)


def _axes(op: tile.MaskedOp) -> Sequence[Array]:
    return np.indices(op.tile_type.data.shape, sparse=True)


def _mask_of(machine: Machine, op: tile.MaskedOp) -> Array:
    return np.broadcast_to(predicate_mask(machine, op, _axes(op)), op.tile_type.data.shape)


def _positions(machine: Machine, op: tile.MaskedOp, buffer: SSAValue, at: Exprs) -> Array:
    memory = memory_of(buffer).as_copied if isinstance(op, tile.CopyOp) else memory_of(buffer)
    (offset,) = machine.indices(op, Exprs((memory.offset(at.data),)), _axes(op))
    return np.broadcast_to(offset + indirect_offset(machine, op), op.tile_type.data.shape)


def _load(machine: Machine, op: tile.LoadOp) -> Array:
    mask = _mask_of(machine, op)
    expect(op.fill or mask[0, 0], "tile.load has no fill, and masks its first element")
    if memory_of(op.buffer).packing:
        return unpacked(machine, op, op.buffer, mask, _axes(op))
    return gather(op, machine[op.buffer], _positions(machine, op, op.buffer, op.at), mask)


def _store(machine: Machine, op: tile.StoreOp) -> None:
    positions, value = _positions(machine, op, op.buffer, op.at), machine[op.value]
    scatter(op, machine[op.buffer], positions, _mask_of(machine, op), value)


def _copy(machine: Machine, op: tile.CopyOp) -> None:
    """Completes an asynchronous copy at once. Only the PTX simulator checks waits and barriers."""
    mask = _mask_of(machine, op)
    moved = gather(op, machine[op.source], _positions(machine, op, op.source, op.at), mask)
    positions = _positions(machine, op, op.buffer, op.to)
    scatter(op, machine[op.buffer], positions, np.asarray(True), _zeroed(moved, mask))


def _zeroed(values: Array, mask: Array) -> Array:
    result = np.zeros(mask.shape, values.dtype)
    result[mask] = np.broadcast_to(values, mask.shape)[mask]
    return result


def _stage(machine: Machine, op: tile.StageOp) -> None:
    memory, extents = memory_of(op.buffer), machine.indices(op, op.extents)
    grid = np.indices([extents[0], memory.shape[-1].at({})], sparse=True)
    mask = np.broadcast_to(
        predicate_mask(machine, op, grid) & (grid[1] < extents[1]), np.broadcast(*grid).shape
    )
    block = np.zeros(mask.shape, memory.dtype)
    if mask.any():
        rows, columns = mask[:, 0].sum(), mask[0].sum()
        (block[:rows, :columns],) = machine.run(op.block, [grid[0][:rows], grid[1][:, :columns]])
    slot = [phase % memory.shape[0] for phase in (op.phase.data if op.phase else ())]
    offset = memory.offset([*slot, Expr.of(axis(0)), Expr.of(axis(1))])
    (positions,) = machine.indices(op, Exprs((offset,)), grid)
    scatter(op, machine[op.buffer], positions, np.asarray(True), block)


def _slice(machine: Machine, op: tile.SliceOp) -> Array:
    return _broadcast_value(machine, op.value)[:, op.start.data :][:, : tile_of(op.result).shape[1]]


def _across(machine: Machine, op: tile.AcrossOp) -> Array:
    values, layout = _broadcast_value(machine, op.value), tile_of(op.value).layout
    if layout is None or not op.in_warps:
        return reduce_groups(op, values, op.size.data)
    inner = within_groups((*layout.local, *layout.lane), op.size.data)
    outer = [d for d in primes([Digit(1, values.shape[1])]) if d not in inner]
    columns = coordinates((*inner, *outer), np.arange(values.shape[1]))[1]
    return reduce_groups(op, values[:, columns], count(inner))[:, np.argsort(columns)]


def _contract(machine: Machine, op: tile.ContractOp) -> Array:
    product = matmul(
        _broadcast_value(machine, op.lhs), _broadcast_value(machine, op.rhs), dtype_of(op.result)
    )
    return machine[op.acc] + product


def _alloc(machine: Machine, op: tile.AllocOp) -> Array:
    memory = memory_of(op.result)
    return (np.zeros if op.zeroed else unspecified)([machine.number(memory.elements)], memory.dtype)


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
    tile.MaskOp: lambda m, op: _zeroed(m[op.value], _mask_of(m, op)),
    tile.StageOp: _stage,
    tile.PrefetchAheadOp: no_effect,
    tile.AcrossOp: _across,
    tile.RowsOp: lambda m, op: _broadcast_value(m, op.value)[:, :1],
    tile.SliceOp: _slice,
    tile.IotaOp: lambda m, op: np.asarray(m.indices(op, op.at, _axes(op))[0], np.int64),
    tile.PrefetchOp: no_effect,
    tile.ContractOp: _contract,
    tile.FoldOp: lambda m, op: m[op.parts],
}
