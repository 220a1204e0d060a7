"""A program's kernels and constants within one CUDA context, and their launches."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from qcc.runtime.gpu.code import Binding, Code
from qcc.runtime.gpu.driver import Driver
from qcc.runtime.gpu.freeing import freed_with
from qcc.runtime.gpu.launcher import Launcher, parameters
from qcc.runtime.gpu.launches import SizedLaunch
from qcc.runtime.plan import launches
from qcc.support import arrays
from qcc.support.errors import InvalidIndex, Unavailable
from qcc.symbolic.dtypes import U8, Array, DType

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


class Loaded:
    def __init__(self, cuda: Driver, context: Any, code: Code):
        self.cuda, self.context, self.code = cuda, context, code
        self._arrays = len(code.signature.inputs) + len(code.signature.results)
        self.memory = Allocations(cuda, freed_with(self, cuda, context))
        module, self.functions = self._module(code.ptx.encode() + b"\0"), dict[str, Any]()
        for launch in {launch.kernel: launch for launch in launches(code.steps)}.values():
            function = cuda.call("cuModuleGetFunction", module, launch.kernel.encode())
            self._allow_shared(function, launch.local_bytes.at({}))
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

    def launcher(self, steps: Sequence[SizedLaunch]) -> Launcher:
        constants = dict(enumerate(self.constants, self._arrays))
        return Launcher(self.cuda, self.functions, constants, steps)

    def launch(self, step: SizedLaunch, bases: Sequence[int], stream: int) -> None:
        self.launcher([step])(self.without_constants(bases), stream)

    def _allow_shared(self, function: Any, size: int) -> None:
        attributes = self.cuda.bindings.CUfunction_attribute
        limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        try:
            self.cuda.call("cuFuncSetAttribute", function, limit, size)
        except Unavailable as error:
            need = f"this program needs {size} bytes of shared memory"
            raise Unavailable(f"{need}; compile it again, for 'cuda' ({error})") from None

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
            block, pointers = parameters([arena + offset, self._kept + number], 0)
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
