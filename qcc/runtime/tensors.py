"""Calls a program on PyTorch tensors, for `torch.compile` and for programs as its operators.

Those callers allocate the results themselves, and PyTorch has dealt with aliasing and autograd. So
a CPU's tensors are passed by address. Any other call takes the ordinary way, with all its checks.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qcc.runtime.signature import Signature

Sizes = tuple[int, ...]


class TensorCall:
    def __init__(self, signature: Signature, call: Callable[[Any, Any], Any]):
        """`call` is what `loading.callable_for` gives."""
        self._signature, self._call = signature, call
        self._at_addresses: Any = getattr(call, "at_addresses", None)
        torch = sys.modules["torch"]
        self._dtypes = [getattr(torch, array.dtype.name, None) for array in signature.inputs]

    def __call__(self, inputs: Sequence[Any], sizes: Sizes, results: list[Any]) -> None:
        """`sizes` are not negative, and `results` are new and dense, as the signature has them."""
        if not self._at_addresses:
            return self._call_checked(inputs, sizes, results)
        # One loop and no helper, since each function or comprehension costs a tiny call 3%.
        shapes: list[Any] = []
        addresses: list[int] = []
        for tensor, dtype in zip(inputs, self._dtypes):  # noqa: B905
            if tensor.dtype is not dtype or not tensor.is_cpu:
                return self._call_checked(inputs, sizes, results)
            if not tensor.is_contiguous():
                return self._call_on_copies(inputs, sizes, results)
            shapes.append(tensor.shape)
            addresses.append(tensor.data_ptr())
        for tensor in results:
            addresses.append(tensor.data_ptr())
        return self._at_addresses(tuple(shapes), sizes, addresses)

    def _call_checked(self, inputs: Sequence[Any], sizes: Sizes, results: list[Any]) -> None:
        self._call(self._signature.join(inputs, sizes), tuple(results) or None)

    def _call_on_copies(self, inputs: Sequence[Any], sizes: Sizes, results: list[Any]) -> None:
        """Copies the inputs that have gaps, unless the program writes one of those."""
        if all(inputs[number].is_contiguous() for number in self._signature.updated):
            self([tensor.contiguous() for tensor in inputs], sizes, results)
        else:
            self._call_checked(inputs, sizes, results)

    def allocating(self, inputs: Sequence[Any], sizes: Sizes) -> list[Any]:
        """For a program that must allocate its results, since their sizes depend on data."""
        torch, given = sys.modules["torch"], [tensor.detach() for tensor in inputs]
        results = self._call(self._signature.join(given, sizes), None)

        def as_tensor(x: Any) -> Any:
            if not isinstance(x, np.ndarray):
                return x
            words = torch.from_numpy(x.view(f"i{x.itemsize}"))  # NumPy itself has no bfloat16
            return words.view(getattr(torch, x.dtype.name))

        return list(map(as_tensor, results if isinstance(results, tuple) else [results]))
