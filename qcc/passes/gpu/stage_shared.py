"""Stages operands in shared memory: swizzles their buffers, and copies into them asynchronously.

A `tile.stage` with a phase becomes a `tile.copy` by all threads, or for weights that are packed as
the ring's slots are, one bulk copy with an mbarrier. The others are left to `stage-operands`.
"""

from dataclasses import replace
from itertools import groupby
from typing import cast

from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from qcc.dialects import module, tile, vec
from qcc.dialects.base import expect, index_expr
from qcc.dialects.builder import named
from qcc.dialects.kernel import ReadOp
from qcc.dialects.types import BufferType, TileType, dtype_of, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.problem import power_of_two
from qcc.passes.gpu.bulk_copies import run_copy
from qcc.passes.settings import Settings
from qcc.passes.tile.assign_layouts import interleaved
from qcc.passes.tile.tiling.window import D0, D1, exprs_at
from qcc.symbolic import layout, masks
from qcc.symbolic.dtypes import I64
from qcc.symbolic.expr import Expr
from qcc.symbolic.indexing import recombine
from qcc.symbolic.layout import Storage, Swizzle
from qcc.symbolic.memory import Memory, Tile
from qcc.targets import Target

_BANK_BYTES = 128
"""Shared memory's banks repeat after this many bytes."""


def stage_shared(program: ModuleOp, settings: Settings) -> None:
    target = settings.target
    for function in module.bodies(program) if target.async_copies else ():
        for block in list(function.body.block.walk_blocks()):
            runs = groupby(list(block.ops), lambda op: isinstance(op, tile.StageOp))
            for run in [list(ops) for is_stage, ops in runs if is_stage]:
                _lower(cast(list[tile.StageOp], run), target)


def _lower(run: list[tile.StageOp], target: Target) -> None:
    """Lowers consecutive `tile.stage` ops, so that all of their copies start before any wait."""
    after, copies = kernels.before(cast(Operation, run[-1].next_op)), [op for op in run if op.phase]
    for op in run:
        if not op.scales:
            _swizzle_buffer(op, target)
    if copies:
        after.make(vec.CommitOp)
        after.make(vec.WaitOp, pending=0)
    for op in copies:
        if _suits_bulk_copy(op, target) and (bulk := run_copy(op)):
            slots, (phase,) = memory_of(op.buffer).shape[0], op.exprs("phase")
            mbarriers = _mbarriers(op.buffer)
            bulk.start(kernels.before(op), op.buffer, phase % slots, mbarriers)
            after.make(vec.MbarrierWaitOp, [mbarriers], at=[phase % slots], phase=[phase // slots])
        else:
            _copy(op)
    for op in copies:
        kernels.erase(op)


def _read(op: tile.StageOp) -> ReadOp:
    read = op.value.owner
    expect(isinstance(read, ReadOp) and read.is_plain, "an asynchronous copy converts nothing")
    return cast(ReadOp, read)


def _swizzle_buffer(op: tile.StageOp, target: Target) -> None:
    memory = memory_of(op.buffer)
    storage, source = (
        Storage(memory.shape),
        memory_of(_read(op).source).storage if op.phase else None,
    )
    if source and all(digit.axis for digit in source.block):  # a copy keeps each row as it is
        storage = replace(storage, block=source.block, packing=source.packing)
    swizzle = _swizzle(op, storage.stored[-1].at({}), target)
    laid_out = replace(memory, storage=replace(storage, swizzle=swizzle))
    Rewriter.replace_value_with_new_type(op.buffer, BufferType(laid_out))


def _swizzle(op: tile.StageOp, length: int, target: Target) -> Swizzle | None:
    """Returns a swizzle that sends the rows which a warp reads at once to different banks."""
    atom, item = target.atom(op.atom.data), dtype_of(op.buffer).itemsize
    if op.side and atom.reads_in_place:
        return Swizzle.of_lines(atom.dtypes[1])
    chunk, ways = target.vector_bytes // item, op.interleave.data if op.interleave else 1
    lanes = layout.primes(interleaved(atom, op.side, ways).lane)
    rows = [d for d in lanes if d.axis == op.side and d.stride * length * item >= _BANK_BYTES]
    if item == 2 * atom.dtypes[op.side].itemsize:  # four lanes read two vectors of a row
        chunk, rows = 2 * chunk, rows[:2]
    while rows and length % (chunk * power_of_two(layout.count(rows))):
        rows.pop()
    return Swizzle(chunk, layout.merged([replace(d, axis=0) for d in rows])) if rows else None


def _copy(op: tile.StageOp) -> None:
    read, (slots, outer, k_size) = _read(op), (size.at({}) for size in memory_of(op.buffer).shape)
    (rows, columns), _ = masks.limits(op.exprs("inside"))
    *outside, first = exprs_at(read, "at", dict(zip(op.block.args, (D0, D1), strict=True)))
    rows, columns = rows or Expr.of(outer), columns or Expr.of(k_size)
    if packing := memory_of(op.buffer).packing:
        k_size, columns = packing.bytes * k_size // packing.count, packing.byte_index(columns)
        first = packing.byte_index(first - D1) + D1
    shape = outer, k_size
    # A task's rows and columns are never empty, though its part of K may be.
    mask = masks.of_extent([rows], shape)
    mask += masks.of_extent([Expr.of(outer), columns], shape, may_be_empty=True)
    kernels.before(op).make(
        tile.CopyOp,
        [read.source, op.buffer],
        at=[recombine(index) for index in (*outside, first)],
        to=(op.exprs("phase")[0] % slots, D0, D1),
        inside=mask or None,
        moved=TileType(Tile(dtype_of(op.buffer), shape, "L1")),
    )


def _suits_bulk_copy(op: tile.StageOp, target: Target) -> bool:
    """Whether a slot may be filled by a bulk copy. The task must run through K only once, since an
    mbarrier counts its phases."""
    if not (op.side and target.atom(op.atom.data).reads_in_place):
        return False
    task, parent = cast(Operation, tile.enclosing_kernel(op)), op.parent_op()
    if isinstance(parent, scf.ForOp) and op.exprs("phase") == (
        index_expr(parent.body.block.args[0]),
    ):
        parent = parent.parent_op()
    rings = sum(isinstance(inner, tile.AllocOp) for inner in task.walk())
    return parent is task and rings <= 2


def _mbarriers(ring: SSAValue) -> SSAValue:
    builder = kernels.before(cast(Operation, cast(Operation, ring.owner).next_op))
    type_ = BufferType(Memory(I64, memory_of(ring).shape[:1], None, "UB"))
    mbarriers = named(builder.make(tile.AllocOp, [], [type_]).result, "mbarriers")
    builder.make(vec.MbarrierInitOp, [mbarriers])
    return mbarriers
