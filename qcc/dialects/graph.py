"""The `qcc` dialect's ops on whole tensors: what a traced function becomes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.traits import Pure

from qcc.dialects import composites, routing
from qcc.dialects.base import Op, expect
from qcc.dialects.fields import (
    Elements,
    Exprs,
    Flag,
    Literals,
    Number,
    Numbers,
    Scalar,
    Subscripts,
    Text,
)
from qcc.dialects.paged_attention import PagedAttentionOp
from qcc.dialects.types import MemoryType, TensorType, check_result, dtype_of, memory_of
from qcc.symbolic import dtypes, shapes
from qcc.symbolic.constants import Constant
from qcc.symbolic.dtypes import Array, DType
from qcc.symbolic.expr import ONE, Expr, round_up
from qcc.symbolic.functions import FUNCTIONS, REDUCTIONS
from qcc.symbolic.memory import Memory
from qcc.symbolic.precision import LEVELS
from qcc.symbolic.shapes import Shape
from qcc.symbolic.subscripts import Equation


@irdl_op_definition
class ConstantOp(Op):
    """Holds data that is known when compiling. A constant stays this op at every level.

    %bias = qcc.constant [0.5, 1.0] : !qcc.tensor<f32[2]>
    %w = qcc.constant "9f2c41d07a5be3c8.npy" : !qcc.tensor<i8[768, 3072]>

    `label "fc1.weight"` is the model's own name for a matrix, which `weights=` goes by.
    """

    name = "qcc.constant"
    elements = prop_def(Elements)
    label = opt_prop_def(Text)
    result = result_def()
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "elements label? :"

    @classmethod
    def interpret(cls, fields: dict[str, Any], types: Sequence[Attribute], parser: Parser) -> None:
        memory, text = memory_of(types[0]), fields["elements"]
        expect(all(s.constant is not None for s in memory.padded), "a constant's shape is static")
        count = memory.elements.at({})
        if isinstance(text, str):
            folder = Path(parser.lexer.input.name).absolute().parent
            shape = None if memory.storage else tuple(size.at({}) for size in memory.shape)
            fields["elements"] = Constant.beside(folder, text, memory.dtype, count, shape)
            return
        expect(len(text) == count, f"the type has {count} elements, but {len(text)} are given")
        bits = [Scalar.parse(item, memory.dtype).bits for item in text]
        array = np.array(bits, dtypes.unsigned_like(memory.dtype)).view(memory.dtype)
        fields["elements"] = Constant.of(array)

    @property
    def array(self) -> Array:
        """The tensor's elements in its logical shape, with any packing undone."""
        memory, stored = memory_of(self.result), self.elements.data.array
        shape = [size.at({}) for size in memory.shape]
        return memory.storage.unpack(stored, shape) if memory.storage else stored.reshape(shape)


@irdl_op_definition
class CallOp(Op):
    """Calls the function of a layer, whose `qcc.constants` lists the arguments that are weights.

    %y = qcc.call "layer0" %x, %w : !qcc.tensor<f32[m, 768]>

    After `decompose`, `updates [2]` lists the operands that it writes in place.
    """

    name = "qcc.call"
    arguments = var_operand_def(MemoryType)
    callee = prop_def(Text)
    updates = opt_prop_def(Numbers)
    outputs = var_result_def(TensorType)
    SYNTAX: ClassVar = "callee %* updates? :?"


@irdl_op_definition
class RequireOp(Op):
    """Refuses a call whose run-time sizes make the predicate, an index expression, negative.

    qcc.require [131071 - k] "the sum could overflow int32"
    """

    name = "qcc.require"
    predicate = prop_def(Exprs)
    message = prop_def(Text)
    SYNTAX: ClassVar = "predicate message"

    def check(self) -> None:
        expect(len(self.predicate.data) == 1, "a requirement has one predicate")


@irdl_op_definition
class AssertOp(Op):
    """Fails the call if a kernel has found an index out of range and set this flag.

    qcc.assert %stray "an index in 'ids' is out of range"
    """

    name = "qcc.assert"
    flag = operand_def(MemoryType)
    message = prop_def(Text)
    SYNTAX: ClassVar = "% message"

    def check(self) -> None:
        expect(memory_of(self.flag) == Memory(dtypes.U8, ()), "a flag is one ui8")


