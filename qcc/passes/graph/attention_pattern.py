"""Recognizes attention where an exporter has spelled it out.

    softmax((q * a) @ (k.mT * b) / c + mask) @ v   becomes   qcc.attention q, k, v, a b / c, mask

Each step of the scores is optional, and must have no other use. Casts between floats are dropped.
"""

from dataclasses import dataclass, field
from functools import partial, reduce
from typing import cast

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from qcc.dialects import graph
from qcc.dialects.base import Op
from qcc.dialects.types import dtype_of, memory_of
from qcc.passes.graph.matching import Apply, Matcher
from qcc.passes.graph.rewriter import Rewriter
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import F32
from qcc.symbolic.expr import ONE

_VANISHING = -1e30
"""Adding a number below this to a score is as good as replacing the score by it."""
_SCALES = 2.0**-30, 2.0**30
_ZEROS_FOR_NAN = Apply("select", Apply("ne", "weights", "weights"), 0, "weights")


def _is_narrow(value: SSAValue) -> bool:
    return dtype_of(value) in shapes.ATTENTION_DTYPES


def _uncast(value: SSAValue) -> SSAValue:
    while (
        isinstance(op := value.owner, Op) and op.name == "qcc.cast" and _is_narrow(op.operands[0])
    ):
        value = op.operands[0]
    return value


@dataclass
class _Scores:
    """Walks from a softmax's operand up to its matmul."""

    matcher: Matcher
    scale: float = 1.0
    added: list[SSAValue] = field(default_factory=list[SSAValue])
    choices: list[tuple[SSAValue, bool, float]] = field(
        default_factory=list[tuple[SSAValue, bool, float]]
    )
    """Each has a condition, whether the scores are kept where it holds, and what replaces them."""

    def matmul(self, value: SSAValue) -> graph.MatmulOp | None:
        value = self.unscaled(self._unmasked(value))
        op = value.owner
        return (
            op if isinstance(op, graph.MatmulOp) and value.has_one_use() and not op.hf32 else None
        )

    def _leads_to_matmul(self, value: SSAValue) -> bool:
        return _Scores(self.matcher).matmul(value) is not None

    def _unmasked(self, value: SSAValue) -> SSAValue:
        while (value := _uncast(value)).has_one_use() and isinstance(op := value.owner, Op):
            if op.name not in ("qcc.add", "qcc.select"):
                break
            shape, pair = memory_of(value).shape, op.operands[-2:]
            kept = (n for n in (0, 1) if memory_of(pair[n]).shape == shape)
            if (side := next((n for n in kept if self._leads_to_matmul(pair[n])), None)) is None:
                break
            if op.name == "qcc.add":
                self.added.append(pair[1 - side])
            elif (fill := self.matcher.number(pair[1 - side]) or 0) <= _VANISHING:
                self.choices.append((op.operands[0], side == 0, fill))
            else:
                break
            value = pair[side]
        return value

    def unscaled(self, value: SSAValue) -> SSAValue:
        while (value := _uncast(value)).has_one_use() and isinstance(op := value.owner, Op):
            sides = {"qcc.mul": (0, 1), "qcc.div": (0,)}.get(op.name, ())
            numbers = {n: self.matcher.number(op.operands[1 - n]) for n in sides}
            side = next(
                (n for n, x in numbers.items() if _SCALES[0] <= abs(x or 0) <= _SCALES[1]), None
            )
            if side is None or memory_of(op.operands[side]).shape != memory_of(value).shape:
                break
            self.scale *= cast(float, numbers[side]) ** (-1 if op.name == "qcc.div" else 1)
            value = op.operands[side]
        return value

    def mask(self, rewriter: Rewriter) -> SSAValue | None:
        terms = [rewriter.cast(value, F32) for value in self.added]
        for condition, is_kept, fill in self.choices:
            pair = [
                rewriter.constant(np.array(x, F32)) for x in ((0, fill) if is_kept else (fill, 0))
            ]
            terms.append(rewriter.apply("select", condition, *pair))
        return reduce(partial(rewriter.apply, "add"), terms) if terms else None


def recognize_attention(function: FuncOp, matcher: Matcher) -> None:
    for op in [op for op in function.body.ops if isinstance(op, graph.MatmulOp)]:
        if _is_narrow(op.lhs) and not op.hf32 and op.lhs.has_one_use():
            _rewrite(op, matcher)


def _rewrite(mix: graph.MatmulOp, matcher: Matcher) -> None:
    weights = _uncast(mix.lhs)
    if guarded := matcher.first(_ZEROS_FOR_NAN, weights):
        weights = guarded["weights"]
    softmax, shape = _uncast(weights).owner, memory_of(mix.lhs).shape
    if not isinstance(softmax, graph.SoftmaxOp) or softmax.axes.data != (len(shape) - 1,):
        return
    alone = len(list(weights.uses)) == (3 if guarded else 1)
    if not (
        alone
        and _is_narrow(weights)
        and (first := (scores := _Scores(matcher)).matmul(softmax.source))
    ):
        return
    q, keys, v = scores.unscaled(first.lhs), scores.unscaled(first.rhs), _uncast(mix.rhs)
    given = [memory_of(value).shape for value in (q, keys, v)]
    fits = all(map(shapes.is_attention_depth, (given[0][-1], given[2][-1])))
    if len(shape) < 3 or not (fits and _is_narrow(q)) or any(s[:-2] != shape[:-2] for s in given):
        return
    rewriter, rank = Rewriter(mix), len(shape)
    k = rewriter.transpose(keys, [*range(rank - 2), rank - 1, rank - 2])
    operands = [q, *_shared_heads(k, v), rewriter.constant(np.array(scores.scale, F32))]
    if mask := scores.mask(rewriter):
        operands.append(rewriter.make(graph.BroadcastOp, [mask], F32, shape))
    result = memory_of(mix.result)
    rewriter.replace(
        rewriter.make(graph.AttentionOp, operands, F32, result.shape, nan=not guarded or None)
    )


def _shared_heads(k: SSAValue, v: SSAValue) -> tuple[SSAValue, SSAValue]:
    """Undoes a repetition of each key head for the query heads that share it."""
    own = _repeated(k), _repeated(v)
    if own[0] and own[1] and memory_of(own[0]).shape[:-1] == memory_of(own[1]).shape[:-1]:
        return own[0], own[1]
    return k, v


def _repeated(value: SSAValue) -> SSAValue | None:
    """Returns a tensor of fewer heads that this one repeats. Views between the two must cancel."""
    shape, view, order = memory_of(value).shape, value, list(range(len(memory_of(value).shape)))
    while isinstance(op := view.owner, graph.TransposeOp):
        view, order = op.source, [op.order.data[axis] for axis in order]
    if order != sorted(order) or not isinstance(op := view.owner, graph.ReshapeOp):
        return None
    if not isinstance(spread := op.source.owner, graph.BroadcastOp):
        return None
    single, whole = memory_of(spread.source).shape, memory_of(spread.result).shape
    if len(whole) != len(shape) + 1 or (*whole[:-4], *whole[-2:]) != (*shape[:-3], *shape[-2:]):
        return None
    if single != (*whole[:-3], ONE, *whole[-2:]) or not whole[-3].constant:
        return None
    return Rewriter(spread).reshape(spread.source, (*whole[:-3], *whole[-2:]))
