"""Integer arithmetic."""

import numpy as np

from qcc.simulator.block import Block, Step, all_bits
from qcc.simulator.instructions.decoding import (
    Compute,
    carried,
    halfwise,
    instruction,
    integer_type,
    lanewise,
    mask_of,
)
from qcc.simulator.operands import Operands
from qcc.simulator.parser import width_of

INTEGER = "([su](?:16|32|64))"


@instruction(f"(add|sub).{INTEGER}", f"(mul).lo.{INTEGER}")
def wrapping(operands: Operands, name: str, kind: str) -> Step:
    compute = {"add": np.add, "sub": np.subtract, "mul": np.multiply}[name]
    return lanewise(operands, [kind] * 3, compute, carried)


@instruction(f"mad.lo.{INTEGER}")
def multiply_add(operands: Operands, kind: str) -> Step:
    return lanewise(operands, [kind] * 4, lambda a, b, c: a * b + c, carried)


@instruction("(add|sub).sat.s32")
def saturating(operands: Operands, name: str) -> Step:
    combine = np.add if name == "add" else np.subtract

    def compute(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        exact = combine(a.view(np.int32), b.view(np.int32), dtype=np.int64)
        return exact.clip(-(2**31), 2**31 - 1).astype(np.int32)

    return lanewise(operands, ["s32"] * 3, compute)


@instruction(f"(min|max).{INTEGER}", "(add|min|max).([su]16x2)")
def typed(operands: Operands, name: str, kind: str) -> Step:
    combine = {"add": np.add, "min": np.minimum, "max": np.maximum}[name]
    dtype = integer_type(kind)
    propagate = halfwise if kind.endswith("x2") else None
    return lanewise(
        operands, [kind] * 3, lambda a, b: combine(a.view(dtype), b.view(dtype)), propagate
    )


@instruction("(min|max).relu.(s32|s16x2)", "(min|max).(s32|s16x2).relu")
def rectified(operands: Operands, name: str, kind: str) -> Step:
    combine = np.minimum if name == "min" else np.maximum
    dtype = integer_type(kind)

    def compute(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.maximum(combine(a.view(dtype), b.view(dtype)), 0)

    return lanewise(operands, [kind] * 3, compute, halfwise if kind == "s16x2" else None)


@instruction("(abs|neg).(s(?:16|32|64))")
def sign(operands: Operands, name: str, kind: str) -> Step:
    dtype = integer_type(kind)
    if name == "neg":
        return lanewise(operands, [kind] * 2, np.negative, carried)
    return lanewise(operands, [kind] * 2, lambda a: np.abs(a.view(dtype)))


def product(kind: str, part: str) -> Compute:
    """Returns a function for the whole ("wide") or upper half ("hi") of a product, as bits."""
    bits, dtype = width_of(kind), integer_type(kind)
    wide = object if bits == 64 else integer_type(f"{kind[0]}{2 * bits}")

    def compute(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        whole = a.view(dtype).astype(wide) * b.view(dtype).astype(wide)
        if part == "wide":
            return whole.view(f"u{bits // 4}")
        return (whole >> bits).astype(dtype).view(a.dtype)

    return compute


@instruction(f"(mul|mad).(hi).{INTEGER}", "(mul|mad).(wide).([su](?:16|32))")
def long_multiply(operands: Operands, name: str, part: str, kind: str) -> Step:
    multiply = product(kind, part)
    result = f"b{2 * width_of(kind)}" if part == "wide" else kind
    if name == "mul":
        return lanewise(operands, [result, kind, kind], multiply)
    return lanewise(operands, [result, kind, kind, result], lambda a, b, c: multiply(a, b) + c)


@instruction(f"(div|rem).{INTEGER}")
def divide(operands: Operands, name: str, kind: str) -> Step:
    dtype = integer_type(kind)

    def compute(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        a, b = a.view(dtype), b.view(dtype)
        # Magnitudes as unsigned numbers hold even the most negative value.
        unsigned = f"u{dtype.itemsize}"
        quotient = (np.abs(a).view(unsigned) // np.abs(b).view(unsigned)).view(dtype)
        quotient = np.where((a < 0) != (b < 0), -quotient, quotient)
        return quotient if name == "div" else a - quotient * b

    inner = lanewise(operands, [kind] * 3, compute)
    target = operands.target(operands.texts[0], kind)
    divisor = operands.source(operands.texts[2], kind)

    def step(block: Block) -> None:
        by_zero = block.values[divisor.slot] == 0
        inner(block)
        if by_zero.any():  # The result is machine-specific, which is harmless until it is used.
            value = block.values[target.slot]
            block.write(target, value, mask_of(block, target.slot) | all_bits(by_zero, value.dtype))

    return step


@instruction("dp4a().([su])32.([su])32", "dp2a.(lo|hi).([su])32.([su])32")
def dot(operands: Operands, half: str, a_sign: str, b_sign: str) -> Step:
    a_type, b_type = integer_type(a_sign + ("16" if half else "8")), integer_type(b_sign + "8")
    chosen = {"": slice(4), "lo": slice(2), "hi": slice(2, 4)}[half]

    def compute(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        left = a.view(a_type).reshape(len(a), -1).astype(np.int32)
        return (left * b.view(b_type).reshape(-1, 4)[:, chosen]).sum(axis=1).astype(np.uint32) + c

    return lanewise(operands, ["b32"] * 4, compute)
