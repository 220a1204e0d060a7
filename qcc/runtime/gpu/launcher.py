"""Enqueues launches, with their arguments laid out as the driver wants them."""

import ctypes
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from qcc.runtime.gpu.driver import Driver
from qcc.runtime.gpu.launches import SizedLaunch
from qcc.runtime.plan import TensorMap

_MAP_BYTES, _MAP_ALIGNMENT = 128, 64


def parameters(values: Sequence[int], maps: int) -> tuple[Any, int]:
    """Returns an array of a kernel's arguments and then of the pointers to them that the driver
    wants, and those pointers' address. The pointers to its tensor maps are left to be set."""
    count = len(values)
    block = (ctypes.c_uint64 * (2 * count + maps))(*values)
    start = ctypes.addressof(block)
    block[count : 2 * count] = range(start, start + 8 * count, 8)
    return block, start + 8 * count


class _Prepared(NamedTuple):
    block: Any
    varying: Sequence[tuple[int, int, int]]
    """The place in the block, the base and the offset of each buffer that is no constant."""
    maps: Sequence[tuple[int, int, Callable[[int], tuple[int, object]]]]
    cleared: Sequence[tuple[int, int, int]]
    head: tuple[Any, ...]
    """The function, the grid, the block and the shared memory."""
    config: Any
    """The same for a dependent launch."""
    pointers: int


class Launcher:
    """Launches some steps. Their arguments are laid out once, so a call only sets addresses."""

    def __init__(
        self,
        cuda: Driver,
        functions: Mapping[str, Any],
        constants: Mapping[int, int],
        steps: Sequence[SizedLaunch],
    ):
        """`constants` gives the address of each base that is one."""
        self._cuda, self._constants, self._lock = cuda, constants, threading.Lock()
        self._launch = cuda.bindings.cuLaunchKernel
        self._steps = [self._prepared(step, functions[step.launch.kernel]) for step in steps]

    def _position(self, base: int) -> int:
        """Returns a base's position among those that are not constants."""
        is_after = self._constants and base > next(iter(self._constants))
        return base - len(self._constants) if is_after else base

    def _prepared(self, step: SizedLaunch, function: Any) -> _Prepared:
        start, constants = len(step.sizes), self._constants
        addresses = (constants.get(base, 0) + offset for base, offset in step.offsets)
        block, pointers = parameters([*step.sizes, *addresses], len(step.maps))
        varying = [
            (start + n, self._position(base), offset)
            for n, (base, offset) in enumerate(step.offsets)
            if base not in constants
        ]
        maps = [
            (n - len(step.maps), start + view.buffer, _encoder(self._cuda, view))
            for n, view in enumerate(step.maps)
        ]
        cleared = [(self._position(base), offset, size) for base, offset, size in step.cleared]
        head = function, step.blocks, 1, 1, step.launch.threads, 1, 1, step.shared_bytes
        config = _dependent(self._cuda.bindings, step) if step.overlaps else None
        return _Prepared(block, varying, maps, cleared, head, config, pointers)

    def __call__(self, addresses: Sequence[int], stream: int) -> None:
        """The addresses are those of every base but the constants."""
        with self._lock:  # the driver reads the arguments while other threads run
            for block, varying, maps, cleared, head, config, pointers in self._steps:
                for place, base, offset in varying:
                    block[place] = addresses[base] + offset
                for place, buffer, encode in maps:
                    block[place] = encode(block[buffer])[0]
                for base, offset, size in cleared:
                    self._cuda.call("cuMemsetD8Async", addresses[base] + offset, 0, size, stream)
                if config:
                    config.hStream = stream
                    self._cuda.call("cuLaunchKernelEx", config, head[0], pointers, 0)
                elif status := self._launch(*head, stream, pointers, 0)[0]:
                    self._cuda.check("cuLaunchKernel", status)


def _dependent(api: Any, step: SizedLaunch) -> Any:
    config, attribute = api.CUlaunchConfig(), api.CUlaunchAttribute()
    attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = step.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = step.launch.threads, 1, 1
    config.sharedMemBytes, config.attrs, config.numAttrs = step.shared_bytes, [attribute], 1
    return config


def _encoder(cuda: Driver, view: TensorMap[int]) -> Any:
    """Allocators hand out the same few addresses again, so a map is seldom encoded twice."""
    return lru_cache(maxsize=16)(partial(_encode, cuda, view))


def _encode(cuda: Driver, view: TensorMap[int], address: int) -> tuple[int, object]:
    """Returns a tensor map's address on the host, and the object that keeps it there. It is a copy,
    since the bindings do not align theirs as `cuda.h` asks."""
    api = cuda.bindings
    encoded = cuda.call(
        "cuTensorMapEncodeTiled",
        getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * view.item}"),
        len(view.sizes),
        address,
        *(list(map(api.cuuint64_t, items)) for items in (view.sizes, view.strides)),
        *(list(map(api.cuuint32_t, items)) for items in (view.box, [1] * len(view.box))),
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    room = ctypes.create_string_buffer(_MAP_BYTES + _MAP_ALIGNMENT)
    aligned = ctypes.addressof(room) + -ctypes.addressof(room) % _MAP_ALIGNMENT
    ctypes.memmove(aligned, encoded.getPtr(), _MAP_BYTES)
    return aligned, room