@irdl_op_definition
class TakeOp(Op):
    """Gathers the slices that the indices pick along one axis. Negative indices count from the end.

    %rows = qcc.take %table, %ids axis 0 : !qcc.tensor<f32[m, 384]>

    An index out of range fails the call, with `message "text"` if there is one. With `clamped`, it
    picks the nearest end.
    """

    name = "qcc.take"
    table = operand_def(TensorType)
    indices = operand_def(TensorType)
    axis = prop_def(Number)
    clamped = opt_prop_def(Flag)
    message = opt_prop_def(Text)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "%* 'axis' axis clamped? message? :"

    def check(self) -> None:
        table, indices = memory_of(self.table), memory_of(self.indices)
        expect(indices.dtype == dtypes.I64, "indices are i64")
        check_result(
            self.result, table.dtype, shapes.take(table.shape, indices.shape, self.axis.data)
        )


@irdl_op_definition
class ScatterOp(Op):
    """Gives a tensor in which the slices that `qcc.take` would pick are replaced, in order.

    %keys = qcc.scatter %cache, %slots, %new axes [1, 2] : !qcc.tensor<f32[2, capacity, 64]>

    An index counts through the axes from the first number up to the second, as if they were one.
    `combine "sum"`, or another reduction, combines each value with the element that is there. The
    value may then have another dtype, to which the element is cast for each step. `clamped` is as
    for `qcc.take`. With `unordered`, any one of several values for a place may win.
    """

    name = "qcc.scatter"
    source = operand_def(TensorType)
    indices = operand_def(TensorType)
    value = operand_def(TensorType)
    axes = prop_def(Numbers)
    combine = opt_prop_def(Text)
    clamped = opt_prop_def(Flag)
    unordered = opt_prop_def(Flag)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "%* 'axes' axes combine? clamped? unordered? :"

    @property
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        """The source's sizes before the indexed axes, along them, and after them."""
        shape, (first, end) = memory_of(self.source).shape, self.axes.data
        return shape[:first], shape[first:end], shape[end:]

    def check(self) -> None:
        whole, indices, axes = memory_of(self.source), memory_of(self.indices), self.axes.data
        expect(len(axes) == 2 and 0 <= axes[0] < axes[1] <= len(whole.shape), "no such axes")
        expect(indices.dtype == dtypes.I64, "indices are i64")
        dtype = memory_of(self.value).dtype if self.combine else whole.dtype
        if self.combine:
            check_reduction(self.combine.data, dtype)
            expect(not self.unordered, "values are combined in order")
        before, _, after = self.shapes
        wanted = Memory(dtype, (*before, *indices.shape, *after))
        expect(memory_of(self.value) == wanted, f"the value must be {TensorType(wanted)}")
        check_result(self.result, whole.dtype, whole.shape)


@irdl_op_definition
class ScanOp(Op):
    """Gives the running reduction along one axis, from first to last.

    %totals = qcc.scan "sum" %x axis 1 : !qcc.tensor<f32[m, n]>
    """

    name = "qcc.scan"
    source = operand_def(TensorType)
    kind = prop_def(Text)
    axis = prop_def(Number)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "kind % 'axis' axis :"

    def check(self) -> None:
        source = memory_of(self.source)
        check_reduction(self.kind.data, source.dtype)
        expect(0 <= self.axis.data < len(source.shape), f"there is no axis {self.axis.data}")
        check_result(self.result, source.dtype, source.shape)


class SortingOp(Op):
    LONGEST: ClassVar = 2**31 - 1

    source = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "% :"

    def check(self) -> None:
        source = memory_of(self.source)
        expect(source.shape and source.dtype in dtypes.INTEGERS, "it sorts rows of integers")
        dtype = dtypes.I64 if isinstance(self, ArgsortOp) else source.dtype
        check_result(self.result, dtype, source.shape)


@irdl_op_definition
class SortOp(SortingOp):
    """Sorts integers along the last axis.

    %sorted = qcc.sort %keys : !qcc.tensor<i32[m, n]>
    """

    name = "qcc.sort"


@irdl_op_definition
class ArgsortOp(SortingOp):
    """Gives the positions that sort integers along the last axis. Equal ones keep their order.

    %order = qcc.argsort %keys : !qcc.tensor<i64[m, n]>
    """

    name = "qcc.argsort"


