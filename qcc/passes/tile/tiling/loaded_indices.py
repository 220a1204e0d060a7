"""A kernel's loaded indices, which each task loads once, and the rows that they let it skip."""

from xdsl.ir import SSAValue

from qcc.dialects import kernel
from qcc.dialects.base import LoopValues, expect
from qcc.dialects.builder import Builder
from qcc.dialects.kernel import LiveOp, MapOp
from qcc.passes.tile.tiling.window import exprs_at
from qcc.symbolic.expr import Expr, at_most


def load(builder: Builder, op: MapOp, batch: Expr) -> LoopValues:
    """Loads the indices for one member of the batch, and returns their values."""
    indices: dict[SSAValue, Expr] = {}
    loads: dict[object, Expr] = {}
    for inner in op.loaded_indices:
        known = {op.block.args[0]: batch, **indices}
        within = [index for index in inner.index_operands if op.is_ancestor(index.owner)]
        expect(known.keys() >= set(within), "a loaded index depends only on the batch loop")
        at, (count,) = exprs_at(inner, "at", known), exprs_at(inner, "count", known)
        key = inner.source, at, count
        if key not in loads:
            loads[key] = builder.load_index(inner.source, at, count, inner.result.name_hint)
        indices[inner.result] = loads[key]
    return indices


def live_rows(op: MapOp, loaded: LoopValues) -> Expr | None:
    """Returns how many rows a task must compute, if what it writes below is unspecified."""
    if not loaded or op.extremes or op.ordered:
        return None
    first, *others = (_row_limits(op, write.value, loaded) for write in op.writes)
    return next((limit for limit in first if all(limit in own for own in others)), None)


def are_skipped_rows_read(op: MapOp) -> bool:
    if any(write.exprs("among") for write in op.writes):  # a scatter has no place for them
        return False
    return any(isinstance(inner, LiveOp) and not inner.unread for inner in op.block.ops)


def _row_limits(op: MapOp, value: SSAValue, loaded: LoopValues) -> list[Expr]:
    """Returns the counts of rows beyond which a scalar is unspecified."""
    row = Expr.of(0 if op.bounds[1] == 1 else op.loops[1])
    marks = (inner for inner in kernel.computing([value]) if isinstance(inner, LiveOp))
    limits = (exprs_at(mark, "where", loaded)[0] + row + 1 for mark in marks)
    counts = set(loaded.values())
    return [limit for limit in limits if limit in counts and at_most(limit, op.bounds[1])]
