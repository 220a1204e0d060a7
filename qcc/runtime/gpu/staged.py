"""Runs a call on NumPy arrays: copies them to a device, launches, and copies results back."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

from qcc.runtime import arguments
from qcc.runtime.gpu.code import Code, Plan
from qcc.runtime.launches import Step
from qcc.support.arrays import as_bytes
from qcc.symbolic.dtypes import Array


class Session(Protocol):
    """The interface to a GPU or the simulator, for the duration of one call."""

    def constants(self) -> Sequence[int]: ...
    def allocate(self, size: int) -> int: ...
    def write(self, address: int, data: Array) -> None: ...
    def read(self, address: int, data: Array) -> None: ...
    def launch(self, step: Step, bases: Sequence[int]) -> None: ...


def upload(session: Session, array: Array) -> int:
    address = session.allocate(array.nbytes)
    session.write(address, as_bytes(array))
    return address


def place(code: Code, plan: Plan, session: Session, inputs: Sequence[Array]) -> list[int]:
    """Uploads the inputs and allocates the rest. Returns the launches' base addresses."""
    pairs = zip(plan.shapes, code.signature.results, strict=True)
    return [
        *(upload(session, array) for array in inputs),
        *(session.allocate(math.prod(shape) * result.dtype.itemsize) for shape, result in pairs),
        *session.constants(),
        session.allocate(plan.arena),
    ]


def call(code: Code, session: Session, given: Sequence[Any], out: Any) -> Any:
    signature = code.signature
    given, sizes = signature.split(given)
    inputs = list(map(arguments.checked_input, signature.inputs, given))
    plan = code.plan(tuple(array.shape for array in inputs), sizes)
    outputs = None if out is None else arguments.checked_outputs(signature, out, plan.shapes, given)
    updates = arguments.checked_updates(signature, given)
    results = [
        arguments.empty(s, r.dtype) for s, r in zip(plan.shapes, signature.results, strict=True)
    ]
    bases = place(code, plan, session, inputs)
    arguments.mark_written(signature, given, out)
    for step in plan.steps:
        session.launch(step, bases)
    plan.check(session.read, bases[-1])
    for address, result in zip(bases[len(inputs) :], results, strict=False):
        session.read(address, as_bytes(result))
    for number in updates:
        session.read(bases[number], as_bytes(inputs[number]))
    arguments.write_back(updates, inputs)
    for output, result in zip(outputs or (), results, strict=False):
        output[...] = result
    return arguments.returned(results if out is None else out)
