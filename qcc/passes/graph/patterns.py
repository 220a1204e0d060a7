"""Recognizes the operators that exporters spell out, which have cheaper forms when they are whole.

    0.5 * x * (1 + erf(x / sqrt(2)))    becomes   gelu(x), and likewise for the tanh approximation
    x / sqrt(mean(x * x) + eps)         becomes   x * (1 / sqrt(mean(x * x) + eps))
    softmax((q @ k) / c + mask)         becomes   softmax((q @ k) * (1 / c) + mask)

Each stays within its operator's error bound. A near miss is computed as it is written.
"""

import math
from collections.abc import Iterator
from typing import cast

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from qcc.dialects import graph
from qcc.dialects.base import Op
from qcc.dialects.types import dtype_of, memory_of
from qcc.passes.graph.matching import AnyOf, Apply, Bindings, Matcher, Pattern, Term, optional
from qcc.passes.graph.rewriter import Rewriter
from qcc.symbolic.dtypes import F32, F64, FLOATS
from qcc.symbolic.expr import ONE, Expr

_LARGEST_SCORE_DIVISOR = 2**20


def recognize_operators(function: FuncOp) -> None:
    matcher = Matcher(function.body.block)
    for op in [op for op in function.body.ops if isinstance(op, Op)]:
        if op.name == "qcc.mul":
            _rewrite_gelu(matcher, op)
        elif op.name == "qcc.div" and dtype_of(op.results[0]) in (F32, F64):
            if _scales_scores(matcher, op) or matcher.first(_NORM, op.results[0]) is not None:
                _multiply_by_reciprocal(matcher, op)


def _rewrite_gelu(matcher: Matcher, op: Op) -> None:
    for name, pattern in _GELUS.items():
        if bound := matcher.first(pattern, op.results[0]):
            rewriter = Rewriter(op)
            # A constant of one element may still have added leading axes.
            shape = memory_of(op.results[0]).shape
            rewriter.replace(rewriter.reshape(rewriter.apply(name, bound["x"]), shape))
            return


def _multiply_by_reciprocal(matcher: Matcher, op: Op) -> None:
    rewriter, (dividend, divisor) = Rewriter(op), op.operands
    if number := matcher.number(divisor):
        array = np.full([1] * len(memory_of(divisor).shape), number, dtype_of(divisor))
        reciprocal = rewriter.constant(np.asarray(1 / array))
    else:
        reciprocal = rewriter.reciprocal(divisor)
    rewriter.replace(rewriter.apply("mul", dividend, reciprocal))


def _scales_scores(matcher: Matcher, op: Op) -> bool:
    """Returns whether this division is attention's, by the root of the head size. That one reads a
    matmul and feeds only a softmax, perhaps through the addition of a mask."""
    scores, divisor = op.operands
    user = op.results[0].get_user_of_unique_use()
    if user is not None and user.name == "qcc.add":
        user = user.results[0].get_user_of_unique_use()
    return (
        isinstance(user, graph.SoftmaxOp)
        and matcher.first(_SCORES, scores) is not None
        and 1 <= abs(matcher.number(divisor) or 0) <= _LARGEST_SCORE_DIVISOR
    )


def _widens(op: Op) -> bool:
    old, new = dtype_of(op.operands[0]), dtype_of(op.results[0])
    return old in FLOATS and new in FLOATS and old.itemsize < new.itemsize


def _adds_leading_axes(op: Op) -> bool:
    old, new = memory_of(op.operands[0]).shape, memory_of(op.results[0]).shape
    return new == (ONE,) * (len(new) - len(old)) + old


def _is_sum(op: Op) -> bool:
    return op.fields()["kind"] == "sum"


def _power(base: Term, exponent: int) -> Pattern:
    """Returns a pattern for repeated multiplication, in the base's dtype or in a wider one."""

    def product(operand: Term) -> Term:
        result = operand
        for _ in range(exponent - 1):
            result = Apply("mul", operand, result)
        return result

    widened = Apply("cast", product(Apply("cast", base, where=_widens)))
    return optional("reshape", AnyOf(product(base), widened), where=_adds_leading_axes)


def _gelu(gate: Pattern) -> Pattern:
    """Returns a pattern for 0.5 * x * (1 + gate), in each grouping."""
    shifted = Apply("add", 1, gate)
    groupings = (0.5, "x", shifted), ("x", 0.5, shifted), (shifted, 0.5, "x")
    return AnyOf(*(Apply("mul", a, Apply("mul", b, c)) for a, b, c in groupings))


class _Mean(Pattern):
    """Matches a sum divided by its number of terms. The operand may have been widened and had its
    axes merged, and the sum may have had them restored."""

    QUOTIENT = optional(
        "cast",
        Apply("div", optional("reshape", Apply("reduce_axis", "terms", where=_is_sum)), "count"),
    )
    RUN_TIME_COUNT = Apply("cast", Apply("dim"))

    def __init__(self, operand: Term):
        widened = optional("cast", operand, where=_widens)
        self.terms = optional("reshape", optional("transpose", widened))

    def match(self, matcher: Matcher, value: SSAValue, bound: Bindings) -> Iterator[Bindings]:
        if (parts := matcher.first(self.QUOTIENT, value)) is None:
            return
        count, size = parts["count"], _reduced_size(value)
        if size.constant is not None:
            is_mean = matcher.number(count) == size.constant
        else:
            is_size = matcher.first(self.RUN_TIME_COUNT, count) is not None
            is_mean = is_size and cast(Op, cast(Op, count.owner).operands[0].owner).exprs("at") == (
                size,
            )
        if is_mean:
            yield from matcher.match(self.terms, parts["terms"], bound)


def _reduced_size(value: SSAValue) -> Expr:
    """Returns the number of terms of the nearest reduction along the chain of first operands."""
    while not isinstance(op := value.owner, graph.ReduceAxisOp):
        value = cast(Op, op).operands[0]
    return memory_of(op.source).shape[op.axis.data]


def _norm(x: Term) -> Pattern:
    return Apply("div", x, Apply("sqrt", Apply("add", _Mean(_power(x, 2)), "eps")))


_ERF_ARGUMENT = AnyOf(Apply("div", "x", math.sqrt(2)), Apply("mul", "x", math.sqrt(0.5)))
_CUBIC = Apply("add", "x", Apply("mul", 0.044715, _power("x", 3)))
_GELUS = {
    "gelu": _gelu(Apply("erf", _ERF_ARGUMENT)),
    "gelu_tanh": _gelu(Apply("tanh", Apply("mul", math.sqrt(2 / math.pi), _CUBIC))),
}

# Some exporters subtract a layer norm's mean twice, so the two differences may be distinct values.
_NORM = AnyOf(_norm("x"), _norm(Apply("sub", "x", _Mean("x"))))

# A matmul with a vector is reshaped. A quantized one first subtracts a term for each operand's zero
# point, and is then converted and scaled.
_ACCUMULATOR = optional("reshape", optional("sub", optional("sub", Apply("matmul"))))
_SCORES = AnyOf(optional("reshape", Apply("matmul")), Apply("mul", Apply("cast", _ACCUMULATOR)))
