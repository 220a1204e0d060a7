"""Hoists the operands that an atom cannot read in place into kernels of their own.

Left in place, a prologue would run again for every tile of columns. Hoisted, it runs once, into a
tensor indexed [batch, row or column, K] that `pack` is free to lay out. A constant operand's kernel
is then constant-folded. Of weights that are converted, only the narrow values are hoisted.

A left operand whose rows overlap, as a convolution's windows do, is read in place or staged.

A run-time right operand is not hoisted on a CPU, where `tile` stages it in blocks. On a GPU it
stays if hoisting would widen it, and so do the operands in a stage of a task.

In a CPU's task, a hoisted operand is computed in the previous stage's epilogue, if it can be. A
tiny stage's right operand is hoisted only in that case.
"""

import math
from collections.abc import Hashable
from typing import cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from qcc.dialects import kernel, tile
from qcc.dialects.base import expect
from qcc.dialects.builder import named
from qcc.dialects.cloner import Cloner
from qcc.dialects.kernel import ContractOp, MapOp, ReadOp, ReduceOp
from qcc.dialects.loaded_index import LoadIndexOp
from qcc.dialects.pointwise import CastOp
from qcc.dialects.types import TensorType, dtype_of, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.agreement import are_tiny
from qcc.passes.analysis.batches import BatchAxis
from qcc.passes.analysis.equality import fingerprint
from qcc.passes.analysis.kernels import Indices
from qcc.passes.analysis.operands import (
    has_windows,
    is_fixed,
    is_gathered,
    is_readable,
    main_read,
    narrow_weights,
    packable,
    plain_read,
)
from qcc.passes.analysis.problem import estimate
from qcc.passes.analysis.scales import GROUPS
from qcc.passes.kernel.collapse import collapse_kernel
from qcc.passes.kernel.merging import fits_previous_epilogue, merge_into_epilogue
from qcc.passes.settings import Settings
from qcc.symbolic.dtypes import BF16, FLOATS
from qcc.symbolic.expr import ONE, ZERO, Expr, Var, ceildiv, product
from qcc.targets import Target

_SHORTEST_RUN = 16
_FEW_GPU_ROWS = 64


def hoist_operands(program: ModuleOp, settings: Settings) -> None:
    constant, hoisted = kernels.constants(program), dict[object, ReadOp]()
    for op in kernels.running(program):
        for contraction in op.contractions:
            expect(contraction.atom, f"{op.label.data} needs the atom that `legalize` picks")
            for side in (0, 1):
                if value := _to_hoist(contraction, side, constant, settings.target):
                    batch = BatchAxis.of(op, value, constant)
                    _hoist(batch, contraction, side, value, hoisted, settings.target)
                    if side and _stages_scales(contraction, settings.target):
                        _hoist_scales(op, contraction, constant)
                elif not side and is_gathered(contraction, settings.target):
                    _convert_source(op, contraction, settings.target)
                elif side and _is_wasteful(op, contraction, settings.target):
                    _hoist_into_previous_stage(op, contraction)
            if contraction.group and not settings.target.async_copies:
                for inner in list(contraction.group.block.ops):
                    if isinstance(inner, ReadOp) and kernels.is_constant(inner.source, constant):
                        batch = BatchAxis.of(op, inner.result, constant)
                        _hoist_group_constant(batch, contraction.group, inner)
    kernels.remove_unused(program)


def _to_hoist(
    contraction: ContractOp, side: int, known: set[Operation], target: Target
) -> SSAValue | None:
    op, operand = kernel.kernel_of(contraction), contraction.inputs[side]
    if (target.async_copies and op.is_stage) or (not side and has_windows(contraction)):
        return None
    narrow = narrow_weights(operand) if side else None
    if side and _is_constant(op, contraction, value := narrow or _narrowest(operand), known):
        return value
    if target.async_copies:  # which move aligned vectors, and convert nothing
        step = target.vector_bytes // dtype_of(operand).itemsize
        stays = narrow or is_readable(contraction, operand, step, step)
        return None if stays or (not side and _rounds_few_rows(contraction, step)) else operand
    if _is_ragged(op, contraction):
        return None
    atom = target.atom(contraction.fields()["atom"])
    if atom.registers and not side and kernel.reads_of(operand):  # to be packed in fragments
        laid_out = isinstance(operand.owner, ReadOp) and packable(op, contraction, side, target)
        return None if laid_out else operand
    step = atom.shape[2]
    nearby = (
        op.is_stage and step == 1 and isinstance(operand.owner, ReadOp) and operand.owner.is_plain
    )
    stays = (
        side or nearby or not kernel.reads_of(operand) or _is_contiguous(contraction, operand, step)
    )
    return None if stays else operand


