"""Evaluates the `qcc` dialect. A kernel's body runs once, with each loop along its own axis."""

import math
from typing import Any, cast

import numpy as np
from xdsl.ir import Operation

from qcc.dialects import graph, kernel, tile
from qcc.dialects.base import Op, expect
from qcc.dialects.fields import Exprs
from qcc.dialects.loaded_index import LoadIndexOp
from qcc.dialects.syntax import operand
from qcc.dialects.types import BufferType, dtype_of, memory_of
from qcc.evaluator.machine import (
    Handlers,
    Machine,
    check_bounds,
    gather,
    indirect_offset,
    operands,
    predicate_mask,
    scatter,
    unpacked,
    unspecified,
)
from qcc.support.errors import InvalidIndex
from qcc.symbolic import folding, functions, semantics
from qcc.symbolic.dtypes import I64, Array
from qcc.symbolic.expr import Expr
from qcc.symbolic.indexing import flatten
from qcc.symbolic.shapes import Slice


def shape_of(machine: Machine, value: Any) -> tuple[int, ...]:
    return tuple(map(machine.number, memory_of(value).shape))


def _constant(machine: Machine, op: graph.ConstantOp) -> Array:
    return op.elements.data.array if isinstance(op.result.type, BufferType) else op.array


def _graph_op(machine: Machine, op: Op) -> Array:
    result = memory_of(op.results[0])
    instance = semantics.Instance(
        operands(machine, op), op.fields(), result.dtype, result.shape, machine.sizes
    )
    return semantics.compute(op.name.removeprefix("qcc."), instance)


def _slice(machine: Machine, op: graph.SliceOp) -> Array:
    for item, size in zip(op.subscripts.data, machine[op.source].shape, strict=True):
        in_range = isinstance(item, Slice) or -size <= item < size
        expect(in_range, f"index {item} is out of range for an axis of size {size}")
    return _graph_op(machine, op)


def _assert(machine: Machine, op: graph.AssertOp) -> None:
    if machine[op.flag].any():
        raise InvalidIndex(op.message.data)


def _grid(extent: int, axis: int, rank: int) -> Array:
    return np.arange(extent).reshape([extent if a == axis else 1 for a in range(rank)])


def _level(op: Operation) -> int:
    """Returns how many reduction loops the op is in, itself included."""
    return 0 if isinstance(op, kernel.MapOp) else 1 + _level(cast(Operation, op.parent_op()))


def _rank(op: kernel.MapOp) -> int:
    """Returns the rank of a kernel's values: an axis for each loop and level of reduction loops."""
    levels = (_level(inner) for inner in op.walk() if isinstance(inner, kernel.FoldOp))
    return len(op.block.args) + max(levels, default=0)


def _fold_body(machine: Machine, op: kernel.FoldOp) -> tuple[int, list[Array]]:
    """Returns the axis of a reduction loop, and what its body yields, broadcast along that axis."""
    (k_size,), owner = machine.indices(op, op.extents), kernel.kernel_of(op)
    axis = len(owner.block.args) + _level(op) - 1
    steps = _grid(k_size, axis, _rank(owner))
    values = (
        machine.run(op.block, [steps])
        if k_size
        else [np.zeros((), dtype_of(v)) for v in op.yielded]
    )
    return axis, [np.broadcast_to(v, np.broadcast_shapes(v.shape, steps.shape)) for v in values]


def _reduce(machine: Machine, op: kernel.ReduceOp) -> Array:
    axis, (values,) = _fold_body(machine, op)
    return folding.reduce(op.kind.data, axis, values)


def _across(machine: Machine, op: kernel.AcrossOp) -> Array:
    owner = kernel.kernel_of(op)
    columns = _grid(machine.indices(owner, owner.extents)[2], 2, _rank(owner))
    values, _ = np.broadcast_arrays(machine[op.value], columns)
    return reduce_groups(op, values.swapaxes(2, -1), op.size.data).swapaxes(2, -1)


def reduce_groups(op: kernel.AcrossOp | tile.AcrossOp, values: Array, size: int) -> Array:
    """Gives each element the reduction of its group along the last axis."""
    kind, groups = op.kind.data, values.reshape(*values.shape[:-1], -1, size)
    if op.prefix:
        return functions.combiner(kind).accumulate(groups, -1, groups.dtype).reshape(values.shape)
    return folding.reduce(kind, groups.ndim - 1, groups).repeat(size, -1).reshape(values.shape)


def initialize_reductions(machine: Machine, unit: Operation) -> None:
    """Fills the tensors that a kernel, or all of its tasks, reduce into with the identity."""
    for op in unit.walk():
        if isinstance(op, kernel.WriteOp | kernel.StoreOp) and op.reduce:
            machine[op.tensor][...] = functions.identity(op.reduce.data, dtype_of(op.tensor))


def _map(machine: Machine, op: kernel.MapOp) -> list[Array]:
    extents = machine.indices(op, op.extents)
    for result in op.outputs:
        machine.values[result] = unspecified(shape_of(machine, result), dtype_of(result))
    for write in op.writes:
        if isinstance(write, kernel.StoreOp) and memory_of(write.tensor).storage:
            machine[write.tensor][...] = 0  # a kernel also writes its result's padding
    if not op.is_stage:
        initialize_reductions(machine, op)
    if math.prod(extents):
        grids = [_grid(extent, axis, _rank(op)) for axis, extent in enumerate(extents)]
        if op.ordered:
            for step in range(extents[1]):
                machine.run(op.block, [grids[0], step, grids[2]])
        else:
            machine.run(op.block, grids)
    return [machine[result] for result in op.outputs]


