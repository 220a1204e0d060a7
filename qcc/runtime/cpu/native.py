"""Calls a program that was compiled for this CPU: one native call, with the GIL released."""

import ctypes
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qcc.runtime import abi, arguments
from qcc.runtime.cpu import loader, pool, shortcut, structured
from qcc.runtime.executable import ROUTINE, Executable, constant_symbol, routine_symbol
from qcc.support import arrays
from qcc.support.arrays import pointer
from qcc.support.errors import InvalidValue, OutOfMemory
from qcc.symbolic.dtypes import U8, Array
from qcc.symbolic.expr import Expr

Shapes = tuple[tuple[int, ...], ...]

_ALIGNED_RESULT_BYTES = 2**14
"""Aligning a result takes a microsecond, which whole-line stores repay from about this size."""

_MAX_BINDINGS = 1024
_MAX_ARGUMENTS = 1000  # ctypes passes 1024


@dataclass(frozen=True, slots=True)
class Binding:
    """What follows from the shapes of the inputs and from the size arguments."""

    sizes: tuple[ctypes.c_int64, ...]
    shapes: tuple[tuple[int, ...], ...]
    allocations: tuple[tuple[Any, ...], ...]
    workspace: int
    words: Any
    """All of it, for the shortcut."""


class Workspace:
    """Memory for one call at a time, and the last three arguments of that call."""

    def __init__(self, memory: Array, threads: pool.Pool | None):
        self.memory, self.size = memory, memory.size
        values = arrays.address(memory), memory.size, ctypes.addressof(threads) if threads else 0
        self.words, self.arguments = shortcut.words(values), tuple(map(ctypes.c_int64, values))


