"""Adapts a piece's tensors to its program, which sees each as dense, with its axes in the order
that they have in memory. Results get the strides that they would have in eager mode."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, cast

import torch

from qcc.frontend.aten.subgraph import Interface, Result
from qcc.runtime.signature import Signature
from qcc.runtime.tensors import TensorCall

_MOST_CACHED_SIZES = 1024
_empty_strided_cpu: Any = cast(Any, torch._C)._dynamo.guards._empty_strided_cpu
"""Inductor's allocator, which skips the dispatcher and takes a third of the time."""


class _Layout:
    """A result's shape and strides, at one call's sizes."""

    def __init__(self, result: Result, sizes: Mapping[str, int], device: torch.device):
        shape = tuple(size.at(sizes) for size in result.shape)
        strides = tuple(stride.at(sizes) for stride in result.strides)
        options: dict[str, Any] = {"dtype": result.dtype, "device": device}
        is_c_order = result.order is None or list(result.order) == sorted(result.order)
        self.permutation = None if is_c_order else result.order
        self.allocate = partial(torch.empty_strided, shape, strides, **options)
        if device.type == "cpu" and result.order is not None:
            self.allocate = partial(_empty_strided_cpu, shape, strides, result.dtype)
        self.with_gaps = None
        """Allocates the result, if it has gaps and so must be copied from a dense one."""
        if result.order is None:
            self.with_gaps = self.allocate if all(strides) else None
            self.allocate = partial(torch.empty, shape, **options)


class StrideAdapter:
    def __init__(self, interface: Interface, signature: Signature, device: torch.device):
        self._interface = interface
        names = [argument.size for argument in signature.size_arguments]

        @lru_cache(_MOST_CACHED_SIZES)
        def layouts(values: tuple[int, ...]) -> list[_Layout]:
            sizes = dict(zip(names, values, strict=True))
            return [_Layout(result, sizes, device) for result in interface.results]

        @lru_cache(_MOST_CACHED_SIZES)
        def size_arguments(symbols: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(max(symbols[number] * sign, 0) for number, sign in interface.sizes)

        self._layouts, self._sizes = layouts, size_arguments
        self._with_gaps = [n for n, result in enumerate(interface.results) if result.order is None]
        sizes = (size for result in interface.results for size in result.shape)
        self._are_sized = all(var.key in names for size in sizes for var in size.variables)
        """Whether the results can be allocated before the call."""

    def run(
        self, call: TensorCall, arguments: Sequence[Any], symbols: tuple[int, ...]
    ) -> list[torch.Tensor]:
        inputs: list[torch.Tensor] = []
        for number, order in self._interface.inputs:
            inputs.append(arguments[number] if order is None else arguments[number].permute(order))
        sizes = self._sizes(symbols)
        if not self._are_sized:
            pairs = zip(call.allocating(inputs, sizes), self._interface.results, strict=True)
            return [x.permute(_inverse(own.order)) if own.order else x for x, own in pairs]
        layouts = self._layouts(sizes)
        results: list[torch.Tensor] = []
        dense: list[torch.Tensor] = []
        for layout in layouts:
            result = layout.allocate()
            results.append(result)
            dense.append(result.permute(layout.permutation) if layout.permutation else result)
        call(inputs, sizes, dense)
        for number in self._with_gaps:
            if allocate := layouts[number].with_gaps:
                results[number] = allocate().copy_(results[number])
        return results


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
