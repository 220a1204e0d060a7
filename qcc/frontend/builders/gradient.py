"""Builds `gradient`, by NumPy's finite differences."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qcc.frontend import eager
from qcc.frontend.builders import arranging, conform, layers, reductions, slicing, views
from qcc.frontend.builders.arithmetic import Operand, cast
from qcc.frontend.builders.functions.formula import Term
from qcc.frontend.graph import Node, constant, solver
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import F64, FLOATS
from qcc.symbolic.expr import ONE, Expr

Step = Term | float
"""A distance between samples. A Python number does not widen what it meets."""


def gradient(
    f: Node, *spacings: Operand, axis: Any = None, edge_order: Any = 1
) -> Node | tuple[Node, ...]:
    reductions.sorted_axes(f, axis)  # it refuses repeats
    given = range(len(f.shape)) if axis is None else views.as_list(axis)
    axes = [views.axis_number(number, len(f.shape)) for number in given]
    if edge_order not in (1, 2):
        raise InvalidValue(f"gradient: edge_order must be 1 or 2, got {edge_order!r}")
    if len(spacings) <= 1 and not any(isinstance(s, Node) and s.shape for s in spacings):
        spacings = (spacings or (1.0,)) * len(axes)
    if len(spacings) != len(axes):
        raise InvalidType(f"gradient takes one number, or a spacing for each of {len(axes)} axes")
    f, pairs = _floating(f), zip(axes, spacings, strict=True)
    results = tuple(_derivative(f, number, spacing, edge_order) for number, spacing in pairs)
    return results[0] if len(results) == 1 else results


def _floating(x: Node) -> Node:
    return x if x.dtype in FLOATS else cast(x, F64)


def _derivative(f: Node, axis: int, spacing: Operand, order: int) -> Node:
    length = f.shape[axis]
    why = f"gradient with edge_order={order} needs {order + 1} elements along axis {axis}"
    solver().require(length - order - 1, why)
    step = _steps(spacing, f, axis)

    def samples(start: Expr, count: Expr, points: int) -> tuple[list[Term], list[Step]]:
        """Returns each point of a stencil, at `count` positions, and the steps between those."""
        values = [Term(slicing.window(f, axis, start + n, count)) for n in range(points)]
        if not isinstance(step, Term) or not step.node.shape:
            return values, [step] * (points - 1)
        steps = (slicing.window(step.node, 0, start + n, count) for n in range(points - 1))
        return values, list(map(Term, steps))

    first = _one_sided(*samples(Expr.of(0), ONE, order + 1))
    inner = _central(*samples(Expr.of(0), length - 2, 3))
    values, steps = samples(length - order - 1, ONE, order + 1)
    last = -_one_sided(values[::-1], steps[::-1])
    parts = [cast(part.node, f.dtype) for part in (first, inner, last)]
    return conform.respelled(layers.concat(parts, axis), f.shape)


def _steps(spacing: Operand, f: Node, axis: int) -> Step:
    """Returns one step, or the differences of coordinates in a shape that broadcasts."""
    if isinstance(spacing, int | float):
        return spacing
    assert isinstance(spacing, Node)
    if not spacing.shape:
        return Term(spacing)
    length = f.shape[axis]
    why = f"gradient: axis {axis} takes {length} coordinates, got {shapes.show(spacing.shape)}"
    if len(spacing.shape) != 1:
        raise InvalidValue(why)
    spacing = conform.ending_in(spacing, [length], why)
    known = eager.value_of(spacing := _floating(spacing))
    if known is not None and len(distinct := np.unique(np.diff(known))) == 1:
        return Term(constant(distinct[0]))
    steps = arranging.diff(spacing)
    return Term(views.reshaped(steps, [*steps.shape, *[ONE] * len(f.shape[axis + 1 :])]))


def _central(f: Sequence[Term], steps: Sequence[Any]) -> Term:
    before, after = steps
    if before is after:
        return (f[2] - f[0]) / (2.0 * before)
    span = before + after
    weights = -after / (before * span), (after - before) / (before * after), before / (after * span)
    return weights[0] * f[0] + weights[1] * f[1] + weights[2] * f[2]


def _one_sided(f: Sequence[Term], steps: Sequence[Any]) -> Term:
    """Returns the derivative at the first of two or three points."""
    if len(f) == 2:
        return (f[1] - f[0]) / steps[0]
    near, far = steps
    span = near + far
    weights = -(near + span) / (near * span), span / (near * far), -near / (far * span)
    return weights[0] * f[0] + weights[1] * f[1] + weights[2] * f[2]
