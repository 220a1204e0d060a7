"""Splits a `tile.across` whose groups several warps share. Each warp reduces its part by shuffles,
and stores that. Every thread then combines the parts, from the first warp's to the last's."""

from functools import reduce

from xdsl.ir import SSAValue

from qcc.dialects import tile
from qcc.dialects.builder import named
from qcc.dialects.types import tile_of, with_dtype
from qcc.passes.analysis import kernels
from qcc.passes.tile.math import reducer
from qcc.passes.tile.tiling.window import D0, D1
from qcc.symbolic.dtypes import BOOL
from qcc.symbolic.expr import Expr, total
from qcc.symbolic.layout import count, within_groups
from qcc.symbolic.memory import Memory
from qcc.symbolic.shapes import static
from qcc.targets import Target


def join_warps(op: tile.AcrossOp, target: Target) -> None:
    given, size = tile_of(op.value), op.size.data
    assert given.layout is not None
    warps = within_groups(given.layout.warp, size)
    if op.in_warps or not warps:
        return
    builder, type_, (rows, columns) = kernels.before(op), op.result.type, given.shape
    combine, fields = (
        reducer(builder, target.native, op.kind.data),
        op.fields() | {"in_warps": True},
    )
    part = builder.value(tile.AcrossOp, [op.value], type_, **fields | {"prefix": None})
    shape = static([rows * columns // size * count(warps)])
    buffer = kernels.allocate(builder, Memory(given.dtype, shape, None, "UB"), "parts")
    first = (D0 * (columns // size) + D1 // size) * count(warps)
    warp = total(D1 // d.stride % d.size * count(warps[:n]) for n, d in enumerate(warps))
    # One element of each warp's part stands for it.
    others = within_groups((*given.layout.local, *given.layout.lane), size)
    is_first = -total(D1 // digit.stride % digit.size for digit in others)
    builder.make(tile.StoreOp, [part, buffer], at=[first + warp], inside=[is_first])
    parts = [
        builder.make(tile.LoadOp, [buffer], [type_], at=[first + Expr.of(number)]).result
        for number in range(count(warps))
    ]

    def after_earlier_warps(value: SSAValue) -> SSAValue:
        every, before = builder.literal(True, with_dtype(value, BOOL)), parts[0]

        def follows(number: int) -> SSAValue:
            return builder.value(tile.MaskOp, [every], every.type, inside=(warp - number - 1,))

        for number, part in enumerate(parts[1:-1], 1):
            before = builder.select(follows(number), combine(before, part), before)
        return builder.select(follows(0), combine(before, value), value)

    if op.prefix:
        result = after_earlier_warps(builder.value(tile.AcrossOp, [op.value], type_, **fields))
    else:
        result = reduce(combine, parts)
    kernels.replace(op, [named(result, op.result.name_hint)])
