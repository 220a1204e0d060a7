"""Evaluates calls, control flow on tensors, and the `plan` dialect."""

import itertools
from collections.abc import Sequence

import numpy as np
from xdsl.ir import Operation, SSAValue

from qcc.dialects import control, graph, module, plan
from qcc.dialects.fields import Exprs
from qcc.dialects.types import dtype_of, memory_of
from qcc.evaluator.machine import Handlers, Machine, no_effect, operands, unspecified
from qcc.evaluator.tensors import shape_of
from qcc.runtime.plan import check_elements, checked_size, unmet
from qcc.symbolic.dtypes import Array


def _call(machine: Machine, name: str, arguments: Sequence[Array]) -> list[Array]:
    """Runs a function on tensors. A buffer, which is flat, may stand for one on either side."""
    block = machine.kernels[name].body.block
    pairs = zip(arguments, block.args, strict=True)
    results = machine.run(block, [array.reshape(shape_of(machine, v)) for array, v in pairs])
    returned = module.results(machine.kernels[name]) if results else ()
    shaped = [a.reshape(shape_of(machine, v)) for a, v in zip(results, returned, strict=True)]
    commits = [op for op in block.ops if isinstance(op, graph.CommitOp)]
    if commits:
        shaped = list(map(np.array, shaped))  # they may be views of the old values
    commit(machine, commits)
    return shaped


def commit(machine: Machine, commits: Sequence[graph.CommitOp]) -> None:
    for op in commits:
        machine[op.input][...] = machine[op.value].reshape(machine[op.input].shape)


def _bind(machine: Machine, op: Operation, arrays: Sequence[Array]) -> None:
    """Gives the sizes that an op binds the values that these arrays have for its results."""
    for result, array in zip(op.results, arrays, strict=True):
        for size, length in zip(memory_of(result).shape, array.shape, strict=True):
            if str(size) in control.binds(op):
                machine.sizes[str(size)] = length


def _branch(machine: Machine, op: control.IfOp) -> list[Array]:
    taken = op.then if _hold(machine, op.predicate) else op.otherwise
    results = _call(machine, taken.data, operands(machine, op))
    _bind(machine, op, results)
    return results


def _loop(machine: Machine, op: control.LoopOp) -> list[Array]:
    arguments, carried = operands(machine, op), op.carried.data
    state = [arguments[n].reshape(shape_of(machine, op.operands[n])) for n in carried]
    for trip in range(machine.number(op.trips.data[0])) if op.trips else itertools.count():
        if op.flag and not arguments[op.flag.data].all():
            break
        _bind(machine, op, state)
        machine.sizes[op.index.data] = trip
        state = _call(machine, op.callee.data, arguments)
        for position, array in zip(carried, state, strict=True):
            arguments[position] = array
    _bind(machine, op, state)
    return state


def _as_size(machine: Machine, op: control.AsSizeOp) -> None:
    machine.sizes[op.size.data] = checked_size(int(machine[op.source].item()), op.message.data)


def _require(machine: Machine, op: graph.RequireOp) -> None:
    if not _hold(machine, op.predicate):
        raise unmet(op.predicate.data[0], op.message.data, machine.sizes)


def _hold(machine: Machine, predicates: Exprs) -> bool:
    return all(machine.number(predicate) >= 0 for predicate in predicates.data)


def _when(machine: Machine, op: plan.WhenOp) -> None:
    if _hold(machine, op.predicates):
        machine.run(op.block)


def _repeat(machine: Machine, op: plan.LoopOp) -> None:
    machine.sizes[op.index.data] = 0
    while _hold(machine, op.predicates):
        machine.run(op.block)
        machine.sizes[op.index.data] += 1


def _assign(machine: Machine, op: plan.AssignOp) -> None:
    values = list(map(machine.number, op.to.data))
    machine.sizes.update(zip(op.sizes.data, values, strict=True))


def _fresh(machine: Machine, buffer: SSAValue) -> Array:
    count = max(machine.number(memory_of(buffer).elements), 0)
    check_elements(count)
    return unspecified([count], dtype_of(buffer))


HANDLERS: Handlers = {
    graph.CallOp: lambda m, op: _call(m, op.callee.data, operands(m, op)),
    graph.CommitOp: no_effect,  # until every other op has seen the old value
    graph.RequireOp: _require,
    control.AsSizeOp: _as_size,
    control.IfOp: _branch,
    control.LoopOp: _loop,
    plan.WhenOp: _when,
    plan.LoopOp: _repeat,
    plan.AssignOp: _assign,
    plan.HeapOp: lambda m, op: unspecified([0], dtype_of(op.result)),
    plan.ReserveOp: lambda m, op: m.values.update({op.buffer: _fresh(m, op.buffer)}),
    plan.ClearOp: lambda m, op: m[op.buffer].fill(0),
    plan.MoveOp: lambda m, op: m.values.update({op.target: m[op.source]}),
}
