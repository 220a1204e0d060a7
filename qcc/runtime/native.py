"""Calls a program that was compiled for this CPU: one native call, with the GIL released."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qcc.core import arrays
from qcc.core.arrays import pointer
from qcc.core.dtypes import U8, Array
from qcc.core.errors import InvalidValue, OutOfMemory
from qcc.core.expr import Expr
from qcc.core.signature import Signature
from qcc.runtime import arguments, loader, pool

_DENSE = 0x101  # NumPy's flags C_CONTIGUOUS and ALIGNED
_ALIGNED_RESULT_BYTES = 2**14
"""Aligning a result takes a microsecond, which whole-line stores repay from about this size."""

_MAX_PLANS = 1024
_MAX_ARGUMENTS = 1000  # ctypes passes 1024


@dataclass(frozen=True, slots=True)
class Plan:
    """What follows from the shapes of the inputs."""

    sizes: tuple[ctypes.c_int64, ...]
    shapes: tuple[tuple[int, ...], ...]
    allocations: tuple[tuple[Any, ...], ...]
    workspace: int


class Native:
    def __init__(
        self,
        image: bytes,
        name: str,
        constants: Mapping[str, Array],
        signature: Signature,
        workspace: Expr,
        threads: int,
    ):
        if (
            count := sum(map(len, (signature.inputs, signature.results, signature.sizes)))
        ) > _MAX_ARGUMENTS:
            raise InvalidValue(
                f"at most {_MAX_ARGUMENTS} arrays and sizes can be passed, got {count}"
            )
        self._signature, self._workspace = signature, workspace
        self._dtypes = [parameter.dtype for parameter in signature.inputs]
        self._constants = {symbol: arrays.aligned(array) for symbol, array in constants.items()}
        imports = {symbol: arrays.address(array) for symbol, array in self._constants.items()}
        self._library = loader.link(image, imports, [f"{name}_run"])
        self._run = ctypes.CFUNCTYPE(ctypes.c_int32)(self._library[f"{name}_run"])
        self._pool = pool.pool(threads)
        self._plans: dict[tuple[tuple[int, ...], ...], Plan] = {}
        self._idle: list[tuple[int, Array, tuple[Any, ...]]] = []
        """Workspaces that no call is using, each with its size and its C arguments."""

    def __call__(self, given: Sequence[Any], out: Any) -> Any:
        inputs = given
        for value, dtype in zip(given, self._dtypes, strict=False):
            if (
                type(value) is not np.ndarray
                or value.dtype is not dtype
                or ~value.flags.num & _DENSE
            ):
                inputs = list(map(arguments.checked_input, self._signature.inputs, given))
                break
        shapes = tuple([array.shape for array in inputs])
        plan = self._plans.get(shapes) or self._plan(shapes)
        if out is not None or not plan.shapes:
            return self._call_into(plan, inputs, given, out)
        try:
            results = [make(shape, dtype) for make, shape, dtype in plan.allocations]
        except MemoryError as error:
            raise OutOfMemory(f"no memory for the result: {error}") from None
        self._launch(plan, inputs, results)
        return results[0] if len(results) == 1 else tuple(results)

    def _call_into(
        self, plan: Plan, inputs: Sequence[Array], given: Sequence[Any], out: Any
    ) -> Any:
        out = () if out is None else out
        updates = arguments.checked_updates(self._signature, given)
        outputs = arguments.checked_outputs(self._signature, out, plan.shapes, given)
        results = [np.empty(o.shape, o.dtype) if ~o.flags.num & _DENSE else o for o in outputs]
        self._launch(plan, inputs, results)
        arguments.write_back(updates, inputs)
        for output, result in zip(outputs, results, strict=True):
            if output is not result:
                output[...] = result
        return arguments.returned(out)

    def _plan(self, given: tuple[tuple[int, ...], ...]) -> Plan:
        sizes = self._signature.bind(given)
        shapes = tuple(result.shape_at(sizes) for result in self._signature.results)
        allocations: list[tuple[Any, ...]] = []
        for shape, result in zip(shapes, self._signature.results, strict=True):
            large = math.prod(shape) * result.dtype.itemsize >= _ALIGNED_RESULT_BYTES
            allocations.append((arrays.aligned_empty if large else np.empty, shape, result.dtype))
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
        values = tuple(ctypes.c_int64(sizes[name]) for name in self._signature.sizes)
        needed = self._workspace.at(sizes)
        plan = self._plans[given] = Plan(values, shapes, tuple(allocations), needed)
        return plan

    def _launch(self, plan: Plan, inputs: Sequence[Array], results: Sequence[Array]) -> None:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = None
        if workspace is None or workspace[0] < plan.workspace:
            workspace = self._allocate(plan.workspace)
        status = self._run(
            *map(pointer, inputs), *map(pointer, results), *plan.sizes, *workspace[2]
        )
        self._idle.append(workspace)
        if status:
            raise InvalidValue(f"the program refused these sizes, with status {status}")

    def _allocate(self, size: int) -> tuple[int, Array, tuple[Any, ...]]:
        memory = arguments.empty((size,), U8)
        return size, memory, (pointer(memory), ctypes.c_size_t(size), self._pool)