def _is_ragged(op: MapOp, contraction: ContractOp) -> bool:
    """Whether a stage's sizes change as its task loops, which a task's buffer cannot."""
    task, sizes = tile.enclosing_kernel(op), (*op.bounds, contraction.k_size)
    values = (var.key for size in sizes for var in size.variables if var.kind == "value")
    return task is not None and any(value not in task.block.args for value in values)


def _rounds_few_rows(contraction: ContractOp, step: int) -> bool:
    """Whether a left operand is only rounded, to bfloat16 or TF32. There may be so few rows that a
    launch for that would cost more than rounding them in every block. A kernel that computes the
    rows can narrow them for nothing."""
    operand, rows = contraction.inputs[0], kernel.kernel_of(contraction).bounds[1]
    read = main_read(contraction, 0)
    if not read or dtype_of(read.result) not in FLOATS or estimate(rows, 1) > _FEW_GPU_ROWS:
        return False
    narrows = dtype_of(operand) == BF16 and not isinstance(read.source.owner, MapOp)
    return (narrows or contraction.is_hf32) and is_readable(contraction, read.result, step, step)


def _stages_scales(contraction: ContractOp, target: Target) -> bool:
    is_half = dtype_of(contraction.inputs[1]).itemsize == 2
    has_columns = kernel.kernel_of(contraction).bounds[2] != 1
    return target.async_copies and is_half and has_columns and not contraction.group


def _hoist_scales(op: MapOp, contraction: ContractOp, known: set[Operation]) -> None:
    """Hoists what a group's codes are combined with, so that it is copied along with them."""
    codes, ops = main_read(contraction, 1), kernel.computing([contraction.inputs[1]])
    of_codes = [inner for inner in ops if codes in kernel.reads_of(inner.results[0])]
    operands = (value for inner in of_codes if inner is not codes for value in inner.values)
    scales = [_narrowest(v) for v in operands if v.owner not in of_codes and kernel.reads_of(v)]
    lengths = {scale: _group_length(scale, contraction.loops[0]) for scale in scales}
    if all(length and _is_constant(op, contraction, v, known) for v, length in lengths.items()):
        for scale, length in lengths.items():
            _hoist_scale(BatchAxis.of(op, scale, known), contraction, scale, length)


def _group_length(scale: SSAValue, k: Var) -> int:
    reads = kernel.reads_of(scale)
    return next((n for n in GROUPS if all(_is_shared(read, k, n) for read in reads)), 0)


def _hoist_scale(batch: BatchAxis, contraction: ContractOp, scale: SSAValue, length: int) -> None:
    op, builder = batch.op, kernels.before(batch.op)

    def element(at: Indices) -> SSAValue:
        indices = {**batch.at(at[0]), **contraction.at_position(at[1] * length)}
        return kernels.recompute(builder, scale, indices | {op.block.args[2]: at[2]})

    loops = [batch.loop, ("g", ceildiv(contraction.k_size, length)), kernels.loops_of(op)[2]]
    tensor = kernels.make_tensor(builder, kernels.helper_name(op, "groups"), loops, element)
    reader = kernels.before(cast(Operation, scale.owner))
    at = batch.subscript(reader), contraction.position // length, Expr.of(op.loops[2])
    scale.replace_all_uses_with(kernels.read(reader, named(tensor, "scales"), at))


def _is_contiguous(contraction: ContractOp, operand: SSAValue, step: int) -> bool:
    """Whether an operand is in memory along all of K, or else in runs of whole cache lines."""
    if is_readable(contraction, operand, math.lcm(step, _SHORTEST_RUN)):
        return True
    read = operand.owner
    if not isinstance(read, ReadOp) or not is_readable(contraction, operand, step):
        return False
    return memory_of(read.source).offset(read.exprs("at")).stride(contraction.loops[0]) == 1


def _is_constant(
    op: MapOp, contraction: ContractOp, value: SSAValue, known: set[Operation]
) -> bool:
    _, (_, rows), (_, columns) = kernels.loops_needed(op, value)
    batch = BatchAxis.of(op, value, known)
    sizes = [contraction.k_size, batch.extent, rows, columns]
    loads = any(isinstance(inner, LoadIndexOp) for inner in kernel.computing([value]))
    if loads and not batch.load:
        return False
    counts = any(isinstance(inner, kernel.PositionOp) for inner in kernel.computing([value]))
    return (
        not counts
        and kernels.is_static(sizes)
        and all(is_fixed(r, known) for r in kernel.reads_of(value))
    )


