"""Layouts say where a tensor's elements are: in registers (`Layout`) or in memory (`Storage`).

Both are written in digits. A number, such as a lane's or an address, is read in a mixed radix,
lowest digit first, and each digit steps along one axis of the tensor. The digit `d1:4*16` takes
4 values, 16 columns apart. The digit `_:16` takes 16 values and moves nowhere: a broadcast.

A 6x64 accumulator, held by one thread in 24 vectors of 16 columns, is

    element[d1:16] register[d1:4*16, d0:6]

so element 3 of register 9 (9 = 1 + 4*2) is row 2, column 3 + 16*1. A 16x8 tensor-core
accumulator, held by 32 lanes with 4 elements each, is

    element[d1:2, d0:2*8] lane[d1:4*2, d0:8]

Weights indexed [n, k] and stored as [n/64][k/4][64][4] are in blocks of `[d1:4, d0:64]`.

A digit is a `size:stride` mode of a flattened CuTe layout whose stride is along one axis of the
tensor, so a `Layout` plays the part of CuTe's thread-value layout. With sizes that are powers of
two, it is also one of Triton's linear layouts: each bit of a digit is a basis vector. Digits may
have other sizes, such as 6, but they only add, so an XOR needs a separate `Swizzle`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qcc.support.arrays import long_lived_empty
from qcc.symbolic.dtypes import Array, DType
from qcc.symbolic.expr import ZERO, Expr, Var, total
from qcc.symbolic.indexing import flatten
from qcc.symbolic.packing import Packing


@dataclass(frozen=True)
class Digit:
    axis: int | None
    size: int
    stride: int = 1

    def __str__(self) -> str:
        name = "_" if self.axis is None else f"d{self.axis}"
        return f"{name}:{self.size}" + (f"*{self.stride}" if self.stride != 1 else "")


Digits = tuple[Digit, ...]
LEVELS = ("element", "register", "lane", "warp")


def count(digits: Sequence[Digit]) -> int:
    return math.prod(digit.size for digit in digits)


def extent(digits: Sequence[Digit], axis: int) -> int:
    """Returns how many positions along `axis` the digits reach."""
    return count([digit for digit in digits if digit.axis == axis])


def significant(*digits: Digit) -> Digits:
    return tuple(digit for digit in digits if digit.size > 1)


def primes(digits: Sequence[Digit]) -> Digits:
    """Returns the same mapping, with each digit split into digits of prime size."""
    result: list[Digit] = []
    for digit in digits:
        left, stride, factor = digit.size, digit.stride, 2
        while left > 1:
            if left % factor:
                factor += 1
                continue
            result.append(Digit(digit.axis, factor, 1 if digit.axis is None else stride))
            left, stride = left // factor, stride * factor
    return tuple(result)


def merged(digits: Sequence[Digit]) -> Digits:
    """Returns the same mapping with contiguous neighbours joined, like CuTe's `coalesce`."""
    result: list[Digit] = []
    for digit in significant(*digits):
        last = result[-1] if result else None
        if last and last.axis == digit.axis and digit.stride == last.stride * last.size:
            result[-1] = Digit(last.axis, last.size * digit.size, last.stride)
        else:
            result.append(digit)
    return tuple(result)


def transposed(digits: Sequence[Digit]) -> Digits:
    return tuple(Digit(None if d.axis is None else 1 - d.axis, d.size, d.stride) for d in digits)


def within_groups(digits: Sequence[Digit], size: int) -> Digits:
    """Returns the prime digits that move within a group of `size` adjacent columns."""
    return tuple(digit for digit in primes(digits) if digit.axis == 1 and digit.stride < size)


def coordinates(digits: Sequence[Digit], number: Any, rank: int = 2) -> list[Any]:
    """Returns the position that `number` (an integer, an array or an `Expr`) stands for."""
    position = [number * 0] * rank
    for digit in digits:
        if digit.axis is not None:
            position[digit.axis] = position[digit.axis] + number % digit.size * digit.stride
        number = number // digit.size
    return position


def covers(digits: Sequence[Digit], shape: Sequence[int]) -> bool:
    """Whether the digits reach every position of `shape`, once but for broadcasts."""
    reached = [1] * len(shape)
    for digit in sorted(significant(*digits), key=lambda digit: digit.stride):
        if digit.axis is not None:
            if digit.axis >= len(shape) or digit.stride != reached[digit.axis]:
                return False
            reached[digit.axis] *= digit.size
    return reached == list(shape)


@dataclass(frozen=True)
class Layout:
    """Maps (element of a vector, register, lane, warp) to a position in a tile."""

    element: Digits = ()
    register: Digits = ()
    lane: Digits = ()
    warp: Digits = ()

    def __str__(self) -> str:
        levels = [(level, getattr(self, level)) for level in LEVELS]
        return " ".join(
            f"{level}[{', '.join(map(str, digits))}]"
            for level, digits in levels
            if digits or level == "element"
        )

    @property
    def local(self) -> Digits:
        """The digits that index the elements which one thread holds."""
        return self.element + self.register

    @property
    def thread(self) -> Digits:
        return self.lane + self.warp

    @property
    def digits(self) -> Digits:
        return self.local + self.thread

    def positions(self) -> list[Array]:
        """Returns each axis's coordinates, as an array indexed [thread, local element]."""
        numbers = np.arange(count(self.digits)).reshape(count(self.thread), count(self.local))
        return coordinates(self.digits, numbers)


