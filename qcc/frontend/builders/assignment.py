"""Assignment to tensors and through their views, as ops that give new values.

A view is a path of view ops from the value that its storage holds. A write through it gives the
storage a new value, and every view of that storage then takes its path again from there.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from qcc.frontend.builders import conform, indexing, slicing, views
from qcc.frontend.builders.sizes import as_expr
from qcc.frontend.graph import Node, solver
from qcc.support.errors import InvalidType
from qcc.symbolic import shapes
from qcc.symbolic.expr import ONE, ZERO, Expr
from qcc.symbolic.shapes import Shape, Slice

_VIEWS = ("window", "slice", "transpose", "reshape", "broadcast", "bitcast")


@dataclass(frozen=True, eq=False)
class Pick:
    """A step of a path that subscripts adjacent axes by scalars, whose values are data."""

    indices: Sequence[Node]
    axis: int


Path = tuple[Node | Pick, ...]


def path_to(view: Node, base: Node) -> tuple[Node, ...] | None:
    """Returns the ops that make a view of `base`, or None if it takes more than view ops."""
    found: list[Node] = []
    while view is not base:
        if view.op not in _VIEWS:
            return None
        found.append(view)
        view = view.operands[0]
    return tuple(reversed(found))


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _regroups(node: Node) -> bool:
    """Whether a view does more than pick elements, reorder axes and add or drop those of size 1."""
    old, new = ([size for size in n.shape if size != 1] for n in (node.operands[0], node))
    return node.op == "bitcast" or (node.op == "reshape" and old != new)


def followed(path: Path, base: Node) -> Node:
    for step in path:
        if isinstance(step, Pick):
            base = indexing.pick(base, step.indices, step.axis)
        else:
            base = Node(step.op, (base,), step.dtype, step.shape, dict(step.fields))
    return base


@dataclass(frozen=True)
class _Region:
    """A box of a tensor's elements, as a view sees it."""

    base: Node
    at: tuple[Expr, ...]
    steps: tuple[Expr, ...]
    axes: tuple[int | None, ...]
    """For each of the view's axes, the base's. An added axis has none."""
    shape: Shape

    @staticmethod
    def whole(base: Node) -> _Region:
        rank = len(base.shape)
        return _Region(base, (ZERO,) * rank, (ONE,) * rank, tuple(range(rank)), base.shape)

    @property
    def sizes(self) -> Shape:
        """The box's size along each axis of the base."""
        own = dict(zip(self.axes, self.shape, strict=True))
        return tuple(own.get(axis, ONE) for axis in range(len(self.at)))

    def then(self, view: Node) -> _Region:
        if view.op == "transpose":
            axes = tuple(self.axes[axis] for axis in view.fields["order"])
        elif view.op == "reshape":
            long = iter([self.axes[axis] for axis in _long_axes(self.shape)])
            axes = tuple(None if size == 1 else next(long) for size in view.shape)
        else:
            return self._sliced(view)
        return replace(self, axes=axes, shape=view.shape)

    def _sliced(self, view: Node) -> _Region:
        at, steps, kept = list(self.at), list(self.steps), list[int | None]()
        for axis, (start, step) in zip(self.axes, starts_and_steps(view), strict=True):
            if step == 0:
                raise InvalidType("a broadcast view is read-only")
            if axis is not None:
                at[axis] += steps[axis] * start
                steps[axis] *= ONE if step is None else step
            kept += [] if step is None else [axis]
        return _Region(self.base, tuple(at), tuple(steps), tuple(kept), view.shape)

    def filled(self, value: Node) -> Node:
        """Returns the base with a value of the view's shape in this box."""
        if any(axis is None for axis in self.axes) and 0 in self.shape:
            return self.base
        pairs = zip(self.axes, self.shape, strict=True)
        if any(axis is None and size != 1 for axis, size in pairs):
            raise InvalidType(
                "this view repeats or drops an added axis, so it cannot be written to"
            )
        order = sorted(range(len(self.axes)), key=lambda axis: self.axes[axis] or 0)
        value = views.reshaped(views.transpose(value, order), self.sizes)
        if all(step == 1 for step in self.steps):
            return update(self.base, value, self.at)
        return update(self.base, value, self.at, list(self.steps))


