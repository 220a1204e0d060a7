"""Splits int8 weights into a matrix that cannot saturate `vpmaddubsw`, and a sparse remainder.

That instruction adds two adjacent products of a byte up to 255 in 16 bits, so it is exact if the
two weights add up to within ±128. These are derivations and questions, as in `folding`.
"""

import numpy as np

from qcc.symbolic.dtypes import I8, I16, I64, Array

_LARGEST_SUM, _RUN = 128, 16


def _excess(columns: int, weights: Array) -> Array:
    """Returns how far each pair's sum is out of range, indexed [pair, column]."""
    rows = weights.reshape(-1, columns)
    sums = rows[: len(rows) - 1 : 2].astype(I16) + rows[1::2]
    return sums - sums.clip(-_LARGEST_SUM, _LARGEST_SUM)


def is_safe(columns: int, weights: Array) -> bool:
    return not _excess(columns, weights).any()


def extra_rows(columns: int, weights: Array) -> int:
    """Returns how many rows the remainder has, rounded up to whole runs of K."""
    count = int(np.count_nonzero(_excess(columns, weights).any(1)))
    return count + -count % _RUN


def places(columns: int, count: int, weights: Array) -> Array:
    """Returns `count` rows, among which are all that are clipped."""
    return 2 * np.argsort(~_excess(columns, weights).any(1), stable=True)[:count].astype(I64)


def with_remainder(columns: int, count: int, weights: Array) -> Array:
    """Returns the clipped matrix, and below it what the rows at `places` have lost. The first of a
    pair gives up the excess, since it has that sign and is at least as large."""
    clipped, excess = weights.reshape(-1, columns).copy(), _excess(columns, weights).astype(I8)
    clipped[::2] -= excess
    return np.vstack([clipped, excess[places(columns, count, weights) // 2]])
