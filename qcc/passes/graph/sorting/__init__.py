"""Decomposes sorts. A CPU sorts many rows at once by a network, and a long row by its digits.

Which of those applies may depend on run-time sizes. Both are then built, and one has no rows.
"""

from xdsl.ir import SSAValue

from qcc.dialects import graph
from qcc.dialects.builder import Builder
from qcc.passes.graph.sorting import network
from qcc.passes.graph.sorting.radix import RadixSort
from qcc.passes.graph.sorting.ranks import RankSort
from qcc.passes.graph.sorting.rows import Rows
from qcc.symbolic.expr import Expr, exceeds, maximum
from qcc.targets import Target

_SHORTEST_RADIX = 256
"""A shorter row would take less time than the counts of its digits do."""
_MOST_IDLE = 4
"""A network is worth it while one in so many of its lanes has a row."""


def decompose(builder: Builder, op: graph.SortingOp, target: Target) -> SSAValue:
    rows = Rows(builder, op)
    if target.is_gpu:
        return RankSort(rows).build()
    lanes, result = network.lanes_for(rows, target), rows.allocate_result()
    are_few = 1 - exceeds(rows.count * _MOST_IDLE, lanes - 1)
    by_radix: Expr = maximum(
        exceeds(rows.length, network.LONGEST), are_few * exceeds(rows.length, _SHORTEST_RADIX)
    )
    if by_radix != 1:
        network.NetworkSort(rows, rows.count * (1 - by_radix), lanes).build(result)
    if by_radix != 0:
        RadixSort(rows, rows.count * by_radix).build(result)
    return result
