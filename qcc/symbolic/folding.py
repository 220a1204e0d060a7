"""The functions that derive constants from weights, and the questions that passes ask of them.

They are plain data that needs no xDSL, so the cache can store them with the code, and apply them to
other weights.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from qcc.support.errors import InvalidIR
from qcc.symbolic import functions, semantics
from qcc.symbolic.dtypes import I32, I64, Array, DType
from qcc.symbolic.expr import Expr, Var, axis
from qcc.symbolic.layout import Storage
from qcc.symbolic.shapes import static

Shape = tuple[int, ...]
Range = tuple[int, int]
Step = tuple[Callable[..., Array], tuple[int, ...]]
"""A function, and the numbers of the values that it takes."""


@dataclass(frozen=True)
class ArrayProgram:
    """Straight-line code on arrays. Its arguments are the first values, each step adds one, and the
    last is its result."""

    steps: tuple[Step, ...]

    def __call__(self, *arguments: Array) -> Array:
        last_use = {n: number for number, (_, used) in enumerate(self.steps) for n in used}
        values = dict(enumerate(arguments))
        for number, (function, used) in enumerate(self.steps):
            values[len(arguments) + number] = function(*(values[n] for n in used))
            for dead in {n for n in used if last_use[n] == number}:
                del values[dead]
        return values[len(arguments) + len(self.steps) - 1]


# Steps. In a kernel, each value has an axis for each loop, of size 1 where it does not vary.


def graph_op(
    name: str, fields: Mapping[str, Any], dtype: DType, shape: Shape, *arrays: Array
) -> Array:
    return semantics.compute(name, semantics.Instance(arrays, fields, dtype, static(shape)))


def logical(shape: Shape, storage: Storage | None, stored: Array) -> Array:
    return storage.unpack(stored, shape) if storage else stored.reshape(shape)


def part(start: int, count: int, dtype: DType, data: Array) -> Array:
    """Returns the elements that lie in some bytes."""
    return data.reshape(-1)[start : start + count * dtype.itemsize].copy().view(dtype)


def grid(extents: Shape, number: int) -> Array:
    """Returns the indices of one loop."""
    return np.arange(extents[number]).reshape(
        [-1 if n == number else 1 for n in range(len(extents))]
    )


def read(position: Expr, extents: Shape, source: Array) -> Array:
    """Reads at a linear position, whose variables are axes. If that is affine, it gives a view."""
    flat = np.ascontiguousarray(source).reshape(-1)
    steps = [position.stride(axis(number)) for number in range(len(extents))]
    if any(step is None or step.constant is None for step in steps):
        return _read_by_digits(position, extents, flat)
    strides = [cast(Expr, step).offset for step in steps]
    shape = [extent if stride else 1 for extent, stride in zip(extents, strides, strict=True)]
    reach = [stride * (extent - 1) for extent, stride in zip(shape, strides, strict=True)]
    for side in (min, max):
        _check_bounds(position.offset + sum(side(step, 0) for step in reach), flat.size)
    bits = flat[position.offset :].view(f"u{flat.itemsize}")
    view = np.lib.stride_tricks.as_strided(bits, shape, [s * flat.itemsize for s in strides])
    return view.view(flat.dtype)


def _read_by_digits(position: Expr, extents: Shape, flat: Array) -> Array:
    """Splits a loop that is divided by a constant in two, which may make the position affine. That
    spares an array of positions, at eight bytes for each element."""
    for call in position.calls():
        divisor = call.right.constant if call.op in ("floordiv", "mod") else None
        n = next((n for n in range(len(extents)) if call.left == Expr.of(axis(n))), None)
        if n is not None and divisor and extents[n] % divisor == 0:
            digits = (*extents[:n], extents[n] // divisor, divisor, *extents[n + 1 :])
            view = read(_with_digits(position, n, digits), digits, flat)
            shape = (*view.shape[:n], *digits[n : n + 2], *view.shape[n + 2 :])
            return np.broadcast_to(view, shape).reshape(*shape[:n], extents[n], *shape[n + 2 :])
    return _gather(flat, _positions(position, extents))


def _with_digits(position: Expr, number: int, digits: Shape) -> Expr:
    """Only a bounded variable lets a division simplify, and an axis has no bound."""
    low = Var("digit", 0, Expr.of(digits[number + 1]))
    later = {axis(n): Expr.of(axis(n + 1)) for n in range(number + 1, len(digits) - 1)}
    split = later | {axis(number): Expr.of(axis(number)) * digits[number + 1] + Expr.of(low)}
    return position.substitute(split).substitute({low: Expr.of(axis(number + 1))})


def lookup(position: Expr, extents: Shape, among: Range, source: Array, index: Array) -> Array:
    (count, stride), loops = among, [n for n, size in enumerate(index.shape) if size > 1]
    steps = [position.stride(axis(number)) for number in range(len(extents))]
    if None in steps or len(loops) != 1 or steps[loops[0]] != 0:
        return _gather(source.reshape(-1), _positions(position, extents) + picked(index, *among))
    # The index goes with one loop, so this is `take` of a view, which needs no array of positions.
    (loop,) = loops
    whole = (*extents[:loop], count, *extents[loop + 1 :])
    view = read(position + Expr.of(axis(loop)) * stride, whole, source)
    return view.take(picked(index, count, 1).reshape(-1), loop)


def picked(index: Array, count: Any, stride: Any) -> Array:
    """Returns the offset of the place that an index picks. It is clamped, as in compiled code."""
    return np.clip(np.where(index < 0, index + count, index), 0, count - 1) * stride


def _positions(position: Expr, extents: Shape) -> Array:
    return np.asarray(position.evaluate(lambda var: grid(extents, cast(int, var.key))))


def _gather(flat: Array, positions: Array) -> Array:
    for end in (positions.min(), positions.max()):
        _check_bounds(int(end), flat.size)
    return np.asarray(flat[positions])


def _check_bounds(position: int, size: int) -> None:
    if not 0 <= position < size:
        raise InvalidIR("a qcc.read of a constant goes out of bounds")


def along(loop: Shape, value: Array) -> Array:
    """Broadcasts a value along a reduction's loop, which it may not depend on."""
    return np.broadcast_to(value, np.broadcast_shapes(value.shape, loop))


