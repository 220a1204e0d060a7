"""Picks an atom for each contraction, and converts the operands to the types that it takes.

Widening is a cast. A change of sign adds or subtracts 128, which a rank-one term then undoes:

    sum(a * b) = sum(a' * b') - t * sum(a') - s * sum(b)      where a' = a + s and b' = b + t

The two sums are kernels of their own, so for constant weights one of them is computed now.
"""

import math
from functools import partial
from typing import cast

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from qcc.dialects.builder import Builder, named
from qcc.dialects.graph import ConstantOp
from qcc.dialects.kernel import ContractOp, MapOp, ReadOp, kernel_of, reads_of
from qcc.dialects.pointwise import CastOp
from qcc.dialects.types import SCALARS, TensorType, dtype_of, memory_of
from qcc.passes.analysis import kernels, ranges
from qcc.passes.analysis.batches import BatchAxis
from qcc.passes.analysis.kernels import Indices
from qcc.passes.analysis.legality import divides
from qcc.passes.analysis.operands import narrow_weights
from qcc.passes.analysis.problem import FEW_ROWS, Given, estimate
from qcc.passes.analysis.values import Values
from qcc.passes.kernel.dot_products import sum_along_rows
from qcc.passes.kernel.widening import widen_by_bias
from qcc.passes.settings import Settings
from qcc.support.errors import InvalidSchedule, InvalidValue
from qcc.symbolic import clipping, folding
from qcc.symbolic.constants import Constant
from qcc.symbolic.dtypes import (
    FLOATS,
    I8,
    I16,
    I32,
    NARROW_FLOATS,
    NARROW_INTEGERS,
    U8,
    DType,
    integer_range,
)
from qcc.symbolic.expr import ONE, Expr, minimum, round_up
from qcc.symbolic.memory import Memory
from qcc.symbolic.schedule import VARIANTS
from qcc.targets import Atom, Target

_SHORTEST_MATRIX_K, _SHORTEST_MATRIX_GROUP = 32, 64
_FEWEST_GROUP_BYTES = 64
"""Sums of the weights in each group would add too much to a group of fewer bytes."""


def legalize(program: ModuleOp, settings: Settings) -> None:
    for op in kernels.running(program):
        sum_along_rows(op, settings)
    # The kernels for the sums have contractions too.
    while pending := [c for op in kernels.running(program) for c in op.contractions if not c.atom]:
        known, values = kernels.constants(program), Values(program, settings)
        for contraction in pending:
            op = kernel_of(contraction)
            if "half_pairs" in settings.target.native:
                widen_by_bias(contraction)
            _legalize(op, contraction, _atom(op, known, values, settings), known)
    kernels.remove_unused(program)


def _atom(op: MapOp, known: set[Operation], values: Values, settings: Settings) -> Atom:
    label, shared = op.label.data, op.has_user_contraction
    options = [settings.schedule.options(label, variant, shared) for variant in VARIANTS]
    try:
        asked = _requested_atom(op, options, settings.target)
        usable = _usable_atoms(op, asked, known, values, settings)
    except InvalidValue as error:
        if any("atom" in given for given in options):
            raise InvalidSchedule.of(label, str(error)) from None
        raise
    # A schedule that names no atom stays legal, whichever one the weights allow.
    sizes = [given[key] for given in options for key in ("tile", "block") if key in given]
    usable = [atom for atom in usable if all(divides(atom.shape, size) for size in sizes)] or usable
    if dtype_of(op.contractions[0].result) != I32:
        return min(usable, key=lambda atom: _float_rank(op, atom, settings.target))
    usable = [atom for atom in usable if _suits(op, atom)] or usable
    if any(atom.registers for atom in usable) and _needs_one_row_atom(op, known):
        rows = [atom for atom in settings.target.atoms if atom.shape[0] == 1]
        usable = [atom for atom in usable if any(row.can_replace(atom) for row in rows)] or usable
    return max(usable, key=lambda atom: _integer_rank(op, atom, known))


