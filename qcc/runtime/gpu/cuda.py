"""Runs a program on a GPU. A call on GPU tensors only enqueues work, on the caller's stream."""

import ctypes
import threading
import weakref
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from qcc.runtime import arguments
from qcc.runtime.gpu import staged
from qcc.runtime.gpu.code import Code
from qcc.runtime.gpu.driver import Driver, driver
from qcc.runtime.gpu.frameworks import Described, Framework, framework_of
from qcc.runtime.launches import Step
from qcc.runtime.signature import Parameter
from qcc.support import arrays
from qcc.support.errors import Error, InvalidType, InvalidValue, Unavailable
from qcc.symbolic.dtypes import U8, Array

_BURST = 8
"""Timing makes this many calls between two waits, so that a wait's cost counts for little."""
_PENDING_FREES: list[tuple[Driver, Any, ExitStack]] = []
"""These are the GPU resources of dropped programs. Freeing them must wait for the GPU, which would
break a CUDA graph that is being captured, so it is put off until a call that waits anyway."""


class _Memory:
    """Allocations that are freed together."""

    def __init__(self, cuda: Driver, cleanup: ExitStack):
        self.cuda, self.cleanup = cuda, cleanup

    def allocate(self, size: int) -> int:
        address = self.cuda.call("cuMemAlloc", max(size, 1))  # it refuses 0
        self.cleanup.callback(self.cuda.call, "cuMemFree", address)
        return int(address)

    def write(self, address: int, data: Array) -> None:
        if data.size:
            self.cuda.call("cuMemcpyHtoD", address, arrays.address(data), data.size)

    def read(self, address: int, data: Array) -> None:
        if data.size:
            self.cuda.call("cuMemcpyDtoH", arrays.address(data), address, data.size)


class _Loaded:
    """A program's kernels and constants, loaded into one CUDA context."""

    def __init__(self, cuda: Driver, context: Any, code: Code):
        self.cuda, cleanup = cuda, ExitStack()
        weakref.finalize(self, _PENDING_FREES.append, (cuda, context, cleanup)).atexit = False
        module = cuda.call("cuModuleLoadData", code.ptx.encode() + b"\0")
        cleanup.callback(cuda.call, "cuModuleUnload", module)
        limit = cuda.bindings.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.functions: dict[str, Any] = {}
        for launch in code.launches:
            function = cuda.call("cuModuleGetFunction", module, launch.kernel.encode())
            cuda.call("cuFuncSetAttribute", function, limit, launch.shared_bytes)
            self.functions[launch.kernel] = function
        memory = _Memory(cuda, cleanup)
        self.constants = [memory.allocate(array.nbytes) for array in code.constants]
        for address, array in zip(self.constants, code.constants, strict=True):
            memory.write(address, arrays.as_bytes(array))
        # A copy from pageable memory may return early, and not every stream waits for it.
        cuda.call("cuCtxSynchronize")

    def launch(self, step: Step, bases: Sequence[int], stream: int) -> None:
        values = step.arguments(bases)
        count, launch = len(values), step.launch
        # One array holds the arguments, and then the pointers to them that the driver wants.
        block = (ctypes.c_uint64 * (2 * count))(*values)
        start = ctypes.addressof(block)
        block[count:] = range(start, start + 8 * count, 8)
        shape = step.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes
        self.cuda.call(
            "cuLaunchKernel", self.functions[launch.kernel], *shape, stream, start + 8 * count, 0
        )


def _free_pending() -> None:
    while _PENDING_FREES:
        with suppress(Error, IndexError):  # the context may be gone, and all of this with it
            cuda, context, cleanup = _PENDING_FREES.pop()
            with cuda.pushed(context):
                cuda.call("cuCtxSynchronize")
                cleanup.close()


def _refuse_capture(stream: int) -> None:
    """Refuses a call that must wait for a capturing stream, while the capture is still valid."""
    if int(driver().call("cuStreamIsCapturing", stream)):
        raise Unavailable(
            "this program cannot be captured in a CUDA graph: it looks up by run-time indices, "
            "and waits for the GPU to learn whether they were in range; call it outside the "
            "capture, or do the lookup outside the program"
        )


class _Session(_Memory):
    """Runs one call on NumPy arrays. The default stream orders its copies and launches."""

    def __init__(self, loaded: _Loaded, cleanup: ExitStack):
        super().__init__(loaded.cuda, cleanup)
        self.loaded = loaded

    def constants(self) -> Sequence[int]:
        return self.loaded.constants

    def launch(self, step: Step, bases: Sequence[int]) -> None:
        self.loaded.launch(step, bases, stream=0)