def starts_and_steps(view: Node) -> list[tuple[Expr, Expr | None]]:
    """An axis that a subscript drops has no step."""
    source = view.operands[0].shape
    if view.op == "window":
        steps = view.fields.get("steps") or [ONE] * len(source)
        return list(zip(view.fields["at"], steps, strict=True))
    return [
        (item.resolve(size)[0], Expr.of(item.step))
        if isinstance(item, Slice)
        else (size * (item < 0) + item, None)
        for item, size in zip(view.fields["subscripts"], source, strict=True)
    ]


def update(base: Node, value: Node, at: Sequence[Expr], steps: list[Expr] | None = None) -> Node:
    fields = {"at": list(at), "steps": steps}
    return Node("update_slice", (base, value), base.dtype, base.shape, fields)


def written(base: Node, path: Path, value: Node) -> Node:
    """Returns what `base` becomes when a value of the view's shape is written through a path."""
    if not path and value.op == "scatter" and value.operands[0] is base:  # it is an update already
        return value
    region = _Region.whole(base)
    for number, view in enumerate(path):
        if isinstance(view, Pick):
            source, rest = followed(path[:number], base), path[number + 1 :]
            part = written(followed((view,), source), rest, value) if rest else value
            return written(base, path[:number], indexing.put(source, view.indices, part, view.axis))
        if view.op == "broadcast":
            raise InvalidType("a broadcast view is read-only")
        if _regroups(view):  # the rest of the path is a box of another shape
            source, inner = view.operands[0], followed(path[: number + 1], base)
            changed = written(inner, path[number + 1 :], value)
            return region.filled(Node(view.op, (changed,), source.dtype, source.shape))
        region = region.then(view)
    return region.filled(value)


def replaced(base: Node, value: Node) -> Node:
    """Returns a new value for all of `base`. One that only updates parts of it stays so."""
    source = value
    while source.op in ("update_slice", "scatter"):
        if (source := source.operands[0]) is base:
            return value
    return written(base, (), fitted(value, base.shape))


def are_same(first: Path, second: Path) -> bool:
    """Whether two views are known to have the same elements in the same places."""

    def form(step: Node | Pick) -> Any:
        return step if isinstance(step, Pick) else (step.op, step.shape, step.dtype, step.fields)

    return list(map(form, first)) == list(map(form, second))


def fitted(value: Node, shape: Shape) -> Node:
    """Broadcasts a value as an assignment does, which also drops leading axes of size 1."""
    extra = max(len(value.shape) - len(shape), 0)
    if all(size == 1 for size in value.shape[:extra]):
        value = views.reshaped(value, value.shape[extra:])
    value = conform.broadcastable(value, shape)
    return value if value.shape == shape else Node("broadcast", (value,), value.dtype, shape)


def require_inside(shape: Shape, key: Any) -> None:
    """Requires that no slice is clamped. NumPy would let a cache overflow without a word, whenever
    the value happens to broadcast."""
    items = slicing.spell_out(list(key) if isinstance(key, tuple) else [key], shape)
    for item, size in zip([item for item in items if item is not None], shape, strict=True):
        if not isinstance(item, slice):
            continue
        backward = item.step is not None and not solver().proves(as_expr(item.step))
        for number, given in enumerate((item.start, item.stop)):
            end = None if given is None else as_expr(given, "a slice's end")
            # `x[1:]` and `x[:-1]` only leave out an element, which an empty axis need not have.
            skips = end is not None and not end.variables and (end.offset < 0) == bool(number)
            if end is not None and not (skips and size.variables):
                why = (
                    f"a slice that is assigned to must fit: {end} is outside an axis of size "
                    f"{size}, in shape {shapes.show(shape)}"
                )
                solver().require(size - end, why)
                solver().require(size + end + int(backward), why)
