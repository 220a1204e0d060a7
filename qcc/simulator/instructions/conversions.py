"""The cvt instruction."""

import numpy as np

from qcc.simulator.block import BITS, Step
from qcc.simulator.faults import Violation
from qcc.simulator.instructions.decoding import (
    Compute,
    any_bit,
    assign,
    instruction,
    integer_type,
    lanewise,
    moved,
)
from qcc.simulator.instructions.rounding import (
    FORMATS,
    TO_INTEGER,
    format_of,
    odd_sum,
    rectify,
    saturate,
    two_sum,
)
from qcc.simulator.operands import Operands
from qcc.simulator.parser import width_of

INTEGER = "([su](?:8|16|32|64))"
FLOAT = "(b?f16|f32|f64)"
SINGLE = FORMATS["f32"]


def convert(operands: Operands, to: str, kind: str, function: Compute, exact: bool = False) -> Step:
    """Returns a cvt step. Either register may be wider than its type: a source is truncated, and a
    result is extended."""
    first, second = operands.expect(2)
    target = operands.target(first, to, wider=to != "bf16")
    source = operands.source(second, kind, wider=kind != "bf16")
    narrow, wide = BITS[width_of(kind)], BITS[target.bits]

    def compute(a: np.ndarray) -> np.ndarray:
        return function(a.astype(narrow, copy=False)).astype(wide, copy=False)

    def propagate(values: list[np.ndarray], masks: list[np.ndarray]) -> np.ndarray:
        return any_bit([masks[0].astype(narrow)], wide)

    return assign(target, [source], compute, moved(compute, 1) if exact else propagate)


@instruction(f"cvt(.sat)?.{INTEGER}.{INTEGER}")
def integer_to_integer(operands: Operands, sat: str | None, to: str, kind: str) -> Step:
    new, old = integer_type(to), integer_type(kind)
    if not sat:
        return convert(operands, to, kind, lambda a: a.view(old).astype(new), exact=True)
    low = max(np.iinfo(new).min, np.iinfo(old).min)
    high = min(np.iinfo(new).max, np.iinfo(old).max)
    return convert(
        operands, to, kind, lambda a: np.minimum(np.maximum(a.view(old), low), high).astype(new)
    )


def long_to_float(x: np.ndarray, to: str, mode: str) -> np.ndarray:
    """Converts a 64-bit integer. It need not fit in float64, so it is rounded as the sum of its
    halves."""
    high, low = (x >> 32) * 2.0**32, (x & 0xFFFFFFFF).astype(np.float64)
    if to != "f64":
        return odd_sum(high, low)
    total, error = two_sum(high, low)
    wrong_side = {"rn": False, "rm": error < 0, "rp": error > 0, "rz": error * total < 0}[mode]
    return np.where(wrong_side, np.nextafter(total, np.copysign(np.inf, error)), total)


@instruction(f"cvt.(r[nzmp])(?:.ftz)?(.sat)?.{FLOAT}.{INTEGER}")
def integer_to_float(operands: Operands, mode: str, sat: str | None, to: str, kind: str) -> Step:
    old, form = integer_type(kind), format_of(to)

    def function(a: np.ndarray) -> np.ndarray:
        a = a.view(old)
        x = long_to_float(a, to, mode) if old.itemsize == 8 else a.astype(np.float64)
        return form.encode(saturate(x) if sat else x, mode)

    return convert(operands, to, kind, function)


@instruction(f"cvt.(r[nzmp])i(.ftz)?(?:.sat)?.{INTEGER}.{FLOAT}")
def float_to_integer(operands: Operands, mode: str, ftz: str | None, to: str, kind: str) -> Step:
    new, form = integer_type(to), format_of(kind)
    low, high, bits = np.iinfo(new).min, np.iinfo(new).max, width_of(to)
    nan = np.array(1 << bits - 1 if kind == "f64" or bits == 64 else 0, BITS[bits]).view(new)

    def function(a: np.ndarray) -> np.ndarray:
        x = TO_INTEGER[mode](form.decode(form.flush(a) if ftz and form is SINGLE else a))
        result = np.maximum(x, float(low)).astype(new)
        result[x >= float(high)] = high
        result[x != x] = nan
        return result

    return convert(operands, to, kind, function)


@instruction(f"cvt(?:.(r[nzmp])(i)?)?(.ftz)?(.sat)?.{FLOAT}.{FLOAT}")
def float_to_float(
    operands: Operands,
    mode: str | None,
    integral: str | None,
    ftz: str | None,
    sat: str | None,
    to: str,
    kind: str,
) -> Step:
    new, old = format_of(to), format_of(kind)
    if (integral and to != kind) or (not mode and width_of(to) < width_of(kind)):
        raise Violation("the rounding modifier is missing or does not suit these types")

    def function(a: np.ndarray) -> np.ndarray:
        x = old.decode(old.flush(a) if ftz and old is SINGLE else a)
        x = TO_INTEGER[mode](x) if mode and integral else x
        bits = new.encode(saturate(x) if sat else x, mode or "rn")
        return new.flush(bits) if ftz and new is SINGLE else bits

    return convert(operands, to, kind, function)


@instruction(
    "cvt.(rn|rz)((?:.relu|.satfinite)*).(b?f16(?:x2)?|tf32).f32",
    "cvt.(rna)((?:.satfinite)?).(tf32).f32",
)
def narrow_single(operands: Operands, mode: str, clamps: str, to: str) -> Step:
    form = format_of(to)

    def narrow(a: np.ndarray) -> np.ndarray:
        x = SINGLE.decode(a)
        x = rectify(x) if "relu" in clamps else x
        return form.encode(x.clip(-form.largest, form.largest) if "sat" in clamps else x, mode)

    if not to.endswith("x2"):
        return lanewise(operands, [to, "f32"], narrow)

    def propagate(values: list[np.ndarray], masks: list[np.ndarray]) -> np.ndarray:
        return pair(*(any_bit([mask], BITS[16]) for mask in masks))

    return lanewise(
        operands, [to, "f32", "f32"], lambda a, b: pair(narrow(a), narrow(b)), propagate
    )


def pair(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    return high.astype(np.uint32) << 16 | low


@instruction("cvt.pack.sat.([su])(16).s32", "cvt.pack.sat.([su])(2|4|8).s32.b32")
def pack_saturated(operands: Operands, sign: str, width: str) -> Step:
    bits = int(width)
    field = (1 << bits) - 1
    low = -(1 << bits - 1) if sign == "s" else 0

    def join(a: np.ndarray, b: np.ndarray, rest: np.ndarray | int = 0) -> np.ndarray:
        return (a & field) << bits | b & field | rest << 2 * bits

    def clamp(x: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(x.view(np.int32), low), low + field).view(np.uint32)

    def propagate(values: list[np.ndarray], masks: list[np.ndarray]) -> np.ndarray:
        return join(any_bit(masks[:1], BITS[32]), any_bit(masks[1:2], BITS[32]), *masks[2:])

    kinds = ["b32"] * (3 if bits == 16 else 4)
    return lanewise(operands, kinds, lambda a, b, *c: join(clamp(a), clamp(b), *c), propagate)
