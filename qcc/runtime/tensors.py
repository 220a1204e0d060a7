"""Calls a program on PyTorch tensors, for `torch.compile` and for programs as its operators.

Those callers allocate the results themselves, and PyTorch has dealt with aliasing and autograd. So
a CPU's tensors are passed by address. Any other call takes the ordinary way, with all its checks.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qcc.runtime.signature import Signature


class TensorCall:
    def __init__(self, signature: Signature, call: Callable[[Any, Any], Any]):
        """`call` is what `loading.callable_for` gives."""
        self._signature, self._call = signature, call
        self._at_addresses: Any = getattr(call, "at_addresses", None)
        torch = sys.modules["torch"]
        self._dtypes = [getattr(torch, array.dtype.name, None) for array in signature.inputs]

    def __call__(self, inputs: Sequence[Any], sizes: tuple[int, ...], results: list[Any]) -> None:
        """`sizes` are not negative, and `results` are new and dense, as the signature has them."""
        dense = self._dense_on_cpu(inputs) if self._at_addresses else None
        if dense is None:
            self._call(self._signature.join(inputs, sizes), tuple(results) or None)
            return
        addresses = [tensor.data_ptr() for tensor in dense + results]
        self._at_addresses(tuple([tensor.shape for tensor in dense]), sizes, addresses)

    def allocating(self, inputs: Sequence[Any], sizes: tuple[int, ...]) -> list[Any]:
        """For a program that must allocate its results, since their sizes depend on data."""
        torch, given = sys.modules["torch"], [tensor.detach() for tensor in inputs]
        results = self._call(self._signature.join(given, sizes), None)

        def as_tensor(x: Any) -> Any:
            if not isinstance(x, np.ndarray):
                return x
            words = torch.from_numpy(x.view(f"i{x.itemsize}"))  # NumPy itself has no bfloat16
            return words.view(getattr(torch, x.dtype.name))

        return list(map(as_tensor, results if isinstance(results, tuple) else [results]))

    def _dense_on_cpu(self, inputs: Sequence[Any]) -> list[Any] | None:
        """Returns the inputs, with copies of those that have gaps, if they can go by address."""
        dense: list[Any] = []
        for tensor, dtype in zip(inputs, self._dtypes):  # noqa: B905
            if tensor.dtype is not dtype or not tensor.is_cpu:
                return None
            if not tensor.is_contiguous():
                if len(dense) in self._signature.updated:
                    return None
                tensor = tensor.contiguous()
            dense.append(tensor)
        return dense
