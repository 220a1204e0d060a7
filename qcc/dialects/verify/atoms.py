"""Checks the ops that name an atom against the target's description of it."""

from typing import cast

from qcc.dialects import kernel, tile, vec
from qcc.dialects.base import Op, expect
from qcc.dialects.types import dtype_of, lanes_of, tile_of
from qcc.symbolic.layout import count
from qcc.targets import Target


def check_atom(op: Op, target: Target | None) -> None:
    expect(target, "the module must name its target in qcc.target")
    atom = cast(Target, target).atom(op.fields()["atom"])
    if isinstance(op, tile.StageOp):
        return
    values = (*op.inputs, op.result) if isinstance(op, kernel.ContractOp) else op.values
    if atom.reads_in_place and isinstance(op, vec.MmaOp):
        expect(isinstance(op.rhs.owner, vec.DescribeOp), f"{atom.name} takes a vec.describe")
        fragments = [(lanes_of(v), dtype_of(v)) for v in values[::2]]
        pairs = zip(atom.layouts[::2], atom.dtypes[::2], strict=True)
        return expect(fragments == [(count(a.element), t) for a, t in pairs], "wrong fragments")
    wanted = ", ".join(map(str, atom.dtypes))
    expect(tuple(map(dtype_of, values)) == atom.dtypes, f"{atom.name} works on {wanted}")
    for value, layout, shape in zip(values, atom.layouts, atom.operand_shapes, strict=True):
        if isinstance(op, vec.MmaOp):
            expect(lanes_of(value) == count(layout.element), f"{value.type} is no fragment")
        elif isinstance(op, tile.ContractOp):
            sizes = zip(tile_of(value).shape, shape, strict=True)
            expect(not any(a % b for a, b in sizes), f"{value.type} is not made of whole atoms")
