"""Picks an atom for each contraction, and converts the factors to the types that it takes.

Widening is a cast. A change of sign adds or subtracts 128, which a rank-one term then undoes:

    sum(a * b) = sum(a' * b') - t * sum(a') - s * sum(b)      where a' = a + s and b' = b + t

The two sums are kernels of their own, so for constant weights one of them is computed now.
"""

from collections.abc import Callable

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from qcc.core.dtypes import I8, I32, U8, DType, integer_range
from qcc.core.errors import InvalidValue
from qcc.core.expr import Expr
from qcc.core.schedule import VARIANTS
from qcc.dialects import module
from qcc.dialects.builder import Builder, named
from qcc.dialects.kernel import ContractOp, MapOp
from qcc.dialects.types import SCALARS, dtype_of
from qcc.passes import kernels
from qcc.passes.kernels import Indices
from qcc.passes.settings import Settings
from qcc.targets import Atom


def legalize(program: ModuleOp, settings: Settings) -> None:
    # The kernels for the sums have contractions too.
    while pending := [c for op in kernels.running(program) for c in op.contractions if not c.atom]:
        for contraction in pending:
            op = kernels.kernel_of(contraction)
            _legalize(op, contraction, _atom(op, settings))
    module.remove_unused(module.entry(program).body.block)


def _atom(op: MapOp, settings: Settings) -> Atom:
    options = (settings.schedule.options(op.label.data, v, contracts=True) for v in VARIANTS)
    asked = {given["atom"] for given in options if "atom" in given}
    if len(asked) > 1:
        raise InvalidValue(f"schedule of {op.label.data}: its variants must share one atom")
    asked = asked or {c.atom.data for c in op.contractions if c.atom}
    if asked:
        return settings.target.atom(asked.pop())
    given = tuple(map(dtype_of, op.contractions[0].factors))
    return max(settings.target.atoms, key=lambda atom: atom.dtypes[:2] == given)


def _shift(given: DType, wanted: DType) -> int:
    """What must be added to bring a factor into the range of the atom's type."""
    if given.itemsize < wanted.itemsize:
        return 0
    return integer_range(wanted)[0] - integer_range(given)[0]


def _convert(builder: Builder, value: SSAValue, dtype: DType) -> SSAValue:
    if not _shift(dtype_of(value), dtype):
        return builder.cast(value, dtype)
    top_bit = builder.literal({I8: -128, U8: 128}[dtype_of(value)], value.type)
    return named(builder.bitcast(builder.apply("xor", value, top_bit), dtype), "shifted")


def _legalize(op: MapOp, contraction: ContractOp, atom: Atom) -> None:
    builder = kernels.before(contraction)

    def factors(k: Expr) -> list[SSAValue]:
        at = {contraction.block.args[0]: k}
        pairs = zip(contraction.factors, atom.dtypes, strict=False)
        return [_convert(builder, kernels.recompute(builder, f, at), t) for f, t in pairs]

    result = kernels.make_contraction(builder, contraction.depth, factors, atom.name)
    for side, factor in enumerate(contraction.factors):
        if shift := _shift(dtype_of(factor), atom.dtypes[side]):
            excess = _excess(builder, op, contraction, atom, 1 - side, shift)
            result = builder.apply("sub", result, excess)
    kernels.replace(contraction, [result])


def _excess(
    reader: Builder, op: MapOp, contraction: ContractOp, atom: Atom, side: int, shift: int
) -> SSAValue:
    """`shift` times the sum of one factor, as a read of a new kernel."""
    builder, factor = kernels.before(op), contraction.factors[side]

    def factors(at: Indices) -> Callable[[Expr], list[SSAValue]]:
        def build(k: Expr) -> list[SSAValue]:
            loops = (*op.block.args, *contraction.block.args)
            value = kernels.recompute(builder, factor, dict(zip(loops, (*at, k), strict=True)))
            one = builder.literal(1, SCALARS[atom.dtypes[1 - side]])
            return [one, value] if side else [_convert(builder, value, atom.dtypes[0]), one]

        return build

    def element(at: Indices) -> SSAValue:
        summed = kernels.make_contraction(builder, contraction.depth, factors(at))
        return builder.apply("mul", summed, builder.literal(shift, SCALARS[I32]))

    name, loops = ("row_sums", "column_sums")[side], kernels.loops_needed(op, factor)
    sums = named(kernels.make_tensor(builder, kernels.label(op, name), loops, element), name)
    return kernels.read(reader, sums, kernels.subscripts(op, loops))
