"""The steps of `qcc.scaled_matmul`, which the evaluator and the compiler both follow."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")

SCALING_STEPS = {"mul": 1, "add": 1, "add_product": 2}
"""How many operands each step takes."""


def scaled(term: T, steps: str, factors: Iterable[T], apply: Callable[[str, T, T], T]) -> T:
    """Scales a group's product. `apply` computes "mul" or "add"."""
    operands = iter(factors)
    for step in steps.split():
        if step == "add_product":
            term = apply("add", term, apply("mul", next(operands), next(operands)))
        else:
            term = apply(step, term, next(operands))
    return term