@dataclass(frozen=True)
class Swizzle:
    """Spreads the rows that one access reads over the banks of shared memory.

    The last axis is cut into chunks of `chunk` elements. A chunk's number is XORed with the
    number that the `rows` digits of its row spell.
    """

    chunk: int
    rows: Digits

    @staticmethod
    def of_lines(dtype: DType) -> Swizzle:
        """Returns the hardware's 128-byte swizzle, as wgmma expects it."""
        return Swizzle(16 // dtype.itemsize, (Digit(0, 8),))

    def column(self, row: Expr, column: Expr) -> Expr:
        phase = _number(self.rows, [row])
        return (column // self.chunk ^ phase) * self.chunk + column % self.chunk


@dataclass(frozen=True)
class Storage:
    """A placement in memory other than dense C order.

    The tensor is padded with zeros to `padded`. Its last two axes (d0 and d1 to the digits) are
    cut into blocks, which lie in C order. `block` gives the order within each.
    """

    padded: tuple[Expr, ...]
    block: Digits = ()
    swizzle: Swizzle | None = None

    packing: Packing | None = None
    """How narrow elements share bytes. Blocks and swizzles then count bytes."""

    @property
    def stored(self) -> tuple[Expr, ...]:
        """The padded shape, in whole bytes."""
        sizes = list(self.padded)
        if packing := self.packing:
            sizes[packing.axis - 2] = sizes[packing.axis - 2] // packing.count * packing.bytes
        return tuple(sizes)

    def member(self, indices: Sequence[Expr]) -> Expr:
        """Returns which member of its run of packed elements an element is."""
        return self.packing.member(indices[self.packing.axis - 2]) if self.packing else ZERO

    def offset(self, indices: Sequence[Expr], byte: int = 0) -> Expr:
        """Returns an element's offset. For a packed one, it is that of one byte of its run."""
        batch, position = indices[:-2], list(indices[-2:])
        if packing := self.packing:
            position[packing.axis] = packing.byte_index(position[packing.axis], byte)
        row, column = position
        if self.swizzle:
            column = self.swizzle.column(row, column)
        rows, columns, stored = extent(self.block, 0), extent(self.block, 1), self.stored
        grid = (*stored[:-2], stored[-2] // rows, stored[-1] // columns)
        block = flatten((*batch, row // rows, column // columns), grid)
        return block * (rows * columns) + _number(self.block, [row, column])

    def pack(self, array: Array) -> Array:
        """Returns a tensor's elements in the order in which they are stored."""
        shape, dtype = tuple(size.at({}) for size in self.padded), array.dtype
        array = array.view(f"u{dtype.itemsize}")
        if array.shape != shape:
            array = np.pad(array, [(0, p - s) for p, s in zip(shape, array.shape, strict=True)])
        if packing := self.packing:
            array = packing.pack(array.reshape(-1, packing.count, self._member_length(shape)))
        array = self._swizzled(array)
        split, order = self._split([size.at({}) for size in self.stored])
        return _reorder(array.reshape(split).transpose(order)).view(dtype)

    def unpack(self, stored: Array, shape: Sequence[int]) -> Array:
        padded = tuple(size.at({}) for size in self.padded)
        split, order = self._split([size.at({}) for size in self.stored])
        array = stored.view(f"u{stored.itemsize}").reshape([split[axis] for axis in order])
        array = array.transpose(np.argsort(order))
        if packing := self.packing:
            runs = array.reshape(-1, packing.bytes, self._member_length(padded))
            array = packing.unpack(runs, stored.dtype)
        return self._swizzled(array.reshape(padded))[tuple(slice(size) for size in shape)].view(
            stored.dtype
        )

    def _swizzled(self, array: Array) -> Array:
        """Applies the swizzle, which is its own inverse."""
        if not self.swizzle:
            return array
        *batch, rows, columns = array.shape
        chunks = array.reshape(*batch, rows, columns // self.swizzle.chunk, self.swizzle.chunk)
        row, phase = np.arange(rows)[:, None], _number(self.swizzle.rows, [Expr.of(Var("axis", 0))])
        picks = np.arange(chunks.shape[-2]) ^ phase.evaluate(lambda _: row)
        return chunks[..., row, picks, :].reshape(array.shape)

    def _member_length(self, shape: Sequence[int]) -> int:
        """Returns how many consecutive elements, in C order, are the same member of their runs."""
        assert self.packing is not None
        return self.packing.stride * (1 if self.packing.axis else max(shape[-1], 1))

    def _split(self, shape: Sequence[int]) -> tuple[list[int], list[int]]:
        """Returns a shape with an axis for each digit, and the order that stores those axes."""
        split, outer = [math.prod(shape[:-2])], [0]
        place: dict[Digit, int] = {}
        for axis, size in enumerate(shape[-2:]):
            outer.append(len(split))
            split.append(size // extent(self.block, axis))
            for digit in sorted(self.block, key=lambda digit: -digit.stride):
                if digit.axis == axis:
                    place[digit] = len(split)
                    split.append(digit.size)
        return split, outer + [place[digit] for digit in reversed(self.block)]


def _number(digits: Digits, position: Sequence[Expr]) -> Expr:
    """Returns the number that the digits map to `position`: the inverse of `coordinates`."""
    parts, weight = [ZERO], 1
    for digit in digits:
        if digit.axis is not None:
            parts.append(position[digit.axis] // digit.stride % digit.size * weight)
        weight *= digit.size
    return total(parts)


def _reorder(view: Array) -> Array:
    """Returns `view.ravel()`. NumPy pays for each inner loop, so a short last axis is unrolled."""
    result = long_lived_empty(view.shape, view.dtype)
    if view.shape[-1] > 4:
        result[...] = view
    else:
        step = max(1, 2**20 // max(1, math.prod(view.shape[2:])))
        for start in range(0, view.shape[1], step):
            for last in range(view.shape[-1]):
                part = np.s_[:, start : start + step, ..., last]
                result[part] = view[part]
    return result.reshape(-1)
