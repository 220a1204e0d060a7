"""PyTorch's and CuPy's GPU tensors. Results and scratch come from the same library's allocator,
so they are ordered on the caller's stream like any of its own tensors."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from qcc.core.dtypes import BF16, DType
from qcc.core.errors import InvalidType
from qcc.core.launches import ARGUMENT_ALIGNMENT

_DLPACK_CPU = (1, 3)  # plain and pinned


@dataclass(slots=True)
class Described:
    address: int
    shape: tuple[int, ...]
    dtype: str
    device: int
    contiguous: bool
    span: int
    """Bytes from the lowest element to just past the highest."""

    @property
    def direct(self) -> bool:
        return self.contiguous and self.address % ARGUMENT_ALIGNMENT == 0


def _span(shape: Sequence[int], strides: Sequence[int], item: int) -> int:
    reach = sum((size - 1) * abs(stride) for size, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else reach + item


class Torch:
    def __init__(self) -> None:
        self.torch: Any = sys.modules["torch"]

    def describe(self, tensor: Any) -> Described:
        shape, item = tuple(tensor.shape), tensor.element_size()
        dense = tensor.is_contiguous() and not tensor.is_neg()
        span = tensor.nbytes if dense else _span(shape, [s * item for s in tensor.stride()], item)
        dtype = str(tensor.dtype).removeprefix("torch.")
        return Described(tensor.data_ptr(), shape, dtype, tensor.get_device(), dense, span)

    def stream(self, device: int) -> int:
        return self.torch.cuda.current_stream(device).cuda_stream

    def empty(self, shape: Sequence[int], dtype: DType, device: int) -> Any:
        return self.torch.empty(shape, dtype=getattr(self.torch, dtype.name), device=device)

    def assign(self, target: Any, source: Any, device: int) -> None:
        target.detach().copy_(source.detach())


class CuPy:
    def __init__(self) -> None:
        self.cupy: Any = sys.modules["cupy"]

    def describe(self, array: Any) -> Described:
        shape, strides = array.shape, array.strides
        below = sum((n - 1) * s for n, s in zip(shape, strides, strict=True) if s < 0 and n)
        span, dense = _span(shape, strides, array.itemsize), array.flags.c_contiguous
        return Described(
            array.data.ptr + below, shape, array.dtype.name, array.device.id, dense, span
        )

    def stream(self, device: int) -> int:
        with self.cupy.cuda.Device(device):
            return self.cupy.cuda.get_current_stream().ptr

    def empty(self, shape: Sequence[int], dtype: DType, device: int) -> Any:
        if dtype == BF16:
            raise InvalidType("a bfloat16 result needs PyTorch tensors or NumPy arrays, not CuPy")
        with self.cupy.cuda.Device(device):
            return self.cupy.empty(shape, dtype)

    def assign(self, target: Any, source: Any, device: int) -> None:
        with self.cupy.cuda.Device(device):
            target[...] = source


Framework = Torch | CuPy


def framework_of(value: Any, what: str) -> type[Framework] | None:
    """None for what is in CPU memory."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(value, torch.Tensor) and value.is_cuda:
        return Torch
    if cupy and isinstance(value, cupy.ndarray):
        return CuPy
    if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] not in _DLPACK_CPU:
        raise InvalidType(
            f"{what}: a GPU tensor must be PyTorch's or CuPy's, got {type(value).__name__}; "
            "torch.from_dlpack and cupy.from_dlpack convert without a copy"
        )
    return None
