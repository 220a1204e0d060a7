"""PyTorch's dtypes, tensors and strides, in qcc's terms."""

from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from qcc.runtime import dlpack
from qcc.support.errors import InvalidType
from qcc.symbolic import dtypes
from qcc.symbolic.dtypes import Array, DType

_DTYPES = {
    getattr(torch, dtype.name): dtype
    for dtype in (*dtypes.COMPUTED, *dtypes.NARROW_FLOATS)
    if hasattr(torch, dtype.name)
}
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise InvalidType(f"qcc has no {dtype}")
    return _DTYPES[dtype]


def check_plain(tensor: torch.Tensor) -> None:
    dtype_of(tensor.dtype)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise InvalidType("qcc has no sparse or nested tensors")
    if tensor.is_neg():
        raise InvalidType("a tensor's negation is pending")


def copied(tensor: torch.Tensor) -> Array:
    return np.array(_viewed(tensor), order="C")


def borrowed(tensor: torch.Tensor) -> Array:
    """Returns a tensor's values in C order, in its own memory if it has them so."""
    array = np.require(_viewed(tensor), requirements=["C", "A"])
    array.flags.writeable = False
    return array


def _viewed(tensor: torch.Tensor) -> Array:
    """`Tensor.numpy` would make its storage unresizable."""
    with torch.utils._python_dispatch._disable_current_modes():  # pyright: ignore
        words = tensor.detach().cpu().resolve_neg().view(_WORDS[tensor.itemsize])
        return dlpack.as_array(words).view(dtype_of(tensor.dtype))


def memory_order(tensor: Any) -> tuple[int, ...] | None:
    """Returns the axes from outermost to innermost, or None if the tensor has gaps or repeats."""
    left, order, step = list(range(tensor.ndim)), list[int](), 1
    if statically_known_true(tensor.numel() == 0):
        return tuple(left)
    while left:
        single = statically_known_true(tensor.shape[left[-1]] == 1)
        fits = (a for a in reversed(left) if statically_known_true(tensor.stride(a) == step))
        ones = (a for a in reversed(left) if statically_known_true(tensor.shape[a] == 1))
        if (axis := left[-1] if single else next(fits, next(ones, None))) is None:
            return None
        left.remove(axis)
        order.insert(0, axis)
        step = step * tensor.shape[axis]
    return tuple(order)
