"""Turns each graph op into a kernel of its own, once `requirements` has checked it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, cast

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Block, Operation, SSAValue

from qcc.dialects import control, graph, kernel, language, module, tile
from qcc.dialects.base import Op
from qcc.dialects.builder import Builder, named
from qcc.dialects.cloner import with_predicates
from qcc.dialects.composites import ConvOp, ScaledMatmulOp, TransformOp
from qcc.dialects.fields import Flag, Scalar
from qcc.dialects.pointwise import PointwiseOp
from qcc.dialects.routing import PickOp, RaggedOp, UnsortOp
from qcc.dialects.types import SCALARS, BufferType, dtype_of, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.kernels import Indices
from qcc.passes.graph import (
    attention,
    in_place,
    products,
    routing,
    sequences,
    sorting,
    task_checks,
    transforms,
)
from qcc.passes.graph.lifted_checks import lift_checks
from qcc.passes.graph.loop_invariants import store_invariants
from qcc.passes.graph.norms import expand_norms
from qcc.passes.graph.requirements import add_requirements
from qcc.passes.graph.softmax import expand_softmaxes
from qcc.passes.kernel import extremes
from qcc.passes.settings import Settings
from qcc.symbolic.dtypes import FLOATS, NARROW
from qcc.symbolic.expr import ZERO, Expr, at_most, product, total
from qcc.symbolic.functions import identity
from qcc.symbolic.indexing import bound_without, flatten, in_bounds, unflatten
from qcc.symbolic.shapes import Slice

_COMPUTING = (
    PointwiseOp, graph.MatmulOp, graph.EinsumOp, graph.ReduceAxisOp, graph.ViewOp, graph.TakeOp,
    graph.DimOp, graph.IotaOp, language.MatmulOp, language.CopyInOp, language.ArangeOp,
    language.TakeOp, PickOp, RaggedOp, ConvOp, ScaledMatmulOp,
)  # fmt: skip

_MOST_IN_ARENA = 256
"""A size that changes in a loop needs no heap if it has such a bound, as a chunk's length does."""
_MOST_CHOICES = 4
"""Each element of a concatenation that is a choice between its parts costs as much as all do."""


def decompose(program: ModuleOp, settings: Settings) -> None:
    products.resolve_eithers(program, settings.target)  # in case `approximate` was skipped
    for function in module.bodies(program):
        expand_softmaxes(function)
        expand_norms(function)
    kernels.remove_unused(program)
    _mark_allocation(program)
    add_requirements(program, settings)
    if settings.target.is_gpu:
        lift_checks(program)
    in_place.update_in_place(program)
    dots = set(filter(products.is_by_vector, program.walk()))  # while they have their own users
    store_invariants(program, settings.target)
    ops = {function: _outside_kernels(function) for function in module.bodies(program)}
    attentions = itertools.count()
    for function, own in ops.items():
        _decompose_function(program, function, own, dots, settings, attentions)


def _outside_kernels(function: func.FuncOp) -> list[Operation]:
    """Checks and stores have been added as kernels already."""
    return [op for op in function.walk() if not isinstance(op.parent_op(), kernel.ScalarBodyOp)]


def _mark_allocation(program: ModuleOp) -> None:
    """Decides this on the graph, so that the interface is the same whatever each target fuses."""
    if bound := module.size_limits(*module.bodies(program)):
        results = (v for body in module.bodies(program) for op in body.body.ops for v in op.results)
        sizes = {size for value in results for size in memory_of(value).shape}
        is_unbounded = any(bound_without(size, bound, _MOST_IN_ARENA) is None for size in sizes)
        returned = module.signature(program).results
        is_returned = not control.names_in(s for r in returned for s in r.shape).isdisjoint(bound)
        if is_unbounded or is_returned:
            module.entry(program).attributes[module.ALLOCATES] = UnitAttr()


