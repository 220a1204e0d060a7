"""`torch.cond` and `torch.while_loop`, as a branch and a loop."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import fx

from qcc.frontend.aten.operation import converted
from qcc.frontend.builders import conform, control, views
from qcc.frontend.builders.arithmetic import cast, strong
from qcc.frontend.builders.control import Loop, Region
from qcc.frontend.builders.sizes import dim
from qcc.frontend.graph import Node
from qcc.symbolic.expr import Expr

Run = Callable[[fx.GraphModule, Sequence[Any]], list[Any]]
"""Lowers a graph on some values: nodes, numbers and sizes."""


def as_node(value: Any) -> Node:
    return dim(value) if isinstance(value, Expr) else strong(value)


def _flag(value: Any) -> Node:
    return cast(views.reshape(as_node(value), ()), np.dtype(bool))


def branch(run: Run, condition: Any, then: Any, otherwise: Any, operands: Any) -> list[Node]:
    predicate = control.as_size(_flag(condition), "a condition") - 1
    regions = Region(predicate), Region(-predicate - 1)
    for region, graph in zip(regions, (then, otherwise), strict=True):
        with region.tracing():
            region.results = list(map(as_node, run(graph, operands)))
    return control.branch(predicate, *regions)


def loop(run: Run, condition: Any, body: Any, state: Any, others: Any) -> list[Node]:
    def goes_on(values: Sequence[Node]) -> Node:
        return _flag(run(condition, [*values, *others])[0])

    initial = list(map(as_node, state))
    first, made = goes_on(initial), Loop(None, has_flag=True)
    _, *carried = map(made.carried, [first, *initial])
    with made.tracing():
        results = zip(map(as_node, run(body, [*carried, *others])), carried, strict=True)
        why = "a loop's body must keep the shapes of what it carries"
        following = [
            conform.to_shape(converted(x, old.dtype), old.shape, why) for x, old in results
        ]
        made.results = [goes_on(following), *following]
    return made.finish()[1:]


LOWERINGS: dict[str, Callable[..., list[Node]]] = {"cond": branch, "while_loop": loop}
