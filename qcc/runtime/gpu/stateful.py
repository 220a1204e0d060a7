"""Calls a program again and again, while the inputs that it updates stay on the GPU.

Its other inputs go over in one copy. So a CUDA graph that is recorded once serves every value of
those, such as the positions in a cache.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, Protocol

import numpy as np

from qcc.runtime.gpu import staged
from qcc.runtime.gpu.code import Binding, Code
from qcc.runtime.gpu.launches import SizedLaunch
from qcc.support.arrays import as_bytes
from qcc.symbolic.dtypes import U8, Array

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
    """The address of the inputs that are copied."""
    offsets: Sequence[int]
    results: Sequence[int]
    arena: int
    run: Callable[[], object]


class Stateful:
    def __init__(self, code: Code, device: Device, shapes: Mapping[int, tuple[int, ...]]):
        """`shapes` has those of the inputs that stay, by their numbers. They start as zeros."""
        if code.signature.allocates:
            code.refuse_if_it_waits("kept on the GPU")
        self._code, self._device, self._shapes = code, device, shapes
        signature, self._calls = code.signature, dict[object, _Call]()
        self._scratch, self._capacity = 0, 0
        self._bytes = {
            n: math.prod(s) * signature.inputs[n].dtype.itemsize for n, s in shapes.items()
        }
        with device.active():
            self._kept = {n: device.allocate(size) for n, size in self._bytes.items()}
            for number, size in self._bytes.items():
                device.clear(self._kept[number], size)

    def copy_from(self, other: "Stateful") -> None:
        """Takes over the rows of inputs that had as many, or fewer."""
        with self._device.active():
            for number, size in other._bytes.items():
                self._device.copy(self._kept[number], other._kept[number], size)

    def copy_row(self, numbers: Sequence[int], target: int, source: int) -> None:
        """Copies along the first axis of some inputs."""
        with self._device.active():
            for number in numbers:
                start, size = self._kept[number], self._bytes[number] // self._shapes[number][0]
                self._device.copy(start + target * size, start + source * size, size)

    def call(self, inputs: Sequence[Array], sizes: Mapping[str, int], as_graph: bool) -> None:
        """Starts a call on the inputs that do not stay. `as_graph` is for shapes that recur."""
        key = *(array.shape for array in inputs), *sizes.items()
        with self._device.active():
            call = self._last = self._calls.pop(key, None) or self._prepare(inputs, sizes, as_graph)
            if as_graph:
                self._calls[key] = call  # last, as the most recently used
            if len(self._calls) > _MOST_GRAPHS:
                del self._calls[next(iter(self._calls))]
            header = np.zeros(call.offsets[-1], U8)
            for offset, array in zip(call.offsets, inputs, strict=False):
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
        copied = [array.nbytes for array in inputs]
        padded = (size + -size % _ALIGNMENT for size in (*copied, *results, binding.arena))
        *offsets, total = accumulate(padded, initial=0)
        start = self._room(total)
        places = (start + offset for offset in offsets)
        bases = [self._kept[n] if n in self._kept else next(places) for n in numbers]
        *outputs, arena = places
        bases += [*outputs, *self._device.constants(), arena]
        if code.needs_host:
            run = partial(self._follow, binding, bases)
        else:
            run = self._device.prepared(list(code.launches(binding)), bases, as_graph)
        return _Call(binding, start, offsets[: len(copied) + 1], outputs, arena, run)

    def _follow(self, binding: Binding, bases: list[int]) -> None:
        """Runs a plan that waits for sizes from the GPU, which no graph can hold."""
        for step in self._code.follower(binding, bases, self._device).launches(self._code.steps):
            self._device.launch(step, bases)

    def _room(self, size: int) -> int:
        """Graphs still use the old scratch, so it stays. Doubling keeps that waste in bounds."""
        if size > self._capacity:
            capacity = max(size, 2 * self._capacity)
            self._scratch, self._capacity = self._device.allocate(capacity), capacity
        return self._scratch