def _narrowest(operand: SSAValue) -> SSAValue:
    """Returns an operand before its widening cast, if it has one. Weights are streamed from memory,
    so they are widened only after they are loaded."""
    op = operand.owner
    source = op.inputs[0] if isinstance(op, CastOp) else operand
    return source if dtype_of(source).itemsize < dtype_of(operand).itemsize else operand


def _hoist(
    batch: BatchAxis,
    contraction: ContractOp,
    side: int,
    value: SSAValue,
    hoisted: dict[object, ReadOp],
    target: Target,
) -> None:
    op = batch.op
    role, own, loops = ("lhs", "rhs")[side], 1 + side, kernels.loops_needed(op, value)
    expect(loops[2 - side][1] == 1, f"{op.label.data}: an operand depends on both row and column")
    task = tile.enclosing_kernel(op)
    builder = kernels.before(task if task and side else op)  # a constant leaves its task

    def element(at: Indices) -> SSAValue:
        indices = {**batch.at(at[0]), op.block.args[own]: at[1]}
        return kernels.recompute(builder, value, {**indices, **contraction.at_position(at[2])})

    # Any product can share what needs no packing for its own tiles.
    tensors = all(isinstance(read.source.type, TensorType) for read in kernel.reads_of(value))
    is_plain = target.async_copies and not side and contraction.k_size.divisor % _SHORTEST_RUN == 0
    scope = (op.parent, op.bounds[:2]) if tensors and is_plain and not op.loaded_indices else op
    key = scope, side, contraction.length, contraction.k_size, _fingerprint(contraction, value)
    if key in hoisted:  # through its read, since a merge replaces the tensor
        tensor = hoisted[key].source
    else:
        new_loops = [batch.loop, loops[own], ("k", contraction.k_size)]
        tensor = kernels.make_tensor(
            builder, kernels.helper_name(op, role), new_loops, element, "L0A"
        )
        if task and not side and target.atom(contraction.fields()["atom"]).shape[2] == 1:
            # It needs no padding, and its rows may be too short for vectors.
            tensor = merge_into_epilogue(collapse_kernel(cast(MapOp, tensor.owner))).outputs[-1]
    outer = kernels.subscripts(op, loops)
    end = cast(Operation, contraction.block.last_op)
    cloner = Cloner(kernels.before(end))
    at = batch.subscript(cloner.builder), outer[own], contraction.position
    cloner.values[value] = kernels.read(cloner.builder, named(tensor, role), at)
    hoisted[key] = cast(ReadOp, cloner.values[value].owner)
    # The other operand may share ops with this one, so the value's users are cloned.
    after = kernel.computing([contraction.inputs[side]])
    cloner.run(inner for inner in after if inner is not value.owner)
    end.operands[side] = cloner.value(contraction.inputs[side])


def _convert_source(op: MapOp, contraction: ContractOp, target: Target) -> None:
    """Converts the tensor that windows are read from, rather than each window, if they can then be
    read in place."""
    operand, atom = contraction.inputs[0], target.atom(contraction.fields()["atom"])
    read, *others = kernel.reads_of(operand)
    step = (
        target.vector_bytes // dtype_of(operand).itemsize if target.async_copies else atom.shape[2]
    )
    indexed = any(isinstance(inner, kernel.PositionOp) for inner in kernel.computing([operand]))
    if (
        others
        or indexed
        or read.result is operand
        or atom.registers
        or not is_readable(contraction, read.result, step)
    ):
        return
    builder, memory = kernels.before(op), memory_of(read.source)

    def element(at: Indices) -> SSAValue:
        cloner = Cloner(builder)
        cloner.values[read.result] = kernels.read(builder, read.source, at[2:])
        cloner.run(inner for inner in kernel.computing([operand]) if inner is not read)
        return cloner.value(operand)

    loops = list(zip(kernels.MATRIX_LOOPS, (ONE, ONE, memory.elements), strict=True))
    tensor = kernels.make_tensor(builder, kernels.helper_name(op, "lhs"), loops, element)
    end, at = cast(Operation, contraction.block.last_op), [memory.offset(read.exprs("at"))]
    end.operands[0] = kernels.read(kernels.before(end), named(tensor, "lhs"), at)


