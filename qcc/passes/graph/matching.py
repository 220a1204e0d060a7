"""Tree patterns on graph ops, in the manner of LLVM's PatternMatch.

    Apply("mul", "x", Apply("add", 1, "x"))         matches x * (1 + x), and (x + 1) * x

A string binds a value, which must be the same wherever that string appears. A number matches a
constant of one element that equals it, to the precision of the constant's dtype.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import permutations
from typing import cast

import ml_dtypes
import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from qcc.dialects import graph
from qcc.dialects.base import Op
from qcc.dialects.composites import ConvOp
from qcc.dialects.types import TensorType, dtype_of, memory_of
from qcc.passes.analysis.kernels import is_static
from qcc.support.errors import InvalidIndex
from qcc.symbolic import semantics
from qcc.symbolic.dtypes import F64, FLOATS, Array

Bindings = dict[str, SSAValue]
_COMMUTATIVE = ("qcc.add", "qcc.mul")


class Pattern(ABC):
    @abstractmethod
    def match(self, matcher: Matcher, value: SSAValue, bound: Bindings) -> Iterator[Bindings]:
        """Yields `bound`, extended for each way in which the value matches."""


Term = Pattern | str | float


class Apply(Pattern):
    """Matches an op by its name and its leading operands, and by `where` if that is given."""

    def __init__(self, name: str, *operands: Term, where: Callable[[Op], bool] | None = None):
        self.name, self.operands, self.where = f"qcc.{name}", operands, where

    def match(self, matcher: Matcher, value: SSAValue, bound: Bindings) -> Iterator[Bindings]:
        op = value.owner
        if not isinstance(op, Op) or op.name != self.name or (self.where and not self.where(op)):
            return
        for order in permutations(op.operands) if op.name in _COMMUTATIVE else [op.operands]:
            found = [bound]
            for term, operand in zip(self.operands, order, strict=False):
                found = [more for so_far in found for more in matcher.match(term, operand, so_far)]
            yield from found


class AnyOf(Pattern):
    def __init__(self, *choices: Term):
        self.choices = choices

    def match(self, matcher: Matcher, value: SSAValue, bound: Bindings) -> Iterator[Bindings]:
        for choice in self.choices:
            yield from matcher.match(choice, value, bound)


def optional(name: str, operand: Term, where: Callable[[Op], bool] | None = None) -> Pattern:
    """Returns a pattern for the operand, alone or as the first operand of the named op."""
    return AnyOf(operand, Apply(name, operand, where=where))


class Matcher:
    """Matches the values of one block. It computes each constant at most once, and on demand."""

    def __init__(self, block: Block):
        self._arrays: dict[SSAValue, Array] = {}
        self._constants: set[SSAValue] = set()
        for op in block.ops:
            if _is_foldable(op) and all(value in self._constants for value in op.operands):
                self._constants.update(op.results)

    def match(self, term: Term, value: SSAValue, bound: Bindings) -> Iterator[Bindings]:
        if isinstance(term, Pattern):
            yield from term.match(self, value, bound)
        elif isinstance(term, str):
            if bound.get(term, value) is value:
                yield bound | {term: value}
        elif self._equals(value, term):
            yield bound

    def first(self, term: Term, value: SSAValue) -> Bindings | None:
        return next(self.match(term, value, {}), None)

    def number(self, value: SSAValue) -> float | None:
        """Returns the element of a constant that has just one, and None for any other value."""
        if value not in self._constants or memory_of(value).elements != 1:
            return None
        try:
            with np.errstate(all="ignore"):
                return self._fold(value).astype(F64).item()
        except InvalidIndex:  # `decompose` reports it, with its place
            return None

    def _equals(self, value: SSAValue, wanted: float) -> bool:
        """Multiples of 0.5 must be exact. Other numbers may be off by one rounding."""
        if (number := self.number(value)) is None:
            return False
        if dtype_of(value) not in FLOATS or float(2 * wanted).is_integer():
            return number == wanted
        return abs(number - wanted) <= float(ml_dtypes.finfo(dtype_of(value)).eps) * abs(wanted)

    def _fold(self, value: SSAValue) -> Array:
        pending = [value]
        while pending:
            if (current := pending.pop()) in self._arrays:
                continue
            op, memory = cast(Op, current.owner), memory_of(current)
            if missing := [operand for operand in op.operands if operand not in self._arrays]:
                pending += [current, *missing]
            elif isinstance(op, graph.ConstantOp):
                self._arrays[current] = op.array
            else:
                arrays = [self._arrays[operand] for operand in op.operands]
                instance = semantics.Instance(arrays, op.fields(), memory.dtype, memory.shape)
                self._arrays[current] = semantics.compute(op.name.removeprefix("qcc."), instance)
        return self._arrays[value]


def _is_foldable(op: Operation) -> bool:
    """A window is not, since only `decompose` checks that it is in bounds. Nor is an op that reads
    run-time sizes."""
    if len(op.results) != 1 or isinstance(
        op,
        graph.WindowOp
        | graph.SlidingOp
        | ConvOp
        | graph.Update
        | graph.AttentionOp
        | graph.PagedAttentionOp
        | graph.DimOp
        | graph.IotaOp,
    ):
        return False
    if isinstance(op, graph.ConstantOp) and op.elements.data.is_variable:
        return op.elements.data.size > 1  # a scale is never part of a pattern
    return isinstance(op.results[0].type, TensorType) and is_static(memory_of(op.results[0]).shape)
