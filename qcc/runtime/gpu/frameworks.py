"""PyTorch's and CuPy's GPU tensors. Results and scratch come from the same library's allocator,
so they are ordered on the caller's stream like any of its own tensors."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from qcc.runtime.arguments import overlaps_itself
from qcc.runtime.gpu.launches import ARGUMENT_ALIGNMENT
from qcc.support.errors import InvalidType
from qcc.symbolic.dtypes import BF16, Array, DType

_DLPACK_CPU = (1, 3)  # plain and pinned


@dataclass(slots=True)
class Described:
    address: int
    shape: tuple[int, ...]
    dtype: str
    device: int
    contiguous: bool
    span: int
    """The tensor's size in bytes."""

    overlaps_itself: bool

    @property
    def direct(self) -> bool:
        return self.contiguous and self.address % ARGUMENT_ALIGNMENT == 0


class Torch:
    def __init__(self) -> None:
        self.torch: Any = sys.modules["torch"]

    def describe(self, tensor: Any) -> Described:
        shape = tuple(tensor.shape)
        dense = tensor.is_contiguous() and not tensor.is_neg()
        repeats = not dense and overlaps_itself(shape, tensor.stride(), 1)
        dtype, device = str(tensor.dtype).removeprefix("torch."), tensor.get_device()
        return Described(tensor.data_ptr(), shape, dtype, device, dense, tensor.nbytes, repeats)

    def recognize(self, tensors: Sequence[Any], kinds: Sequence[Any]) -> list[int] | None:
        """Returns the addresses of tensors that are dense and aligned, and each of a `kind`."""
        addresses: list[int] = []
        for tensor, (cls, shape, dtype, device) in zip(tensors, kinds):  # noqa: B905
            if not (
                type(tensor) is cls and tensor.shape == shape and tensor.dtype == dtype
                and tensor.is_cuda and tensor.get_device() == device
                and tensor.is_contiguous() and not tensor.is_neg()
                and not (address := tensor.data_ptr()) % ARGUMENT_ALIGNMENT
            ):  # fmt: skip
                return None
            addresses.append(address)
        return addresses

    def allocator(self, shape: Sequence[int], dtype: DType, device: int) -> Callable[[], Any]:
        return partial(
            self.torch.empty, shape, dtype=getattr(self.torch, dtype.name), device=device
        )

    @staticmethod
    def address(tensor: Any) -> int:
        return tensor.data_ptr()

    def stream(self, device: int) -> int:
        return self.torch.cuda.current_stream(device).cuda_stream

    def empty(self, shape: Sequence[int], dtype: DType, device: int) -> Any:
        return self.allocator(shape, dtype, device)()

    def assign(self, target: Any, source: Any, device: int) -> None:
        target.detach().copy_(source.detach())

    def scalar(self, value: Array, device: int) -> Any:
        return self.empty((), value.dtype, device).fill_(value.item())

    def to_host(self, tensor: Any) -> Any:
        return tensor.detach().cpu()


class CuPy:
    def __init__(self) -> None:
        self.cupy: Any = sys.modules["cupy"]

    def describe(self, array: Any) -> Described:
        shape, dense = array.shape, array.flags.c_contiguous
        repeats = not dense and overlaps_itself(shape, array.strides, array.itemsize)
        dtype, device = array.dtype.name, array.device.id
        return Described(array.data.ptr, shape, dtype, device, dense, array.nbytes, repeats)

    def recognize(self, arrays: Sequence[Any], kinds: Sequence[Any]) -> list[int] | None:
        addresses: list[int] = []
        for array, (cls, shape, dtype, device) in zip(arrays, kinds):  # noqa: B905
            if not (
                type(array) is cls and array.shape == shape and array.dtype == dtype
                and array.device.id == device and array.flags.c_contiguous
                and not (address := array.data.ptr) % ARGUMENT_ALIGNMENT
            ):  # fmt: skip
                return None
            addresses.append(address)
        return addresses

    def allocator(self, shape: Sequence[int], dtype: DType, device: int) -> Callable[[], Any]:
        return partial(self.empty, shape, dtype, device)

    @staticmethod
    def address(array: Any) -> int:
        return array.data.ptr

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

    def scalar(self, value: Array, device: int) -> Any:
        with self.cupy.cuda.Device(device):
            return self.cupy.full((), value.item(), value.dtype)

    def to_host(self, array: Any) -> Any:
        return array.get()


Framework = Torch | CuPy


def framework_of(value: Any, what: str) -> type[Framework] | None:
    """Returns the framework that owns a GPU tensor, or None for a value in CPU memory."""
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


def ordinal_of(values: Sequence[Any]) -> int | None:
    """Returns the GPU that the first GPU tensor among some values is on."""
    owners = ((framework_of(value, "an argument"), value) for value in values)
    return next((kind().describe(value).device for kind, value in owners if kind), None)


def current_streams(device: int) -> list[int]:
    """Returns this thread's stream in each framework that is imported and can use the GPU."""
    streams: list[int] = []
    for kind in Torch, CuPy:
        with suppress(KeyError, AssertionError, RuntimeError):
            streams.append(kind().stream(device))
    return streams
