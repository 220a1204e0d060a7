"""Lets functions update their arguments in place: a loop's state, and a cache that a branch or a
layer assigns to.

    func @body(%h) {                      func @body(%h) {
      %new = ...                            %new = ...
      return %new                ->         qcc.commit (qcc.update_slice %h with %new) to %h
    }                                     }
    %y = qcc.loop %h0 carried [0]         %y = qcc.reuse %h0
                                          qcc.loop %y carried [] updates [0]

A function then has the public one's form, so `reuse-buffers` decides in the same way which of its
updates need a copy.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from qcc.dialects import control, graph, kernel, module, tile
from qcc.dialects.builder import named
from qcc.dialects.types import BufferType, TensorType, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.problem import estimate
from qcc.symbolic.expr import ZERO

Ties = dict[int, int]
"""Maps the number of a result to the position of the operand whose memory it takes."""
_IN_MEMORY = Block | graph.Update | control.Call | kernel.ReuseOp | tile.AllocOp
"""The owners of values that lie in memory, whatever is fused."""


def update_in_place(program: ModuleOp) -> None:
    """Works outward, since a result of a tied call is itself an update."""
    functions = module.routines(program)
    for function, sites in module.calls(program).items():
        names = control.callees(sites[0])
        if function is functions[names[-1]]:  # both sides of a branch are tied at once
            _tie(sites, [functions[name] for name in names])
    entry = module.entry(program)
    for op in [op for op in entry.body.ops if isinstance(op, graph.CommitOp)]:
        if not isinstance(op.value.owner, graph.Update) and _origin(op.value) is not op.input:
            _commit(op.value, op.input, op)
            kernels.erase(op)


def _tie(sites: Sequence[control.Call], callees: Sequence[FuncOp]) -> None:
    first = sites[0]
    ties = _carried(first) if isinstance(first, control.LoopOp) else _updated(callees)
    if not ties:
        return
    for callee in callees:
        _commit_results(callee, ties)
    for site in sites:
        _pass_buffers(site, ties)


def _carried(loop: control.LoopOp) -> Ties:
    """Ties all that a loop carries, but what changes its size."""
    changing = set(control.binds(loop))
    return {
        number: position
        for number, position in enumerate(loop.carried.data)
        if changing.isdisjoint(control.names_in(memory_of(loop.results[number]).shape))
    }


def _updated(callees: Sequence[FuncOp]) -> Ties:
    """Ties each result that all of the functions make by updating the same argument, if at all."""
    ties: Ties = {}
    for number, values in enumerate(zip(*map(_returned, callees), strict=True)):
        origins = list(map(_origin, values))
        positions = {v.index if isinstance(v, BlockArgument) else None for v in origins}
        position = positions.pop() if len(positions) == 1 else None
        if position is None:
            continue
        if position not in ties.values() and not module.is_constant_argument(origins[0]):
            ties[number] = position
    return ties


def _returned(function: FuncOp) -> list[SSAValue]:
    return list(cast(Operation, function.body.block.last_op).operands)


def _origin(value: SSAValue) -> SSAValue:
    """Returns the value that a chain of updates starts from."""
    while isinstance(value.owner, graph.Update | kernel.ReuseOp):
        value = value.owner.operands[0]
    return value


def _commit_results(function: FuncOp, ties: Ties) -> None:
    end, values = cast(Operation, function.body.block.last_op), _returned(function)
    for number, position in ties.items():
        value, argument = values[number], function.args[position]
        if value is not argument:
            _read_parts_first(value)
            _commit(value, argument, end)
    end.operands = [value for number, value in enumerate(values) if number not in ties]
    function.update_function_type()


def _read_parts_first(value: SSAValue) -> None:
    """Copies out the parts that are read of each tensor that a chain updates in part. If those
    reads were fused into the update or past it, as in `t[i] = t[i - 1]`, all would be copied."""
    while isinstance(update := value.owner, graph.Update | kernel.ReuseOp):
        value = update.operands[0]
        if isinstance(update, graph.UpdateSliceOp) and update.value.type == value.type:
            continue
        own_sizes = control.names_in(memory_of(value).shape)
        for part in [part for part in _parts(value) if part.is_before_in_block(update)]:
            if isinstance(update, graph.UpdateSliceOp) and _is_reduced_into(part, update):
                update.operands[1] = kernels.stored(kernels.before(update), update.value, update)
            elif not control.names_in(memory_of(part.results[0]).shape) - own_sizes:
                kernels.materialize(part)


def _is_reduced_into(part: Operation, update: graph.UpdateSliceOp) -> bool:
    """Whether a part serves only the update's value, and that is the smaller thing to store."""
    sizes = (estimate(memory_of(value).elements) for value in (update.value, part.results[0]))
    pending, seen = [part], set[Operation]()
    while pending:
        op = pending.pop()
        if op is not update and not (op.results and op.is_before_in_block(update)):
            return False
        if op not in seen and op is not update:
            seen.add(op)
            pending += kernels.users(op)
    return operator.lt(*sizes)


def _parts(value: SSAValue) -> Iterator[Operation]:
    """Yields the ops that take only some of a tensor's elements."""
    for user in dict.fromkeys(use.operation for use in value.uses if use.index == 0):
        if isinstance(user, graph.ReshapeOp | graph.TransposeOp):
            yield from _parts(user.result)
        elif isinstance(user, graph.WindowOp | graph.SliceOp | graph.TakeOp):
            yield user


def _commit(value: SSAValue, argument: SSAValue, end: Operation) -> None:
    """Makes a value what an argument holds when its function ends."""
    builder, memory = kernels.before(end), memory_of(argument)
    if _origin(value) is not argument:
        whole, type_ = [ZERO] * len(memory.shape), TensorType(memory)
        update = builder.make(graph.UpdateSliceOp, [argument, value], [type_], at=whole)
        update.location = (
            value.owner.location if isinstance(value.owner, Operation) else end.location
        )
        value = named(update.result, "state")
    builder.make(graph.CommitOp, [value, argument])


def _starting_as(source: SSAValue, call: Operation) -> SSAValue:
    """Returns a buffer that a call may write. What is yet to be computed goes straight into it."""
    builder, memory = kernels.before(call), memory_of(source)
    if not isinstance(source.owner, _IN_MEMORY):
        return kernels.stored(builder, source, call)
    reuse = builder.make(kernel.ReuseOp, [source], [BufferType(memory)])
    reuse.location = call.location
    return reuse.result


def _pass_buffers(call: control.Call, ties: Ties) -> None:
    builder, operands, fields = kernels.before(call), list(call.operands), call.fields()
    buffers: dict[int, SSAValue] = {}
    for number, position in ties.items():
        buffers[number] = operands[position] = _starting_as(operands[position], call)
    kept = [number for number in range(len(call.results)) if number not in ties]
    fields["updates"] = tuple(sorted(ties.values()))
    if isinstance(call, control.LoopOp):
        fields["carried"] = tuple(call.carried.data[number] for number in kept)
    new = builder.make(type(call), operands, [call.result_types[n] for n in kept], **fields)
    new.location = call.location
    values = buffers | dict(zip(kept, new.results, strict=True))
    kernels.replace(call, [values[number] for number in range(len(call.results))])
