"""A program's kernels and constants within one CUDA context, and their launches."""

import ctypes
import math
import threading
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np

from qcc.runtime.gpu.code import Binding, Code
from qcc.runtime.gpu.driver import Driver
from qcc.runtime.gpu.launches import SizedLaunch
from qcc.runtime.plan import TensorMap, launches
from qcc.support import arrays
from qcc.support.errors import Error, InvalidIndex
from qcc.symbolic.dtypes import U8, Array, DType

_PENDING_FREES: list[tuple[Driver, Any, ExitStack]] = []
"""These are the GPU resources of dropped programs. Freeing them must wait for the GPU, which would
break a CUDA graph that is being captured, so it is put off until a call that waits anyway."""

_KEEP_FLAG = b"""
.version 7.0
.target sm_80
.address_size 64
.visible .entry keep_flag(.param .u64 source, .param .u64 kept) {
  .reg .pred %set; .reg .b16 %flag; .reg .b64 %from, %to;
  ld.param.u64 %from, [source]; ld.param.u64 %to, [kept];
  ld.u8 %flag, [%from]; setp.ne.u16 %set, %flag, 0; @%set st.u8 [%to], %flag;
  ret;
}
\0"""
"""A call's flags are in its arena, which later work reuses. This kernel keeps those that are
set."""


class Allocations:
    """Allocations that are freed together."""

    def __init__(self, cuda: Driver, cleanup: ExitStack):
        self.cuda, self.cleanup = cuda, cleanup

    def allocate(self, size: int) -> int:
        address = self.cuda.call("cuMemAlloc", max(size, 1))  # it refuses 0
        self.cleanup.callback(self.cuda.call, "cuMemFree", address)
        return int(address)

    def allocate_array(
        self, shape: tuple[int, ...], dtype: DType, result: int | None = None
    ) -> int:
        return self.allocate(math.prod(shape) * dtype.itemsize)

    def write(self, address: int, data: Array) -> None:
        if data.size:
            self.cuda.call("cuMemcpyHtoD", address, arrays.address(data), data.size)

    def read(self, address: int, data: Array) -> None:
        if data.size:
            self.cuda.call("cuMemcpyDtoH", arrays.address(data), address, data.size)


def freed_with(owner: object, cuda: Driver, context: Any) -> ExitStack:
    """Returns a stack of clean-ups that run some time after the owner is dropped."""
    cleanup = ExitStack()
    weakref.finalize(owner, _PENDING_FREES.append, (cuda, context, cleanup)).atexit = False
    return cleanup


def free_pending() -> None:
    while _PENDING_FREES:
        with suppress(Error, IndexError):  # the context may be gone, and all of this with it
            cuda, context, cleanup = _PENDING_FREES.pop()
            with cuda.pushed(context):
                cuda.call("cuCtxSynchronize")
                cleanup.close()


class Loaded:
    def __init__(self, cuda: Driver, context: Any, code: Code):
        self.cuda, self.context, self.code = cuda, context, code
        self._arrays = len(code.signature.inputs) + len(code.signature.results)
        self.memory = Allocations(cuda, freed_with(self, cuda, context))
        module, self.functions = self._module(code.ptx.encode() + b"\0"), dict[str, Any]()
        limit = cuda.bindings.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        for launch in launches(code.steps):
            function = cuda.call("cuModuleGetFunction", module, launch.kernel.encode())
            cuda.call("cuFuncSetAttribute", function, limit, launch.local_bytes.at({}))
            self.functions[launch.kernel] = function
        self.constants = [self.memory.allocate(array.nbytes) for array in code.constants]
        for address, array in zip(self.constants, code.constants, strict=True):
            self.memory.write(address, arrays.as_bytes(array))
        if code.checks:
            self._keeper = cuda.call("cuModuleGetFunction", self._module(_KEEP_FLAG), b"keep_flag")
            self._kept = self.memory.allocate(len(code.checks))
            self.memory.write(self._kept, np.zeros(len(code.checks), U8))
        # A copy from pageable memory may return early, and not every stream waits for it.
        cuda.call("cuCtxSynchronize")

    def with_constants(self, addresses: Sequence[int]) -> list[int]:
        """Returns a plan's bases, given the addresses of the arrays and of any arena."""
        return [*addresses[: self._arrays], *self.constants, *(addresses[self._arrays :] or [0])]

    def without_constants(self, bases: Sequence[int]) -> list[int]:
        return [*bases[: self._arrays], *bases[self._arrays + len(self.constants) :]]

    def _module(self, ptx: bytes) -> Any:
        module = self.cuda.call("cuModuleLoadData", ptx)
        self.memory.cleanup.callback(self.cuda.call, "cuModuleUnload", module)
        return module

    def check_flags(self, binding: Binding, arena: int, stream: int, waits: bool) -> None:
        """Reports an index that was out of range in a call, or else keeps it for `check_kept`."""
        if waits and not int(self.cuda.call("cuStreamIsCapturing", stream)):
            self.cuda.call("cuStreamSynchronize", stream)
            return binding.check(self.memory.read, arena)
        for number, (offset, _) in enumerate(binding.flags):
            block, pointers = _parameters([arena + offset, self._kept + number], 0)
            self.cuda.call("cuLaunchKernel", self._keeper, *[1] * 6, 0, stream, pointers, 0)
            del block

    def check_kept(self) -> None:
        with self.cuda.pushed(self.context):
            self.cuda.call("cuCtxSynchronize")
            self.memory.read(self._kept, flags := np.zeros(len(self.code.checks), U8))
            if flags.any():
                self.memory.write(self._kept, np.zeros_like(flags))
                self.cuda.call("cuCtxSynchronize")
                raise InvalidIndex(self.code.checks[int(flags.argmax())].message)


