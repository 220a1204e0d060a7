"""A constant matrix in a block-scaled format, and the lookups that read it.

A weight holds the bytes of its file. Every format decodes them, with ordinary graph ops, to
`scale * (code - zero) + offset`. So no pass knows a format: it sees ops on constants, which it
folds for as long as they do not widen them.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple, NoReturn, Protocol

import numpy as np

from qcc.frontend import eager
from qcc.frontend.builders import indexing, layers, slicing, views
from qcc.frontend.builders.arithmetic import apply, cast
from qcc.frontend.builders.blocks import scaling
from qcc.frontend.builders.blocks.fields import Field, packed
from qcc.frontend.builders.ordering import argsort
from qcc.frontend.graph import Node, owned_constant
from qcc.support.errors import InvalidAttribute
from qcc.symbolic.dtypes import BF16, F32, U8, Array, DType
from qcc.symbolic.shapes import Shape


class Grouped(NamedTuple):
    """A number for each group of a row. The last group may be short."""

    values: Node
    length: int


@dataclass(frozen=True)
class Decoded:
    """An element is `product(scales) * (code - zero) + sign * product(offsets)`."""

    codes: Node
    scales: Sequence[Grouped]
    zero: Grouped | int = 0
    offsets: Sequence[Grouped] = ()
    sign: int = 1
    bits: int = 8
    """How many bits a code has."""


class Encoding(Hashable, Protocol):
    def decode(self, k: int, *tensors: Node) -> Decoded:
        """Decodes rows of k elements. Each tensor has a row for each, along its last axis."""
        ...


@dataclass(frozen=True)
class Planar:
    """The encoding whose tensors are codes, scales and perhaps zero points."""

    group: int
    bits: int = 8
    """Codes of fewer than 8 bits are a stream in each row, padded to a multiple of 8 codes."""
    zero: int = 0

    def decode(self, k: int, *tensors: Node) -> Decoded:
        codes, scale, *zeros = tensors
        if self.bits < 8:
            *rows, size = codes.shape
            runs = views.reshape(codes, [*rows, size // self.bits, self.bits])
            codes = Field(packed(0, self.bits, 8)).raw(runs)
            codes = views.reshape(codes, [*rows, size // self.bits * 8])
        zero = Grouped(zeros[0], self.group) if zeros else self.zero
        return Decoded(slicing.index(codes, (..., slice(k))), [Grouped(scale, self.group)], zero)

    def stream(self, codes: Array) -> Array:
        """Returns rows of unsigned codes as they are stored."""
        whole = np.pad(codes.astype(U8), [(0, 0), (0, -codes.shape[1] % 8)])
        data = np.zeros((whole.size // 8, self.bits), U8)
        Field(packed(0, self.bits, 8)).write(whole.reshape(-1, 8), data)
        return data.reshape(len(codes), whole.shape[1] // 8 * self.bits)


@dataclass(frozen=True)
class RowScaled:
    """Another encoding that has no offsets, and a last tensor with a further scale for each row."""

    inner: Encoding

    def decode(self, k: int, *tensors: Node) -> Decoded:
        parts = self.inner.decode(k, *tensors[:-1])
        return replace(parts, scales=[*parts.scales, Grouped(tensors[-1], k)])


@dataclass(frozen=True, eq=False, repr=False)
class Weight:
    """A constant (n, k) matrix in a format, or a stack of them. `qcc.formats` makes these."""

    shape: tuple[int, ...]
    encoding: Encoding
    tensors: tuple[Array | Node, ...]
    """Nobody changes these. Inside a `qcc.layer`, they are its arguments."""
    nbytes: int
    """The size of the tensors that it was made from."""
    order: Array | Node | None = None
    """The matrix's column for each column of the codes, if groups are not runs of the matrix."""

    def __repr__(self) -> str:
        return f"<qcc.formats.Weight {self.shape}, {self.nbytes} bytes>"

    @property
    def T(self) -> NoReturn:
        raise InvalidAttribute("a Weight has no transpose; write qcc.linear(x, w) for x @ w.T")

    def dequantize(self) -> Array:
        """Returns the matrix in float32."""
        return eager.compute(rows(self, None))

    def decoded(self, ids: Node | None = None) -> Decoded:
        """Decodes the rows that the indices pick, or all of them."""
        nodes = (layers.take(t, ids, 0) if ids else t for t in map(as_node, self.tensors))
        return self.encoding.decode(self.shape[-1], *nodes)


def as_node(value: Array | Node) -> Node:
    return value if isinstance(value, Node) else owned_constant(value)


def product(factors: Sequence[Node], dtype: DType = F32) -> Node:
    return reduce(partial(apply, "mul"), (cast(node, dtype, lazily=True) for node in factors))


def _spread(factors: Sequence[Grouped], shape: Shape, length: int = 1) -> list[Node]:
    """Views each factor with a number for every `length` elements of a row."""
    *rows, k = shape
    shape, ones = (*rows, k // length), [1] * len(rows)
    return [scaling.spread(values, shape, [*ones, size // length]) for values, size in factors]


def in_halves(parts: Decoded) -> Node:
    """Returns the rows in bfloat16, from one scale and at most one offset for each group.

    With an offset, codes count from their middle. Otherwise two terms that nearly cancel would each
    be rounded, which more than doubles the error.
    """
    shape, zero = parts.codes.shape, parts.zero
    length = math.gcd(shape[-1].at({}), *(part.length for part in (*parts.scales, *parts.offsets)))
    scale, offsets = product(_spread(parts.scales, shape, length)), list[Node]()
    if parts.offsets:
        middle = 2 ** (parts.bits - 1) * (parts.codes.dtype == U8 and zero == 0)
        at_middle = apply("mul", scale, cast(middle, F32))
        offset = product(_spread(parts.offsets, shape, length))
        offsets.append(apply("add" if parts.sign > 0 else "sub", at_middle, offset))
        zero = zero or middle
    rounded = [Grouped(cast(node, BF16, lazily=True), length) for node in (scale, *offsets)]
    return dequantized(Decoded(parts.codes, rounded[:1], zero, rounded[1:]), BF16)


def dequantized(parts: Decoded, dtype: DType = F32) -> Node:
    """Returns the rows, in the codes' own order of columns."""

    def per_element(*factors: Grouped) -> Node:
        return product(_spread(factors, parts.codes.shape), dtype)

    result = cast(parts.codes, dtype, lazily=True)
    if zero := parts.zero:
        result = apply(
            "sub", result, per_element(zero) if isinstance(zero, Grouped) else cast(zero, dtype)
        )
    result = apply("mul", result, per_element(*parts.scales))
    if not parts.offsets:
        return result
    return apply("add" if parts.sign > 0 else "sub", result, per_element(*parts.offsets))


def rows(weight: Weight, ids: Node | None) -> Node:
    """Dequantizes the rows that the indices pick, or all of them. Of a stack they pick matrices."""
    result = dequantized(weight.decoded(ids))
    if weight.order is None:
        return result
    columns = argsort(as_node(weight.order), -1)
    if len(weight.shape) == 2:
        return layers.take(result, columns, -1, clamped=True)
    columns = layers.take(columns, ids, 0) if ids else columns
    return indexing.take_along_axis(result, views.expand_dims(columns, -2))
