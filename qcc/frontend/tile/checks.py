"""Checks of indices that come from data. One that fails makes the call fail, once the kernel has
ended. Until then the kernel goes on, within its arrays, and skips the loops that would run away."""

from collections.abc import Iterator, Sequence

import numpy as np

from qcc.frontend.builders.arithmetic import call, cast
from qcc.frontend.graph import Node, loop_variable
from qcc.frontend.tile import indices
from qcc.frontend.tile.indices import check
from qcc.frontend.tile.trace import Trace
from qcc.symbolic.dtypes import I32
from qcc.symbolic.expr import ONE, ZERO, Expr, maximum


def as_index(scalar: Node, count: int, trace: Trace) -> Expr:
    """Returns a tile of no axes, whose value is from 0 to `count` - 1, as an index."""
    value = cast(scalar, I32)
    variable = Expr.of(trace.loaded_variable(count))
    Node("load_index", (value,), I32, (), {"variable": variable, "count": count}, location="UB")
    return variable


def check_offsets(offsets: Sequence[Expr], whole: Node, part: Sequence[Expr]) -> None:
    """A tile may overhang its tensor, but data alone may not place it past the end. An index that
    counts whole tiles, as a page's number does, must name one that exists."""
    extents = (*[ONE] * (len(offsets) - len(part)), *part)
    for offset, extent, size in zip(offsets, extents, whole.shape, strict=True):
        if not indices.is_from_data(offset):
            continue
        varying = [var for var in offset.variables if var.kind != "size"]
        others = [var for var in varying if not indices.is_from_data(Expr.of(var))]
        from_data = offset.substitute(dict.fromkeys(others, ZERO))
        from_data -= offset.substitute(dict.fromkeys(varying, ZERO))
        last = size - 1 if from_data.divisor % extent.at({}) == 0 else size
        message = f"a loaded index is out of range for an axis of size {size}"
        check(maximum(last - from_data, size - 1 - offset), message)


def checked_trip_count(count: Expr, body: Sequence[Node], trace: Trace) -> Expr:
    """Makes the checks of a loop's last trip before the loop, which makes no trip if one fails."""
    step, trips = loop_variable(len(trace.scopes)), count
    for margin, message in dict.fromkeys(_checks_in(body)):
        at_last = margin.substitute({step: maximum(count - 1, 0)})
        if step in margin.variables and all(map(trace.is_in_scope, at_last.variables)):
            check(maximum(at_last, -count), message)
            passes = call(np.less_equal, 0, indices.positions((), at_last))
            trips *= as_index(passes, 2, trace)
    return trips


def _checks_in(body: Sequence[Node]) -> Iterator[tuple[Expr, str]]:
    """Yields the margins and messages of a body's checks, and of its inner loops' first trips."""
    for node in body:
        if node.op == "tile.check":
            yield node.fields["at"][0], node.fields["message"]
        for margin, message in _checks_in(node.body):
            first = margin.substitute({loop_variable(node.fields["depth"]): ZERO})
            yield maximum(first, -node.fields["count"]), message
