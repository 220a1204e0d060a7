"""Decides which register and lane holds each element of each tile.

Tiles joined by pointwise ops or by control flow form a group with one layout, so no layout is ever
converted. A contraction gives its operands the atom's layout, repeated. Any other group follows the
order in memory of the buffer that it is stored to.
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

from qcc.dialects import roles, tile
from qcc.dialects.base import expect
from qcc.dialects.fields import TypeField
from qcc.dialects.pointwise import LiteralOp, PointwiseOp
from qcc.dialects.types import TileType, dtype_of, memory_of, tile_of
from qcc.passes.analysis import kernels, positions
from qcc.passes.analysis.legality import adjacent_columns
from qcc.passes.settings import Settings
from qcc.passes.tile.join_warps import join_warps
from qcc.symbolic.expr import axis
from qcc.symbolic.layout import (
    Digit,
    Digits,
    Layout,
    count,
    covers,
    extent,
    merged,
    primes,
    significant,
    transposed,
)
from qcc.symbolic.memory import Tile
from qcc.targets import Atom, Target

Team = tile.ParallelOp | roles.RoleOp
"""The threads that share tiles."""


def assign_layouts(program: ModuleOp, settings: Settings) -> None:
    target = settings.target
    tasks = [op for op in program.walk() if isinstance(op, tile.ParallelOp)]
    for kernel in [team for task in tasks for team in roles.roles_of(task) or [task]]:
        _unshare_zeros(kernel)
        for group in sorted(_groups(kernel), key=lambda group: tile_of(group[0]).shape[1] == 1):
            layout = _fixed_layout(group, target) or _column_layout(group)
            layout = layout or _like_accumulators(group[0], kernel, target)
            layout = layout or _group_layout(group, kernel, target)
            for value in group:
                type_ = TileType(replace(tile_of(value), layout=layout))
                Rewriter.replace_value_with_new_type(value, type_)
        for op in [op for op in kernel.walk() if isinstance(op, tile.AcrossOp)]:
            join_warps(op, target)
        for op in (op for op in kernel.walk() if isinstance(op, tile.CopyOp)):
            moved = op.tile_type.data
            layout = _copy_layout(moved, kernel, target)
            op.properties["moved"] = TypeField(TileType(replace(moved, layout=layout)))


def _copy_layout(moved: Tile, kernel: Team, target: Target) -> Layout:
    """Each thread moves whole vectors, even if that leaves some threads idle."""
    (rows, columns), threads = moved.shape, kernel.thread_count
    lanes = math.gcd(target.vector_bytes // moved.dtype.itemsize, columns)
    idle = threads // math.gcd(threads, rows * columns // lanes)
    digits = Digit(1, columns), Digit(0, rows), Digit(None, idle)
    return _distributed(digits, lanes, kernel, target)


def _unshare_zeros(kernel: Team) -> None:
    """Gives each non-pointwise use of a literal its own copy. A literal has no layout of its own,
    so it must not tie an accumulator's layout to other tiles."""
    for literal in [op for op in kernel.walk() if isinstance(op, LiteralOp)]:
        for use in list(literal.result.uses):
            if not isinstance(use.operation, PointwiseOp) and not literal.result.has_one_use():
                copy = literal.clone()
                kernels.before(literal).add(copy)
                use.operation.operands[use.index] = copy.result


def _ties(op: Operation) -> Iterator[Sequence[SSAValue]]:
    """Yields the lists of an op's values that must share a layout."""
    if isinstance(op, PointwiseOp | tile.MaskOp | tile.AcrossOp):
        yield (*op.values, *op.results)
    elif isinstance(op, tile.LoadOp):
        yield (*op.values[1:], op.result)
    elif isinstance(op, tile.StoreOp):
        yield (op.value, *op.values[2:])
    elif isinstance(op, tile.ContractOp):
        yield op.acc, op.result
    elif isinstance(op, roles.AwaitOp):
        yield from zip(op.operands, op.results, strict=True)
    elif isinstance(op, scf.YieldOp):
        yield from zip(op.operands, cast(Operation, op.parent_op()).results, strict=True)
    elif isinstance(op, scf.ForOp):
        yield from zip(op.iter_args, op.body.block.args[1:], op.results, strict=True)


