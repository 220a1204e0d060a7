"""Which ops and types may appear at each level of the IR."""

from enum import IntEnum

from xdsl.dialects import func, scf
from xdsl.ir import Attribute, Operation

from qcc.dialects import (
    composites,
    control,
    graph,
    kernel,
    language,
    plan,
    roles,
    routing,
    tile,
    vec,
)
from qcc.dialects.base import expect
from qcc.dialects.pointwise import FAMILIES, PointwiseOp
from qcc.dialects.types import TensorType, TileType, is_scalar, is_vector


class Level(IntEnum):
    """A form of the IR. Each lasts from the pass that it is named after until the next one's."""

    INPUT = 0
    DECOMPOSE = 1
    BUFFERIZE = 2
    TILE = 3
    VECTORIZE = 4
    OUTLINE = 5

    def __str__(self) -> str:
        return self.name.lower()


INPUT, DECOMPOSE, BUFFERIZE, TILE, VECTORIZE, OUTLINE = Level
_SYNCHRONIZATION = [
    vec.BarrierOp, vec.CommitOp, vec.WaitOp, vec.MbarrierInitOp, vec.MbarrierWaitOp, vec.BulkCopyOp,
]  # fmt: skip
_ROWS: list[tuple[list[type], Level, Level]] = [
    ([*graph.OPS, *language.OPS], INPUT, INPUT),
    ([*FAMILIES["qcc"].ops], INPUT, TILE),
    ([*kernel.OPS], DECOMPOSE, BUFFERIZE),
    ([*tile.OPS, *FAMILIES["tile"].ops], TILE, TILE),
    ([*vec.OPS, *FAMILIES["vec"].ops], VECTORIZE, OUTLINE),
    # The exceptions, which override the rows above.
    ([func.FuncOp, func.ReturnOp, scf.ForOp, scf.YieldOp, vec.IndexOp], INPUT, OUTLINE),
    ([vec.LoadIndexOp], INPUT, OUTLINE),
    ([graph.ConstantOp, graph.RequireOp], INPUT, OUTLINE),
    ([tile.ParallelOp], INPUT, VECTORIZE),
    ([graph.AssertOp, tile.AllocOp, vec.LetOp, vec.ArriveOp], DECOMPOSE, OUTLINE),
    ([graph.ConcatOp, graph.CallOp, graph.CommitOp], INPUT, DECOMPOSE),
    ([control.IfOp, control.LoopOp], INPUT, DECOMPOSE),
    ([control.AsSizeOp], INPUT, OUTLINE),
    ([*plan.OPS], BUFFERIZE, OUTLINE),
    ([kernel.WriteOp, kernel.ReuseOp], DECOMPOSE, DECOMPOSE),
    ([kernel.ReadOp, kernel.IndexOp, kernel.HoldsOp, kernel.YieldOp], DECOMPOSE, TILE),
    ([kernel.LiveOp], DECOMPOSE, TILE),
    ([tile.CallOp], BUFFERIZE, VECTORIZE),
    ([tile.PrefetchAheadOp], BUFFERIZE, BUFFERIZE),
    ([scf.IfOp, vec.TestOp, vec.AnyOp], TILE, OUTLINE),
    ([vec.PlaceOp, *_SYNCHRONIZATION, *roles.OPS], TILE, OUTLINE),
    ([vec.LaunchOp], OUTLINE, OUTLINE),
]
_LEVELS = {op: (first, last) for ops, first, last in _ROWS for op in ops}
"""The first and the last level at which each op may appear."""


def check_level(op: Operation, level: Level) -> None:
    """Checks that an op, and the types that it defines, belong at a level."""
    _check_range("this op", *_LEVELS[type(op)], level)
    arguments = [arg for region in op.regions for block in region.blocks for arg in block.args]
    for value in (*op.results, *arguments):
        if levels := _levels_of_type(value.type):
            _check_range(f"the type {value.type}", *levels, level)
    if level >= DECOMPOSE and isinstance(op, PointwiseOp) and is_scalar(op.result):
        inside = isinstance(op.parent_op(), kernel.ScalarBodyOp)
        expect(inside, "a scalar is computed inside a qcc.map or a tile.stage")
    if level == BUFFERIZE and isinstance(op, kernel.MapOp):
        expect(
            len(op.block.args) == 3, "after `bufferize`, a kernel has the three loops of `collapse`"
        )


def _levels_of_type(type_: Attribute) -> tuple[Level, Level] | None:
    if isinstance(type_, TensorType):
        return INPUT, DECOMPOSE
    if isinstance(type_, TileType):
        return TILE, TILE
    return (VECTORIZE, OUTLINE) if is_vector(type_) else None


def _check_range(subject: str, first: Level, last: Level, level: Level) -> None:
    if level < first:
        expect(False, f"{subject} cannot appear before `{first}`; is qcc.stage right?")
    if level > last:
        expect(False, f"{subject} cannot remain after `{Level(last + 1)}`; is qcc.stage right?")


def check_graph_op(op: Operation) -> None:
    """Checks that an op is allowed at the graph level. Well-formed IR at that level is safe to run,
    because no subscript goes unchecked."""
    if isinstance(op, tile.ParallelOp):
        return expect(not op.properties.keys() - {"label", "extents"}, "the compiler picks threads")
    if tile.enclosing_kernel(op) and isinstance(op, vec.LoadIndexOp):
        return
    if tile.enclosing_kernel(op) and isinstance(op, scf.ForOp | scf.YieldOp | vec.IndexOp):
        return
    tensors = all(isinstance(t, TensorType) and not t.data.storage for t in op.result_types)
    known = isinstance(op, PointwiseOp) or type(op) in graph.OPS + language.OPS + control.OPS
    allowed = tensors and known and not control.updated_positions(op)
    expect(allowed, "this is not a graph op on dense tensors; lower IR must name its qcc.stage")
    buffers = type(op) in language.OPS or all(isinstance(t, TensorType) for t in op.operand_types)
    expect(buffers, "a buffer is read by tile.copy_in")
    expect(not isinstance(op, control.Call) or not tile.enclosing_kernel(op), "tasks make no calls")
    whole = isinstance(
        op,
        graph.TakeOp
        | composites.ConvOp
        | composites.ScaledMatmulOp
        | routing.PickOp
        | routing.UnsortOp
        | routing.RaggedOp
        | graph.ConcatOp
        | graph.WindowOp
        | graph.SlidingOp
        | graph.ScatterOp
        | graph.ScanOp
        | graph.AttentionOp
        | graph.PagedAttentionOp
        | graph.SortingOp
        | graph.DimOp
        | graph.IotaOp,
    )
    expect(not whole or not tile.enclosing_kernel(op), "it does not work on tiles")
    expect(not isinstance(op, graph.AssertOp), "only `decompose` makes it")
    products = isinstance(op, graph.MatmulOp | graph.EinsumOp)
    expect(not products or not tile.enclosing_kernel(op), "tiles are multiplied by tile.matmul")
