"""Instructions that move, select and combine bits. They track undefined bits one by one."""

import functools

import numpy as np

from qcc.simulator.block import BITS, Step, all_bits
from qcc.simulator.instructions.decoding import (
    Compute,
    assign,
    bitwise,
    instruction,
    integer_type,
    lanewise,
    moved,
    together,
)
from qcc.simulator.operands import Operands, constant, elements
from qcc.simulator.parser import literal, width_of

SCALAR = "[bsu](?:16|32|64)|f32|f64"
LOGICAL = "(pred|b16|b32|b64)"


def move(operands: Operands, kinds: list[str], compute: Compute, data: int) -> Step:
    return lanewise(operands, kinds, compute, moved(compute, data))


@instruction(f"mov.(pred|{SCALAR})")
def mov(operands: Operands, kind: str) -> Step:
    target, source = operands.expect(2)
    if "," in target:
        return unpack(operands, kind, elements(target, *part_counts(kind)))
    if "," in source:
        return pack(operands, kind, elements(source, *part_counts(kind)))
    return move(operands, [kind] * 2, lambda a: a, 1)


def part_counts(kind: str) -> tuple[int, ...]:
    return (2, 4) if width_of(kind) > 16 else (2,)


def pack(operands: Operands, kind: str, parts: list[str]) -> Step:
    target = operands.target(operands.texts[0], kind)
    sources = [operands.source(part, f"b{target.bits // len(parts)}") for part in parts]

    def compute(*values: np.ndarray) -> np.ndarray:
        return np.array(values).T.ravel().view(BITS[target.bits])

    return assign(target, sources, compute, moved(compute, len(parts)))


def unpack(operands: Operands, kind: str, parts: list[str]) -> Step:
    source = operands.source(operands.texts[1], kind)
    bits = source.bits // len(parts)
    targets = [operands.target(part, f"b{bits}") for part in parts]

    def part(index: int) -> Step:
        def compute(a: np.ndarray) -> np.ndarray:
            return a.view(BITS[bits])[index :: len(parts)].copy()

        return assign(targets[index], [source], compute, moved(compute, 1))

    return together(targets, [part(index) for index in range(len(parts))])


@instruction(f"selp.({SCALAR})")
def select(operands: Operands, kind: str) -> Step:
    return move(operands, [kind, kind, kind, "pred"], lambda a, b, p: np.where(p, a, b), 2)


@instruction(f"(and|or).{LOGICAL}")
def and_or(operands: Operands, name: str, kind: str) -> Step:
    def propagate(values: list[np.ndarray], masks: list[np.ndarray]) -> np.ndarray:
        # A defined 0 settles an `and`, and a defined 1 an `or`.
        a, b = values if name == "and" else (~values[0], ~values[1])
        return (masks[0] | masks[1]) & (a | masks[0]) & (b | masks[1])

    compute = np.bitwise_and if name == "and" else np.bitwise_or
    return lanewise(operands, [kind] * 3, compute, propagate)


@instruction(f"xor.{LOGICAL}")
def xor(operands: Operands, kind: str) -> Step:
    return lanewise(operands, [kind] * 3, np.bitwise_xor, bitwise)


@instruction(f"not.{LOGICAL}")
def invert(operands: Operands, kind: str) -> Step:
    return lanewise(operands, [kind] * 2, np.invert, bitwise)


@instruction("lop3.b32")
def lop3(operands: Operands) -> Step:
    table = constant(operands.expect(5)[4])

    def compute(a: np.ndarray, b: np.ndarray, c: np.ndarray, _: np.ndarray) -> np.ndarray:
        result = np.zeros_like(a)
        for row in range(8):
            if table >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    def propagate(values: list[np.ndarray], masks: list[np.ndarray]) -> np.ndarray:
        # A bit is defined if no choice of the undefined inputs changes it.
        trials = [
            compute(*(v ^ masks[i] if row >> i & 1 else v for i, v in enumerate(values)))
            for row in range(8)
        ]
        return np.bitwise_or.reduce([trial ^ trials[0] for trial in trials])

    return lanewise(operands, ["b32"] * 5, compute, propagate)


@instruction("(shl).(b(?:16|32|64))", "(shr).([bsu](?:16|32|64))")
def shift(operands: Operands, name: str, kind: str) -> Step:
    dtype, bits = integer_type(kind), width_of(kind)
    # Like PTX, NumPy shifts everything out when the count reaches the width.
    apply = np.left_shift if name == "shl" else np.right_shift

    def compute(a: np.ndarray, count: np.ndarray) -> np.ndarray:
        return apply(a.view(dtype), np.minimum(count, bits).astype(dtype))

    return move(operands, [kind, kind, "u32"], compute, 1)