def _contract(machine: Machine, op: kernel.ContractOp) -> Array:
    axis, inputs = _fold_body(machine, op)
    return folding.contract(dtype_of(op.result), axis, *inputs)


Access = kernel.ReadOp | kernel.WriteOp | kernel.StoreOp


def _position(op: Access | LoadIndexOp, tensor: Any) -> Exprs:
    """A tensor is held as an array of its own shape, and a buffer as it lies in memory."""
    at = op.at.data
    if isinstance(tensor.type, BufferType):
        return Exprs((memory_of(tensor).offset(at),))
    return Exprs((at[0] if len(at) == 1 else flatten(at, memory_of(tensor).shape),))


def _strided_view(machine: Machine, op: Access, tensor: Any) -> Array | None:
    """Returns the accessed elements as a strided view, which is far faster than a gather."""
    if any(isinstance(value.owner, LoadIndexOp) for value in op.index_operands):
        return None
    (position,), array = _position(op, tensor).data, np.ascontiguousarray(machine[tensor])
    indices = {operand(n): machine[value] for n, value in enumerate(op.index_operands)}
    fixed = {var: Expr.of(int(index)) for var, index in indices.items() if not np.ndim(index)}
    position = position.substitute(fixed)
    variables = [var for var in position.variables if var.kind == "operand"]
    steps = [position.stride(var) for var in variables]
    if not variables or any(s is None or any(v in variables for v in s.variables) for s in steps):
        return None
    grids = [indices[var] for var in variables]
    shape = np.broadcast_shapes(*(grid.shape for grid in grids))
    strides = np.zeros(len(shape), np.int64)
    for grid, step in zip(grids, steps, strict=True):
        strides += (np.array(grid.shape) > 1) * machine.number(cast(Expr, step))
    start = machine.number(position.substitute(dict.fromkeys(variables, Expr.of(0))))
    reach = strides * (np.array(shape) - 1)
    check_bounds(op, [start + reach[reach < 0].sum(), start + reach[reach > 0].sum()], array.size)
    bits = array.reshape(-1)[start:].view(f"u{array.itemsize}")
    window = np.lib.stride_tricks.as_strided(bits, shape, (strides * array.itemsize).tolist())
    return window.view(array.dtype)


def _read(machine: Machine, op: kernel.ReadOp) -> Array:
    laid_out = isinstance(op.source.type, BufferType) and memory_of(op.source).storage
    if op.is_plain and not laid_out and (view := _strided_view(machine, op, op.source)) is not None:
        return view.copy() if isinstance(op.source.type, BufferType) else view
    if laid_out and laid_out.packing:
        return unpacked(machine, op, op.source, predicate_mask(machine, op))
    (positions,) = machine.indices(op, _position(op, op.source))
    positions = positions + indirect_offset(machine, op)
    return gather(op, machine[op.source], positions, predicate_mask(machine, op))


def _load_index(machine: Machine, op: LoadIndexOp) -> Any:
    """Gives an integer in a task, and in a kernel an array over its batch."""
    inside = np.asarray(True)
    for predicate in machine.indices(op, Exprs(op.bounds_checks(op.at.data))):
        inside = inside & (predicate >= 0)
    (positions,), (count,) = (
        machine.indices(op, _position(op, op.source)),
        machine.indices(op, op.count),
    )
    elements = np.where(inside, gather(op, np.asarray(machine[op.source]), positions, inside), 0)
    last = min(count - 1, np.iinfo(elements.dtype).max)
    index = elements.clip(0, last).astype(I64)
    return index if index.ndim else int(index)


def _write(machine: Machine, op: kernel.WriteOp | kernel.StoreOp) -> None:
    shape, value = machine[op.tensor].shape, machine[op.value]
    if op.reduce:
        values = np.append(machine[op.tensor].flat[:1], value)
        machine[op.tensor][...] = functions.reduce(op.reduce.data, values, 0)
    elif kernel.kernel_of(op).is_direct(op):  # a view will do, and weights are large
        kept = value.reshape(value.shape[: len(shape)] if value.ndim else ())
        machine.values[op.tensor] = np.broadcast_to(kept, shape)
    elif (
        isinstance(op, kernel.WriteOp)
        and not kernel.kernel_of(op).spans
        and (view := _strided_view(machine, op, op.tensor)) is not None
    ):
        view[...] = value
    else:
        (positions,) = machine.indices(op, _position(op, op.tensor))
        positions = positions + indirect_offset(machine, op)
        scatter(op, machine[op.tensor], positions, predicate_mask(machine, op), value)


HANDLERS: Handlers = {
    **{op: _graph_op for op in graph.OPS if op.name.removeprefix("qcc.") in semantics.MEANINGS},
    graph.SliceOp: _slice,
    graph.ConstantOp: _constant,
    graph.AssertOp: _assert,
    kernel.ReuseOp: lambda m, op: m[op.source].flatten(),
    kernel.ReduceOp: _reduce,
    kernel.AcrossOp: _across,
    kernel.MapOp: _map,
    kernel.ContractOp: _contract,
    kernel.YieldOp: operands,
    kernel.ReadOp: _read,
    LoadIndexOp: _load_index,
    kernel.IndexOp: lambda m, op: np.asarray(m.indices(op, op.at)[0], I64),
    kernel.LiveOp: lambda m, op: m[op.value],
    kernel.HoldsOp: predicate_mask,
    kernel.WriteOp: _write,
    kernel.StoreOp: _write,
}
