"""Shape rules. The tracer infers with them, and the verifier checks with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from qcc.support.errors import Contradiction, InvalidIndex, InvalidType, InvalidValue
from qcc.symbolic import dtypes
from qcc.symbolic.dtypes import F32, F64, FLOATS, I4, I8, I32, U8, DType
from qcc.symbolic.expr import ONE, Expr, ceildiv, exact_quotient, maximum, minimum, product, total

Shape = tuple[Expr, ...]

MAX_RANK = 32
# Far beyond any memory, and low enough that no address computation leaves 64 bits.
MAX_ELEMENTS = 2**48


def static(shape: Sequence[int]) -> Shape:
    return tuple(map(Expr.of, shape))


def show(shape: Sequence[object]) -> str:
    return f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})"


def check(shape: Shape) -> Shape:
    if len(shape) > MAX_RANK:
        raise InvalidValue(f"a tensor has at most {MAX_RANK} axes, got {len(shape)}")
    if any(size.constant is not None and size.constant < 0 for size in shape):
        raise InvalidValue(f"a size cannot be negative, got shape {show(shape)}")
    known = product(size for size in shape if size.constant).at({})
    if known > MAX_ELEMENTS:
        raise InvalidValue(f"shape {show(shape)} has more than 2^48 elements")
    return shape


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    result: list[Expr] = []
    for sizes in zip(*((ONE,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        distinct = list(dict.fromkeys(size for size in sizes if size != 1))
        if len(distinct) > 1:
            listed = " and ".join(map(show, shapes))
            problem = f"shapes {listed} do not broadcast: {distinct[0]} meets {distinct[1]}"
            raise InvalidValue(problem)
        result.append(distinct[0] if distinct else ONE)
    return tuple(result)


def broadcast_to(shape: Shape, target: Shape) -> Shape:
    if broadcast(shape, target) != target:
        raise InvalidValue(f"shape {show(shape)} does not broadcast to {show(target)}")
    return target


def matmul(left: Shape, right: Shape) -> Shape:
    """Returns the shape of a matmul's result, for operands of rank 2 or more."""
    if len(left) < 2 or len(right) < 2:
        raise InvalidValue(f"matmul needs matrices, got shapes {show(left)} and {show(right)}")
    what = f"matmul of shapes {show(left)} and {show(right)}"
    if left[-1] != right[-2]:
        raise InvalidValue(f"{what}: the inner sizes {left[-1]} and {right[-2]} differ")
    try:
        return (*broadcast(left[:-2], right[:-2]), left[-2], right[-1])
    except InvalidValue as error:
        raise InvalidValue(f"{what}: the batch {error}") from None


def matmul_dtype(left: DType, right: DType) -> DType:
    if left in (I4, I8, U8) and right in (I4, I8, U8):
        return I32
    if left in FLOATS and left == right:
        return F64 if left == F64 else F32
    mixed = (left in FLOATS) != (right in FLOATS)
    hint = "; use qcc.dequantize on the integers, or qcc.quantize_rows on the floats" * mixed
    raise InvalidType(f"matmul takes int4, int8 and uint8, or floats; got {left} and {right}{hint}")


def reshape(shape: Shape, target: Shape) -> Shape:
    if product(shape) != product(target):
        raise Contradiction(f"cannot reshape {show(shape)} into {show(target)}")
    return target


def transpose(shape: Shape, order: Sequence[int]) -> Shape:
    if sorted(order) != list(range(len(shape))):
        raise InvalidValue(f"axes {show(order)} are no permutation of those of {show(shape)}")
    return tuple(shape[axis] for axis in order)


def take(table: Shape, indices: Shape, axis: int) -> Shape:
    if not 0 <= axis < len(table):
        raise InvalidIndex(f"axis {axis} is out of range for shape {show(table)}")
    return table[:axis] + indices + table[axis + 1 :]


def concat(parts: Sequence[Shape], axis: int) -> Shape:
    first, *others = (take(part, (ONE,), axis) for part in parts)
    if any(other != first for other in others):
        listed = " and ".join(map(show, parts))
        raise InvalidValue(f"concat of shapes {listed}: they may differ only along axis {axis}")
    return take(parts[0], (total(part[axis] for part in parts),), axis)


@dataclass(frozen=True)
class Slice:
    """A hashable equivalent of Python's `slice`."""

    start: int | None = None
    stop: int | None = None
    step: int = 1

    def __str__(self) -> str:
        ends = ":".join("" if end is None else str(end) for end in (self.start, self.stop))
        return ends if self.step == 1 else f"{ends}:{self.step}"

    def resolve(self, size: Expr) -> tuple[Expr, Expr]:
        """Returns the slice's first index and its length, on an axis of this size."""
        if self.step == 0:
            raise InvalidValue("a slice's step cannot be zero")
        if self == Slice():
            return Expr.of(0), size
        forward = self.step > 0
        # A backward slice is a forward one of the reversed axis.
        start, stop = (
            end if forward or end is None else -1 - end for end in (self.start, self.stop)
        )
        first = Expr.of(0) if start is None else _unwrap(start, size)
        if start is not None and start < 0:
            first = maximum(first, 0)
        last = size if stop is None else minimum(_unwrap(stop, size), size)
        length = ceildiv(maximum(last - first, 0), abs(self.step))
        return first if forward else size - 1 - first, length


Subscript = Slice | int


def numpy_key(subscripts: Sequence[Subscript]) -> tuple[Any, ...]:
    """Returns a NumPy index. It ends with an ellipsis, so a rank-0 result is still an array."""
    items = (slice(s.start, s.stop, s.step) if isinstance(s, Slice) else s for s in subscripts)
    return *items, ...


def subscript(shape: Shape, subscripts: Sequence[Subscript]) -> Shape:
    """Returns the shape after slicing or indexing every axis. An integer removes its axis."""
    if len(subscripts) != len(shape):
        raise InvalidIndex(f"{len(subscripts)} subscripts for shape {show(shape)}")
    result: list[Expr] = []
    for axis, (size, item) in enumerate(zip(shape, subscripts, strict=True)):
        if isinstance(item, Slice):
            result.append(item.resolve(size)[1])
        elif size.constant is not None and not -size.constant <= item < size.constant:
            raise InvalidIndex(f"index {item} is out of range for axis {axis} of {show(shape)}")
    return tuple(result)


def _unwrap(index: int, size: Expr) -> Expr:
    return size + index if index < 0 else Expr.of(index)


ATTENTION_DTYPES = dtypes.F16, dtypes.BF16, dtypes.F32


DEEPEST_ON_ANY_TARGET, DEEPEST_ATTENTION = 256, 1024
"""The largest heads whose blocks fit in a GPU's shared memory, and that the op takes at all."""


PAGE_UNIT = 16
"""A page of keys is a multiple of the shortest block of keys."""


def is_page_size(size: Expr) -> bool:
    return bool(size.constant) and size.divisor % PAGE_UNIT == 0


def is_attention_depth(size: Expr, deepest: int = DEEPEST_ON_ANY_TARGET) -> bool:
    return size.constant in range(1, deepest + 1)


def attention_group(q: Shape, k: Shape) -> int | None:
    """Returns how many heads of q share each head of k, if that is a static number."""
    ratio = exact_quotient(q[-3], k[-3])
    return ratio.constant if ratio is not None and ratio.constant in range(1, 257) else None
