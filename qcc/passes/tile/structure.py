"""Lowers calls, branches and loops on buffers to the `plan` dialect, for `bufferize`.

    qcc.loop %go, %x body "f" index "i" flag 0         qcc.as_size %go as "i_flag"
                                                ->     plan.loop "i" while [i_flag - 1] {
                                                         ... the ops of f ...
                                                         qcc.as_size %go as "i_flag" }

A result whose size the op binds cannot be allocated beforehand. So the function writes a buffer of
its own sizes, and that memory then moves to the result.
"""

from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from qcc.dialects import control, graph, module, plan, tile
from qcc.dialects.base import Op, ancestor_in
from qcc.dialects.builder import Builder, named
from qcc.dialects.types import BufferType, memory_of
from qcc.passes.analysis import kernels, routines
from qcc.passes.tile.run_once import is_guarded
from qcc.symbolic.expr import Expr, size

Functions = Mapping[str, FuncOp]


def changes_size(result: SSAValue) -> bool:
    """Whether a tensor has a size that its own op binds."""
    bound = control.binds(cast(Operation, result.owner))
    return not control.names_in(memory_of(result).shape).isdisjoint(bound)


def heap_buffer(builder: Builder, like: SSAValue) -> SSAValue:
    op = builder.make(plan.HeapOp, [], [BufferType(memory_of(like))])
    return named(op.result, like.name_hint)


def lower(op: control.Call, results: Sequence[SSAValue], functions: Functions) -> None:
    """Puts the ops of the called functions, which take buffers already, before the op. `results`
    are the buffers of its results."""
    builder = kernels.before(op)
    if isinstance(op, graph.CallOp):
        routines.paste(builder, functions[op.callee.data], [*op.operands, *results])
    elif isinstance(op, control.IfOp):
        (predicate,) = op.predicate.data
        for name, side in (op.then.data, predicate), (op.otherwise.data, -predicate - 1):
            with _nest(builder, op, plan.WhenOp, predicates=[side]):
                _call(builder, op, functions[name], op.operands, results)
    else:
        _loop(builder, op, functions[op.callee.data], results)


@contextmanager
def _nest(builder: Builder, old: Operation, kind: type[Op], **fields: Any) -> Generator[None]:
    with builder.inside(block := Block(), isolated=True):
        yield
    if block.first_op or kind is plan.LoopOp:
        builder.make(kind, [], [], block, **fields).location = old.location


def _loop(builder: Builder, op: control.LoopOp, body: FuncOp, results: Sequence[SSAValue]) -> None:
    index, operands = op.index.data, list(op.operands)
    _move(builder, op, [operands[position] for position in op.carried.data], results)
    for position, buffer in zip(op.carried.data, results, strict=True):
        operands[position] = buffer
    predicates = [trips - 1 - size(index) for trips in op.exprs("trips")]
    flag = f"{index}_flag"

    def read_flag() -> None:
        if op.flag:
            read = builder.make(control.AsSizeOp, [operands[op.flag.data]], size=flag, message="")
            read.location = op.location

    predicates += [size(flag) - 1] if op.flag else []
    read_flag()
    with _nest(builder, op, plan.LoopOp, index=index, predicates=predicates):
        _call(builder, op, body, operands, results)
        read_flag()


def _call(
    builder: Builder,
    op: control.Call,
    callee: FuncOp,
    operands: Sequence[SSAValue],
    results: Sequence[SSAValue],
) -> None:
    outputs, moved = list(results), list[int]()
    for number, own in enumerate(callee.args[len(operands) :]):
        if changes_size(op.results[number]):
            outputs[number] = kernels.allocate(builder, memory_of(own), "next")
            moved.append(number)
    routines.paste(builder, callee, [*operands, *outputs])
    _move(builder, op, [outputs[n] for n in moved], [results[n] for n in moved])


def _move(
    builder: Builder, op: Operation, sources: Sequence[SSAValue], targets: Sequence[SSAValue]
) -> None:
    values: dict[str, Expr] = {}
    for source, target in zip(sources, targets, strict=True):
        if isinstance(alloc := source.owner, tile.AllocOp):
            kernels.replace(alloc, [source := heap_buffer(kernels.before(alloc), source)])
            reserve(source)
        builder.make(plan.MoveOp, [source, target]).location = op.location
        pairs = zip(memory_of(target).shape, memory_of(source).shape, strict=True)
        values |= {str(name): value for name, value in pairs if str(name) in control.binds(op)}
    if values:
        builder.make(plan.AssignOp, sizes=tuple(values), to=list(values.values()))


def reserve(buffer: SSAValue) -> plan.ReserveOp:
    """Allocates a buffer just before its first use, by when its sizes are bound."""
    owner = buffer.owner
    block = owner if isinstance(buffer, BlockArgument) else cast(Operation, owner).parent
    assert isinstance(block, Block)
    users = {ancestor_in(block, use.operation) for use in buffer.uses}
    first = next((op for op in block.ops if op in users), block.last_op)
    assert first is not None
    writer = next((op for op in first.walk() if buffer in op.operands), None)
    if isinstance(writer, tile.CallOp) and is_guarded(writer):
        first = writer  # so that a loop with no trips takes no memory
    reserved = kernels.before(first).make(plan.ReserveOp, [buffer])
    reserved.location = first.location
    return reserved


def reserve_results(entry: FuncOp, bound: set[str]) -> None:
    for result in module.results(entry):
        if not bound.isdisjoint(control.names_in(memory_of(result).shape)):
            reserve(result)
