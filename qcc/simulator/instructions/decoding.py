"""The table of instructions, and the step that all lanewise instructions share."""

import functools
import re
from collections.abc import Callable, Sequence

import numpy as np

from qcc.simulator.block import BITS, Block, Register, Step, all_bits
from qcc.simulator.faults import Violation
from qcc.simulator.operands import Operands

Decoder = Callable[..., Step]
Compute = Callable[..., np.ndarray]
# Maps the sources' values and undefined bits to the result's undefined bits.
Propagation = Callable[[list[np.ndarray], list[np.ndarray]], np.ndarray]

PATTERNS: list[tuple[str, Decoder]] = []


def instruction(*patterns: str) -> Callable[[Decoder], Decoder]:
    """Registers a decoder, which gets the operands and then the pattern's groups.

    A pattern is a regular expression for a whole mnemonic, in which a dot stands for itself. So a
    modifier that no pattern names is refused, never ignored.
    """

    def register(decoder: Decoder) -> Decoder:
        PATTERNS.extend((pattern.replace(".", r"\."), decoder) for pattern in patterns)
        return decoder

    return register


@functools.cache
def find(mnemonic: str) -> tuple[Decoder, tuple[str | None, ...]]:
    for pattern, decoder in PATTERNS:
        if match := re.fullmatch(pattern, mnemonic):
            return decoder, match.groups()
    raise Violation(f"unknown instruction or modifier: {mnemonic}")


def lanewise(
    operands: Operands, kinds: Sequence[str], compute: Compute, propagate: Propagation | None = None
) -> Step:
    """Returns a step for operands of the given types, the first of which is the result."""
    first, *rest = operands.expect(len(kinds))
    sources = [operands.source(text, kind) for text, kind in zip(rest, kinds[1:], strict=True)]
    return assign(operands.target(first, kinds[0]), sources, compute, propagate)


def assign(
    target: Register,
    sources: list[Register],
    compute: Compute,
    propagate: Propagation | None = None,
) -> Step:
    """Returns a step that sets `target` to `compute(*sources)`. `propagate` gives the result's
    undefined bits. Without it, one undefined bit in a source makes the whole result undefined."""
    slots = [source.slot for source in sources]
    dtype = BITS[target.bits]

    def step(block: Block) -> None:
        values = [block.values[slot] for slot in slots]
        unknown = None
        for source in sources:
            if block.unknown[source.slot] is not None and block.undefined(source) is not None:
                masks = [mask_of(block, slot) for slot in slots]
                unknown = (
                    propagate(values, masks).view(dtype) if propagate else any_bit(masks, dtype)
                )
                break
        result = compute(*values)
        block.write(target, result if result.dtype is dtype else result.view(dtype), unknown)

    return step


def together(targets: list[Register], steps: list[Step]) -> Step:
    """Runs one step for each target, all of them on the registers as they were before."""

    def step(block: Block) -> None:
        results = []
        for (slot, _, _), part in zip(targets, steps, strict=True):
            before = block.values[slot], block.unknown[slot]
            part(block)
            results.append((slot, block.values[slot], block.unknown[slot]))
            block.values[slot], block.unknown[slot] = before
        for slot, value, unknown in results:
            block.values[slot], block.unknown[slot] = value, unknown

    return steps[0] if len(steps) == 1 else step


def mask_of(block: Block, slot: int) -> np.ndarray:
    unknown = block.unknown[slot]
    return np.zeros_like(block.values[slot]) if unknown is None else unknown


def any_bit(masks: list[np.ndarray], dtype: np.dtype) -> np.ndarray:
    return all_bits(np.any([mask != 0 for mask in masks], axis=0), dtype)


def moved(compute: Compute, data: int) -> Propagation:
    """Propagates undefined bits through an instruction that moves the bits of its first `data`
    sources as the others direct."""

    def propagate(values: list[np.ndarray], masks: list[np.ndarray]) -> np.ndarray:
        unknown = compute(*masks[:data], *values[data:])
        return unknown | any_bit(masks[data:], unknown.dtype) if masks[data:] else unknown

    return propagate


def bitwise(values: list[np.ndarray], masks: list[np.ndarray]) -> np.ndarray:
    return functools.reduce(np.bitwise_or, masks)


def carried(values: list[np.ndarray], masks: list[np.ndarray]) -> np.ndarray:
    """Propagates undefined bits through a sum or a product, which carries them upwards only."""
    unknown = bitwise(values, masks)
    return unknown | -unknown


def halfwise(values: list[np.ndarray], masks: list[np.ndarray]) -> np.ndarray:
    return all_bits(bitwise(values, masks).view(np.uint16) != 0, BITS[16])


@functools.cache
def integer_type(kind: str) -> np.dtype:
    """Returns the NumPy type of a PTX integer type, or of each half of a pair."""
    bits = int(kind[1:].removesuffix("x2"))
    return np.dtype(f"{'i' if kind[0] == 's' else 'u'}{bits // 8}")
