"""Rewrites pointwise ops in the primitives that the target has.

LLVM would turn the others into scalar library calls. Afterwards, 16-bit floats are only moved and
converted: their arithmetic is done in float32 and rounded, which gives NumPy's bits. So do a
GPU's own sums and products of bfloat16, which stay.
"""

from collections.abc import Callable

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from qcc.dialects import module
from qcc.dialects.base import expect
from qcc.dialects.builder import Builder
from qcc.dialects.cloner import Cloner
from qcc.dialects.pointwise import ApplyOp, CastOp, LiteralOp
from qcc.dialects.types import TileType, dtype_of
from qcc.passes.settings import Settings
from qcc.passes.tile.math.casts import HALVES, cast
from qcc.passes.tile.math.formulas import FORMULAS, ROUNDINGS, Formula
from qcc.passes.tile.math.powers import power
from qcc.passes.tile.math.remainders import floor_divide, fmod, remainder
from qcc.passes.tile.math.trigonometry import arctan2, cos, sin, tan
from qcc.passes.tile.math.value import Value, where
from qcc.symbolic.dtypes import BF16, F32, F64
from qcc.symbolic.functions import FUNCTIONS, REDUCTIONS

Combine = Callable[[SSAValue, SSAValue], SSAValue]

_FORMULAS: dict[str, Formula] = FORMULAS | {
    formula.__name__: formula
    for formula in (sin, cos, tan, arctan2, power, fmod, remainder, floor_divide)
}


def expand_math(program: ModuleOp, settings: Settings) -> None:
    for function in module.bodies(program):
        _Expander(Builder(function.body.block), settings.target.native).rewrite(function)
        module.remove_unused(function.body.block)


def reducer(builder: Builder, native: frozenset[str], kind: str) -> Combine:
    """Returns a reduction's step in primitives, for tiles or vectors. Which of two zeros is the
    extreme does not matter to it, so it may use a GPU's one instruction."""

    def combine(first: SSAValue, second: SSAValue) -> SSAValue:
        if dtype_of(first) == F32 and f"fast_{REDUCTIONS[kind]}" in native:
            return builder.apply(f"fast_{REDUCTIONS[kind]}", first, second)
        return _apply(REDUCTIONS[kind], [Value(builder, native, v) for v in (first, second)]).ssa

    return combine


class _Expander(Cloner):
    def __init__(self, builder: Builder, native: frozenset[str]):
        super().__init__(builder)
        self.native = native

    def visit(self, op: Operation) -> None:
        if not isinstance(op, ApplyOp | CastOp) or not isinstance(op.result.type, TileType):
            return super().visit(op)
        inputs = [Value(self.builder, self.native, value) for value in self.flat(op.inputs)]
        if isinstance(op, CastOp):
            result = cast(inputs[0], dtype_of(op.result))
        else:
            result = _apply(op.FUNCTION.name, inputs)
        self.define(op.results, [result.ssa])


def _number(x: Value) -> float | None:
    op = x.ssa.owner
    with np.errstate(all="ignore"):
        return float(op.value.data.array.astype(F64)) if isinstance(op, LiteralOp) else None


def _apply(name: str, inputs: list[Value]) -> Value:
    x, dtype = inputs[0], inputs[-1].dtype
    if name == "keep":
        return x
    if dtype in HALVES and name in ("neg", "abs"):
        return (x.bits ^ -0x8000 if name == "neg" else x.bits & 0x7FFF).view(dtype)
    if dtype == BF16 and name in ("add", "sub", "mul") and "half_pairs" in x.native:
        return x.apply(name, inputs[1])
    if dtype in HALVES and name != "select":
        wide = [cast(v, F32) if (n := _number(v)) is None else v.like(n, F32) for v in inputs]
        result = _apply(name, wide)
        return cast(result, dtype) if result.dtype == F32 else result
    if name in ("maximum", "minimum") and (bound := _number(inputs[1])) is not None:
        if not np.isnan(bound):  # the usual case, which needs no test for NaN
            return where(x <= inputs[1] if name == "maximum" else x >= inputs[1], inputs[1], x)
    if name in ROUNDINGS and "round" not in x.native:
        return ROUNDINGS[name](x)
    optional = name == "fma" or FUNCTIONS[name].optional
    expect(not optional or name in x.native, f"this target has no {name}")
    return _FORMULAS[name](*inputs) if name in _FORMULAS else x.apply(name, *inputs[1:])
