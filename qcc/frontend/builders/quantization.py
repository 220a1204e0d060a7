"""Builds quantization, matmul with zero points, and int4 packing from the other graph ops."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qcc.frontend import eager
from qcc.frontend.builders import arithmetic, conform, reductions, slicing, views
from qcc.frontend.builders.arithmetic import Operand, apply, cast
from qcc.frontend.builders.sizes import as_integer
from qcc.frontend.graph import Node, constant
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic import dtypes, shapes
from qcc.symbolic.dtypes import (
    F32,
    F64,
    FLOATS,
    I4,
    I8,
    I16,
    I32,
    I64,
    INTEGERS,
    U8,
    U16,
    U32,
    working_dtype,
)
from qcc.symbolic.expr import ONE, Expr

_CODES = (I8, U8, I16, U16, *dtypes.NARROW)


def _scale(scale: Operand, dtype: dtypes.DType = F32) -> Node:
    node = scale if isinstance(scale, Node) else cast(scale, dtype)
    if node.dtype not in FLOATS + dtypes.NARROW_FLOATS:
        raise InvalidType(f"scale must be a float, got {node.dtype}")
    return cast(node, F32, lazily=True) if node.dtype in dtypes.NARROW else node


def _integers(value: Operand, name: str) -> Node:
    small = isinstance(value, int) and abs(value) < 2**15
    node = (
        cast(value, I16 if small else I64) if isinstance(value, int) else arithmetic.strong(value)
    )
    if node.dtype not in INTEGERS + dtypes.NARROW_INTEGERS:
        raise InvalidType(f"{name} must be an integer, got {node.dtype}")
    return node


def _is_zero(node: Node) -> bool:
    return (values := eager.value_of(node)) is not None and not values.astype(bool).any()


def _along(node: Node, name: str, shape: shapes.Shape, axis: Any) -> Node:
    """Returns a parameter that broadcasts to `shape`. With an axis, a vector lies along it."""
    trailing = 0 if axis is None else len(shape) - 1 - views.axis_number(axis, len(shape))
    if len(node.shape) == 1:
        node = views.reshaped(node, (*node.shape, *[ONE] * trailing))
    try:
        return conform.broadcastable(node, shape)
    except InvalidValue:
        got, wanted = shapes.show(node.shape), shapes.show(shape)
        raise InvalidValue(f"{name}: shape {got} does not broadcast to {wanted}") from None


def quantize(x: Operand, scale: Operand, zero_point: Operand, dtype: Any, axis: Any) -> Node:
    x, dtype = arithmetic.strong(x), dtypes.as_dtype(dtype)
    scale = _scale(scale, working_dtype(x.dtype))
    if x.dtype not in FLOATS or dtype not in _CODES:
        codes = ", ".join(map(str, _CODES))
        raise InvalidType(
            f"quantize takes a float x and a dtype of {codes}; got {x.dtype} and {dtype}"
        )
    wide = F64 if F64 in (x.dtype, scale.dtype) else F32
    zero = _along(_integers(zero_point, "zero_point"), "zero_point", x.shape, axis)
    divisor = cast(_along(scale, "scale", x.shape, axis), wide)
    return to_codes(apply("div", cast(x, wide), divisor), zero, dtype)


def to_codes(
    quotient: Node, zero_point: Operand, dtype: dtypes.DType, finite: bool = False
) -> Node:
    """Returns `saturate(round(quotient) + zero_point)`."""
    if dtype in dtypes.NARROW_FLOATS:
        return saturated(_shifted(quotient, np.add, zero_point), dtype)
    wide, zero = working_dtype(quotient.dtype), _integers(zero_point, "zero_point")
    steps = apply("round", cast(quotient, wide))
    if eager.value_of(zero) is not None:
        _range(zero, "zero_point", dtypes.integer_range(dtype))
    if not _is_zero(zero):  # otherwise the cast alone takes NaN to 0
        if not finite:
            steps = apply("select", apply("ne", steps, steps), cast(0, wide), steps)
        steps = apply("add", steps, cast(zero, wide))
    return cast(steps, dtype)


def saturated(x: Node, dtype: dtypes.DType) -> Node:
    """Casts to a narrow float, whose largest value stands for any that is larger."""
    limit = dtypes.largest(dtype)
    return cast(
        arithmetic.clip(cast(x, F32), -limit if dtype != dtypes.E8M0 else 1 / limit, limit), dtype
    )


def _shifted(x: Node, ufunc: np.ufunc, zero_point: Operand) -> Node:
    """Applies the zero point of float codes, which is nearly always 0."""
    zero, wide = arithmetic.strong(zero_point), cast(x, F32, lazily=True)
    return wide if _is_zero(zero) else arithmetic.call(ufunc, wide, cast(zero, F32))


def multipliable(x: Node) -> Node:
    """Widens a narrow type, exactly, unless the matrix instructions take it."""
    return x if x.dtype == I4 else cast(x, dtypes.widened(x.dtype), lazily=True)


def dequantize(q: Operand, scale: Operand, zero_point: Operand, axis: Any, group_size: Any) -> Node:
    is_float, scale = isinstance(q, Node) and q.dtype in dtypes.NARROW_FLOATS, _scale(scale)
    q, zero = (
        arithmetic.strong(value) if is_float else _integers(value, name)
        for value, name in ((q, "q"), (zero_point, "zero_point"))
    )
    if group_size is not None:
        size = checked_group_size(group_size)
        differing = [
            a for a, (n, s) in enumerate(zip(q.shape, scale.shape, strict=False)) if n != s
        ]
        axis = views.axis_number([*differing, 0][0] if axis is None else axis, len(q.shape))
        scale = repeated(scale, "scale", q.shape, axis, size)
        zero = repeated(zero, "zero_point", q.shape, axis, size) if zero.shape else zero
    scale, zero = _along(scale, "scale", q.shape, axis), _along(zero, "zero_point", q.shape, axis)
    if is_float:
        q = _shifted(q, np.subtract, zero)
    elif not _is_zero(zero):
        exact = I32 if max(q.dtype.itemsize, zero.dtype.itemsize) < 4 else I64
        if q.dtype.itemsize > 4 or zero.dtype == dtypes.U64:
            exact = F64  # no integer type holds every difference
        q = apply("sub", cast(q, exact, lazily=True), cast(zero, exact))
    wide = working_dtype(scale.dtype)
    return cast(apply("mul", cast(q, wide, lazily=True), cast(scale, wide)), scale.dtype)


def checked_group_size(value: Any) -> int:
    if (size := as_integer(value, "group_size")) < 1:
        raise InvalidValue(f"group_size must be positive, got {size}")
    return size


def repeated(node: Node, name: str, shape: shapes.Shape, axis: int, size: int) -> Node:
    """Expands one value for each group into one for each element."""
    if (length := shape[axis].constant) is None:
        raise InvalidValue(f"the grouped axis must have a static size, got {shape[axis]}")
    before, groups, after = shape[:axis], Expr.of(-(-length // size)), shape[axis + 1 :]
    if node.shape != (*before, groups, *after):
        wanted = shapes.show((*before, groups, *after))
        raise InvalidValue(
            f"{name}: expected shape {wanted} for groups of {size}, got {shapes.show(node.shape)}"
        )
    size = min(size, max(length, 1))
    spread = Node(
        "broadcast",
        (views.expand_dims(node, axis + 1),),
        node.dtype,
        (*before, groups, Expr.of(size), *after),
    )
    joined = views.reshaped(spread, (*before, groups * size, *after))
    return slicing.index(joined, (*[slice(None)] * axis, slice(length)))


def unpack_int4(words: Operand) -> Node:
    words = arithmetic.strong(words)
    if words.dtype not in (I32, U32) or not words.shape:
        raise InvalidType(
            f"int4 words are an array of int32, got {words.dtype}{shapes.show(words.shape)}"
        )
    shifts = constant(np.arange(0, 32, 4, dtype=words.dtype))
    nibbles = cast(apply("shr", views.expand_dims(words, -1), shifts), I4)
    return views.reshaped(nibbles, (*words.shape[:-1], words.shape[-1] * 8))


def pack_int4(values: Operand) -> Node:
    values = _integers(values, "values")
    if values.dtype != I4 and values.array is None:
        raise InvalidType(f"a traced tensor must be int4 before it is packed, got {values.dtype}")
    if values.array is not None and values.dtype != I4 and values.array.size:
        if (low := int(values.array.min())) < -8 or (low := int(values.array.max())) > 7:
            raise InvalidValue(f"int4 holds -8 to 7, got {low}")
    why = f"the last axis must be a multiple of 8, got shape {shapes.show(values.shape)}"
    if not values.shape:
        raise InvalidValue(why)
    nibbles = apply("and", cast(views.grouped(values, 8, why), I32), cast(15, I32))
    return reductions.reduce(
        "sum", apply("shl", nibbles, constant(np.arange(0, 32, 4, dtype=I32))), -1
    )


def matmul(
    a: Operand,
    b: Operand,
    a_zero_point: Operand,
    b_zero_point: Operand,
    hf32: bool = False,
    substitute: Callable[[Node], Node] | None = None,
) -> Node:
    """Builds a matmul, whose zero points become rank-one terms:

    (a - x)(b - y) = ab - x sum(b) - y sum(a - x)

    `substitute` may give another op, such as a convolution, in place of the matmul `ab`.
    """
    a, b = (multipliable(arithmetic.strong(side)) for side in (a, b))
    if floats := a.dtype in FLOATS and b.dtype in FLOATS:
        wide = dtypes.as_dtype(np.add.resolve_dtypes((a.dtype, b.dtype, None))[2])
        a, b = cast(a, wide), cast(b, wide, lazily=True)
    dtype = shapes.matmul_dtype(a.dtype, b.dtype)
    if hf32 and a.dtype != F32:
        raise InvalidType(f"hf32 goes only with float32 operands, got {a.dtype}")
    if not a.shape or not b.shape:
        shapes.matmul(a.shape, b.shape)
    # As in NumPy, a vector is a row on the left and a column on the right.
    row, column = len(a.shape) == 1, len(b.shape) == 1
    a, b = views.expand_dims(a, 0) if row else a, views.expand_dims(b, 1) if column else b
    a, b = conform.for_matmul(a, b)
    shape = shapes.matmul(a.shape, b.shape)
    x = _zero_point(a_zero_point, "a_zero_point", a, -1)
    y = _zero_point(b_zero_point, "b_zero_point", b, -2)
    points = (*_range(x, "a_zero_point"), *_range(y, "b_zero_point"))
    if floats and any(points):
        raise InvalidType(f"zero points go only with integer operands, got {a.dtype}")
    fields = {"zero_points": points if any(points) else None, "hf32": bool(hf32) or None}
    result = Node("matmul", (a, b), dtype, shape, fields)
    result = substitute(result) if substitute else result
    wide_a = cast(a, I32, lazily=True)
    if not _is_zero(x):
        x = cast(x, I32)
        column_sums = reductions.reduce("sum", cast(b, I32, lazily=True), -2, keepdims=True)
        result, wide_a = apply("sub", result, apply("mul", x, column_sums)), apply("sub", wide_a, x)
    if not _is_zero(y):
        row_sums = reductions.reduce("sum", wide_a, -1, keepdims=True)
        result = apply("sub", result, apply("mul", cast(y, I32), row_sums))
    return views.squeeze(result, [-2] * row + [-1] * column)


def _zero_point(value: Operand, name: str, matrix: Node, k_axis: int) -> Node:
    """Returns a zero point that broadcasts: one for the matrix, or for each row or column."""
    shape = list(matrix.shape)
    shape[k_axis] = ONE
    node = _integers(value, name)
    if k_axis == -1 and len(shape) > 2 and node.shape == matrix.shape[:-1]:
        node = views.expand_dims(node, -1)
    return _along(node, name, tuple(shape), -3 - k_axis)


def _range(node: Node, name: str, allowed: tuple[int, int] = (-128, 255)) -> tuple[int, int]:
    if (values := eager.value_of(node)) is None:
        if node.dtype.itemsize > 1:
            raise InvalidType(f"a run-time {name} must be int4, int8 or uint8, got {node.dtype}")
        return dtypes.integer_range(node.dtype)
    values = values.astype(dtypes.widened(node.dtype))
    low, high = (int(values.min()), int(values.max())) if values.size else (0, 0)
    if low < allowed[0] or high > allowed[1]:
        got = low if low < allowed[0] else high
        raise InvalidValue(f"{name} must be from {allowed[0]} to {allowed[1]}, got {got}")
    return low, high
