"""Feed-forward blocks: dense ones, and mixtures of experts."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import qcc
from qcc.llm.layers.basic import Linear, Residual, optional, scaled
from qcc.llm.layers.step import Step

_GELU_TANH = partial(qcc.gelu, approximate="tanh")
ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "silu": qcc.silu, "swish": qcc.silu, "gelu": qcc.gelu, "gelu_pytorch_tanh": _GELU_TANH,
    "gelu_new": _GELU_TANH,
}  # fmt: skip
"""By their names in transformers."""


class Mlp(NamedTuple):
    gate: Linear
    up: Linear | None
    """None if nothing multiplies the activation."""
    down: Linear
    activation: Callable[[Any], Any]

    def __call__(self, x: Any, experts: Any = None) -> Any:
        y = self.activation(self.gate(x, experts))
        return self.down(y if self.up is None else y * self.up(x, experts), experts)


class Router(NamedTuple):
    """Picks each row's experts, and weighs them. Of equal scores, the lowest index wins."""

    linear: Any
    top: int
    is_normalized: bool = True
    """Whether the weights of those that are picked add up to 1, before the scale."""
    is_sigmoid: bool = False
    """Otherwise the scores are a softmax."""
    scale: Any = None
    """A number, or one for each expert."""
    bias: Any = None
    """It is added to the scores only to pick."""
    groups: tuple[int, int] = (1, 1)
    """How many groups of experts there are, and from how many of the best it may pick."""
    eps: float = 1e-20

    def __call__(self, x: Any) -> tuple[Any, Any]:
        logits = self.linear(x)
        scores = qcc.sigmoid(logits) if self.is_sigmoid else qcc.softmax(logits)
        is_plain = self.bias is None and self.groups[0] == self.groups[1]
        ids = _best(logits if is_plain else self._merits(scores), self.top)
        is_picked = ids[..., None] == np.arange(logits.shape[1])

        def picked(values: Any) -> Any:
            return qcc.where(is_picked, values[..., None, :], 0).sum(-1)

        weights = picked(scores)
        if self.is_normalized:
            weights = weights / (weights.sum(-1, keepdims=True) + self.eps)
        return scaled(weights, picked(self.scale) if np.ndim(self.scale) else self.scale), ids

    def _merits(self, scores: Any) -> Any:
        """A group is as good as its two best experts together."""
        merits, (count, kept) = scores if self.bias is None else scores + self.bias, self.groups
        if count == kept:
            return merits
        grouped = merits.reshape(merits.shape[0], count, merits.shape[1] // count)
        best = _best(qcc.top_k(grouped, 2)[0].sum(-1), kept)
        is_kept = (best[..., None] == np.arange(count)).any(-2)
        return qcc.where(is_kept[..., None], grouped, -np.inf).reshape(merits.shape)


def _best(merits: Any, count: int) -> Any:
    """The clip changes nothing, but shows that the indices need no check."""
    return qcc.clip(qcc.top_k(merits, count)[1], 0, merits.shape[-1] - 1)


class Experts(NamedTuple):
    router: Router
    mlp: Any
    """It is called with each row's experts, and its layers are stacks."""
    norm: Any = None
    """For the experts' input, if the router is not to see it."""

    def __call__(self, x: Any) -> Any:
        weights, ids = self.router(x)
        return (self.mlp(optional(self.norm, x), ids) * weights[..., None]).sum(-2)


class Sum(NamedTuple):
    """Two layers side by side, such as experts and a shared one."""

    first: Any
    second: Any

    def __call__(self, x: Any) -> Any:
        return self.first(x) + self.second(x)


class FeedForward(NamedTuple):
    norm: Any
    mlp: Any
    residual: Residual = Residual()

    def __call__(self, x: Any, step: Step) -> Any:
        return _feed_forward(self, x)


@qcc.layer
def _feed_forward(block: FeedForward, x: Any) -> Any:
    return block.residual(x, block.mlp(optional(block.norm, x)))