@irdl_op_definition
class ConcatOp(Op):
    """Joins tensors along one axis.

    %both = qcc.concat %a, %b axis 1 : !qcc.tensor<f32[m, 96]>
    """

    name = "qcc.concat"
    parts = var_operand_def(TensorType)
    axis = prop_def(Number)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "%* 'axis' axis :"

    def check(self) -> None:
        expect(len(set(map(dtype_of, self.parts))) == 1, "the parts have one element type")
        shape = shapes.concat([memory_of(part).shape for part in self.parts], self.axis.data)
        check_result(self.result, dtype_of(self.parts[0]), shape)


@irdl_op_definition
class MatmulOp(Op):
    """Multiplies the matrices in the last two axes; the batch axes broadcast.

    %acc = qcc.matmul %x, %w : !qcc.tensor<i32[m, 3072]>

    `zero_points [0, 0, -3, 5]` gives the lowest and highest zero point of each operand. Other ops
    subtract their terms, so this only tells `decompose` how large the final sum can be.

    `precision "high"` or `"fast"` allows this product what that option allows a whole program.
    """

    name = "qcc.matmul"
    lhs = operand_def(TensorType)
    rhs = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    zero_points = opt_prop_def(Numbers)
    hf32 = opt_prop_def(Flag)
    precision = opt_prop_def(Text)
    SYNTAX: ClassVar = "%* zero_points? hf32? precision? :"

    def check(self) -> None:
        expect(not self.precision or self.precision.data in LEVELS, "there is no such precision")
        expect(not self.zero_points or len(self.zero_points.data) == 4, "zero_points has 4 numbers")
        dtype = shapes.matmul_dtype(dtype_of(self.lhs), dtype_of(self.rhs))
        shape = shapes.matmul(memory_of(self.lhs).shape, memory_of(self.rhs).shape)
        check_result(self.result, dtype, shape)
        expect(not self.hf32 or dtype_of(self.lhs) == dtypes.F32, "hf32 goes only with f32")


@irdl_op_definition
class EinsumOp(Op):
    """Contracts two operands, or gives a view of one operand, such as its diagonal.

    %ur = qcc.einsum "ekjl,li->ekji" %u, %dx : !qcc.tensor<f64[n, 8, 8, 8]>
    """

    name = "qcc.einsum"
    inputs = var_operand_def(TensorType)
    letters = prop_def(Text)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "letters %* :"

    @property
    def equation(self) -> Equation:
        return Equation.parse(self.letters.data)

    def check(self) -> None:
        shape = self.equation.shape([memory_of(value).shape for value in self.inputs])
        types = [dtype_of(value) for value in self.inputs]
        check_result(self.result, shapes.matmul_dtype(*types) if types[1:] else types[0], shape)


@irdl_op_definition
class ReduceAxisOp(Op):
    """Takes the "sum", "prod", "max" or "min" along one axis, in any order, and removes it.

    %largest = qcc.reduce_axis "max" %x axis 1 : !qcc.tensor<f32[m]>

    A "max" or "min" of no elements is refused, unless `empty 1` makes it the reduction's identity.
    The order of an `unordered` sum may follow from the layout, and so from the other axes' sizes.
    """

    name = "qcc.reduce_axis"
    source = operand_def(TensorType)
    kind = prop_def(Text)
    axis = prop_def(Number)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    empty = opt_prop_def(Number)
    unordered = opt_prop_def(Flag)
    SYNTAX: ClassVar = "kind % 'axis' axis empty? unordered? :"

    def check(self) -> None:
        source, axis = memory_of(self.source), self.axis.data
        check_reduction(self.kind.data, source.dtype)
        expect(0 <= axis < len(source.shape), f"there is no axis {axis}")
        check_result(self.result, source.dtype, source.shape[:axis] + source.shape[axis + 1 :])


@irdl_op_definition
class SoftmaxOp(Op):
    """Computes `exp(x - max(x))` divided by its sum, over the given axes together.

    %p = qcc.softmax %scores axes [2] : !qcc.tensor<f32[12, m, n]>

    It works in float32 at least, and is held to an error bound rather than to an order of steps.
    """

    name = "qcc.softmax"
    source = operand_def(TensorType)
    axes = prop_def(Numbers)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "% 'axes' axes :"

    def check(self) -> None:
        source, axes = memory_of(self.source), self.axes.data
        expect(source.dtype in dtypes.FLOATS, f"softmax takes floats, got {source.dtype}")
        for axis in axes:
            expect(0 <= axis < len(source.shape), f"there is no axis {axis}")
        expect(list(axes) == sorted(set(axes)), "the axes must be in increasing order")
        check_result(self.result, source.dtype, source.shape)