def _parameters(values: Sequence[int], maps: int) -> tuple[Any, int]:
    """Returns an array of a kernel's arguments and then of the pointers to them that the driver
    wants, and those pointers' address. The pointers to its tensor maps are left to be set."""
    count = len(values)
    block = (ctypes.c_uint64 * (2 * count + maps))(*values)
    start = ctypes.addressof(block)
    block[count : 2 * count] = range(start, start + 8 * count, 8)
    return block, start + 8 * count


class Launcher:
    """Launches some steps. Their arguments are laid out once, so a call only sets addresses."""

    def __init__(self, loaded: Loaded, steps: Sequence[SizedLaunch]):
        self._cuda, self._lock = loaded.cuda, threading.Lock()
        self._launch = loaded.cuda.bindings.cuLaunchKernel
        signature, self._steps = loaded.code.signature, list[tuple[Any, ...]]()
        first = len(signature.inputs) + len(signature.results)
        end = first + len(loaded.constants)
        heap = [0] * max((base - end for step in steps for base, _ in step.offsets), default=0)
        fixed = [*[0] * first, *loaded.constants, 0, *heap]
        for step in steps:
            launch, start = step.launch, len(step.sizes)
            block, pointers = _parameters(step.arguments(fixed), len(step.maps))
            varying = [
                (start + n, base if base < first else base - len(loaded.constants), offset)
                for n, (base, offset) in enumerate(step.offsets)
                if not first <= base < end
            ]
            maps = [
                (n - len(step.maps), start + view.buffer, _encoder(loaded.cuda, view))
                for n, view in enumerate(step.maps)
            ]
            shape = step.blocks, 1, 1, launch.threads, 1, 1, step.shared_bytes
            self._steps.append(
                (block, varying, maps, (loaded.functions[launch.kernel], *shape), pointers)
            )

    def __call__(self, addresses: Sequence[int], stream: int) -> None:
        """The addresses are those of every base but the constants."""
        with self._lock:  # the driver reads the arguments while other threads run
            for block, varying, maps, head, pointers in self._steps:
                for place, base, offset in varying:
                    block[place] = addresses[base] + offset
                for place, buffer, encode in maps:
                    block[place] = encode(block[buffer])[0]
                if status := self._launch(*head, stream, pointers, 0)[0]:
                    self._cuda.check("cuLaunchKernel", status)


def launch_one(loaded: Loaded, step: SizedLaunch, bases: Sequence[int], stream: int) -> None:
    Launcher(loaded, [step])(loaded.without_constants(bases), stream)


def _encoder(cuda: Driver, view: TensorMap[int]) -> Any:
    """Allocators hand out the same few addresses again, so a map is seldom encoded twice."""
    return lru_cache(maxsize=16)(partial(_encode, cuda, view))


def _encode(cuda: Driver, view: TensorMap[int], address: int) -> tuple[int, object]:
    """Returns a tensor map's address on the host, and the object that keeps it there."""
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
    return encoded.getPtr(), encoded
