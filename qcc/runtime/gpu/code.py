"""A compiled GPU program, and what follows from the shapes of a call's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from qcc.core.dtypes import Array
from qcc.core.expr import Expr
from qcc.core.launches import Launch, Step, steps
from qcc.core.signature import Signature

Shapes = tuple[tuple[int, ...], ...]
_MAX_PLANS = 1024


@dataclass(frozen=True)
class Plan:
    shapes: Shapes
    arena: int
    steps: Sequence[Step]


@dataclass(frozen=True)
class Code:
    ptx: str
    target: str
    launches: Sequence[Launch]
    constants: Sequence[Array]
    signature: Signature
    arena: Expr
    _plans: dict[Shapes, Plan] = field(default_factory=dict[Shapes, Plan])

    def plan(self, given: Shapes) -> Plan:
        if (plan := self._plans.get(given)) is None:
            sizes = self.signature.bind(given)
            shapes = tuple(result.shape_at(sizes) for result in self.signature.results)
            plan = Plan(
                shapes, self.arena.at(sizes), steps(self.launches, self.signature.sizes, sizes)
            )
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            self._plans[given] = plan
        return plan