@irdl_op_definition
class AttentionOp(Op):
    """Computes `softmax(q @ k.mT * scale) @ v` in float32, for shapes (..., heads, length, d).

    %y = qcc.attention %q, %k, %v, %scale causal window [512] : !qcc.tensor<f32[8, n, 64]>

    Each head of k and v serves as many adjacent heads of q. A scalar that caps the scores by tanh
    may follow the scale, and masks of the scores' shape, which apply in order. A float mask is
    added, and the sum rounded to its type. Where a boolean one is false, the score is replaced: by
    that mask's entry in `fills [-10000.0]`, or else by minus infinity.

    With `hf32`, its products round their operands as `qcc.matmul`'s do. Or q, k and v are i16
    codes, whose three tensors of steps, one for each row, follow the scale. The weights are then
    rounded too, and v is filled up to a multiple of 128 rows.

    Sinks may come last, of the shape (..., heads): each is a score that has no value.

    A query that sees no key gives zeros, or with `nan` what the formula gives. With `no_nan`, any
    query whose softmax is NaN gives zeros.
    """

    VALUE_BLOCK: ClassVar = 128

    name = "qcc.attention"
    q = operand_def(TensorType)
    k = operand_def(TensorType)
    v = operand_def(TensorType)
    scale = operand_def(TensorType)
    others = var_operand_def(TensorType)
    causal = opt_prop_def(Flag)
    window = opt_prop_def(Exprs)
    fills = opt_prop_def(Literals)
    nan = opt_prop_def(Flag)
    no_nan = opt_prop_def(Flag)
    hf32 = opt_prop_def(Flag)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "%* causal? window? fills? nan? no_nan? hf32? :"

    @classmethod
    def interpret(cls, fields: dict[str, Any], types: Sequence[Attribute], parser: Parser) -> None:
        if "fills" in fields:
            fields["fills"] = tuple(Scalar.parse(text, dtypes.F32) for text in fields["fills"])

    @property
    def masks(self) -> list[SSAValue]:
        return self._of_rank(len(memory_of(self.q).shape))

    @property
    def steps(self) -> list[SSAValue]:
        return self._of_rank(len(memory_of(self.q).shape) - 1)

    @property
    def sinks(self) -> SSAValue | None:
        return next(iter(self._of_rank(len(memory_of(self.q).shape) - 2)), None)

    @property
    def cap(self) -> SSAValue | None:
        return next(iter(self._of_rank(0)), None)

    def _of_rank(self, rank: int) -> list[SSAValue]:
        return [value for value in self.others if len(memory_of(value).shape) == rank]

    @property
    def group(self) -> int:
        """How many heads of q share one of k."""
        return shapes.attention_group(memory_of(self.q).shape, memory_of(self.k).shape) or 0

    def check(self) -> None:
        q, k, v = (memory_of(value).shape for value in (self.q, self.k, self.v))
        floats = map(dtype_of, [self.result] if self.steps else [*self.operands[:3], self.result])
        if self.steps:
            codes = {dtype_of(side) for side in (self.q, self.k, self.v)}
            wanted = [Memory(dtypes.F32, shape[:-1]) for shape in (q, k, k)]
            fit = codes == {dtypes.I16} and list(map(memory_of, self.steps)) == wanted
            expect(fit, "steps are an f32 for each row of i16 codes")
            expect(q[-1].divisor % 2 == 0, "rows of codes are whole pairs")
        expect(all(t in shapes.ATTENTION_DTYPES for t in floats), "it takes floats up to 32 bits")
        expect(len(q) == len(k) >= 3 and self.group, "the heads of k divide those of q")
        values = round_up(k[-2], self.VALUE_BLOCK) if self.steps else k[-2]
        expect(
            (*k[:-2], values) == v[:-1] and (q[:-3], q[-1]) == (k[:-3], k[-1]),
            "the shapes do not match",
        )
        fits = (shapes.is_attention_depth(d, shapes.DEEPEST_ATTENTION) for d in (k[-1], v[-1]))
        expect(all(fits), f"d is static, from 1 to {shapes.DEEPEST_ATTENTION}")
        count = len(self.masks) + len(self.steps) + bool(self.cap) + bool(self.sinks)
        expect(len(self.others) == count, "it has one cap and one tensor of sinks at most")
        sinks = not self.sinks or memory_of(self.sinks) == Memory(dtypes.F32, q[:-2])
        expect(sinks, "sinks are an f32 for each head")
        for number in filter(None, (self.scale, self.cap)):
            expect(memory_of(number) == Memory(dtypes.F32, ()), "a scale or a cap is one f32")
        kinds = [Memory(t, (*q[:-1], k[-2])) for t in (dtypes.BOOL, *shapes.ATTENTION_DTYPES)]
        fit = all(memory_of(mask) in kinds for mask in self.masks)
        expect(fit, "a mask is an i1 or a float for each score")
        booleans = sum(dtype_of(mask) == dtypes.BOOL for mask in self.masks)
        expect(not self.fills or len(self.fills.data) == booleans, "each i1 mask has one fill")
        expect(not (self.nan and self.no_nan), "nan and no_nan exclude each other")
        expect(
            not self.window or (self.causal and len(self.window.data) == 1),
            "a window is one causal size",
        )
        check_result(self.result, dtype_of(self.result), (*q[:-1], v[-1]))


