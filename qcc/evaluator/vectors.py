"""Evaluates the `vec` dialect. Threads run in lockstep, so a vector is indexed [thread, lane]."""

from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from qcc.dialects import vec
from qcc.dialects.base import Op
from qcc.dialects.fields import Exprs
from qcc.dialects.kernel import indirect_indices
from qcc.dialects.types import dtype_of, lanes_of, memory_of
from qcc.evaluator import roles
from qcc.evaluator.machine import (
    Handlers,
    Machine,
    check_bounds,
    indirect_offset,
    no_effect,
    unspecified,
)
from qcc.symbolic import dtypes
from qcc.symbolic.dtypes import Array
from qcc.symbolic.expr import Expr, axis
from qcc.symbolic.semantics import matmul


def _broadcast_value(machine: Machine, value: SSAValue) -> Array:
    return np.broadcast_to(machine[value], (machine.threads, lanes_of(value)))


def _iota(machine: Machine, op: vec.IotaOp) -> Array:
    lanes = (np.broadcast_to(lane, (machine.threads, 1)) for lane in machine.indices(op, op.at))
    return np.concatenate(list(lanes), axis=1).astype(dtype_of(op.result))


def _place(machine: Machine, op: vec.PlaceOp) -> Array:
    """Returns a view of the arena or scratch. Buffers share bytes, so a wrong placement shows."""
    name = "scratch" if op.local else "arena"
    if name not in machine.memories:
        places = (other for other in op.parent_block().ops if isinstance(other, vec.PlaceOp))  # pyright: ignore[reportOptionalMemberAccess]
        ends = (machine.number(p.offset.data[0] + memory_of(p.result).bytes) for p in places)
        machine.memories[name] = unspecified([max(0, *ends)], dtypes.U8)
    memory, start = memory_of(op.result), machine.number(op.offset.data[0])
    size = max(machine.number(memory.bytes), 0)  # it may be for a branch that is not taken
    return machine.memories[name][start : start + size].view(memory.dtype)


def _access(
    machine: Machine, op: Op, buffer: SSAValue, at: Exprs, first: Exprs | None, lanes: int
) -> tuple[Array, Array]:
    """Returns the mask of the active lanes, and their positions in the buffer."""
    lane = np.broadcast_to(np.arange(lanes), (machine.threads, lanes))
    active = lane < (machine.indices(op, first)[0] if first else lanes)
    if isinstance(op, vec.LoadOp) and op.skip:
        active = active & (lane >= machine.indices(op, op.skip)[0])
    for predicate in machine.indices(op, op.when) if isinstance(op, vec.CopyOp) and op.when else ():
        active = active & (predicate >= 0)
    moved = indirect_offset(
        machine, op, lambda _: _broadcast_value(machine, indirect_indices(op)[0])[:, :1]
    )
    positions = (machine.indices(op, at)[0] + moved + lane)[active]
    check_bounds(op, positions, machine[buffer].size)
    return active, positions


def _load(machine: Machine, op: vec.LoadOp) -> Array:
    active, positions = _access(machine, op, op.buffer, op.at, op.first, lanes_of(op.result))
    result = unspecified(active.shape, dtype_of(op.result))
    result[active] = machine[op.buffer][positions]
    return result


def _store(machine: Machine, op: vec.StoreOp) -> None:
    active, positions = _access(machine, op, op.buffer, op.at, op.first, lanes_of(op.value))
    machine[op.buffer][positions] = _broadcast_value(machine, op.value)[active]


def _copy(machine: Machine, op: vec.CopyOp) -> None:
    active, positions = _access(machine, op, op.source, op.at, op.first, op.count.data)
    moved = np.zeros(active.shape, dtype_of(op.source))
    moved[active] = machine[op.source][positions]
    active, positions = _access(machine, op, op.buffer, op.to, None, op.count.data)
    machine[op.buffer][positions] = moved[active]


def _load_matrices(machine: Machine, op: vec.LoadMatricesOp) -> Array:
    word = 4 // dtype_of(op.result).itemsize
    _, positions = _access(machine, op, op.buffer, op.at, None, 4 * word)
    rows = machine[op.buffer][positions].reshape(-1, 4, 32, word)  # [warp, matrix, lane, element]
    if op.transposed:
        rows = rows.reshape(-1, 4, 8, 8).mT.reshape(rows.shape)
    return rows.transpose(0, 2, 1, 3).reshape(machine.threads, -1)[:, : lanes_of(op.result)]


def _shuffle(machine: Machine, op: vec.ShuffleOp) -> Array:
    return np.hstack([_broadcast_value(machine, value) for value in op.sources])[:, op.lanes.data]


