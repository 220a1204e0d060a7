"""Adds the kernels that check a lookup's run-time indices.

Lookups clamp their indices, so a check can run last. But a call that one fails must leave the
inputs as they were, so in a program that writes them, checks go before the first update. There a
layer's callers check its indices for it.
"""

from collections.abc import Callable
from functools import partial
from typing import cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from qcc.dialects import control, graph, module
from qcc.dialects.builder import named
from qcc.dialects.kernel import MapOp
from qcc.dialects.pointwise import CastOp, PointwiseOp
from qcc.dialects.types import memory_of
from qcc.passes.analysis import kernels, routines
from qcc.passes.analysis.kernels import Indices
from qcc.passes.analysis.problem import estimate
from qcc.symbolic.dtypes import U8
from qcc.symbolic.expr import ZERO, Expr, product
from qcc.symbolic.indexing import unflatten
from qcc.symbolic.shapes import Shape
from qcc.targets import Target

Indexed = graph.TakeOp | graph.ScatterOp
_CHEAP = PointwiseOp | graph.ViewOp | graph.ConstantOp | graph.DimOp | graph.IotaOp
_SHORTEST_ROW = 32


def add_check(program: ModuleOp, op: Indexed, size: Expr) -> None:
    function = cast(FuncOp, op.parent_op())
    calls = module.layers(program).get(function) if _writes_inputs(program) else None
    steps = _cheap_steps(op.indices) if calls else None
    if not calls or steps is None:
        return _check(program, op, op.indices, size, op)
    for call in calls:
        values: dict[SSAValue, SSAValue] = dict(zip(function.args, call.operands, strict=True))
        for step in steps:
            kernels.before(call).add(step.clone(values))
        _check(program, op, values[op.indices], size, call)


def must_inline(program: ModuleOp, layer: FuncOp, target: Target) -> bool:
    """Whether a bad index could change an input, if the layer stayed a function. Nor can a check
    be lifted out of a layer's loop."""
    inside = module.called_by(program, layer)
    if inside and any(map(_lookups, (layer, *inside))):
        return True
    if not _writes_inputs(program):
        return False
    if target.is_gpu and _updates(layer):  # a GPU's stores test the flags, which are the caller's
        return any(_lookups(function) for function in module.bodies(program))
    return any(_cheap_steps(op.indices) is None for op in _lookups(layer))


def _writes_inputs(program: ModuleOp) -> bool:
    return bool(module.updated(module.entry(program)))


def _updates(function: FuncOp) -> bool:
    return any(isinstance(op, graph.Update | control.Structured) for op in function.body.ops)


def _lookups(function: FuncOp) -> list[Indexed]:
    """Returns the ops whose indices need a check at run time."""
    ops = (op for op in function.body.ops if isinstance(op, Indexed))
    return [
        op for op in ops if "clamped" not in op.properties and not routines.is_constant(op.indices)
    ]


def _cheap_steps(indices: SSAValue) -> list[Operation] | None:
    """Returns the ops that make indices of a function's arguments, if a caller can repeat them."""
    needed, pending = set[Operation](), [indices]
    while pending:
        owner = pending.pop().owner
        if isinstance(owner, Operation) and owner not in needed:
            if not isinstance(owner, _CHEAP):
                return None
            needed.add(owner)
            pending += owner.operands
    block = cast(Operation, indices.owner).parent if needed else None
    return [op for op in block.ops if op in needed] if block else []


def _check(program: ModuleOp, op: Indexed, indices: SSAValue, size: Expr, user: Operation) -> None:
    builder, memory = kernels.before(_place(program, indices, user)), memory_of(indices)

    def is_out_of_range(at: Indices) -> SSAValue:
        index = kernels.read(builder, indices, at)
        end = kernels.index_value(builder, size)
        below = builder.apply("lt", index, builder.apply("neg", end))
        return builder.cast(builder.apply("or", below, builder.apply("le", end, index)), U8)

    def any_of(shape: Shape, element: Callable[[Indices], SSAValue]) -> SSAValue:
        def flat(position: Expr) -> SSAValue:
            return element(unflatten(position, shape))

        count = product(shape)
        return (
            flat(ZERO) if count == 1 else kernels.make_reduction(builder, "max", None, count, flat)
        )

    def check(loops: list[tuple[str, Expr]], element: Callable[[Indices], SSAValue]) -> SSAValue:
        flags = named(kernels.make_tensor(builder, "check", loops, element), "stray")
        return kernels.located(cast(MapOp, flags.owner), op).outputs[0]

    shape, element = memory.shape, is_out_of_range
    if _needs_check_per_row(indices):
        loops = kernels.axes(indices)[:-1]
        rows = check(
            loops, lambda at: any_of(memory.shape[-1:], lambda j: is_out_of_range([*at, *j]))
        )
        shape, element = shape[:-1], partial(kernels.read, builder, rows)
    flag = check([], lambda _: any_of(shape, element))
    clause = _input_name_clause(program, indices)
    message = (
        op.fields().get("message") or f"an index{clause} is out of range for an axis of size {size}"
    )
    builder.make(graph.AssertOp, [flag], message=message).location = op.location


def _needs_check_per_row(indices: SSAValue) -> bool:
    """Whether many indices are made with positions, for which one flat loop would have to divide.
    They are then checked a row at a time."""
    shape = memory_of(indices).shape
    if len(shape) < 2 or estimate(product(shape[:-1])) < 2 or estimate(shape[-1]) < _SHORTEST_ROW:
        return False
    steps = _cheap_steps(indices) or ()
    positions = (op for op in steps if isinstance(op, graph.IotaOp | graph.ConstantOp))
    return any(memory_of(op.result).elements != 1 for op in positions)


def _place(program: ModuleOp, indices: SSAValue, user: Operation) -> Operation:
    """Returns the op that a check should precede: the first update, if the indices can be computed
    before that."""
    ops = list(cast(Block, user.parent).ops)
    if any(isinstance(op, control.Structured) for op in ops):
        return user  # what follows may depend on it, and its sizes may not be bound any sooner
    if not any(isinstance(op, graph.CommitOp) for op in ops):
        return ops[-1]
    layers = module.layers(program).items()
    updates = {call for layer, calls in layers if _updates(layer) for call in calls}
    updates = {op for op in ops if isinstance(op, graph.Update) or op in updates}
    first = next((op for op in ops if op in updates), ops[-1])
    needed, late = {indices.owner}, list[Operation]()
    for op in reversed(ops[ops.index(first) :]):
        if op in needed:
            needed.update(value.owner for value in op.operands)
            late.append(op)
    if not updates.isdisjoint(late):
        return user
    for op in reversed(late):
        op.detach()
        kernels.before(first).add(op)
    return first


def _input_name_clause(program: ModuleOp, value: SSAValue) -> str:
    """Returns " in 'ids'" for a view or cast of the input `ids`, and nothing for other values."""
    while isinstance(value.owner, graph.ViewOp | CastOp):
        value = value.owner.operands[0]
    entry = module.entry(program)
    is_input = isinstance(value, BlockArgument) and value.owner.parent_op() is entry
    return f" in '{module.input_names(entry)[entry.args.index(value)]}'" if is_input else ""