def _requested_atom(op: MapOp, options: list[Given], target: Target) -> Atom | None:
    """Returns the largest of the atoms that the variants name. The operands are prepared for it."""
    names = {target.atom(o["atom"]).base or o["atom"] for o in options if "atom" in o}
    names = names or {c.atom.data for c in op.contractions if c.atom}
    return max(map(target.atom, sorted(names)), key=lambda a: math.prod(a.shape), default=None)


def _usable_atoms(
    op: MapOp, asked: Atom | None, known: set[Operation], values: Values, settings: Settings
) -> list[Atom]:
    left, right, result = map(dtype_of, (*op.contractions[0].inputs, op.contractions[0].result))
    usable = [
        atom
        for atom in ([asked] if asked else (a for a in settings.target.atoms if a.default))
        if atom.dtypes[2] == result
        if result == I32 or atom.dtypes[0] in (left, result) or _takes_codes(op, atom)
        if left != I16 or atom.dtypes[0] == I16
        if not atom.hf32 or all(contraction.is_hf32 for contraction in op.contractions)
    ]
    if not usable:
        which = f"atom {asked.name}" if asked else f"target {settings.target.name}"
        raise InvalidValue(f"{op.label.data}: {which} cannot multiply {left} by {right}")
    weights = [contraction.inputs[1] for contraction in op.contractions]

    def is_safe(atom: Atom) -> bool:
        return not atom.largest_rhs or all(_is_within(w, atom, known, values) for w in weights)

    if not (safe := list(filter(is_safe, usable))):
        raise InvalidValue(
            f"{op.label.data}: atom {usable[0].name} could saturate; it needs narrow weights, or "
            f"constant int8 ones, of {usable[0].dtypes[1]} within ±{usable[0].largest_rhs}"
        )
    return safe


def _codes(operand: SSAValue) -> SSAValue:
    """Returns the narrow floats that an operand was widened from, if it was."""
    op = operand.owner
    is_widened = isinstance(op, CastOp) and dtype_of(op.inputs[0]) in NARROW_FLOATS
    return cast(CastOp, op).inputs[0] if is_widened else operand


def _takes_codes(op: MapOp, atom: Atom) -> bool:
    """Whether an atom multiplies the operands' narrow floats as they are. Those have no arithmetic
    with which to pad a group."""
    return all(
        tuple(dtype_of(_codes(operand)) for operand in contraction.inputs) == atom.dtypes[:2]
        and not (contraction.group and contraction.length.divisor % atom.shape[2])
        for contraction in op.contractions
    )


def _integer_rank(op: MapOp, atom: Atom, known: set[Operation]) -> tuple[bool, bool, bool, float]:
    """Ranks an integer atom, higher first. It avoids shifting an operand where it can, since that
    needs the sums of the other: a second read of run-time weights, or more to store with constant
    ones in short groups."""
    first = op.contractions[0]
    as_given = [_takes(atom.dtypes[side], first.inputs[side]) for side in (0, 1)]
    reads = (read for c in op.contractions for read in reads_of(c.inputs[1]))
    constant = all(kernels.is_constant(read.source, known) for read in reads)
    is_short = first.group and estimate(first.length) < _FEWEST_GROUP_BYTES
    is_signed_narrow = -64 <= ranges.of(first.inputs[1])[0] < 0
    kept = int(constant and (is_signed_narrow or not is_short))
    speed = math.prod(atom.shape) / atom.cycles
    return bool(atom.largest_rhs), all(as_given), as_given[kept], speed


def _takes(dtype: DType, operand: SSAValue) -> bool:
    return dtype.itemsize == dtype_of(operand).itemsize and not _shift(operand, dtype)