def _is_wasteful(op: MapOp, contraction: ContractOp, target: Target) -> bool:
    """Whether a tiny stage would compute its right operand in partly empty vectors, or again for
    each tile of rows. There is no schedule yet, so accumulators are assumed to get half of the
    registers."""
    atom, (_, rows, columns) = target.atom(contraction.fields()["atom"]), op.bounds
    tiny = op.is_stage and are_tiny((rows, columns, contraction.k_size)) and atom.shape[2] == 1
    if target.is_gpu or not tiny or contraction.group:
        return False
    vectors, rest = divmod(columns.at({}), atom.shape[1])
    one_tile = rows.at({}) * vectors * len(op.contractions) <= target.registers // 2
    return not plain_read(contraction.inputs[1]) and (rest > 0 or not one_tile)


def _hoist_into_previous_stage(op: MapOp, contraction: ContractOp) -> None:
    """Moves the right operand into the previous stage's epilogue, if that stage can take it. In a
    stage of its own, the stores would cost more than is saved. It keeps its order, [batch, K,
    column]."""
    operand, builder, (batch, _, column) = contraction.inputs[1], kernels.before(op), op.block.args
    needed = kernels.loops_needed(op, operand)
    loops = [needed[0], ("k", contraction.k_size), needed[2]]
    if not fits_previous_epilogue(op, product(size for _, size in loops), kernel.reads_of(operand)):
        return

    def element(at: Indices) -> SSAValue:
        indices = {batch: at[0], **contraction.at_position(at[1]), column: at[2]}
        return kernels.recompute(builder, operand, indices)

    tensor = kernels.make_tensor(builder, kernels.helper_name(op, "rhs"), loops, element)
    hoisted = collapse_kernel(cast(MapOp, tensor.owner))
    if (host := merge_into_epilogue(hoisted)) is hoisted:  # it is not flat
        kernels.erase(hoisted)
        return
    outer, end = kernels.subscripts(op, needed), cast(Operation, contraction.block.last_op)
    at = outer[0], contraction.position, outer[2]
    end.operands[1] = kernels.read(kernels.before(end), named(host.outputs[-1], "rhs"), at)


def _hoist_group_constant(batch: BatchAxis, group: ReduceOp, read: ReadOp) -> None:
    """Hoists a constant that is read for each group, such as its scales, into a tensor indexed
    [batch, column, group], since it is needed along with the weights. One that several groups in a
    row share is stored once."""
    op = batch.op
    (_, row, column), needed = op.block.args, kernels.loops_needed(op, read.result)
    shared = _groups_sharing(read, group.loops[0])
    loops = [batch.loop, needed[2], ("g", ceildiv(group.bounds[0], shared))]
    static = kernels.is_static([*read.at.data, *(extent for _, extent in loops)])
    if not (static and read.is_plain) or column not in read.variables or row in read.variables:
        return
    builder = kernels.before(op)

    def element(at: Indices) -> SSAValue:
        indices = {**batch.at(at[0]), column: at[1], group.block.args[0]: at[2] * shared}
        return kernels.recompute(builder, read.result, indices)

    tensor = kernels.make_tensor(builder, kernels.helper_name(op, "groups"), loops, element)
    outer, step = kernels.subscripts(op, needed), group.loops[0]
    reader = kernels.before(read)
    at = batch.subscript(reader), outer[2], Expr.of(0 if step.extent == 1 else step) // shared
    named(tensor, read.source.name_hint)
    kernels.replace(read, [kernels.read(reader, tensor, at)])


def _groups_sharing(read: ReadOp, group: Var) -> int:
    """Returns how many groups in a row read the same element."""
    offset = memory_of(read.source).offset(read.exprs("at"))
    divisors = {call.right.constant for call in offset.calls() if call.left.factor == group}
    for count in sorted(filter(None, [*divisors, cast(Expr, group.extent).constant]), reverse=True):
        if _is_shared(read, group, count):
            return count
    return 1


def _is_shared(read: ReadOp, loop: Var, count: int) -> bool:
    """Whether so many steps of a loop in a row read the same element."""
    offset, within = (
        memory_of(read.source).offset(read.exprs("at")),
        Var("digit", 0, Expr.of(count)),
    )
    stepped = offset.substitute({loop: Expr.of(Var("digit", 1)) * count + Expr.of(within)})
    return within not in stepped.variables


def _fingerprint(contraction: ContractOp, value: SSAValue) -> Hashable:
    """Returns a key that is equal for operands that two contractions compute in the same way."""
    names = {loop: f"k{n}" for n, loop in enumerate(contraction.at_position(ZERO))}
    names |= {loop: f"i{n}" for n, loop in enumerate(kernel.kernel_of(contraction).block.args)}
    return fingerprint(kernel.computing([value]), lambda free: names.get(free, free))
