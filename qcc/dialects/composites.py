"""The graph ops that stay whole until `decompose`, which knows the target, expands them."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from xdsl.ir import Attribute
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.traits import Pure

from qcc.dialects.base import Op, expect
from qcc.dialects.fields import Flag, Literals, Numbers, Scalar, Text
from qcc.dialects.types import TensorType, check_result, dtype_of, memory_of
from qcc.symbolic import shapes
from qcc.symbolic.composites import SCALING_STEPS
from qcc.symbolic.dtypes import F32, F64, I8, I16, U8, Array
from qcc.symbolic.expr import ONE, Expr, product
from qcc.symbolic.memory import Memory


@irdl_op_definition
class ConvOp(Op):
    """Convolves a padded, channels-last input. The weights are indexed [group, K, output], where K
    runs over the taps and then the channels. The result is [batch, *position, group, output].

    %y = qcc.conv %x, %w taps [3] steps [2] dilations [1] : !qcc.tensor<f32[1, 1500, 1, 384]>

    The dtypes and `zero_points` are those of `qcc.matmul`. A call that is out of bounds fails.
    """

    name = "qcc.conv"
    lhs = operand_def(TensorType)
    rhs = operand_def(TensorType)
    taps = prop_def(Numbers)
    steps = prop_def(Numbers)
    dilations = prop_def(Numbers)
    zero_points = opt_prop_def(Numbers)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "%* 'taps' taps 'steps' steps 'dilations' dilations zero_points? :"

    @property
    def axes(self) -> list[tuple[Expr, int, int, int]]:
        """Each spatial axis's count of windows, taps, step and dilation."""
        counts = memory_of(self.result).shape[1:-2]
        return list(zip(counts, self.taps.data, self.steps.data, self.dilations.data, strict=True))

    def is_plain(self, taps: int, rank: int) -> bool:
        """Whether it has so many taps along so many axes, and no step, dilation or groups."""
        windows = [tuple(window) for _, *window in self.axes]
        return windows == [(taps, 1, 1)] * rank and memory_of(self.rhs).shape[0] == 1

    def check(self) -> None:
        x, w, y = (memory_of(value).shape for value in (self.lhs, self.rhs, self.result))
        options = self.taps.data, self.steps.data, self.dilations.data
        ranks = {len(x) - 2, len(y) - 3, *map(len, options)}
        expect(len(ranks) == 1 and len(w) == 3, "each axis needs its taps, step and dilation")
        in_range = all(1 <= number <= 2**20 for numbers in options for number in numbers)
        expect(in_range, "taps, steps and dilations are from 1 to 2^20")
        groups, k_size, outputs = w
        fits = groups.constant and groups * k_size == x[-1] * product(map(Expr.of, self.taps.data))
        expect(fits and x[-1].divisor % groups.at({}) == 0, "the weights do not fit the channels")
        expect(not self.zero_points or len(self.zero_points.data) == 4, "zero_points has 4 numbers")
        dtype = shapes.matmul_dtype(dtype_of(self.lhs), dtype_of(self.rhs))
        check_result(self.result, dtype, (x[0], *y[1:-2], groups, outputs))


@irdl_op_definition
class ScaledMatmulOp(Op):
    """Multiplies groups of codes, (..., groups, m, k) by (..., groups, k, n), scales each
    group's product in float32, and sums the groups.

    %y = qcc.scaled_matmul %x, %w, %x_scales, %w_scales scaling "mul mul" : !qcc.tensor<f32[m, 64]>

    The steps of `scaling` apply in order, to the operands that follow the codes. "mul" and "add"
    take one each, and "add_product" two. They broadcast to (..., groups, m, n).

    Codes of 16 bits must be scaled so that no sum leaves int32, since it would wrap.
    """

    LONGEST_GROUP: ClassVar = 256
    """A whole group of bytes must fit in a GPU's shared memory."""

    name = "qcc.scaled_matmul"
    lhs = operand_def(TensorType)
    rhs = operand_def(TensorType)
    factors = var_operand_def(TensorType)
    scaling = prop_def(Text)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "%* 'scaling' scaling :"

    def check(self) -> None:
        lhs, rhs, steps = memory_of(self.lhs), memory_of(self.rhs), self.scaling.data.split()
        is_wide = lhs.dtype == rhs.dtype == I16
        expect(is_wide or {lhs.dtype, rhs.dtype} <= {I8, U8}, "the codes are bytes, or both i16")
        expect(min(len(lhs.shape), len(rhs.shape)) >= 3, "the codes have an axis of groups")
        terms = shapes.matmul(lhs.shape, rhs.shape)
        short = lhs.shape[-1].constant in range(1, 2**16 if is_wide else self.LONGEST_GROUP + 1)
        expect(short and terms[-3].constant, f"groups are static, and up to {self.LONGEST_GROUP}")
        expect(set(steps) <= SCALING_STEPS.keys(), f"a step is one of {', '.join(SCALING_STEPS)}")
        count = sum(SCALING_STEPS[step] for step in steps)
        expect(count == len(self.factors), f"the steps take {count} operands after the codes")
        for factor in map(memory_of, self.factors):
            expect(factor.dtype == F32, "what scales is f32")
            shapes.broadcast_to(factor.shape, terms)
        check_result(self.result, F32, (*terms[:-3], *terms[-2:]))


