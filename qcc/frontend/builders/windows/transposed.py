"""Builds a transposed convolution from ordinary ones, with no zeros between its inputs.

Input i meets tap k at place `i * stride + k * dilation`. So the places of one phase, which is their
remainder by the stride, are a convolution by only some of the taps. Phases that read the same
inputs are one convolution with more channels, and a reshape interleaves the results.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from qcc.frontend.builders import arranging, layers, slicing, views
from qcc.frontend.builders.arithmetic import Operand, cast
from qcc.frontend.builders.windows import convolution, geometry
from qcc.frontend.builders.windows.convolution import Operands
from qcc.frontend.builders.windows.geometry import FIRST_SPATIAL, Axis
from qcc.frontend.graph import Node, constant, solver
from qcc.symbolic.expr import ZERO, Expr, product


class _Phases(NamedTuple):
    """Adjacent phases that read the same inputs."""

    lags: tuple[int, ...]
    """For place `q * stride + phase`, those are q less each of these."""
    taps: list[list[int]]
    """For each phase, the tap that meets each of them."""


class _Line(NamedTuple):
    """One spatial axis. It is computed in whole strides, and then cut."""

    length: Expr
    taps: int
    stride: int
    dilation: int
    before: int
    added: int
    """The result has `length * stride` places, and so many more."""

    @property
    def strides(self) -> tuple[int, Expr]:
        """The first that the result reaches into, and their count."""
        first = self.before // self.stride
        beyond = math.ceil((self.before + self.added) / self.stride)
        return first, self.length + beyond - first

    def phases(self) -> list[_Phases]:
        def taps_of(phase: int) -> list[int]:
            taps = reversed(range(self.taps))
            return [k for k in taps if k * self.dilation % self.stride == phase]

        def lags_of(taps: list[int]) -> tuple[int, ...]:
            return tuple(k * self.dilation // self.stride for k in taps)

        runs = groupby(map(taps_of, range(self.stride)), lags_of)
        return [_Phases(lags, list(taps)) for lags, taps in runs]

    def axis(self, phases: _Phases) -> tuple[Axis, Expr]:
        """Returns the phases' convolution, and how many of its first results are not needed."""
        (first, count), lags = self.strides, phases.lags
        before, after = lags[0] - first, (count - self.length).at({}) + first - lags[-1]
        gap = self.dilation // math.gcd(self.dilation, self.stride)
        ends = Expr.of(max(before, 0)), Expr.of(max(after, 0))
        return Axis(self.length, len(lags), 1, gap, *ends), Expr.of(max(-before, 0))


def conv_transpose(
    given: Operands, stride: Any, padding: Any, output_padding: Any, dilation: Any, groups: Any
) -> Node:
    taps = convolution.taps_of(given, "conv_transpose")
    groups, rank, lines = convolution.checked_groups(groups, given.w), len(taps), list[_Line]()
    options = zip(
        given.x.shape[FIRST_SPATIAL:],
        taps,
        geometry.each(stride, rank, "stride"),
        geometry.each(dilation, rank, "dilation"),
        geometry.pairs(padding, rank),
        geometry.each(output_padding, rank, "output_padding", least=0),
        strict=True,
    )
    for length, count, step, gap, (before, after), extra in options:
        added = (count - 1) * gap + 1 + extra - step - before - after
        solver().require(length - 1, "conv_transpose of an empty axis")
        why = f"conv_transpose: the padding {padding} leaves no result"
        solver().require(length * step + added - 1, why)
        lines.append(_Line(length, count, step, gap, before, added))
    return _interleaved(_Convolutions(given, lines, groups).joined(()), lines)


class _Convolutions:
    """Each result is indexed [batch, *stride, *phase, channel]."""

    def __init__(self, given: Operands, lines: Sequence[_Line], groups: int):
        self._given, self._lines, self._groups = given, lines, groups
        self._first: Node | None = None

    def joined(self, chosen: tuple[_Phases, ...]) -> Node:
        rank = len(self._lines)
        if len(chosen) == rank:
            has_taps = all(own.lags for own in chosen)
            return self._convolved(chosen) if has_taps else self._biases(chosen)
        parts = [self.joined((*chosen, own)) for own in self._lines[len(chosen)].phases()]
        return layers.concat(parts, 1 + rank + len(chosen)) if parts[1:] else parts[0]

    def _biases(self, chosen: Sequence[_Phases]) -> Node:
        """No tap reaches these phases. Phase 0 has one, and has given the dtype."""
        assert self._first is not None
        *outer, channels = self._first.shape
        shape = [*outer[: 1 + len(chosen)], *(len(own.taps) for own in chosen), channels]
        return views.broadcast_to(cast(self._given.bias or 0, self._first.dtype), shape)

    def _convolved(self, chosen: Sequence[_Phases]) -> Node:
        given, groups, counts = self._given, self._groups, [len(own.taps) for own in chosen]
        axes, skipped = zip(*map(_Line.axis, self._lines, chosen), strict=True)
        by_channel = given.w_zero_point, given.bias
        zero, bias = (self._repeated(own, math.prod(counts)) for own in by_channel)
        operands = Operands(given.x, self._weights(chosen), given.x_zero_point, zero, bias)
        result = views.move_axis(convolution.along(operands, axes, groups), 1, -1)
        for number, (line, start) in enumerate(zip(self._lines, skipped, strict=True), 1):
            result = slicing.window(result, number, start, line.strides[1])
        outer, width = result.shape[:-1], given.w.shape[1]
        result = views.reshape(result, [*outer, *[groups] * (groups > 1), *counts, width])
        if groups > 1:
            result = views.move_axis(result, len(outer), -2)
            result = views.reshape(result, [*outer, *counts, groups * width])
        self._first = self._first or result
        return result

    def _weights(self, chosen: Sequence[_Phases]) -> Node:
        """Returns them as a convolution's, with outputs in the order [group, *phase, channel]."""
        w, rank = self._given.w, len(chosen)
        for number, own in reversed(list(enumerate(chosen, FIRST_SPATIAL))):
            w = layers.take(w, constant(np.array(own.taps)), number, clamped=True)
        w = views.reshape(w, [self._groups, w.shape[0] // self._groups, *w.shape[1:]])
        phases, taps = range(3, 3 + 2 * rank, 2), range(4, 4 + 2 * rank, 2)
        w = views.transpose(w, [0, *phases, 2, 1, *taps])
        return views.reshaped(w, [product(w.shape[: rank + 2]), *w.shape[rank + 2 :]])

    def _repeated(self, values: Operand | None, count: int) -> Any:
        """Repeats a number for each output channel, for each phase."""
        width = self._given.w.shape[1]
        if not isinstance(values, Node) or product(values.shape) != self._groups * width:
            return values  # one number, or a mistake that the convolution will name
        return views.reshape(arranging.tile(views.reshape(values, [-1, width]), [1, count]), -1)


def _interleaved(x: Node, lines: Sequence[_Line]) -> Node:
    rank = len(lines)
    pairs = (axis for number in range(1, rank + 1) for axis in (number, number + rank))
    sizes = (line.strides[1] * line.stride for line in lines)
    x = views.reshaped(views.transpose(x, [0, *pairs, -1]), [x.shape[0], *sizes, x.shape[-1]])
    for number, line in enumerate(lines, 1):
        start = ZERO + line.before % line.stride
        x = slicing.window(x, number, start, line.length * line.stride + line.added)
    return convolution.channels_first(x)
