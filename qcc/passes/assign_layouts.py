"""Decides which register and lane holds each element of each tile.

Tiles joined by pointwise ops or by control flow form a group with one layout, so nothing is ever
converted. A contraction gives its operands the atom's layout, repeated. Any other group follows
the order in memory of the buffer that it is stored to.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter
from xdsl.utils.disjoint_set import DisjointSet

from qcc.core.expr import axis
from qcc.core.layout import Digit, Digits, Layout, count, covers, extent, merged, primes, transposed
from qcc.dialects import module, tile
from qcc.dialects.base import expect
from qcc.dialects.pointwise import LiteralOp, PointwiseOp
from qcc.dialects.types import TileType, dtype_of, memory_of, tile_of
from qcc.passes.settings import Settings
from qcc.targets import Atom, Target


def assign_layouts(program: ModuleOp, settings: Settings) -> None:
    for kernel in [op for op in module.entry(program).walk() if isinstance(op, tile.ParallelOp)]:
        _unshare_zeros(kernel)
        for group in _groups(kernel):
            layout = _fixed_layout(group, settings.target) or _free_layout(group, settings.target)
            for value in group:
                type_ = TileType(replace(tile_of(value), layout=layout))
                Rewriter.replace_value_with_new_type(value, type_)


def _unshare_zeros(kernel: tile.ParallelOp) -> None:
    """A literal has no layout of its own, so it must not tie an accumulator to other tiles."""
    for literal in [op for op in kernel.walk() if isinstance(op, LiteralOp)]:
        for use in list(literal.result.uses):
            if not isinstance(use.operation, PointwiseOp) and not literal.result.has_one_use():
                copy = literal.clone()
                cast(Operation, literal).parent_block().insert_op_before(copy, literal)  # pyright: ignore[reportOptionalMemberAccess]
                use.operation.operands[use.index] = copy.result


def _ties(op: Operation) -> Iterator[Sequence[SSAValue]]:
    """Lists of values that must share a layout."""
    if isinstance(op, PointwiseOp | tile.MaskOp):
        yield (*op.values, *op.results)
    elif isinstance(op, tile.ContractOp):
        yield op.acc, op.result
    elif isinstance(op, scf.YieldOp):
        yield from zip(op.operands, cast(Operation, op.parent_op()).results, strict=True)
    elif isinstance(op, scf.ForOp):
        yield from zip(op.iter_args, op.body.block.args[1:], op.results, strict=True)


def _groups(kernel: tile.ParallelOp) -> list[list[SSAValue]]:
    ties = [tie for op in kernel.walk() for tie in (*_ties(op), *([r] for r in op.results))]
    ties = [tie for tie in ties if isinstance(tie[0].type, TileType)]
    values = list(dict.fromkeys(value for tie in ties for value in tie))
    sets = DisjointSet(values)
    for first, *others in ties:
        for other in others:
            sets.union(first, other)
    groups: dict[SSAValue, list[SSAValue]] = {}
    for value in values:
        groups.setdefault(sets.find(value), []).append(value)
    return list(groups.values())


def _fixed_layout(group: list[SSAValue], target: Target) -> Layout | None:
    layouts = {
        _repeated(target.atom(use.operation.atom.data), use.index, tile_of(value).shape)
        for value in group
        for use in value.uses
        if isinstance(use.operation, tile.ContractOp)
    }
    expect(len(layouts) <= 1, "one tile is used by contractions that want different layouts")
    return layouts.pop() if layouts else None


def _repeated(atom: Atom, operand: int, shape: tuple[int, int]) -> Layout:
    sizes = atom.operand_shapes[operand]
    repeats = [Digit(a, shape[a] // sizes[a], sizes[a]) for a in (1, 0)]
    return replace(atom.layouts[operand], register=merged(repeats))


def _free_layout(group: list[SSAValue], target: Target) -> Layout:
    lanes = target.vector_bytes // max(dtype_of(value).itemsize for value in group)
    digits = primes(_memory_order(group))
    taken = 0
    while taken < len(digits) and lanes % count(digits[: taken + 1]) == 0:
        taken += 1
    return Layout(merged(digits[:taken]), merged(digits[taken:]))


def _memory_order(group: list[SSAValue]) -> Digits:
    """The tile's digits, fastest first."""
    shape, inner, axes = tile_of(group[0]).shape, (), (1, 0)
    for store in (use.operation for value in group for use in value.uses):
        if isinstance(store, tile.StoreOp) and (storage := memory_of(store.buffer).storage):
            swapped = axis(0) in store.at.data[-1].variables
            inner = transposed(storage.block) if swapped else storage.block
    sizes = [extent(inner, a) for a in (0, 1)]
    digits = (*inner, *(Digit(a, math.ceil(shape[a] / sizes[a]), sizes[a]) for a in axes))
    return digits if covers(digits, shape) else tuple(Digit(a, shape[a]) for a in axes)