def _groups(kernel: Team) -> list[list[SSAValue]]:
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
        _repeated(use.operation, target.atom(use.operation.atom.data), use.index)
        for value in group
        for use in value.uses
        if isinstance(use.operation, tile.ContractOp)
    }
    expect(len(layouts) <= 1, "one tile is used by contractions that want different layouts")
    return layouts.pop() if layouts else None


def _column_layout(group: list[SSAValue]) -> Layout | None:
    """Gives a value for each row to the threads that hold that row of a wider tile."""
    near = (op for value in group for op in (value.owner, *(use.operation for use in value.uses)))
    sides = (v for op in near if isinstance(op, tile.RowsOp) for v in (op.value, op.result))
    wide = next((tile_of(v).layout for v in sides if tile_of(v).shape[1] > 1), None)
    return None if wide is None or tile_of(group[0]).shape[1] > 1 else _of_rows(wide)


def _like_accumulators(value: SSAValue, kernel: Team, target: Target) -> Layout | None:
    """Gives a tile in L0C to the threads that hold the same rows of a GPU's accumulators."""
    (rows, columns), is_accumulator = tile_of(value).shape, tile_of(value).location == "L0C"
    for op in kernel.walk() if target.is_gpu and is_accumulator else ():
        if isinstance(op, tile.ContractOp) and tile_of(op.acc).shape[0] == rows:
            atom = target.atom(op.atom.data)
            if columns == 1:
                return _of_rows(_repeated(op, atom, 2))
            fields = op.fields()
            unit = atom.shape[1] * fields.get("warps", (1, 1))[1] * fields.get("interleave", 1)
            if columns % unit == 0:
                return _repeated(op, atom, 2, (rows, columns))
    return None


def _of_rows(wide: Layout) -> Layout:
    def shared(digits: Digits) -> Digits:
        return merged([d if d.axis == 0 else Digit(None, d.size) for d in digits])

    rows = merged([digit for digit in wide.local if digit.axis == 0])
    return Layout(rows, (), shared(wide.lane), shared(wide.warp))


def interleaved(atom: Atom, operand: int, ways: int) -> Layout:
    """Returns the layout of several atoms side by side, with their columns interleaved.

    Any column of the weights can go anywhere in an atom, so long as the accumulator's layout
    agrees. Interleaved like this, a thread's accumulators are adjacent, and it can store them as
    one vector.
    """
    layout, low = atom.layouts[operand], adjacent_columns(atom)
    if operand == 0 or ways == 1:
        return layout

    def spread(digits: Digits) -> Digits:
        far = [
            replace(d, stride=d.stride * ways) if d.axis == 1 and d.stride >= low else d
            for d in primes(digits)
        ]
        return merged(far)

    return Layout(spread(layout.element), (Digit(1, ways, low),), spread(layout.lane))


