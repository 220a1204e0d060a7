"""One call of an ATen operator, as a lowering sees it, and the table of lowerings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qcc.frontend.aten.symbols import Symbols
from qcc.frontend.aten.tensors import dtype_of
from qcc.frontend.builders import arithmetic, reductions, views
from qcc.frontend.builders.sizes import dim
from qcc.frontend.graph import Node, constant
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import BF16, F16, F32, FLOATS, INTEGERS, U64, DType
from qcc.symbolic.expr import ONE, Expr
from qcc.symbolic.shapes import Shape

Lowering = Callable[["Operation"], Any]
"""It gives a node, or a sequence of them with None for a result that qcc lacks. The importer casts
each to the dtype that PyTorch expects, and adds or drops axes of size 1."""

LOWERINGS: dict[str, Lowering] = {}


class Declined(InvalidValue):
    """A lowering does not take this form of its operator, and a decomposition may."""


def operator(names: str) -> Callable[[Lowering], Lowering]:
    """Registers a lowering. A name covers all overloads that have none of their own."""

    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names.split(), lowering))
        return lowering

    return register


@dataclass(frozen=True)
class Operation:
    name: str
    arguments: dict[str, Any]
    """In the schema's order, with defaults. Tensors are nodes, and run-time sizes are `Expr`s."""
    fakes: Sequence[Any]
    """The same arguments, as PyTorch has them."""
    result: Any
    symbols: Symbols
    fast: bool

    def __getitem__(self, key: int | str) -> Any:
        return self.arguments[key] if isinstance(key, str) else list(self.arguments.values())[key]

    def get(self, name: str, default: Any = None) -> Any:
        return default if (value := self.arguments.get(name)) is None else value

    @property
    def _first(self) -> Any:
        return self.result[0] if isinstance(self.result, tuple | list) else self.result

    @property
    def dtype(self) -> DType:
        """That of the first result."""
        return dtype_of(self._first.dtype)

    @property
    def math_dtype(self) -> DType:
        """PyTorch's `opmath_type`: 16-bit floats are computed in float32."""
        return F32 if self.dtype in (F16, BF16) else self.dtype

    @property
    def shape(self) -> Shape:
        return self.symbols.shape(self._first)

    @property
    def binds_sizes(self) -> bool:
        """Whether PyTorch has left a size of the result to the data."""
        return any(map(self.symbols.is_new, self._first.shape))

    @property
    def x(self) -> Node:
        """The first argument. PyTorch lets a scalar have an axis 0, so here it is a vector."""
        return self[0] if self[0].shape else views.reshaped(self[0], [ONE])

    @property
    def axis(self) -> int:
        return views.axis_number(self["dim"], len(self.x.shape))

    @property
    def axes(self) -> list[int]:
        """The axes of a reduction. An empty list means all of them."""
        return reductions.sorted_axes(self.x, None if self.get("dim") == [] else self.get("dim"))

    def operand(self, key: int | str) -> Node:
        """Returns a tensor or a number for arithmetic: rounded to the result's dtype, and then in
        the dtype that PyTorch computes in."""
        return converted(converted(self[key], self.dtype), self.math_dtype)

    def factor(self, key: int | str) -> Node:
        """Returns a multiplier or a divisor. If it has one element, PyTorch does not round it to
        the result's dtype."""
        value = self[key]
        if isinstance(value, Node) and any(size != 1 for size in value.shape):
            return self.operand(key)
        return converted(value, self.math_dtype)


def converted(value: Any, dtype: DType) -> Node:
    """Casts a tensor or a number as PyTorch does: what a narrow integer cannot hold wraps."""
    if not isinstance(value, Node):
        is_huge = isinstance(value, int) and value >= 2**63
        node = (
            dim(value)
            if isinstance(value, Expr)
            else constant(np.array(value, U64 if is_huge else None))
        )
    else:
        node = value
    is_large = (
        node.array is not None and node.array.size > 1 and dtype.itemsize > node.dtype.itemsize
    )
    if node.dtype in FLOATS and dtype in INTEGERS and dtype.itemsize < 4:
        node = arithmetic.cast(node, np.dtype("int32"))
    # Weights are not widened here, so that the passes can keep them narrow.
    return arithmetic.cast(node, dtype, lazily=is_large and len(node.shape) > 1)
