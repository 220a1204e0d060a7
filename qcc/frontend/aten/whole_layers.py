"""Keeps a recurrent layer one operator during an export, so that its length stays open."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_KINDS = {getattr(torch, name): name for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")}


@torch.library.custom_op("qcc_aten::recurrent", mutates_args=())
def _recurrent(
    kind: str, input: Tensor, hx: list[Tensor], params: list[Tensor], has_biases: bool,
    num_layers: int, bidirectional: bool, batch_first: bool,
) -> list[Tensor]:  # fmt: skip
    options = has_biases, num_layers, 0.0, False, bidirectional, batch_first
    results = getattr(torch, kind)(input, hx if kind == "lstm" else hx[0], params, *options)
    return [result.contiguous() for result in results]


@_recurrent.register_fake
def _(kind: str, input: Tensor, hx: list[Tensor], *others: Any) -> list[Tensor]:
    width = hx[0].shape[-1] * (2 if others[3] else 1)
    return [input.new_empty((*input.shape[:2], width)), *(h.new_empty(h.shape) for h in hx)]


class WholeLayers(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # In a packed sequence's form the parameters come fourth.
        if func not in _KINDS or kwargs or not isinstance(args[3], bool) or (args[5] and args[6]):
            return func(*args, **(kwargs or {}))
        x, hx, params, has_biases, layers, _, _, *options = args
        states = [hx] if isinstance(hx, Tensor) else list(hx)
        return tuple(_recurrent(_KINDS[func], x, states, params, has_biases, layers, *options))
