"""Runs a call on NumPy arrays: copies them to a device, launches, and copies results back."""

from collections.abc import Sequence
from typing import Any, Protocol

from qcc.runtime import arguments
from qcc.runtime.gpu.code import Binding, Code
from qcc.runtime.gpu.launches import Memory, SizedLaunch
from qcc.support.arrays import as_bytes
from qcc.symbolic.dtypes import Array


class Session(Memory, Protocol):
    """The interface to a GPU or the simulator, for the duration of one call."""

    def constants(self) -> Sequence[int]: ...
    def allocate(self, size: int) -> int: ...
    def write(self, address: int, data: Array) -> None: ...
    def launch(self, step: SizedLaunch, bases: Sequence[int]) -> None: ...


def upload(session: Session, array: Array) -> int:
    address = session.allocate(array.nbytes)
    session.write(address, as_bytes(array))
    return address


def place(code: Code, binding: Binding, session: Session, inputs: Sequence[Array]) -> list[int]:
    """Uploads the inputs and allocates the rest. Returns the launches' base addresses."""
    pairs = zip(binding.shapes, code.signature.results, strict=True)
    return [
        *(upload(session, array) for array in inputs),
        *(session.allocate_array(shape, result.dtype) for shape, result in pairs),
        *session.constants(),
        session.allocate(binding.arena),
    ]


def call(code: Code, session: Session, given: Sequence[Any], out: Any) -> Any:
    signature = code.signature
    given, sizes = signature.split(given)
    inputs = list(map(arguments.checked_input, signature.inputs, given))
    binding = code.bind(tuple(array.shape for array in inputs), sizes)
    outputs = (
        None if out is None else arguments.checked_outputs(signature, out, binding.shapes, given)
    )
    updates = arguments.checked_updates(signature, given)
    bases = place(code, binding, session, inputs)
    arena, follower = bases[-1], code.follower(binding, bases, session)
    arguments.mark_written(signature, given, out)
    for step in follower.launches(code.steps):
        session.launch(step, bases)
    binding.check(session.read, arena)
    results = [arguments.empty(r.shape_at(follower.sizes), r.dtype) for r in signature.results]
    for address, result in zip(bases[len(inputs) :], results, strict=False):
        session.read(address, as_bytes(result))
    for number in updates:
        session.read(bases[number], as_bytes(inputs[number]))
    arguments.write_back(updates, inputs)
    for output, result in zip(outputs or (), results, strict=False):
        output[...] = result
    return arguments.returned(results if out is None else out)