@instruction("shf.([lr]).(clamp|wrap).b32")
def funnel(operands: Operands, direction: str, mode: str) -> Step:
    def compute(low: np.ndarray, high: np.ndarray, count: np.ndarray) -> np.ndarray:
        count = np.minimum(count, 32) if mode == "clamp" else count & 31
        both = high.astype(np.uint64) << 32 | low
        return (both >> (32 - count if direction == "l" else count)).astype(np.uint32)

    return move(operands, ["b32"] * 4, compute, 2)


def low_bits(count: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return (dtype.type(1) << count) - 1


@instruction("bfe.([su](?:32|64))")
def extract(operands: Operands, kind: str) -> Step:
    bits = width_of(kind)

    def compute(a: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        start, length = start & 255, length & 255
        kept = low_bits(np.minimum(length, bits - np.minimum(start, bits)), a.dtype)
        field = a >> start & kept
        if kind[0] == "u":
            return field
        negative = (a >> np.minimum(start + length - 1, bits - 1) & 1 != 0) & (length != 0)
        return field | all_bits(negative, a.dtype) & ~kept

    return move(operands, [kind, kind, "u32", "u32"], compute, 1)


@instruction("bfi.(b32|b64)")
def insert(operands: Operands, kind: str) -> Step:
    def compute(a: np.ndarray, b: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        field = low_bits(length & 255, a.dtype) << (start & 255)
        return a << (start & 255) & field | b & ~field

    return move(operands, [kind, kind, kind, "u32", "u32"], compute, 2)


# A mode is the generic selector that each value of the control's low two bits stands for.
PERMUTE_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def permute_bytes(a: np.ndarray, b: np.ndarray, selector: np.ndarray) -> np.ndarray:
    nibbles = selector[:, None] >> np.array([0, 4, 8, 12], np.uint32)
    both = b.astype(np.uint64) << 32 | a
    chosen = (both[:, None] >> (nibbles & 7) * 8).astype(np.int8)
    return np.where(nibbles & 8, chosen >> 7, chosen).ravel().view(np.uint32)


@functools.cache
def fixed_permutation(selector: int) -> Compute:
    """Specializes `permute_bytes` for a constant selector, the usual case, which is faster."""
    nibbles = [selector >> shift & 15 for shift in (0, 4, 8, 12)]

    def compute(a: np.ndarray, b: np.ndarray, _: np.ndarray) -> np.ndarray:
        sources = a.view(np.int8), b.view(np.int8)
        result = np.empty(4 * len(a), np.int8)
        for index, nibble in enumerate(nibbles):
            chosen = sources[nibble >> 2 & 1][nibble & 3 :: 4]
            result[index::4] = chosen >> 7 if nibble & 8 else chosen
        return result.view(np.uint32)

    return compute


@instruction(f"prmt.b32(?:.({'|'.join(PERMUTE_MODES)}))?")
def permute(operands: Operands, mode: str | None) -> Step:
    if mode:
        table = np.array(PERMUTE_MODES[mode], np.uint32)
        return move(operands, ["b32"] * 4, lambda a, b, c: permute_bytes(a, b, table[c & 3]), 2)
    selector = literal(operands.expect(4)[3])
    compute = permute_bytes if selector is None else fixed_permutation(selector)
    return move(operands, ["b32"] * 4, compute, 2)


@instruction("popc.(b32|b64)")
def population(operands: Operands, kind: str) -> Step:
    return lanewise(operands, ["u32", kind], lambda a: np.bitwise_count(a).astype(np.uint32))


@instruction("clz.(b32|b64)")
def leading_zeros(operands: Operands, kind: str) -> Step:
    def compute(a: np.ndarray) -> np.ndarray:
        for count in 1, 2, 4, 8, 16, 32:
            a = a | a >> count
        return np.bitwise_count(~a).astype(np.uint32)

    return lanewise(operands, ["u32", kind], compute)


@instruction("brev.(b32|b64)")
def reverse(operands: Operands, kind: str) -> Step:
    def compute(a: np.ndarray) -> np.ndarray:
        bits = np.unpackbits(a.byteswap().view(np.uint8))
        return np.packbits(bits, bitorder="little").view(a.dtype)

    return move(operands, [kind] * 2, compute, 1)
