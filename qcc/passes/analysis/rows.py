"""Recognizes the kernels whose reductions can be done across the points of another kernel."""

from collections.abc import Iterable

from qcc.dialects import kernel
from qcc.dialects.kernel import FoldOp, MapOp, ReduceOp
from qcc.dialects.types import dtype_of, memory_of
from qcc.symbolic.dtypes import FLOATS
from qcc.symbolic.expr import Expr
from qcc.symbolic.functions import EXTREMES

LONGEST_ROW = 16384
"""The registers of a GPU's block hold so many elements, with room for what is made from them."""
_SHORT_GROUPS = (16, 32, 64, 128)


def row_length(op: MapOp) -> int:
    """Returns the length of a kernel's reductions, or 0 unless that is one static number."""
    folds = [inner for inner in op.walk() if isinstance(inner, FoldOp)]
    plain = all(isinstance(fold, ReduceOp) and fold.parent_op() is op for fold in folds)
    lengths = {fold.bounds[0].constant or 0 for fold in folds}
    return lengths.pop() if plain and len(lengths) == 1 else 0


def has_short_groups(op: MapOp) -> bool:
    """Whether a kernel reduces a few adjacent vectors, to the same bits in any order."""
    reductions = [inner for inner in op.block.ops if isinstance(inner, ReduceOp)]
    exact = all(r.kind.data in EXTREMES or dtype_of(r.result) not in FLOATS for r in reductions)
    return row_length(op) in _SHORT_GROUPS and exact and all(map(is_along_rows, reductions))


def is_along_rows(reduction: ReduceOp) -> bool:
    """Whether a reduction reads adjacent elements. One along columns is better vectorized across
    many results."""
    reads = kernel.reads_of(reduction.yielded[0])
    offsets = (memory_of(read.source).offset(read.exprs("at")) for read in reads)
    return any(offset.stride(reduction.loops[0]) in (1, None) for offset in matrices(offsets))


def matrices(offsets: Iterable[Expr]) -> list[Expr]:
    """Leaves out the reads of vectors that are broadcast, which suit either direction."""
    given = list(offsets)
    counts = [sum(var.kind != "size" for var in offset.variables) for offset in given]
    return [o for o, count in zip(given, counts, strict=True) if count == max(counts)]
