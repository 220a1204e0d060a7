"""Calls compiled code on tensors. A CPU's are passed by address, with no array in between."""

from collections.abc import Sequence
from typing import Any

import torch

from qcc.api.program import MAX_THREADS
from qcc.frontend.aten.subgraph import Interface, Order, Result
from qcc.runtime import loading
from qcc.runtime.executable import Executable
from qcc.support.errors import InvalidValue, Unavailable
from qcc.torch.options import BackendOptions

_MOST_LAYOUTS = 1024


class Compiled:
    def __init__(
        self,
        executable: Executable,
        interface: Interface,
        device: torch.device,
        options: BackendOptions,
    ):
        self._executable, self._interface = executable, interface
        self._device, self._options = device, options
        self.updates = executable.signature.updated
        self._calls: dict[int, Any] = {}
        self._layouts: dict[tuple[int, ...], list[tuple[list[int], list[int]]]] = {}
        if not options.simulate and (problem := loading.lacking(executable)):
            raise Unavailable(problem)
        self._callable()

    def _callable(self) -> Any:
        threads = self._options.threads or min(torch.get_num_threads(), MAX_THREADS)
        if threads not in self._calls:
            self._calls[threads] = loading.callable_for(
                self._executable, threads, self._options.simulate
            )
        return self._calls[threads]

    def __call__(self, arguments: Sequence[Any], symbols: Sequence[int]) -> list[torch.Tensor]:
        """Raises `InvalidValue` before anything is written, unless an index is out of range."""
        inputs = self._inputs(arguments)
        sizes = tuple([max(symbols[number] * sign, 0) for number, sign in self._interface.sizes])
        layouts = self._layouts.get(sizes) or self._layouts_at(sizes)
        pairs = list(zip(self._interface.results, layouts, strict=True))
        results = [self._empty(result, *layout) for result, layout in pairs]
        if self._executable.on_gpu:
            out = [_in_memory_order(t, r.order) for t, (r, _) in zip(results, pairs, strict=True)]
            self._callable()((*inputs, *sizes), tuple(out) or None)
        else:
            addresses = [tensor.data_ptr() for tensor in (*inputs, *results)]
            self._callable().at_addresses(tuple([t.shape for t in inputs]), sizes, addresses)
        for number, (result, (shape, strides)) in enumerate(pairs):
            if result.order is None and all(strides):
                results[number] = (
                    results[number].new_empty_strided(shape, strides).copy_(results[number])
                )
        return results

    def _inputs(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        inputs: list[torch.Tensor] = []
        for number, dtype, order in self._interface.inputs:
            if (tensor := arguments[number]).dtype is not dtype:
                raise InvalidValue(f"a tensor is {tensor.dtype}, and was traced as {dtype}")
            inputs.append(_in_memory_order(tensor, order))
        if not all(inputs[number].is_contiguous() for number in self.updates):
            raise InvalidValue(
                "a tensor that is updated in place has other strides than were traced"
            )
        return [tensor if tensor.is_contiguous() else tensor.contiguous() for tensor in inputs]

    def _empty(self, result: Result, shape: list[int], strides: list[int]) -> torch.Tensor:
        if result.order is None:
            return torch.empty(shape, dtype=result.dtype, device=self._device)
        return torch.empty_strided(shape, strides, dtype=result.dtype, device=self._device)

    def _layouts_at(self, values: tuple[int, ...]) -> list[tuple[list[int], list[int]]]:
        names = (argument.size for argument in self._executable.signature.size_arguments)
        sizes = dict(zip(names, values, strict=True))
        if len(self._layouts) >= _MOST_LAYOUTS:
            self._layouts.clear()
        layouts = self._layouts[values] = [
            ([size.at(sizes) for size in r.shape], [stride.at(sizes) for stride in r.strides])
            for r in self._interface.results
        ]
        return layouts


def _in_memory_order(tensor: torch.Tensor, order: Order | None) -> torch.Tensor:
    return tensor if order is None else tensor.permute(order)