def check_reduction(kind: str, dtype: DType) -> None:
    expect(kind in REDUCTIONS, f"a reduction is one of {', '.join(REDUCTIONS)}")
    FUNCTIONS[REDUCTIONS[kind]].result_dtype([dtype, dtype])


class ViewOp(Op):
    """A view gives its source's elements in another arrangement."""

    source = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "% :"

    def shape(self, source: Shape, declared: Shape) -> Shape:
        raise NotImplementedError

    def check(self) -> None:
        source = memory_of(self.source)
        shape = self.shape(source.shape, memory_of(self.result).shape)
        check_result(self.result, source.dtype, shape)


@irdl_op_definition
class TransposeOp(ViewOp):
    """Permutes the axes.

    %t = qcc.transpose %x [1, 0] : !qcc.tensor<i8[768, m]>

    `layout` asks that what is computed from the result keeps the source's order in memory.
    """

    name = "qcc.transpose"
    order = prop_def(Numbers)
    layout = opt_prop_def(Flag)
    SYNTAX: ClassVar = "% order layout? :"

    def shape(self, source: Shape, declared: Shape) -> Shape:
        return shapes.transpose(source, self.order.data)


@irdl_op_definition
class ReshapeOp(ViewOp):
    """Gives the same elements, in row-major order, another shape.

    %column = qcc.reshape %scale : !qcc.tensor<f32[m, 1]>
    """

    name = "qcc.reshape"

    def shape(self, source: Shape, declared: Shape) -> Shape:
        return shapes.reshape(source, declared)


@irdl_op_definition
class BroadcastOp(ViewOp):
    """Repeats a tensor along new leading axes and along those of size 1, as NumPy does.

    %rows = qcc.broadcast %bias : !qcc.tensor<f32[m, 64]>
    """

    name = "qcc.broadcast"

    def shape(self, source: Shape, declared: Shape) -> Shape:
        return shapes.broadcast_to(source, declared)


@irdl_op_definition
class SliceOp(ViewOp):
    """Slices or indexes every axis with constant subscripts, as NumPy does.

    %gate = qcc.slice %y[:, 0:64] : !qcc.tensor<f32[m, 64]>
    """

    name = "qcc.slice"
    subscripts = prop_def(Subscripts)
    SYNTAX: ClassVar = "% subscripts :"

    def shape(self, source: Shape, declared: Shape) -> Shape:
        return shapes.subscript(source, self.subscripts.data)


@irdl_op_definition
class WindowOp(ViewOp):
    """Takes a slice whose bounds have run-time sizes. A call that is out of bounds fails.

    %positions = qcc.window %table[0, 0] : !qcc.tensor<f32[length, 384]>
    %reversed = qcc.window %x[n - 1] steps [-1] : !qcc.tensor<f32[n]>

    `message "text"` gives that error's text. A step of 0 repeats an element.
    """

    name = "qcc.window"
    at = prop_def(Exprs)
    steps = opt_prop_def(Exprs)
    message = opt_prop_def(Text)
    SYNTAX: ClassVar = "% at steps? message? :"

    @property
    def strides(self) -> Sequence[Expr]:
        return self.steps.data if self.steps else [ONE] * len(self.at.data)

    def shape(self, source: Shape, declared: Shape) -> Shape:
        ranks = {len(source), len(declared), len(self.at.data), len(self.strides)}
        expect(len(ranks) == 1, "each axis needs one start and one step")
        return declared