def _suits(op: MapOp, atom: Atom) -> bool:
    """Whether a kernel is large enough for an atom's matrix registers. A small matmul would be
    mostly padding, and so would a short group. A shallow atom is only for groups of its depth."""

    def is_long(contraction: ContractOp) -> bool:
        length = estimate(contraction.length)
        if atom.shape[2] < _SHORTEST_MATRIX_GROUP:
            return bool(contraction.group) and length == atom.shape[2] and not op.is_stage
        return length >= (_SHORTEST_MATRIX_GROUP if contraction.group else _SHORTEST_MATRIX_K)

    return not atom.registers or (
        all(map(is_long, op.contractions)) and estimate(op.bounds[2]) >= 8
    )


def _needs_one_row_atom(op: MapOp, known: set[Operation]) -> bool:
    """Whether there may be so few rows that converting the weights for matrix registers would take
    longer than the product. The operands must then have signs that a vector instruction takes."""

    def is_plain_constant(contraction: ContractOp) -> bool:
        weights = contraction.inputs[1]
        constant = all(kernels.is_constant(read.source, known) for read in reads_of(weights))
        return constant and not (contraction.group or narrow_weights(weights))

    few = estimate(op.bounds[1], unknown=1) <= FEW_ROWS
    return few and not all(map(is_plain_constant, op.contractions))