class Native:
    def __init__(self, executable: Executable, threads: int):
        name, signature = executable.prefix, executable.signature
        if (
            count := sum(map(len, (signature.inputs, signature.results, signature.sizes)))
        ) > _MAX_ARGUMENTS:
            raise InvalidValue(
                f"at most {_MAX_ARGUMENTS} arrays and sizes can be passed, got {count}"
            )
        self._signature, self._failures = signature, executable.failures
        self._workspace = executable.workspace.substitute({abi.THREADS: Expr.of(threads)})
        self._constants = list(map(arrays.aligned, executable.constants))
        imports = {
            constant_symbol(name, number): arrays.address(array)
            for number, array in enumerate(self._constants)
        }
        self._routines = [loader.link(image, {}, [ROUTINE]) for image in executable.routines]
        imports |= {routine_symbol(name, n): lib[ROUTINE] for n, lib in enumerate(self._routines)}
        self._library = loader.link(executable.image, imports, [f"{name}_run"])
        self._address = self._library[f"{name}_run"]
        self._run = ctypes.CFUNCTYPE(ctypes.c_int32)(self._address)
        has_shortcut = count + 3 <= shortcut.MAX_ARGUMENTS and not signature.bound
        self._shortcut = shortcut.function() if has_shortcut else None
        self._pool = pool.pool(threads)
        self._bindings: dict[tuple[object, ...], Binding] = {}
        self._last: Binding | None = None
        self._idle: list[Workspace] = []
        """Those that no call is using."""

    def __call__(self, given: Sequence[Any], out: Any) -> Any:
        """Most calls are like the last. The shortcut checks that, and runs them."""
        if (binding := self._last) is None or self._shortcut is None:
            return self._call_checked(given, out)
        if out is None:
            outputs = self._allocate(binding)
        elif len(outputs := out if type(out) is tuple else (out,)) != len(binding.shapes):
            return self._call_checked(given, out)
        workspace = self._take_workspace(binding)
        status = self._shortcut((*given, *outputs), binding.words, workspace.words)
        self._idle.append(workspace)
        if status:
            del outputs
            return self._call_checked(given, out)
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    def _call_checked(self, given: Sequence[Any], out: Any) -> Any:
        signature = self._signature
        given, values = signature.split(given)
        inputs = [
            value
            if type(value) is np.ndarray and value.dtype is p.dtype and _is_dense(value)
            else arguments.checked_input(p, value)
            for p, value in zip(signature.inputs, given, strict=True)
        ]
        shapes = tuple([array.shape for array in inputs])
        binding = self._bindings.get(shapes + values) or self._bind(shapes, values)
        updates = arguments.checked_updates(signature, given)
        if out is None:
            results = outputs = self._allocate(binding)
        else:
            outputs = arguments.checked_outputs(signature, out, binding.shapes, given)
            results = [o if _is_dense(o) else np.empty(o.shape, o.dtype) for o in outputs]
        arguments.mark_written(signature, given, out)
        for number in signature.late_results:
            results[number] = structured.result_record(signature.results[number])
        self._launch(binding, map(pointer, (*inputs, *results)))
        for number in signature.late_results:
            results[number] = structured.adopted(results[number], signature.results[number])
        arguments.write_back(updates, inputs)
        for output, result in zip(outputs, results, strict=True):
            if output is not result:
                output[...] = result
        self._last = binding if not values and all(map(operator.is_, inputs, given)) else None
        return arguments.returned(outputs if out is None else out)

    def at_addresses(
        self, shapes: Shapes, sizes: tuple[int, ...], addresses: Sequence[int]
    ) -> None:
        """Runs on the inputs' and the results' memory. The caller answers for dtypes and
        layouts."""
        binding = self._bindings.get(shapes + sizes) or self._bind(shapes, sizes)
        self._launch(binding, map(ctypes.c_void_p, addresses))

    def _bind(self, given: Shapes, passed: tuple[int, ...]) -> Binding:
        signature = self._signature
        sizes = signature.bind(given, passed)
        shapes = signature.early_shapes(sizes)
        allocations: list[tuple[Any, ...]] = []
        for shape, result in zip(shapes, signature.results, strict=True):
            large = math.prod(shape) * result.dtype.itemsize >= _ALIGNED_RESULT_BYTES
            allocations.append((arrays.aligned_empty if large else np.empty, shape, result.dtype))
        every = enumerate(
            zip((*given, *shapes), (*signature.inputs, *signature.results), strict=True)
        )
        forms = [(s, p.dtype, n >= len(given) or n in signature.updated) for n, (s, p) in every]
        values = [sizes[name] for name in signature.sizes]
        if len(self._bindings) >= _MAX_BINDINGS:
            self._bindings.clear()
        binding = self._bindings[given + passed] = Binding(
            tuple(map(ctypes.c_int64, values)),
            shapes,
            tuple(allocations),
            self._workspace.at(sizes),
            shortcut.plan(self._address, values, forms),
        )
        return binding

    def _allocate(self, binding: Binding) -> list[Array]:
        try:
            return [make(shape, dtype) for make, shape, dtype in binding.allocations]
        except MemoryError as error:
            raise OutOfMemory(f"no memory for the result: {error}") from None

    def _take_workspace(self, binding: Binding) -> Workspace:
        try:
            if (workspace := self._idle.pop()).size >= binding.workspace:
                return workspace
        except IndexError:
            pass
        try:
            return Workspace(arrays.long_lived_empty((binding.workspace,), U8), self._pool)
        except (MemoryError, ValueError):
            raise OutOfMemory(f"no memory for a workspace of {binding.workspace} bytes") from None

    def _launch(self, binding: Binding, pointers: Iterable[ctypes.c_void_p]) -> None:
        workspace = self._take_workspace(binding)
        call = structured.StructuredCall(self._signature) if self._signature.bound else None
        try:
            extras = call.arguments if call else ()
            status = self._run(*pointers, *binding.sizes, *workspace.arguments, *extras)
        finally:
            self._idle.append(workspace)
        if status:
            sizes = dict(zip(self._signature.sizes, (s.value for s in binding.sizes), strict=True))
            raise self._error(status, sizes | (call.sizes if call else {}))

    def _error(self, status: int, sizes: dict[str, int]) -> BaseException:
        if status in self._failures:
            return self._failures[status].error(sizes)
        if status == abi.INTERRUPTED:
            return structured.interruption()
        if status == abi.OUT_OF_MEMORY:
            return OutOfMemory("no memory for the threads' scratch")
        return InvalidValue(f"the program refused these sizes, with status {status}")


def _is_dense(array: Array) -> bool:
    return not ~array.flags.num & shortcut.DENSE