def _decompose_function(
    program: ModuleOp,
    function: func.FuncOp,
    ops: Sequence[Operation],
    dots: set[Operation],
    settings: Settings,
    attentions: Iterator[int],
) -> None:
    if not settings.target.is_gpu:  # one thread can keep a task's partial results
        extremes.decompose(function)
    windowed = products.readers_of_windows(ops)
    early = [op for op in ops if _unmerged_table(op)]  # while their reshapes are still there
    for op in (op for op in (*early, *ops) if op.parent):
        if isinstance(op, graph.TakeOp) and routing.takes_matrices(op):
            kernels.replace(op, [_located(op, routing.taken_matrices)])
        elif isinstance(op, UnsortOp):
            kernels.replace(op, [_located(op, routing.unsorted)])
        elif isinstance(op, _COMPUTING) or _is_predicated_concat(op):
            result = _as_kernel(cast(Op, op))
            kernels.located(cast(Operation, result.owner), op)
            if op in windowed:
                _mark(cast(kernel.MapOp, result.owner), "windows")
            if op in dots:
                _mark(cast(kernel.MapOp, result.owner), "dot")
            kernels.replace(op, [result])
        elif isinstance(op, graph.ConcatOp):
            kernels.replace(op, [_as_stores(op)])
        elif isinstance(op, graph.UpdateSliceOp):
            kernels.replace(op, [_as_update(op)])
        elif isinstance(op, attention.Op):
            label = f"attention{next(attentions)}"
            build = partial(attention.decompose, label=label, settings=settings)
            kernels.replace(op, [_located(op, build)])
        elif isinstance(op, sequences.Sequential):
            kernels.replace(op, [_located(op, sequences.decompose)])
        elif isinstance(op, graph.SortingOp):
            build = partial(sorting.decompose, target=settings.target)
            kernels.replace(op, [_located(op, build)])
        elif isinstance(op, TransformOp):
            build = partial(transforms.decompose, target=settings.target)
            kernels.replace(op, [_located(op, build)])
        elif isinstance(op, language.CopyOutOp):
            kernels.located(_as_store(op), op)
            kernels.erase(op)
        elif isinstance(op, tile.ParallelOp):
            task_checks.decompose(op)
        elif isinstance(op, func.ReturnOp):
            is_entry = function is module.entry(program)
            _copy_results(op, is_entry)
            if is_entry:
                _finish_entry(program, op)
            _move_commits_last(op)
        elif isinstance(op, control.LoopOp):  # it takes over the memory of what changes its size
            for position in op.carried.data:
                op.operands[position] = kernels.copy(op, op.operands[position])
        elif isinstance(op, scf.ForOp):
            op.operands = [*op.operands[:3], *(kernels.copy(op, value) for value in op.iter_args)]
        elif isinstance(op, scf.YieldOp):
            op.operands = [kernels.copy(op, value) for value in op.operands]
    module.remove_unused(function.body.block)
    function.update_function_type()  # a result may now be a buffer


def _mark(op: kernel.MapOp, flag: str) -> None:
    for contraction in op.contractions:
        contraction.properties[flag] = Flag(True)


def _copy_results(op: func.ReturnOp, is_entry: bool) -> None:
    """With a copy for each of the program's results, no other kernel's place in memory is fixed. A
    call can write its results anywhere, and so can a buffer's stores. A layer's are tensors that
    `fuse` would keep anyway."""
    writers = (graph.CallOp | control.IfOp if is_entry else kernel.MapOp) | tile.AllocOp
    for number, value in enumerate(op.operands):
        writer = value.owner
        is_written = isinstance(writer, writers) and not control.binds(cast(Operation, writer))
        if not is_written or value in op.operands[:number]:
            op.operands[number] = kernels.copy(op, value)


def _finish_entry(program: ModuleOp, returned: func.ReturnOp) -> None:
    for value, result in zip(returned.operands, module.signature(program).results, strict=False):
        named(value, result.name)
    ops, end = list(module.entry(program).body.ops), kernels.before(returned)
    needs_order = any(
        isinstance(op, graph.CommitOp | control.AsSizeOp | control.LoopOp) for op in ops
    )
    for check in (op for op in ops if isinstance(op, graph.AssertOp)):
        end.add(check.clone())  # after every kernel, so that no later buffer takes its flag's place
        if not needs_order:  # otherwise it must also come before what a stray index would spoil
            kernels.erase(check)


def _move_commits_last(returned: func.ReturnOp) -> None:
    ops = cast(Block, returned.parent).ops
    for commit in [op for op in ops if isinstance(op, graph.CommitOp)]:
        commit.detach()
        kernels.before(returned).add(commit)


def _located(op: Operation, build: Callable[[Builder, Any], SSAValue]) -> SSAValue:
    """Builds the ops that replace one, and gives them its location."""
    earlier, result = op.prev_op, build(kernels.before(op), op)
    new = op.prev_op
    while new is not None and new is not earlier:
        kernels.located(new, op)
        new = new.prev_op
    return result


