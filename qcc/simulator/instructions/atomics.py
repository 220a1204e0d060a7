"""Atomics, fences, and the instructions that order a launch with the one before it."""

from collections.abc import Callable

import numpy as np

from qcc.simulator.block import BITS, Block, Step
from qcc.simulator.faults import Violation
from qcc.simulator.instructions.collectives import REDUCERS
from qcc.simulator.instructions.decoding import instruction, integer_type
from qcc.simulator.instructions.transfers import resolve
from qcc.simulator.operands import Operands
from qcc.simulator.parser import width_of

_OPERATIONS: dict[str, Callable[..., np.ndarray]] = {
    **REDUCERS,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}
_MODIFIERS = "((?:.(?:relaxed|acquire|release|acq_rel|cta|gpu|sys|global|shared(?:::cta)?))*)"


def _flushed(x: np.ndarray) -> np.ndarray:
    return np.where(abs(x) < np.finfo(x.dtype).tiny, x * 0, x)


@instruction(f"(atom|red){_MODIFIERS}.({'|'.join(_OPERATIONS)}).([bsuf](?:32|64))")
def atomic(operands: Operands, form: str, modifiers: str, name: str, kind: str) -> Step:
    """The threads take their turns from the last to the first, which is as legal as any order."""
    if kind[0] == "f" and name != "add":
        raise Violation(f"{form}.{name} takes no floats")
    texts = operands.expect((form == "atom") + 2 + (name == "cas"))
    target = operands.target(texts[0], kind) if form == "atom" else None
    place, *values = texts[form == "atom" :]
    address, sources = operands.address(place), [operands.source(text, kind) for text in values]
    dtype = np.dtype(f"f{width_of(kind) // 8}") if kind[0] == "f" else integer_type(kind)
    words = set(modifiers.replace("::cta", "").split("."))
    is_wide = "cta" not in words  # whether it orders other blocks

    def update(space: str, old: np.ndarray, given: list[np.ndarray]) -> np.ndarray:
        if kind == "f32" and space == "global":
            return _flushed(_flushed(old) + _flushed(given[0]))
        return _OPERATIONS[name](old, *given).astype(dtype)

    def step(block: Block) -> None:
        memory, threads, addresses = block.spaces.memory, block.threads, address(block)
        given = [block.read(source, "the atomic's operand").view(dtype) for source in sources]
        if is_wide and words & {"release", "acq_rel"}:
            memory.release(threads)
        olds = np.empty(len(threads), dtype)
        for number in reversed(range(len(threads))):
            one = slice(number, number + 1)
            named = [(space, addresses[one]) for space in words & {"global", "shared"}]
            ((space, at),) = named or [(space, at) for space, _, at in resolve(addresses[one])]
            owner = {"global": memory, "shared": block.spaces.shared}.get(space)
            if owner is None:
                raise Violation("an atomic is in global or shared memory", int(threads[number]))
            cell = owner.atomic_cell(threads[one], at, dtype.itemsize).view(dtype)
            olds[number] = cell[0]
            cell[:] = update(space, olds[one], [value[one] for value in given])
        if is_wide and words & {"acquire", "acq_rel"}:
            memory.view.acquire(threads)
        if target:
            block.scatter(target, olds.view(BITS[target.bits]))

    return step


@instruction("fence(?:.sc|.acq_rel)?.(cta|gpu|sys)", "membar.(cta|gl|sys)")
def fence(operands: Operands, scope: str) -> Step:
    operands.expect(0)

    def step(block: Block) -> None:
        if scope != "cta":
            block.spaces.memory.view.acquire(block.threads)
            block.spaces.memory.release(block.threads)

    return step


@instruction("griddepcontrol.wait")
def wait_for_prerequisite(operands: Operands) -> Step:
    operands.expect(0)

    def step(block: Block) -> None:
        block.spaces.memory.view.waiting[block.threads] = False

    return step


@instruction("griddepcontrol.launch_dependents")
def launch_dependents(operands: Operands) -> Step:
    operands.expect(0)
    return lambda block: block.spaces.memory.let_dependents_start(block.threads)