@irdl_op_definition
class SlidingOp(ViewOp):
    """Views an axis as windows, which may overlap. Their elements become a new last axis.

    %taps = qcc.sliding %x axis 1 step 2 dilation 1 : !qcc.tensor<f32[8, n, 3]>

    Here `%taps[c, i, t]` is `%x[c, 2*i + t]`. A call that is out of bounds fails.
    """

    name = "qcc.sliding"
    axis = prop_def(Number)
    step = prop_def(Number)
    dilation = prop_def(Number)
    SYNTAX: ClassVar = "% 'axis' axis 'step' step 'dilation' dilation :"

    def shape(self, source: Shape, declared: Shape) -> Shape:
        axis, gaps = self.axis.data, (self.step.data, self.dilation.data)
        expect(0 <= axis < len(source) == len(declared) - 1, "it adds an axis to one that exists")
        expect(all(1 <= gap <= 2**20 for gap in gaps), "a step or a dilation is from 1 to 2^20")
        return (*shapes.take(source, declared[axis : axis + 1], axis), declared[-1])


@irdl_op_definition
class UpdateSliceOp(Op):
    """Gives a tensor in which a slice, as `qcc.window` would take it, is replaced by a value.

    %keys = qcc.update_slice %cache[0, past, 0] with %new : !qcc.tensor<f32[2, capacity, 64]>
    """

    name = "qcc.update_slice"
    source = operand_def(TensorType)
    value = operand_def(TensorType)
    at = prop_def(Exprs)
    steps = opt_prop_def(Exprs)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "% at steps? 'with' % :"

    @property
    def strides(self) -> Sequence[Expr]:
        return self.steps.data if self.steps else [ONE] * len(self.at.data)

    def check(self) -> None:
        whole, part = memory_of(self.source), memory_of(self.value)
        ranks = {len(whole.shape), len(part.shape), len(self.at.data), len(self.strides)}
        expect(len(ranks) == 1, "each axis needs one start and one step")
        expect(whole.dtype == part.dtype, "wrong element type")
        check_result(self.result, whole.dtype, whole.shape)


@irdl_op_definition
class CommitOp(Op):
    """Makes a value what the caller finds in an input after the call: `qcc.commit %keys to %cache`

    The function's `qcc.updates` names that input. Its other ops all see the input's old value.
    """

    name = "qcc.commit"
    value = operand_def(MemoryType)
    input = operand_def(TensorType)
    SYNTAX: ClassVar = "% 'to' %"

    def check(self) -> None:
        expect(
            memory_of(self.value) == memory_of(self.input), "the value must have the input's type"
        )


@irdl_op_definition
class DimOp(Op):
    """An expression of run-time sizes as a value, of any sign.

    %before = qcc.dim [1 - n] : !qcc.tensor<i64[]>
    """

    name = "qcc.dim"
    at = prop_def(Exprs)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "at :"

    def check(self) -> None:
        expect(len(self.at.data) == 1, "it takes one expression")
        check_result(self.result, dtypes.I64, ())


@irdl_op_definition
class IotaOp(Op):
    """Counts from a start, by a step: `%down = qcc.iota [n - 1, -1] : !qcc.tensor<i64[n]>`"""

    name = "qcc.iota"
    at = prop_def(Exprs)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX: ClassVar = "at :"

    def check(self) -> None:
        shape = memory_of(self.result).shape
        expect(
            len(self.at.data) == 2 and len(shape) == 1, "it takes a start and a step, for a vector"
        )
        check_result(self.result, dtypes.I64, shape)


Update = UpdateSliceOp | ScatterOp
"""The ops whose result can take the place of their first operand in memory."""

OPS: list[type[Op]] = [
    ConstantOp, RequireOp, MatmulOp, EinsumOp, ReduceAxisOp, SoftmaxOp,
    TransposeOp, ReshapeOp, BroadcastOp, SliceOp, WindowOp, TakeOp, ConcatOp, AssertOp,
    DimOp, IotaOp, CallOp, SlidingOp, UpdateSliceOp, CommitOp, ScatterOp, ScanOp, SortOp,
    ArgsortOp,
    AttentionOp, PagedAttentionOp, *composites.OPS, *routing.OPS,
]  # fmt: skip
