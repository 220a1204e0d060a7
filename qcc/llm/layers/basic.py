"""Linear layers, norms, the embedding and the head."""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

import qcc
from qcc.llm.stored import Stored
from qcc.symbolic.precision import EXACT


class Lora(NamedTuple):
    """An adapter's update of a matrix. `up` includes its scaling, and `row_scale` is DoRA's."""

    down: Any
    up: Any
    bias: Any = None
    row_scale: Any = None


class Linear(NamedTuple):
    weight: Any
    """A matrix with a row for each output, or a stack of them."""
    bias: Any = None
    lora: Lora | None = None
    precision: str = EXACT

    def __call__(self, x: Any, experts: Any = None) -> Any:
        if (lora := self.lora) is None:
            return qcc.linear(x, self.weight, self.bias, experts=experts, precision=self.precision)
        update = qcc.linear(qcc.linear(x, lora.down), lora.up, lora.bias)
        y = qcc.linear(x, self.weight, precision=self.precision) + update
        y = y if lora.row_scale is None else y * lora.row_scale[:, 0]
        return y if self.bias is None else y + self.bias

    def rows(self, index: Any) -> "Linear":
        """Picks some outputs of a layer that is not yet read, by a slice or an array."""

        def picked(vector: Any) -> Any:
            return None if vector is None else np.ascontiguousarray(vector[..., index])

        lora = self.lora
        if lora:
            row_scale = lora.row_scale and lora.row_scale.rows(index)
            lora = Lora(lora.down, lora.up[index], picked(lora.bias), row_scale)
        weight: Stored = self.weight.rows(index)
        return self._replace(weight=weight, bias=picked(self.bias), lora=lora)

    def split(self, *sizes: int) -> list["Linear"]:
        return [self.rows(slice(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]


class RmsNorm(NamedTuple):
    weight: Any
    eps: float

    def __call__(self, x: Any) -> Any:
        return qcc.rms_norm(x, self.weight, eps=self.eps)


class LayerNorm(NamedTuple):
    weight: Any
    bias: Any
    eps: float

    def __call__(self, x: Any) -> Any:
        return qcc.layer_norm(x, self.weight, self.bias, eps=self.eps)


def optional(layer: Any, x: Any) -> Any:
    return x if layer is None else layer(x)


def scaled(x: Any, scale: Any) -> Any:
    return x if scale is None else x * scale


class Chain(NamedTuple):
    """One layer or function after another."""

    first: Any
    second: Any

    def __call__(self, x: Any) -> Any:
        return self.second(self.first(x))


class Residual(NamedTuple):
    """Adds a block's output to the stream, perhaps after a norm and a scale."""

    norm: Any = None
    scale: float | None = None

    def __call__(self, x: Any, y: Any) -> Any:
        return x + scaled(optional(self.norm, y), self.scale)


class Embedding(NamedTuple):
    table: Linear
    scale: float = 1.0

    def __call__(self, tokens: Any) -> Any:
        x = qcc.take(self.table.weight, tokens, 0).astype("float32")
        if lora := self.table.lora:
            x = x + qcc.linear(qcc.take(lora.down, tokens, 0), lora.up)
        return x * self.scale


class Join(NamedTuple):
    """Makes one row of a token's embedding and the hidden state before it."""

    embedding_norm: Any
    hidden_norm: Any
    linear: Linear

    def __call__(self, x: Any, hidden: Any) -> Any:
        return self.linear(qcc.concat([self.embedding_norm(x), self.hidden_norm(hidden)], -1))


class Head(NamedTuple):
    norm: Any
    linear: Linear
    scale: float | None = None
    cap: float | None = None

    def __call__(self, x: Any) -> Any:
        logits = scaled(self.linear(self.norm(x)), self.scale)
        return qcc.tanh(logits / self.cap) * self.cap if self.cap else logits
