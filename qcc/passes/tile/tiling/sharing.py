"""Kernels that differ only in their tensors, as a model's layers do, are compiled once."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from qcc.dialects import module, tile
from qcc.dialects.kernel import MapOp
from qcc.dialects.types import memory_of
from qcc.passes.analysis import kernels

Unit = MapOp | tile.ParallelOp


@dataclass(frozen=True)
class Family:
    members: dict[Unit, list[SSAValue]]
    """In order, each with the tensors and buffers that it uses or makes."""

    @property
    def first(self) -> Unit:
        return next(iter(self.members))


def families(block: Block, constant: set[Operation]) -> list[Family]:
    """Those of two or more."""
    found: dict[object, Family] = {}
    for op in block.ops:
        if isinstance(op, Unit):
            form, outside = _form(op, constant)
            found.setdefault(form, Family({})).members[op] = [*outside, *op.results]
    return [family for family in found.values() if len(family.members) > 1]


def _form(unit: Unit, constant: set[Operation]) -> tuple[object, list[SSAValue]]:
    inside: dict[SSAValue, int] = {}
    outside: dict[SSAValue, object] = {}

    def number(value: SSAValue) -> object:
        if value in inside:
            return inside[value]
        return outside.setdefault(value, (len(outside), memory_of(value), value.owner in constant))

    form: list[object] = []
    for op in unit.walk():
        fields = tuple(item for item in op.properties.items() if item[0] != "label")
        last = op is unit or op.next_op is None
        form.append((op.name, fields, tuple(op.result_types), last, *map(number, op.operands)))
        arguments = (arg for region in op.regions for arg in region.block.args)
        for value in (*op.results, *arguments):
            inside[value] = len(inside)
    return tuple(form), list(outside)


def share(
    program: ModuleOp, family: Family, loops: Sequence[Operation], buffers: dict[SSAValue, SSAValue]
) -> None:
    """Make a routine of the first member's loops, and call it in place of every member."""
    name = module.fresh_name(program, f"{family.first.label.data}_routine")
    arguments = [[buffers.get(value, value) for value in used] for used in family.members.values()]
    for op, given in zip(family.members, arguments, strict=True):
        kernels.before(op).make(tile.CallOp, given, routine=name)
    for op in loops:
        op.detach()
    program.body.block.add_op(module.private_function(name, Block(loops), arguments[0]))
