"""Recurrent blocks: a short convolution, the gated delta rule, and Mamba-2."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import qcc
from qcc.library import recurrences
from qcc.library.recurrences import Chunks, Rows
from qcc.llm.layers.basic import Linear, Residual, RmsNorm
from qcc.llm.layers.step import State, Step

Heads = tuple[int, ...]
"""Heads lie along two axes. Keys have 1 along the axis whose heads share them."""

_linear_attention = qcc.layer(recurrences.linear_attention)


class Convolution(NamedTuple):
    """A causal convolution of each channel by itself."""

    filters: Any
    """Indexed [tap, channel]."""
    bias: Any = None

    @property
    def ring_shape(self) -> tuple[int, int]:
        taps, channels = self.filters.shape
        return recurrences.convolution_rows(taps), channels

    def __call__(self, x: Any, ring: Any, rows: Rows) -> Any:
        y = recurrences.causal_convolution(x, self.filters, ring, rows)
        return y if self.bias is None else y + self.bias


class ShortConvolution(NamedTuple):
    """LFM2's: a convolution between two gates."""

    norm: RmsNorm
    in_gate: Linear
    out_gate: Linear
    value: Linear
    convolution: Convolution
    out: Linear
    state: State | None

    def __call__(self, x: Any, step: Step) -> Any:
        assert self.state
        return _convolve(self._replace(state=None), x, step.caches[self.state][0], step.rows)


@qcc.layer
def _convolve(block: ShortConvolution, x: Any, ring: Any, rows: Rows) -> Any:
    y = block.norm(x)
    mixed = block.convolution(block.in_gate(y) * block.value(y), ring, rows)
    return x + block.out(block.out_gate(y) * mixed)


class Mixing(NamedTuple):
    """What the delta rule and Mamba-2 do alike, before their recurrence."""

    norm: RmsNorm
    qkv: Linear
    """Its outputs are convolved, and then cut into three."""
    convolution: Convolution
    gate: Linear
    time_step: Linear
    rate: Any
    """The logarithm of each head's decay, for a unit of time."""
    key_heads: Heads
    heads: Heads
    key_dim: int
    value_dim: int

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Those of its `State`."""
        sizes = self.key_heads, self.heads, self.key_dim, self.value_dim
        return self.convolution.ring_shape, *recurrences.chunk_shapes(*sizes)

    @property
    def widths(self) -> tuple[int, int]:
        return math.prod(self.key_heads) * self.key_dim, math.prod(self.heads) * self.value_dim

    def convolved(self, x: Any, ring: Any, rows: Rows, widths: Sequence[int]) -> list[Any]:
        y = qcc.silu(self.convolution(self.qkv(x), ring, rows))
        return [y[:, sum(widths[:n]) : sum(widths[: n + 1])] for n in range(len(widths))]

    def time_steps(self, x: Any) -> Any:
        """Returns the softplus of the projection."""
        y = self.time_step(x)
        return qcc.maximum(y, 0) + qcc.log1p(qcc.exp(-abs(y)))


def _by_head(x: Any, heads: Heads) -> Any:
    """Takes (tokens, heads and channels) to (*heads, tokens, channels)."""
    return x.reshape(x.shape[0], *heads, x.shape[1] // math.prod(heads)).transpose(1, 2, 0, 3)


def _by_token(x: Any) -> Any:
    return x.transpose(2, 0, 1, 3)


class GatedDeltaNet(NamedTuple):
    mixing: Mixing
    beta: Linear
    out_norm: RmsNorm
    out: Linear
    state: State

    def __call__(self, x: Any, step: Step) -> Any:
        ring, *chunks = step.caches[self.state]
        gate, q, k, v, log_decay, beta = _delta_inputs(self.mixing, self.beta, x, ring, step.rows)
        mixed = _linear_attention(q, k, v, log_decay, beta, Chunks(*chunks), step.sequences)
        return _delta_output(self.out_norm, self.out, x, mixed, gate)


@qcc.layer
def _delta_inputs(mixing: Mixing, beta: Linear, x: Any, ring: Any, rows: Rows) -> tuple[Any, ...]:
    x, (keys, values), size = mixing.norm(x), mixing.widths, mixing.key_dim
    q, k, v = mixing.convolved(x, ring, rows, (keys, keys, values))
    # A vector of unit length is one of unit RMS, over the root of its size.
    q, k = (qcc.rms_norm(_by_head(y, mixing.key_heads), eps=1e-6 / size) for y in (q, k))
    scalars = mixing.time_steps(x) * mixing.rate, qcc.sigmoid(beta(x))
    vectors = q * (1 / size), k * size**-0.5, _by_head(v, mixing.heads).copy()
    return mixing.gate(x), *vectors, *(_by_head(y, mixing.heads)[..., 0] for y in scalars)


@qcc.layer
def _delta_output(norm: RmsNorm, out: Linear, x: Any, mixed: Any, gate: Any) -> Any:
    return x + out(norm(_by_token(mixed)).reshape(gate.shape) * qcc.silu(gate))


class Mamba2(NamedTuple):
    """Its x, B and C are linear attention's values, keys and queries."""

    mixing: Mixing
    time_limits: tuple[float, float]
    skip: Any
    out_norm: RmsNorm
    """It spans one group of heads, and its weight all of them."""
    out: Linear
    residual: Residual
    state: State

    def __call__(self, x: Any, step: Step) -> Any:
        ring, *chunks = step.caches[self.state]
        given = self.mixing, self.time_limits, self.skip, x, ring, step.rows
        gate, skipped, q, k, v, log_decay = _mamba_inputs(*given)
        mixed = _linear_attention(q, k, v, log_decay, None, Chunks(*chunks), step.sequences)
        return _mamba_output(self.out_norm, self.out, self.residual, x, mixed, skipped, gate)


@qcc.layer
def _mamba_inputs(
    mixing: Mixing, limits: tuple[float, float], skip: Any, x: Any, ring: Any, rows: Rows
) -> tuple[Any, ...]:
    x, (keys, values), heads = mixing.norm(x), mixing.widths, mixing.heads
    v, k, q = mixing.convolved(x, ring, rows, (values, keys, keys))
    v, steps = _by_head(v, heads), qcc.clip(mixing.time_steps(x), *limits)
    q, k = (_by_head(y, mixing.key_heads).copy() for y in (q, k))
    log_decay = _by_head(steps * mixing.rate, heads)[..., 0]
    skipped = v * skip.reshape(*heads, 1, 1)
    return mixing.gate(x), skipped, q, k, v * _by_head(steps, heads), log_decay


@qcc.layer
def _mamba_output(
    norm: RmsNorm, out: Linear, residual: Residual, x: Any, mixed: Any, skipped: Any, gate: Any
) -> Any:
    groups, (count, width) = mixed.shape[0], gate.shape
    y = _by_token(mixed + skipped).reshape(count, width) * qcc.silu(gate)
    y = qcc.rms_norm(y.reshape(count, groups, width // groups), eps=norm.eps)
    return residual(x, out(y.reshape(count, width) * norm.weight))