def _repeated(op: tile.ContractOp, atom: Atom, operand: int, shape: Sequence[int] = ()) -> Layout:
    """Returns an operand's layout: each warp repeats the atom over a rectangle of the
    accumulator."""
    fields, shape = op.fields(), shape or tile_of(op.operands[operand]).shape
    base = interleaved(atom, operand, fields.get("interleave", 1))
    down, across = fields.get("warps", (1, 1))
    # The warps that differ only along an axis that this operand lacks all hold the same part.
    split = 1 if operand == 1 else down, 1 if operand == 0 else across
    sizes, share = [extent(base.digits, a) for a in (0, 1)], [shape[a] // split[a] for a in (0, 1)]
    repeats = [Digit(a, share[a] // sizes[a], sizes[a]) for a in (1, 0)]
    warps = [
        Digit(a, n, share[a]) if split[a] > 1 else Digit(None, n)
        for a, n in ((1, across), (0, down))
    ]
    if atom.reads_in_place and operand != 1:  # a warpgroup's rows are adjacent
        repeats[1], warps[1] = replace(repeats[1], stride=down * sizes[0]), Digit(0, down, sizes[0])
    layout = replace(base, register=merged([*base.register, *repeats]), warp=significant(*warps))
    expect(covers(layout.digits, shape), f"the warps cannot share {op.operands[operand].type}")
    return layout


def _group_layout(group: list[SSAValue], kernel: Team, target: Target) -> Layout:
    lanes = target.vector_bytes // _widest(group, target)
    shared = kernel.thread_count > 1
    if any(isinstance(value.owner, tile.AcrossOp) and value.owner.prefix for value in group):
        lanes = math.prod(tile_of(group[0]).shape)  # a scan needs a thread's elements adjacent
    fast = int(not (shared and any(map(_is_staged_transposed, group))))
    digits = primes(_memory_order(group, fast))
    if shared and any(_is_transposing_load(value.owner, fast) for value in group):
        # A thread keeps a few rows and its neighbours take the next, so the loads are wide too.
        rows, columns = ([d for d in digits if d.axis == a] for a in (1 - fast, fast))
        kept = lanes.bit_length() - 1
        digits = (*columns[:kept], *rows[2:], *columns[kept:], *rows[:2])
    return _distributed(digits, lanes, kernel, target)


def _widest(group: list[SSAValue], target: Target) -> int:
    scalars = set[SSAValue]()
    if not target.is_gpu:
        scalars = positions.uniform_indices(group) | set(filter(positions.is_narrowed_iota, group))
    vectors = [value for value in group if value not in scalars] or group
    return max(dtype_of(value).itemsize for value in vectors)


def _is_staged_transposed(value: SSAValue) -> bool:
    """Whether a tile is stored to an operand's buffer with its first axis contiguous."""
    return any(
        memory_of(store.buffer).location == "L1" and axis(0) in store.at.data[-1].variables
        for use in value.uses
        if isinstance(store := use.operation, tile.StoreOp)
    )


def _is_transposing_load(op: object, fast: int) -> bool:
    if not isinstance(op, tile.LoadOp):
        return False
    offset = memory_of(op.buffer).offset(op.at.data)
    return offset.stride(axis(1 - fast)) == 1 and offset.stride(axis(fast)) not in (0, 1)


def _distributed(digits: Digits, lanes: int, kernel: Team, target: Target) -> Layout:
    """Returns a layout with the fastest digits in a vector, the next across the threads, and the
    rest in registers."""
    rest, threads = list(primes(digits)), kernel.thread_count
    if not rest:  # every thread holds the tile's only element
        return Layout(lane=significant(Digit(None, threads)))
    expect(count(rest) % threads == 0, f"{threads} threads cannot share {count(rest)} elements")
    lanes, element = math.gcd(lanes, count(rest) // threads), list[Digit]()
    while rest and lanes % count([*element, rest[0]]) == 0:
        element.append(rest.pop(0))
    levels: list[list[Digit]] = []
    for size in (math.gcd(threads, target.lanes), threads // math.gcd(threads, target.lanes)):
        levels.append([])
        for digit in list(rest):
            if size % count([*levels[-1], digit]) == 0:
                levels[-1].append(digit)
                rest.remove(digit)
    return Layout(*map(merged, (element, rest, *levels)))


def _memory_order(group: list[SSAValue], fast: int) -> Digits:
    """Returns the tile's digits in the order of the buffer that it is stored to, fastest first."""
    shape, inner, axes = tile_of(group[0]).shape, (), (fast, 1 - fast)
    for store in (use.operation for value in group for use in value.uses):
        if isinstance(store, tile.StoreOp) and (storage := memory_of(store.buffer).storage):
            swapped = axis(0) in store.at.data[-1].variables
            inner = transposed(storage.block) if swapped else storage.block
    inner = [d for d in primes(inner) if d.axis is None or d.stride < shape[d.axis]]
    sizes = [extent(inner, a) for a in (0, 1)]
    digits = (*inner, *(Digit(a, math.ceil(shape[a] / sizes[a]), sizes[a]) for a in axes))
    return digits if covers(digits, shape) else tuple(Digit(a, shape[a]) for a in axes)
