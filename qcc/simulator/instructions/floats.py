"""Floating-point arithmetic."""

import numpy as np

from qcc.simulator.block import Step
from qcc.simulator.instructions.decoding import Compute, halfwise, instruction, lanewise
from qcc.simulator.instructions.rounding import fma64, format_of, narrow_sum, rectify, saturate
from qcc.simulator.operands import Operands

HALVES = "b?f16(?:x2)?"
MODE = "r[nzmp]"


def float_step(
    operands: Operands,
    kind: str,
    count: int,
    function: Compute,
    mode: str = "rn",
    ftz: str | None = None,
    clamp: str | None = None,
) -> Step:
    """Returns a step that applies `function` to `count` float64 arrays, and rounds to `kind`."""
    form = format_of(kind)

    def compute(*sources: np.ndarray) -> np.ndarray:
        result = function(*map(form.decode, map(form.flush, sources) if ftz else sources))
        if clamp:
            result = saturate(result) if clamp == ".sat" else rectify(result)
        bits = form.encode(result, mode)
        return form.flush(bits) if ftz else bits

    propagate = halfwise if kind.endswith("x2") else None
    return lanewise(operands, [kind] * (count + 1), compute, propagate)


@instruction(
    f"(add|sub|mul)(?:.({MODE}))?(.ftz)?(.sat)?.(f32)",
    "(add|sub|mul)(?:.(rn))?(.ftz)?(.sat)?.(f16|f16x2)",
    "(add|sub|mul)(?:.(rn))?()().(f64|bf16|bf16x2)",
)
def arithmetic(
    operands: Operands, name: str, mode: str | None, ftz: str | None, sat: str | None, kind: str
) -> Step:
    # Narrow products are exact in float64, and narrow sums survive rounding to nearest twice.
    function: Compute = {"add": np.add, "sub": np.subtract, "mul": np.multiply}[name]
    if mode and mode != "rn" and name != "mul":
        function = directed_sum(mode, name == "sub")
    return float_step(operands, kind, 2, function, mode or "rn", ftz, sat)


def directed_sum(mode: str, subtract: bool) -> Compute:
    return lambda a, b: narrow_sum(a, -b if subtract else b, mode)


@instruction(
    f"(?:fma|mad).({MODE})(.ftz)?(.sat)?.(f32)",
    "fma.(rn)(.ftz)?(.sat|.relu)?.(f16|f16x2)",
    "fma.(rn)()(.relu)?.(bf16|bf16x2)",
)
def fused(operands: Operands, mode: str, ftz: str | None, clamp: str | None, kind: str) -> Step:
    return float_step(
        operands, kind, 3, lambda a, b, c: narrow_sum(a * b, c, mode), mode, ftz, clamp
    )


@instruction("(?:fma|mad).rn.f64")
def fused_double(operands: Operands) -> Step:
    return float_step(operands, "f64", 3, fma64)


def fast_divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """div.approx multiplies by a reciprocal, which the ISA says is zero past 2**126."""
    return np.where(np.abs(b) > 2.0**126, a * np.copysign(0, b), a / b)


@instruction(f"div.({MODE}|approx|full)(.ftz)?.(f32)", "div.(rn)().(f64)")
def divide(operands: Operands, mode: str, ftz: str | None, kind: str) -> Step:
    function = fast_divide if mode == "approx" else np.divide
    return float_step(operands, kind, 2, function, mode if mode[0] == "r" else "rn", ftz)


FUNCTIONS: dict[str, Compute] = {
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "abs": np.abs,
    "neg": np.negative,
}


@instruction(
    f"(rcp|sqrt).({MODE})(.ftz)?.(f32)",
    "(rcp|sqrt).(rn)().(f64)",
    "(rcp|sqrt|rsqrt|ex2|lg2|sin|cos).approx()(.ftz)?.(f32)",
    f"(tanh).approx()().(f32|{HALVES})",
    "(ex2).approx()().(f16|f16x2)",
    "(ex2).approx()(.ftz).(bf16|bf16x2)",
    "(abs|neg)()(.ftz)?.(f32|f16|f16x2)",
    "(abs|neg)()().(f64|bf16|bf16x2)",
)
def unary(operands: Operands, name: str, mode: str, ftz: str | None, kind: str) -> Step:
    return float_step(operands, kind, 1, FUNCTIONS[name], mode or "rn", ftz)


@instruction(
    "(min|max)(.ftz)?(.NaN)?.(f32|f16|f16x2)",
    "(min|max)()(.NaN)?.(bf16|bf16x2)",
    "(min|max)()().(f64)",
)
def extreme(operands: Operands, name: str, ftz: str | None, nan: str | None, kind: str) -> Step:
    if name == "min":
        choose, tie = np.minimum if nan else np.fmin, np.bitwise_or
    else:
        choose, tie = np.maximum if nan else np.fmax, np.bitwise_and

    def function(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        # -0 is below +0 here, which NumPy does not promise.
        tied = tie(a.view(np.uint64), b.view(np.uint64)).view(np.float64)
        chosen = np.where(a == b, tied, choose(a, b))
        # Nor does it promise to skip a signalling NaN.
        return chosen if nan else np.where(a != a, b, np.where(b != b, a, chosen))

    return float_step(operands, kind, 2, function, ftz=ftz)


@instruction("copysign.(f32|f64)")
def copysign(operands: Operands, kind: str) -> Step:
    sign = 1 << int(kind[1:]) - 1
    return lanewise(operands, [kind] * 3, lambda a, b: a & sign | b & sign - 1)