def _as_kernel(op: Op) -> SSAValue:
    builder, result = kernels.before(op), op.results[0]

    def element(at: Indices) -> SSAValue:
        if isinstance(op, graph.MatmulOp | language.MatmulOp):
            return products.matmul(builder, op, at)
        if isinstance(op, graph.EinsumOp):
            return products.einsum(builder, op, at)
        if isinstance(op, ConvOp):
            return products.convolution(builder, op, at)
        if isinstance(op, ScaledMatmulOp):
            return products.scaled_matmul(builder, op, at)
        if isinstance(op, graph.ReduceAxisOp):
            return _reduction(builder, op, at)
        if isinstance(op, graph.ViewOp):
            return kernels.read(builder, op.source, _source_indices(op, at))
        if isinstance(op, graph.DimOp | graph.IotaOp):
            start, *step = op.at.data
            value = start + total(a * b for a, b in zip(step, at, strict=True))
            return kernels.index_value(builder, value)
        if isinstance(op, language.ArangeOp):
            value = total([*op.exprs("at"), *at])
            return kernels.index_value(builder, value)
        if isinstance(op, language.TakeOp):
            return _lookup_in_task(builder, op, at)
        if isinstance(op, graph.ConcatOp):
            return _choice(builder, op, at)
        if isinstance(op, graph.TakeOp):
            return _lookup(builder, op, at)
        if isinstance(op, PickOp):
            return routing.picked_element(builder, op, at)
        if isinstance(op, RaggedOp):
            return routing.ragged_element(builder, op, at)
        if isinstance(op, language.CopyInOp):
            fields = _tile_access(op, op.source, at)
            return builder.value(kernel.ReadOp, [op.source], SCALARS[dtype_of(result)], **fields)
        inputs = [
            kernels.read(builder, value, kernels.broadcast_indices(value, at))
            for value in op.operands
        ]
        scalar = builder.value(type(op), inputs, SCALARS[dtype_of(result)], **op.fields())
        return named(scalar, result.name_hint)

    label, location = op.name.partition(".")[2], memory_of(result).location
    return kernels.make_tensor(builder, label, kernels.axes(result), element, location)


def _tile_access(op: Op, whole: SSAValue, at: Indices) -> dict[str, object]:
    """Returns the fields of a predicated access to the tensor element under a tile's element."""
    fields = op.fields()
    within = [*[ZERO] * (len(fields["at"]) - len(at)), *at]
    fields["at"] = tuple(a + b for a, b in zip(fields["at"], within, strict=True))
    return with_predicates(fields, in_bounds(fields["at"], memory_of(whole).shape))


def _as_store(op: language.CopyOutOp) -> Operation:
    builder = kernels.before(op)

    def body(at: Indices) -> None:
        values = [kernels.read(builder, op.value, at), op.buffer]
        builder.make(kernel.StoreOp, values, [], None, **_tile_access(op, op.buffer, at))

    return kernels.make_map(builder, "copy_out", kernels.axes(op.value), [], body)


def _is_predicated_concat(op: Operation) -> bool:
    """Whether an op is a concatenation that may be a choice between its parts. No loop could later
    be split at a part whose size is not provably 0 or more."""
    if not isinstance(op, graph.ConcatOp) or dtype_of(op.result) in NARROW:
        return False
    sizes = (memory_of(part).shape[op.axis.data] for part in op.parts)
    return len(op.parts) <= _MOST_CHOICES and all(at_most(0, size) for size in sizes)


def _choice(builder: Builder, op: graph.ConcatOp, at: Indices) -> SSAValue:
    """Returns an element of a concatenation, as a choice between predicated reads of its parts."""
    axis, dtype = op.axis.data, dtype_of(op.result)
    fill, end = Scalar.of(0, dtype), memory_of(op.result).shape[axis]
    value = None
    for part in (part for part in reversed(op.parts) if memory_of(part).shape[axis] != 0):
        start = end - memory_of(part).shape[axis]
        bounds = at[axis] - start, end - 1 - at[axis]
        fields = {"at": (*at[:axis], at[axis] - start, *at[axis + 1 :]), "fill": fill}
        own = builder.value(
            kernel.ReadOp, [part], SCALARS[dtype], **with_predicates(fields, bounds)
        )
        value, end = builder.select(builder.holds(bounds[1:]), own, value or own), start
    return value or builder.literal(fill, SCALARS[dtype])


def _as_stores(op: graph.ConcatOp) -> SSAValue:
    """Stores each of many parts to its place in one buffer, so that its producer fuses."""
    builder, axis, start = kernels.before(op), op.axis.data, ZERO
    buffer = builder.make(tile.AllocOp, [], [BufferType(memory_of(op.result))]).result
    for part in op.parts:

        def body(at: Indices, part: SSAValue = part, start: Expr = start) -> None:
            moved = [*at[:axis], at[axis] + start, *at[axis + 1 :]]
            builder.make(kernel.StoreOp, [kernels.read(builder, part, at), buffer], at=moved)

        kernels.located(kernels.make_map(builder, "concat", kernels.axes(part), [], body), op)
        start += memory_of(part).shape[axis]
    return buffer


