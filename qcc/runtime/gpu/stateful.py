"""Calls a program again and again, while the inputs that it updates stay on the GPU.

Its other inputs go over in one copy, along with the sizes that only its kernels need. So a CUDA
graph that is recorded once serves every value of those, as the position in a cache.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Protocol

import numpy as np

from qcc.runtime import plan
from qcc.runtime.gpu import staged
from qcc.runtime.gpu.code import Binding, Code
from qcc.runtime.gpu.launches import SizedLaunch
from qcc.support.arrays import as_bytes
from qcc.symbolic.dtypes import I64, U8, Array

_ALIGNMENT = 256
_MOST_GRAPHS = 32


class Device(staged.Session, Protocol):
    """A GPU or the simulator, with memory that lasts from call to call."""

    def active(self) -> AbstractContextManager[Any]: ...
    def clear(self, address: int, size: int) -> None: ...
    def copy(self, target: int, source: int, size: int) -> None: ...
    def prepared(
        self, steps: Sequence[SizedLaunch], bases: Sequence[int], as_graph: bool
    ) -> Callable[[], object]: ...


@dataclass(frozen=True)
class _Call:
    binding: Binding
    header: int
    """The address of the sizes, and after them of the inputs that are copied."""
    offsets: Sequence[int]
    results: Sequence[int]
    arena: int
    run: Callable[[], object]


class Stateful:
    def __init__(self, code: Code, device: Device, shapes: Mapping[int, tuple[int, ...]]):
        """`shapes` has those of the inputs that stay, by their numbers. They start as zeros."""
        code.refuse_if_it_waits("kept on the GPU")
        self._code, self._device, self._shapes = code, device, shapes
        signature, self._calls = code.signature, dict[object, _Call]()
        shaped = (code.arena, *(size for result in signature.results for size in result.shape))
        needed = {var.key for size in shaped for var in size.variables}
        self._free = [n for n in plan.kernel_sizes(code.steps, signature) if n not in needed]
        self._scratch, self._capacity = 0, 0
        self._bytes = {
            n: math.prod(s) * signature.inputs[n].dtype.itemsize for n, s in shapes.items()
        }
        with device.active():
            self._kept = {n: device.allocate(size) for n, size in self._bytes.items()}
            for number, size in self._bytes.items():
                device.clear(self._kept[number], size)

    def copy_from(self, other: "Stateful") -> None:
        with self._device.active():
            for number, size in self._bytes.items():
                self._device.copy(self._kept[number], other._kept[number], size)

    def read_input(self, number: int, array: Array) -> Array:
        with self._device.active():
            self._device.read(self._kept[number], as_bytes(array))
        return array

    def write_input(self, number: int, array: Array) -> None:
        with self._device.active():
            self._device.write(self._kept[number], as_bytes(array))

    def call(self, inputs: Sequence[Array], sizes: Mapping[str, int], as_graph: bool) -> None:
        """Starts a call on the inputs that do not stay. `as_graph` is for shapes that recur."""
        fixed = {name: 0 if name in self._free else value for name, value in sizes.items()}
        key = *(array.shape for array in inputs), *fixed.items()
        with self._device.active():
            call = self._last = self._calls.pop(key, None) or self._prepare(inputs, fixed, as_graph)
            if as_graph:
                self._calls[key] = call  # last, as the most recently used
            if len(self._calls) > _MOST_GRAPHS:
                del self._calls[next(iter(self._calls))]
            self._code.signature.check_requirements(call.binding.sizes | dict(sizes))
            header = np.zeros(call.offsets[-1], U8)
            free = np.array([sizes[name] for name in self._free], I64)
            for offset, array in zip(call.offsets, (free, *inputs), strict=False):
                header[offset:][: array.nbytes] = as_bytes(array)
            self._device.write(call.header, header)
            call.run()
            call.binding.check(self._device.read, call.arena)

    def read(self, number: int, array: Array, first: int = 0) -> Array:
        """Waits for the last call, and fills an array from a result, starting at an element."""
        with self._device.active():
            self._device.read(self._last.results[number] + first * array.itemsize, as_bytes(array))
        return array

    def _prepare(self, inputs: Sequence[Array], sizes: Mapping[str, int], as_graph: bool) -> _Call:
        code, signature, given = self._code, self._code.signature, iter(inputs)
        numbers = range(len(signature.inputs))
        shapes = tuple(self._shapes[n] if n in self._kept else next(given).shape for n in numbers)
        binding = code.bind(shapes, tuple(sizes[item.size] for item in signature.size_arguments))
        pairs = zip(binding.shapes, signature.results, strict=True)
        results = [math.prod(shape) * result.dtype.itemsize for shape, result in pairs]
        copied = [I64.itemsize * len(self._free), *(array.nbytes for array in inputs)]
        padded = (size + -size % _ALIGNMENT for size in (*copied, *results, binding.arena))
        *offsets, total = accumulate(padded, initial=0)
        start = self._room(total)
        header, *addresses = (start + offset for offset in offsets)
        places = iter(addresses)
        bases = [self._kept[n] if n in self._kept else next(places) for n in numbers]
        *outputs, arena = places
        bases += [*outputs, *self._device.constants(), arena]
        steps = [self._indirect(step, header) for step in code.launches(binding)]
        run = self._device.prepared(steps, bases, as_graph)
        return _Call(binding, header, offsets[: len(copied) + 1], outputs, arena, run)

    def _indirect(self, step: SizedLaunch, header: int) -> SizedLaunch:
        """Passes each size in the header as minus its address, which tells a kernel to load it."""
        places = {name: header + I64.itemsize * n for n, name in enumerate(self._free)}
        named = zip(self._code.signature.all_sizes, step.sizes, strict=True)
        sizes = (2**64 - places[name] if name in places else value for name, value in named)
        return replace(step, sizes=tuple(sizes))

    def _room(self, size: int) -> int:
        """Graphs still use the old scratch, so it stays. Doubling keeps that waste in bounds."""
        if size > self._capacity:
            capacity = max(size, 2 * self._capacity)
            self._scratch, self._capacity = self._device.allocate(capacity), capacity
        return self._scratch