def reduce(kind: str, number: int, value: Array) -> Array:
    return np.expand_dims(functions.reduce(kind, value, number), number)


def contract(dtype: DType, number: int, *operands: Array) -> Array:
    """Sums the products of two values of one rank along an axis, which it keeps."""
    lhs, rhs = (np.moveaxis(operand, number, -1) for operand in operands)
    k_size, rank = lhs.shape[-1], lhs.ndim
    if k_size == 0:
        return np.zeros((), dtype)
    for same, other in ((lhs, rhs), (rhs, lhs)):
        if dtype == I32 and same.size == k_size and not same.strides[-1]:  # it needs no floats
            return np.expand_dims(other.sum(-1, dtype) * dtype.type(same.flat[0]), number)
    # Group the axes as (batch, M or N, K), to make it a batched matrix product.
    sizes = [max(pair) for pair in zip(lhs.shape[:-1], rhs.shape[:-1], strict=True)]
    rows = [a for a in range(rank - 1) if rhs.shape[a] == 1]
    columns = [a for a in range(rank - 1) if lhs.shape[a] == 1 and a not in rows]
    order = [a for a in range(rank - 1) if a not in rows + columns] + rows + columns
    m, n = (math.prod(sizes[a] for a in group) for group in (rows, columns))
    lhs, rhs = (side.transpose(*order, -1) for side in (lhs, rhs))
    product = semantics.matmul(lhs.reshape(-1, m, k_size), rhs.reshape(-1, n, k_size).mT, dtype)
    arranged = product.reshape([sizes[a] for a in order]).transpose(np.argsort(order))
    return np.expand_dims(arranged, number)


def write(shape: Shape, storage: Storage | None, value: Array) -> Array:
    """Returns the tensor whose axes are a kernel's loops."""
    array = np.broadcast_to(value.reshape(value.shape[: len(shape)]), shape)
    return storage.pack(array) if storage else array


def write_extreme(kind: str, value: Array) -> Array:
    return np.asarray(functions.reduce(kind, value.reshape(-1), 0))


# Questions. Each answer says no more than the compiler needs, so that other weights give it too.


def extremes(values: Array) -> Sequence[int]:
    return (int(values.min()), int(values.max())) if values.size else ()


def is_within(limit: int, values: Array) -> bool:
    return all(abs(end) <= limit for end in extremes(values))


def sums_fit_int32(shape: Shape, number: int, points: Range, other: Range, values: Array) -> bool:
    """Whether the sums along an axis fit int32, after a zero point within `points` is subtracted
    and each term is multiplied by any number within `other`."""
    values, (low, high) = values.reshape(shape).astype(I32), other
    up = np.maximum(values - points[0], 0).sum(number, I64)
    down = np.minimum(values - points[1], 0).sum(number, I64)
    return bool(
        np.all(up * high + down * low < 2**31) and np.all(up * low + down * high >= -(2**31))
    )