def _as_update(op: graph.UpdateSliceOp) -> SSAValue:
    """Stores the value into its place, so that its producer can fuse with the store."""
    builder, type_ = kernels.before(op), BufferType(memory_of(op.result))
    reuse = builder.make(kernel.ReuseOp, [op.source], [type_])
    reuse.location = op.location

    def body(at: Indices) -> None:
        place = [
            first + i * step for first, i, step in zip(op.at.data, at, op.strides, strict=True)
        ]
        builder.make(kernel.StoreOp, [kernels.read(builder, op.value, at), reuse.result], at=place)

    kernels.located(kernels.make_map(builder, "update", kernels.axes(op.value), [], body), op)
    return reuse.result


def _lookup(builder: Builder, op: graph.TakeOp, at: Indices) -> SSAValue:
    shape, axis = memory_of(op.table).shape, op.axis.data
    end = axis + len(memory_of(op.indices).shape)
    table = _unmerged_table(op) or op.table
    indexed_axes = len(memory_of(table).shape) - len(shape) + 1
    return builder.value(
        kernel.ReadOp,
        [table, kernels.read(builder, op.indices, at[axis:end])],
        SCALARS[dtype_of(table)],
        at=(*at[:axis], *[ZERO] * indexed_axes, *at[end:]),
        among=(shape[axis], product(shape[axis + 1 :])),
    )


def _unmerged_table(op: Operation) -> SSAValue | None:
    """Returns x for a gather such as `x[rows, columns]`, whose table is x with those axes merged.
    Nothing is inlined into a gather, so that reshape would copy all of x."""
    if not isinstance(op, graph.TakeOp) or not isinstance(op.table.owner, graph.ReshapeOp):
        return None
    source, axis = op.table.owner.source, op.axis.data
    old, new = memory_of(source).shape, memory_of(op.table).shape
    end = axis + 1 + len(old) - len(new)
    merges = end > axis + 1 and (old[:axis], old[end:]) == (new[:axis], new[axis + 1 :])
    return source if merges and not isinstance(source.owner, graph.ConstantOp) else None


def _lookup_in_task(builder: Builder, op: language.TakeOp, at: Indices) -> SSAValue:
    (rows, *row), dtype = memory_of(op.table).shape, dtype_of(op.table)
    rank, zero = len(memory_of(op.indices).shape), Scalar.of(0, dtype)
    if rows == 0:
        return builder.literal(zero, SCALARS[dtype])
    fields = {"at": (ZERO, *at[rank:]), "among": (rows, product(row)), "fill": zero}
    operands = [op.table, kernels.read(builder, op.indices, at[:rank])]
    return builder.value(
        kernel.ReadOp, operands, SCALARS[dtype], **with_predicates(fields, [rows - 1])
    )


def _reduction(builder: Builder, op: graph.ReduceAxisOp, at: Indices) -> SSAValue:
    axis = op.axis.data
    count = memory_of(op.source).shape[axis]

    def element(step: Expr) -> SSAValue:
        return kernels.read(builder, op.source, [*at[:axis], step, *at[axis:]])

    kind, dtype = op.kind.data, dtype_of(op.result)
    if count == 0:
        return builder.literal(identity(kind, dtype), SCALARS[dtype])
    if count == 1:
        return element(ZERO)
    order = "lanes" if axis == len(at) else "steps"
    rounds = kind in ("sum", "prod") and dtype in FLOATS and not op.unordered
    return kernels.make_reduction(builder, kind, order if rounds else None, count, element)


def _source_indices(op: graph.ViewOp, at: Indices) -> Indices:
    """Returns the indices in a view's source of the view's element at `at`."""
    source = memory_of(op.source).shape
    if isinstance(op, graph.TransposeOp):
        return [at[op.order.data.index(axis)] for axis in range(len(source))]
    if isinstance(op, graph.ReshapeOp):
        return unflatten(flatten(at, memory_of(op.result).shape), source)
    if isinstance(op, graph.WindowOp):
        return [first + i * step for first, i, step in zip(op.at.data, at, op.strides, strict=True)]
    if isinstance(op, graph.SlidingOp):
        axis = op.axis.data
        return [*at[:axis], at[axis] * op.step.data + at[-1] * op.dilation.data, *at[axis + 1 : -1]]
    if isinstance(op, graph.SliceOp):
        kept = iter(at)
        return [
            item.resolve(size)[0] + next(kept) * item.step
            if isinstance(item, Slice)
            else size * (item < 0) + item
            for item, size in zip(op.subscripts.data, source, strict=True)
        ]
    return kernels.broadcast_indices(op.source, at)
