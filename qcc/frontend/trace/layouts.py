"""The strides that NumPy would give a traced tensor, which decide whether a reshape is a view.

They say nothing of how the compiler lays the tensor out. None stands for unknown strides.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from qcc.frontend.builders import assignment
from qcc.frontend.graph import Node
from qcc.symbolic.expr import ONE, ZERO, Expr
from qcc.symbolic.shapes import Shape


class Axis(NamedTuple):
    size: Expr
    stride: Expr
    """In elements."""
    depth: tuple[int, ...]
    """Sorts the axes from the outermost in memory, since symbolic strides cannot be compared."""


Layout = tuple[Axis, ...]
_UNIT = Axis(ONE, ONE, ())


@lru_cache(maxsize=1024)
def dense(shape: Shape) -> Layout:
    """Returns the layout of a C-contiguous array."""
    axes, stride = list[Axis](), ONE
    for number in reversed(range(len(shape))):
        axes.append(Axis(shape[number], stride, (number,)))
        stride *= shape[number]
    return tuple(reversed(axes))


def allocated(shape: Shape, in_c_order: bool) -> Layout | None:
    """Returns the layout of a new array. With one long axis, every order is C order."""
    return dense(shape) if in_c_order or sum(size != 1 for size in shape) < 2 else None


def is_c_ordered(layout: Layout | None) -> bool:
    """Whether the strides surely decrease, so that NumPy's order "K" is order "C"."""
    if layout is None:
        return False
    long = [axis for axis in layout if axis.size != 1]
    return all(a.depth < b.depth and ZERO not in (a.stride, b.stride) for a, b in pairwise(long))


def is_contiguous(layout: Layout | None) -> bool:
    """Whether it is surely C-contiguous."""
    return layout is not None and [run.stride for run in _runs(layout)] in ([], [ONE])


def is_static(layout: Layout | None) -> bool:
    return layout is not None and not any(a.size.variables or a.stride.variables for a in layout)


def viewed(layout: Layout | None, view: Node) -> Layout | None:
    """Returns the layout after one view op."""
    if layout is None or view.op == "bitcast":
        return layout
    if view.op == "transpose":
        return tuple(layout[axis] for axis in view.fields["order"])
    if view.op == "reshape":
        return reshaped(layout, view.shape)
    if view.op == "broadcast":
        padded = (_UNIT,) * (len(view.shape) - len(layout)) + layout
        pairs = zip(padded, view.shape, strict=True)
        return tuple(axis if axis.size == size else Axis(size, ZERO, ()) for axis, size in pairs)
    steps = (step for _, step in assignment.starts_and_steps(view))
    kept = [(axis, step) for axis, step in zip(layout, steps, strict=True) if step is not None]
    return tuple(
        Axis(size, axis.stride * step, axis.depth)
        for (axis, step), size in zip(kept, view.shape, strict=True)
    )


def reshaped(layout: Layout | None, shape: Shape) -> Layout | None:
    """Returns the layout of a reshape that is surely a view, and otherwise None."""
    return None if layout is None else _split(_runs(layout), shape)


def only_splits(old: Shape, new: Shape) -> bool:
    """Whether a reshape merges no axes, and so is a view whatever the strides are."""
    return _split([axis for axis in dense(old) if axis.size != 1], new) is not None


def _runs(layout: Layout) -> list[Axis]:
    """Merges neighbouring axes that one stride can walk, and drops those of size 1."""
    runs: list[Axis] = []
    for axis in (axis for axis in layout if axis.size != 1):
        if runs and runs[-1].stride == axis.stride * axis.size:
            runs[-1] = Axis(runs[-1].size * axis.size, axis.stride, runs[-1].depth)
        else:
            runs.append(axis)
    return runs


def _split(runs: Sequence[Axis], shape: Shape) -> Layout | None:
    """Cuts the runs into axes of these sizes. Returns None if an axis would straddle two."""
    pending, axes, covered = list(runs) or [_UNIT], list[Axis](), ONE
    for number in reversed(range(len(shape))):
        if pending[1:] and covered == pending[-1].size:
            pending.pop()
            covered = ONE
        run = pending[-1]
        axes.append(Axis(shape[number], run.stride * covered, (*run.depth, number)))
        covered *= shape[number]
    return None if pending[1:] else tuple(reversed(axes))