@irdl_op_definition
class EitherOp(Op):
    """Two approximations of one value, of which `approximate` keeps the faster: the second where
    the target multiplies 16-bit floats on tensor cores, and otherwise the first.

    %y = qcc.either %in_integers, %in_halves : !qcc.tensor<f32[m, 64]>
    """

    name = "qcc.either"
    in_integers = operand_def(TensorType)
    in_halves = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "%* :"

    def check(self) -> None:
        for operand in self.operands:
            check_result(self.result, dtype_of(operand), memory_of(operand).shape)


@irdl_op_definition
class NormOp(Op):
    """Multiplies by `1 / sqrt(mean(x * x) + eps)`, over the given axes together. A `centred` one
    first subtracts the mean, since the difference of two sums would cancel.

    %y = qcc.norm %x, %eps axes [1] centred : !qcc.tensor<f32[m, 768]>

    With `statistic "mean"` or `"scale"` it gives that instead, with size 1 along the axes.
    """

    name = "qcc.norm"
    source = operand_def(TensorType)
    eps = operand_def(TensorType)
    axes = prop_def(Numbers)
    centred = opt_prop_def(Flag)
    statistic = opt_prop_def(Text)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "%* 'axes' axes centred? statistic? :"

    def check(self) -> None:
        source, axes, eps = memory_of(self.source), self.axes.data, memory_of(self.eps)
        expect(source.dtype in (F32, F64), f"a norm takes f32 or f64, got {source.dtype}")
        expect(Memory(eps.dtype, eps.shape) == Memory(source.dtype, ()), "eps is one such number")
        expect(set(axes) <= set(range(len(source.shape))), "there is no such axis")
        expect(list(axes) == sorted(set(axes)), "the axes must be in increasing order")
        shape = source.shape
        if self.statistic:
            known = ("scale", "mean") if self.centred else ("scale",)
            expect(self.statistic.data in known, f"its statistic is {' or '.join(known)}")
            shape = tuple(ONE if axis in axes else size for axis, size in enumerate(shape))
        check_result(self.result, source.dtype, shape)


@irdl_op_definition
class TransformOp(Op):
    """Gives `M x M'` over the first two axes, for a small matrix M whose rows follow each other in
    the table. Those are the transforms of Winograd's convolution.

    %v = qcc.transform %tiles [1.0, 1.0, 1.0, 0.0, 0.0, 1.0, -1.0, 1.0] : !qcc.tensor<f32[2, 2, n]>
    """

    LARGEST: ClassVar = 8

    name = "qcc.transform"
    source = operand_def(TensorType)
    table = prop_def(Literals)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "% table :"

    @classmethod
    def interpret(cls, fields: dict[str, Any], types: Sequence[Attribute], parser: Parser) -> None:
        fields["table"] = tuple(Scalar.parse(text, F32) for text in fields["table"])

    @property
    def matrix(self) -> Array:
        entries = np.array([entry.array for entry in self.table.data])
        return entries.reshape(memory_of(self.result).shape[0].at({}), -1)

    def check(self) -> None:
        source, result = memory_of(self.source), memory_of(self.result).shape
        expect(
            source.dtype == F32 and min(len(source.shape), len(result)) > 2, "it takes f32 tiles"
        )
        rows, columns = (shape[0].constant or 0 for shape in (result, source.shape))
        fits = 0 < rows * columns == len(self.table.data) and source.shape[1] == columns
        expect(fits and max(rows, columns) <= self.LARGEST, "the matrix does not fit the tiles")
        check_result(self.result, F32, (result[0], result[0], *source.shape[2:]))


OPS: list[type[Op]] = [ConvOp, ScaledMatmulOp, EitherOp, NormOp, TransformOp]