def _exchange(machine: Machine, op: vec.ExchangeOp) -> Array:
    return _broadcast_value(machine, op.value)[np.arange(machine.threads) ^ op.mask.data]


def _unpack(machine: Machine, op: vec.UnpackOp) -> Array:
    spare, bytes_ = 8 - op.bits.data, machine[op.value].view(dtypes.I8 if op.signed else dtypes.U8)
    highest = bytes_ << np.array([spare - shift for shift in op.shifts.data], bytes_.dtype)
    return (highest >> spare).astype(dtype_of(op.result))


def _mask(machine: Machine, op: vec.MaskOp) -> Array:
    kept = np.array(op.positions.data) < machine.indices(op, op.limit)[0]
    return np.where(kept, machine[op.value], np.zeros((), dtype_of(op.result)))


def _described(machine: Machine, op: vec.DescribeOp, side: int, shape: tuple[int, int]) -> Array:
    """Returns each warp's matrix. Of a left operand, a warpgroup's four take consecutive rows."""
    *slot, row, k = op.at.data
    offset = memory_of(op.buffer).offset([*slot, row + Expr.of(axis(0)), k + Expr.of(axis(1))])
    warps, grids = np.arange(machine.threads)[:, None] // 32, np.indices(shape).reshape(2, 1, -1)
    right = grids if op.transposed else grids[::-1]
    axes = right if side else (grids[0] + warps % 4 * shape[0], grids[1])
    positions = machine.indices(op, Exprs((offset,)), list(axes))[0]
    return machine[op.buffer][positions[::32]].reshape(-1, *shape)


def _mma(machine: Machine, op: vec.MmaOp) -> Array:
    """Gathers fragments into matrices by the atom's layouts, and distributes their product."""
    atom, matrices = machine.atom(op.atom.data), list[Array]()
    for side, value in enumerate(op.values[:2]):
        layout, shape = atom.layouts[side], atom.operand_shapes[side]
        if isinstance(value.owner, vec.DescribeOp):
            matrices.append(_described(machine, value.owner, side, shape))
            continue
        fragments = _broadcast_value(machine, value).reshape(-1, atom.threads, lanes_of(value))
        matrices.append(np.empty((len(fragments), *shape), fragments.dtype))
        matrices[-1][:, *layout.positions()] = fragments
    if atom.base:  # each lane takes its own range of K
        lhs, rhs = (matrix.reshape(lanes_of(op.result), 1, -1) for matrix in matrices)
        return machine[op.acc] + matmul(lhs, rhs.mT, dtype_of(op.result)).reshape(1, -1)
    product = matmul(matrices[0], matrices[1], dtype_of(op.result))
    return machine[op.acc] + product[:, *atom.layouts[2].positions()].reshape(machine.threads, -1)


def _arrive(machine: Machine, op: vec.ArriveOp) -> int:
    counters, (at,), (tasks,) = (
        machine[op.counters].reshape(-1),
        *(machine.indices(op, field) for field in (op.at, op.tasks)),
    )
    check_bounds(op, at, counters.size)
    counters[at] = (counters[at] + 1) % tasks
    return int(counters[at] == 0)


def _launch(machine: Machine, op: vec.LaunchOp) -> None:
    machine.threads = op.thread_count
    buffers: list[Any] = [machine[buffer] for buffer in op.buffers]
    for task in range(machine.indices(op, op.tasks)[0]):
        machine.memories.pop("scratch", None)
        machine.run(machine.kernels[op.kernel.data].body.block, [task, *buffers])


HANDLERS: Handlers = {
    vec.IndexOp: lambda m, op: m.indices(op, op.value),
    vec.LetOp: lambda m, op: m.indices(op, op.named),
    vec.TestOp: lambda m, op: all(predicate >= 0 for predicate in m.indices(op, op.predicates)),
    vec.AnyOp: lambda m, op: any(np.any(m[value]) for value in op.inputs),
    vec.ThreadOp: lambda m, op: np.arange(m.threads)[:, None],
    vec.PlaceOp: _place,
    vec.IotaOp: _iota,
    vec.LoadOp: _load,
    vec.StoreOp: _store,
    vec.CopyOp: _copy,
    vec.LoadMatricesOp: _load_matrices,
    **dict.fromkeys((vec.PrefetchOp, vec.CommitOp, vec.WaitOp, vec.BarrierOp), no_effect),
    vec.DescribeOp: no_effect,
    vec.AwaitLaunchOp: no_effect,
    vec.ArriveOp: _arrive,
    **roles.HANDLERS,
    vec.ShuffleOp: _shuffle,
    vec.ExchangeOp: _exchange,
    vec.UnpackOp: _unpack,
    vec.MaskOp: _mask,
    vec.MmaOp: _mma,
    vec.LaunchOp: _launch,
}
