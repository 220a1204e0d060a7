"""The contents of the IR's types: a tensor in memory, and a tile in registers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from qcc.symbolic.dtypes import DType
from qcc.symbolic.expr import Expr, product
from qcc.symbolic.indexing import flatten
from qcc.symbolic.layout import Layout, Storage
from qcc.symbolic.packing import Packing
from qcc.symbolic.shapes import Shape

GLOBAL = "GM"

LOCATIONS = (GLOBAL, "L1", "L0A", "L0B", "L0C", "BT", "UB")
"""Locations are roles, not hardware: global memory, staged operands, the left and right operands
and the accumulator of a contraction, its bias, and everything else. A buffer that is not global
belongs to one task, in a CPU's scratch or a GPU's shared memory. A tile is in registers."""


@dataclass(frozen=True)
class Memory:
    dtype: DType
    shape: Shape
    storage: Storage | None = None
    location: str = GLOBAL

    @property
    def padded(self) -> Shape:
        return self.storage.padded if self.storage else self.shape

    @property
    def packing(self) -> Packing | None:
        return self.storage.packing if self.storage else None

    @property
    def elements(self) -> Expr:
        """The number of stored elements, or of bytes if they are packed."""
        return product(self.storage.stored if self.storage else self.shape)

    @property
    def bytes(self) -> Expr:
        return self.elements * self.dtype.itemsize

    @property
    def as_copied(self) -> "Memory":
        """The same memory as rows of bytes, which hides how each row is packed and permuted."""
        storage = self.storage
        if storage is None or any(digit.axis == 0 for digit in storage.block):
            return self
        return replace(self, storage=Storage(storage.stored, (), storage.swizzle))

    def offset(self, subscripts: Sequence[Expr], byte: int = 0) -> Expr:
        """Returns an element's offset in storage. A single subscript is that offset already."""
        if len(subscripts) == 1:
            return subscripts[0]
        return (
            self.storage.offset(subscripts, byte)
            if self.storage
            else flatten(subscripts, self.shape)
        )


@dataclass(frozen=True)
class Tile:
    dtype: DType
    shape: tuple[int, int]
    location: str = "UB"
    layout: Layout | None = None