def _float_rank(op: MapOp, atom: Atom, target: Target) -> tuple[float, ...]:
    """Ranks a float atom, lower first: one made for the operands' type, then the fastest with its
    padding, and on a CPU the narrowest, whose loads straddle fewer cache lines. The count of rows
    is ignored, so that it cannot change a result's bits."""
    given = dtype_of(op.contractions[0].inputs[0])
    fit = 0 if atom.dtypes[0] in NARROW_FLOATS else 1 if atom.dtypes[0] == given else 2
    copied = target.async_copies and not op.is_stage  # in blocks of whole vectors
    sizes = op.bounds[2], op.contractions[0].k_size
    counts = (-(-estimate(size) // step) for size, step in zip(sizes, atom.shape[1:], strict=True))
    cycles = atom.cycles / atom.shape[0] * math.prod(counts)
    width = 0 if target.is_gpu else math.prod(atom.shape)
    return fit, not atom.hf32, copied and atom.shape[2] == 1, cycles, width


def _is_within(operand: SSAValue, atom: Atom, known: set[Operation], values: Values) -> bool:
    """Whether an atom can take weights without saturating: by how they are computed, or else by
    their values."""
    bounds, limit, op = ranges.of(operand), atom.largest_rhs or 0, operand.owner
    if ranges.fits(bounds, atom.dtypes[1]) and max(map(abs, bounds)) <= limit:
        return True
    if not (isinstance(op, ReadOp) and kernels.is_constant(op.source, known)):
        return False
    columns = _columns_of_matrix(op)
    question = partial(clipping.is_safe, columns) if columns else partial(folding.is_within, limit)
    signed = dtype_of(operand) == atom.dtypes[1] == I8
    return signed and all(data.ask(question) for data in values.of(op.source))


def _columns_of_matrix(read: ReadOp) -> int | None:
    """Returns the width of the matrix that a read takes, if each step of K takes its next row. The
    atom's pairs are then its pairs of rows."""
    contraction, memory = read.parent_op(), memory_of(read.source)
    if not isinstance(contraction, ContractOp) or contraction.group or not read.is_plain:
        return None
    k, column = contraction.loops[0], kernel_of(read).loops[2]
    columns = cast(Expr, column.extent)
    is_whole = memory.offset(read.exprs("at")) == Expr.of(k) * columns + Expr.of(column)
    return (
        columns.constant if is_whole and memory.elements == contraction.length * columns else None
    )


def _shift(operand: SSAValue, wanted: DType) -> int:
    """Returns what must be added to bring an operand into the range of the atom's type."""
    if (given := dtype_of(operand)) in (*FLOATS, wanted) or ranges.fits(ranges.of(operand), wanted):
        return 0
    return (
        0
        if given.itemsize < wanted.itemsize
        else integer_range(wanted)[0] - integer_range(given)[0]
    )


def _convert(builder: Builder, value: SSAValue, dtype: DType) -> SSAValue:
    if dtype in NARROW_FLOATS:
        return _codes(value)
    if not _shift(value, dtype):
        op = value.owner
        widened = isinstance(op, CastOp) and dtype_of(op.inputs[0]) in NARROW_INTEGERS
        is_exact = widened and dtype_of(value) == I8
        return builder.cast(cast(CastOp, op).inputs[0] if is_exact else value, dtype)
    top_bit = builder.literal({I8: -128, U8: 128}[dtype_of(value)], value.type)
    return named(builder.bitcast(builder.apply("xor", value, top_bit), dtype), "shifted")


def _legalize(op: MapOp, contraction: ContractOp, atom: Atom, known: set[Operation]) -> None:
    builder, length = kernels.before(contraction), contraction.length
    # Groups lie end to end, so each is filled up to whole atoms here, with zeros on the left.
    padded = round_up(length, atom.shape[2]) if contraction.group else length
    ones = None if padded == length else _leading_ones(op, length.at({}), padded.at({}), atom)

    def inputs(k: Expr) -> list[SSAValue]:
        at = {contraction.block.args[0]: k if ones is None else minimum(k, length - 1)}
        pairs = zip(contraction.inputs, atom.dtypes, strict=False)
        lhs, rhs = (_convert(builder, kernels.recompute(builder, f, at), t) for f, t in pairs)
        return [
            lhs if ones is None else builder.apply("mul", lhs, kernels.read(builder, ones, [k])),
            rhs,
        ]

    result = kernels.make_contraction(builder, padded, inputs, atom.name, bool(contraction.windows))
    cast(Operation, result.owner).location = contraction.location
    for side, operand in enumerate(contraction.inputs):
        if shift := _shift(operand, atom.dtypes[side]):
            batch = BatchAxis.of(op, contraction.inputs[1 - side], known)
            excess = _shift_correction(builder, batch, contraction, atom, 1 - side, shift)
            result = builder.apply("sub", result, excess)
    kernels.replace(contraction, [result])


def _leading_ones(op: MapOp, count: int, size: int, atom: Atom) -> SSAValue:
    elements = Constant.of((np.arange(size) < count).astype(atom.dtypes[0]))
    type_ = TensorType(Memory(atom.dtypes[0], (Expr.of(size),)))
    return named(kernels.before(op).make(ConstantOp, [], [type_], elements=elements).result, "ones")


def _shift_correction(
    reader: Builder, batch: BatchAxis, contraction: ContractOp, atom: Atom, side: int, shift: int
) -> SSAValue:
    """Returns `shift` times the sum of one operand over K, as a read of a new kernel. Groups become
    part of that kernel's batch."""
    op = batch.op
    builder, operand, group = kernels.before(op), contraction.inputs[side], contraction.group
    loops, groups = kernels.loops_needed(op, operand), group.bounds[0] if group else ONE
    _, *rest = kernels.subscripts(op, loops)
    loops[0] = batch.loop[0], batch.extent * groups

    def element(at: Indices) -> SSAValue:
        def inputs(k: Expr) -> list[SSAValue]:
            indices = dict(zip(op.block.args[1:], at[1:], strict=True))
            indices |= batch.at(at[0] // groups)
            indices |= {group.block.args[0]: at[0] % groups} if group else {}
            value = kernels.recompute(builder, operand, indices | {contraction.block.args[0]: k})
            one = builder.literal(1, SCALARS[atom.dtypes[1 - side]])
            return [one, value] if side else [_convert(builder, value, atom.dtypes[0]), one]

        windows = bool(contraction.windows) and not side
        summed = kernels.make_contraction(builder, contraction.length, inputs, windows=windows)
        return builder.apply("mul", summed, builder.literal(shift, SCALARS[I32]))

    name = ("row_sums", "column_sums")[side]
    sums = named(kernels.make_tensor(builder, kernels.helper_name(op, name), loops, element), name)
    position = batch.subscript(reader) * groups + Expr.of(group.loops[0] if group else 0)
    return kernels.read(reader, sums, [position, *rest])