class Cuda:
    def __init__(self, code: Code, runs_on: Callable[[tuple[int, int]], bool]):
        self._code, self._runs_on = code, runs_on
        self._loaded: dict[int, _Loaded] = {}
        self._lock = threading.Lock()
        signature = code.signature
        self._names = [f"argument '{p.name}'" for p in signature.inputs]
        self._names += [
            f"out[{n}]" if signature.results[1:] else "out" for n in range(len(signature.results))
        ]

    def __call__(self, every: Sequence[Any], out: Any) -> Any:
        given, sizes = self._code.signature.split(every)
        outputs = [] if out is None else arguments.listed(out, len(self._code.signature.results))
        values = (*given, *outputs)
        kinds = list(map(framework_of, values, self._names))
        if first := next(filter(None, kinds), None):
            library, model = first(), kinds.index(first)
            given, device = list(given), library.describe(values[model]).device
            for number, kind in enumerate(kinds):
                if (
                    kind is None
                    and number < len(given)
                    and not self._code.signature.inputs[number].shape
                ):
                    scalar = arguments.checked_input(
                        self._code.signature.inputs[number], given[number]
                    )
                    given[number] = library.scalar(scalar, device)
                elif kind is not first:
                    here = f"a {kind.__name__} GPU tensor" if kind else "in CPU memory"
                    other = f"{self._names[model]} is a {first.__name__} GPU tensor"
                    raise InvalidValue(f"{self._names[number]} is {here}, but {other}")
            results = self._call_on_device(library, given, sizes, outputs)
            return arguments.returned(results if out is None else out)
        _free_pending()
        with driver().context(None) as context, ExitStack() as cleanup:
            return staged.call(self._code, _Session(self._load(context), cleanup), every, out)

    @contextmanager
    def resident(self, inputs: Sequence[Array]) -> Generator[Callable[[], None]]:
        """Uploads the inputs, and yields a function for timing that runs the program `_BURST` times
        and waits for the GPU."""
        inputs, sizes = self._code.signature.split(inputs)
        with driver().context(None) as context, ExitStack() as cleanup:
            session = _Session(self._load(context), cleanup)
            plan = self._code.plan(tuple(array.shape for array in inputs), sizes)
            bases = staged.place(self._code, plan, session, inputs)

            def run() -> None:
                for step in [*plan.steps] * _BURST:
                    session.launch(step, bases)
                session.cuda.call("cuCtxSynchronize")

            yield run

    def _load(self, context: Any) -> _Loaded:
        cuda = driver()
        key = int(cuda.call("cuCtxGetId", context))  # unlike a context's handle, never reused
        with self._lock:
            if key not in self._loaded:
                if not self._runs_on(capability := cuda.capability()):
                    advice = (
                        "compile it for 'cuda'"
                        if capability >= (8, 0)
                        else "qcc needs 8.0 or later"
                    )
                    raise Unavailable(
                        f"this program is for {self._code.target}, and the GPU has compute "
                        f"capability {capability[0]}.{capability[1]}; {advice}, or simulate=True"
                    )
                _free_pending()
                self._loaded[key] = _Loaded(cuda, context, self._code)
            return self._loaded[key]

    def _call_on_device(
        self,
        library: Framework,
        given: Sequence[Any],
        sizes: tuple[int, ...],
        outputs: Sequence[Any],
    ) -> list[Any]:
        signature, count = self._code.signature, len(given)
        seen = [library.describe(value) for value in (*given, *outputs)]
        parameters, device = (*signature.inputs, *signature.results), seen[0].device
        self._check(seen, parameters)
        plan = self._code.plan(tuple(tensor.shape for tensor in seen[:count]), sizes)
        self._check_outputs(seen, plan.shapes)
        shapes = [*(tensor.shape for tensor in seen[:count]), *plan.shapes]
        tensors, addresses = [*given, *outputs], [tensor.address for tensor in seen]
        for number, parameter in enumerate(parameters):
            if number >= len(seen) or not seen[number].direct:  # a strided or misaligned view
                fresh = library.empty(shapes[number], parameter.dtype, device)
                if number < count:
                    library.assign(fresh, given[number], device)
                tensors[number : number + 1] = [fresh]
                addresses[number : number + 1] = [library.describe(fresh).address]
        arena = library.empty([plan.arena], U8, device) if plan.arena else None
        with driver().context(device) as context:
            stream = library.stream(device)
            if plan.flags:
                _refuse_capture(stream)
            loaded = self._load(context)
            bases = [
                *addresses,
                *loaded.constants,
                0 if arena is None else library.describe(arena).address,
            ]
            arguments.mark_written(signature, given, outputs or None)
            for step in plan.steps:
                loaded.launch(step, bases, stream)
            if plan.flags:
                driver().call("cuStreamSynchronize", stream)
                plan.check(_Memory(driver(), ExitStack()).read, bases[-1])
        updated = [(given[number], tensors[number]) for number in signature.updated]
        for output, result in (*updated, *zip(outputs, tensors[count:], strict=False)):
            if output is not result:
                library.assign(output, result, device)
        return tensors[count:]

    def _check(self, seen: Sequence[Described], parameters: Sequence[Parameter]) -> None:
        for tensor, parameter, name in zip(seen, parameters, self._names, strict=False):
            if tensor.dtype != parameter.dtype_name:
                raise InvalidType(f"{name}: expected dtype {parameter.dtype}, got {tensor.dtype}")
            if tensor.device != seen[0].device:
                other = f"{self._names[0]} is on GPU {seen[0].device}"
                raise InvalidValue(f"{name} is on GPU {tensor.device}, but {other}")

    def _check_outputs(self, seen: Sequence[Described], shapes: Sequence[tuple[int, ...]]) -> None:
        count = len(self._code.signature.inputs)
        for number in (*self._code.signature.updated, *range(count, len(seen))):
            output = seen[number]
            if number >= count and output.shape != (shape := shapes[number - count]):
                raise InvalidValue(
                    f"{self._names[number]}: expected shape {shape}, got {output.shape}"
                )
            if output.overlaps_itself:
                raise InvalidValue(
                    f"{self._names[number]} overlaps itself, as a broadcast view does"
                )
            for other, name in zip(seen[: max(number, count)], self._names, strict=False):
                ends = output.address + output.span, other.address + other.span
                # Interleaved views pass: strided inputs are copied before anything is written.
                dense = output.contiguous and other.contiguous
                if other is not output and (output.address == other.address or dense):
                    if max(output.address, other.address) < min(ends):
                        raise InvalidValue(
                            f"{self._names[number]} overlaps {name}; pass a separate tensor"
                        )
