"""Recognizes attention where an exporter has spelled it out.

    softmax((q * a) @ (k.mT * b) / c + mask) @ v   becomes   qcc.attention q, k, v, a b / c, mask

Each step of the scores is optional, and must have no other use. The op applies the masks as the
model does: in order, adding or replacing, and rounding to 16 bits where that makes a large mask
absorb a score. Other roundings of the scores and the weights are dropped.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from qcc.dialects import graph
from qcc.dialects.base import Op
from qcc.dialects.fields import Scalar
from qcc.dialects.pointwise import CastOp
from qcc.dialects.types import dtype_of, memory_of
from qcc.passes.graph.matching import Apply, Matcher
from qcc.passes.graph.rewriter import Rewriter
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import BOOL, F32, DType, cast
from qcc.symbolic.expr import ONE
from qcc.symbolic.shapes import Shape

_SCALES = 2.0**-30, 2.0**30
_STEPS = "qcc.add", "qcc.select", "qcc.mul", "qcc.div", "qcc.cast"
_MOST_STEPS = 24
_ZEROS_FOR_NAN = Apply("select", Apply("ne", "weights", "weights"), 0, "weights")


def _is_narrow(value: SSAValue) -> bool:
    return dtype_of(value) in shapes.ATTENTION_DTYPES


def _cast_from(value: SSAValue) -> SSAValue | None:
    op = value.owner
    return op.inputs[0] if isinstance(op, CastOp) and _is_narrow(op.inputs[0]) else None


def _uncast(value: SSAValue) -> SSAValue:
    while source := _cast_from(value):
        value = source
    return value


def _unwidened(value: SSAValue) -> SSAValue:
    """Looks through the casts that change no value."""
    while dtype_of(value) == F32 and (source := _cast_from(value)):
        value = source
    return value


@dataclass(frozen=True)
class _Addition:
    addend: SSAValue
    dtype: DType
    """What the sum is rounded to."""

    def mask(self, rewriter: Rewriter) -> SSAValue:
        return rewriter.cast(self.addend, self.dtype)


@dataclass(frozen=True)
class _Replacement:
    condition: SSAValue
    keeps: bool
    """Whether the scores stay where the condition holds."""
    fill: Scalar

    def mask(self, rewriter: Rewriter) -> SSAValue:
        if self.keeps:
            return self.condition
        return rewriter.apply("xor", self.condition, rewriter.one(BOOL))


@dataclass
class _Scores:
    """Walks from a softmax's operand up to its matmul."""

    matcher: Matcher
    scale: float = 1.0
    steps: list[_Addition | _Replacement] = field(default_factory=list[_Addition | _Replacement])
    """The masks, from the first that applies to the last."""
    dtype: DType = F32
    """The 16-bit type, if any, that the scores are rounded to on the way to the softmax."""

    def matmul(self, value: SSAValue) -> graph.MatmulOp | None:
        while masked := self._before_mask(value):
            value = masked
        value = self.unscaled(value, _uncast)
        op = value.owner
        if isinstance(op, graph.MatmulOp) and value.has_one_use() and not op.hf32:
            return op
        return None

    def _before_mask(self, value: SSAValue) -> SSAValue | None:
        """Takes one step back, through a cast or a mask, and returns the scores before it."""
        self.dtype = self.dtype if dtype_of(value) == F32 else dtype_of(value)
        op = value.owner
        if not value.has_one_use() or not isinstance(op, Op):
            return None
        if op.name not in ("qcc.add", "qcc.select"):
            return _cast_from(value)
        first, second = op.operands[-2:]
        for scores, other in (first, second), (second, first):
            if memory_of(scores).shape != memory_of(value).shape or not self._has_matmul(scores):
                continue
            if op.name == "qcc.add":
                self.steps.insert(0, _Addition(other, self.dtype))
                return scores
            if (number := self.matcher.number(other)) is not None:
                fill = Scalar.of(cast(cast(np.array(number), self.dtype), F32), F32)
                self.steps.insert(0, _Replacement(op.operands[0], scores is first, fill))
                return scores
        return None

    def _has_matmul(self, value: SSAValue) -> bool:
        """Whether an operand is the scores, and not a mask: a matmul is a few steps back."""
        level = [value]
        for _ in range(_MOST_STEPS):
            ops = [v.owner for v in level if v.has_one_use() and isinstance(v.owner, Op)]
            if any(isinstance(op, graph.MatmulOp) for op in ops):
                return True
            level = [operand for op in ops if op.name in _STEPS for operand in op.operands]
        return False

    def unscaled(self, value: SSAValue, uncast: Callable[[SSAValue], SSAValue]) -> SSAValue:
        value = uncast(value)
        while scaled := self._before_scale(value):
            value = uncast(scaled)
        return value

    def _before_scale(self, value: SSAValue) -> SSAValue | None:
        op = value.owner
        if not value.has_one_use() or not isinstance(op, Op):
            return None
        for side in {"qcc.mul": (0, 1), "qcc.div": (0,)}.get(op.name, ()):
            scaled, number = op.operands[side], self.matcher.number(op.operands[1 - side]) or 0
            is_moderate = _SCALES[0] <= abs(number) <= _SCALES[1]
            if is_moderate and memory_of(scaled).shape == memory_of(value).shape:
                self.scale *= 1 / number if op.name == "qcc.div" else number
                return scaled
        return None

    def masks(self, rewriter: Rewriter, shape: Shape) -> list[SSAValue]:
        masks = (step.mask(rewriter) for step in self.steps)
        return [rewriter.make(graph.BroadcastOp, [mask], dtype_of(mask), shape) for mask in masks]

    @property
    def fills(self) -> tuple[Scalar, ...]:
        return tuple(step.fill for step in self.steps if isinstance(step, _Replacement))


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
    scores, is_alone = _Scores(matcher), len(list(weights.uses)) == (3 if guarded else 1)
    first = scores.matmul(softmax.source) if is_alone and _is_narrow(weights) else None
    if first is None:
        return
    q, keys = (scores.unscaled(side, _unwidened) for side in (first.lhs, first.rhs))
    v = _unwidened(mix.rhs)
    given = [memory_of(value).shape for value in (q, keys, v)]
    fits = all(map(shapes.is_attention_depth, (given[0][-1], given[2][-1])))
    if len(shape) < 3 or not (fits and _is_narrow(q)) or any(s[:-2] != shape[:-2] for s in given):
        return
    rewriter, rank = Rewriter(mix), len(shape)
    k = rewriter.transpose(keys, [*range(rank - 2), rank - 1, rank - 2])
    operands = [q, *_shared_heads(k, v), rewriter.constant(np.array(scores.scale, F32))]
    operands += scores.masks(rewriter, shape)
    fields = {"fills": scores.fills or None, "no_nan" if guarded else "nan": True}
    result = memory_of(mix.result)
    rewriter.replace(rewriter.make(graph.AttentionOp, operands, F32, result.shape, **fields))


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
