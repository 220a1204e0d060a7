"""How a long float32 sum keeps its accuracy: blocked summation.

Each addition to a running sum may be off by half of that sum's last place, so n terms can lose n/2
ulp, and 2^24 ones stop growing altogether. A long sum is therefore taken in parts, each from zero.
The parts lie at fixed positions, so that its bits depend on neither the tile nor the thread.
"""

from qcc.symbolic.dtypes import F32, F64, DType
from qcc.symbolic.expr import Expr, at_most, maximum, minimum

LONGEST_WHOLE_SUM = 8192
"""Up to this many terms are added one after another."""
PART = 2048
"""The terms in each part of a longer sum."""
HEADROOM = 2.0**-20
"""The weight of the largest score in a softmax whose length is not known. A million weights then
add up to 1 at most."""
ROW_PART, _SHORTEST_REST = 2**14, 256
"""A CPU reduces a row in vectors, and a long one in parts. What follows those is long enough to be
taken in the same vectors."""
_LONGEST_FLOAT32_REDUCTION = 2**14


def may_be_long(terms: Expr) -> bool:
    return not at_most(terms, LONGEST_WHOLE_SUM)


def accumulator(dtype: DType, terms: Expr) -> DType:
    """Returns the dtype in which an axis is summed. Along a long one, float32 would lose digits."""
    is_long = terms.constant is None or terms.constant > _LONGEST_FLOAT32_REDUCTION
    return F64 if dtype == F32 and is_long else dtype


def row_parts(terms: Expr) -> tuple[Expr, Expr]:
    """Returns the count of a row's whole parts, and of the terms after them."""
    early = maximum(terms - _SHORTEST_REST, 0)
    return early // ROW_PART, minimum(terms, _SHORTEST_REST) + early % ROW_PART


def row_total_dtype(dtype: DType) -> DType:
    """Returns the dtype in which the results of a row's parts are combined, first to last."""
    return F64 if dtype == F32 else dtype
