"""Tiles: moving them between locations, and multiplying them."""

from __future__ import annotations

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NoReturn, cast

import numpy as np

from qcc.frontend.builders import arithmetic
from qcc.frontend.builders.sizes import Symbolic, as_expr, as_integer
from qcc.frontend.graph import Node, at_user_line, constant
from qcc.frontend.tile import checks, indices
from qcc.frontend.tile.trace import Trace
from qcc.frontend.trace.tensor import Tensor
from qcc.support.errors import InvalidTile, InvalidType, InvalidValue
from qcc.symbolic import dtypes, locations, shapes
from qcc.symbolic.dtypes import DType
from qcc.symbolic.expr import Expr, product
from qcc.symbolic.memory import GLOBAL, Memory


class TensorLocation(StrEnum):
    """Roles, which each target maps to its own storage."""

    UB = "UB"
    """UB holds tiles for pointwise work and reductions."""
    L1 = "L1"
    """L1 stages operands on their way to a matmul."""
    L0A = "L0A"
    """L0A holds a matmul's left operand."""
    L0B = "L0B"
    """L0B holds a matmul's right operand."""
    L0C = "L0C"
    """L0C holds a matmul's accumulator."""
    BT = "BT"
    """BT holds a matmul's bias."""


class GlobalTensor:
    """An array that a kernel was given. `copy_in` and `copy_out` reach its elements."""

    __array_ufunc__ = None

    def __init__(self, node: Node):
        self.node, self.dtype, self.ndim = node, node.dtype, len(node.shape)
        self.shape = tuple(map(indices.shown, node.shape))
        self.size = indices.shown(product(node.shape))

    def __repr__(self) -> str:
        return f"GlobalTensor({shapes.show(self.shape)}, {self.dtype})"

    @at_user_line()
    def _not_a_tile(self, *_: object, **__: object) -> NoReturn:
        raise InvalidType(
            "a global tensor is no LocalTensor; read it with tile.copy_in, and write it with "
            "tile.copy_out"
        )

    __getitem__ = __setitem__ = __array__ = __bool__ = __matmul__ = __rmatmul__ = _not_a_tile
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _not_a_tile
    __truediv__ = __rtruediv__ = _not_a_tile


class LocalTensor(Tensor):
    """A tile. It takes the graph language's operators, views, functions and reductions."""

    def __repr__(self) -> str:
        return f"LocalTensor({shapes.show(self.shape)}, {self.dtype}, {self.location})"

    @property
    def location(self) -> TensorLocation:
        return TensorLocation(self.node.location or "UB")

    def to(self, dtype: Any) -> Any:
        """Casts the tile, which stays in its location."""
        return self.astype(dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Tensor:
        if ufunc is np.matmul and method == "__call__" and not options:
            return matmul(*inputs)
        return super().__array_ufunc__(ufunc, method, *inputs, **options)


def tile_node(value: Any, name: str) -> Node:
    if not isinstance(value, LocalTensor):
        raise InvalidType(f"{name} must be a LocalTensor, got {type(value).__name__}")
    return value.node


def global_node(tensor: Any, reader: str) -> Node:
    if not isinstance(tensor, GlobalTensor | np.ndarray):
        hint = "; tile.copy moves tiles" * isinstance(tensor, LocalTensor)
        raise InvalidType(f"{reader} reads a global tensor, got {type(tensor).__name__}{hint}")
    return tensor.node if isinstance(tensor, GlobalTensor) else constant(tensor)


def make_tile(op: str, operands: Sequence[Node], memory: Memory, **fields: Any) -> LocalTensor:
    node = Node(op, tuple(operands), memory.dtype, memory.shape, fields, location=memory.location)
    return cast(LocalTensor, Tensor(node))


def _location(value: Any) -> str:
    if not isinstance(value, str) or value not in TensorLocation.__members__:
        raise InvalidTile(f"a location is one of {', '.join(TensorLocation)}; got {value!r}")
    return str(value)


def _items(value: Any, name: str) -> Sequence[Any]:
    if not isinstance(value, tuple | list):
        raise InvalidType(f"{name} must be a list or a tuple, got {type(value).__name__}")
    return value


def _shape(value: Any) -> shapes.Shape:
    if Trace.current("jit").has_run_time_shapes:
        return tuple(map(as_expr, value))
    if any(isinstance(size, Symbolic) for size in _items(value, "shape")):
        raise InvalidTile(f"a tile's shape is static, got {shapes.show(value)}")
    sizes = [as_integer(size, "a tile's size") for size in value]
    if min(sizes, default=1) < 1:
        raise InvalidTile(f"a tile's sizes must be positive, got {shapes.show(sizes)}")
    return shapes.static(sizes)


def checked_offsets(value: Any, whole: Node, part: shapes.Shape, trace: Trace) -> tuple[Expr, ...]:
    rank, shown = len(whole.shape), shapes.show(whole.shape)
    if len(_items(value, "offsets")) != rank:
        raise InvalidTile(f"a tensor of shape {shown} needs {rank} offsets, got {len(value)}")
    if len(part) > rank:
        raise InvalidTile(f"a tile of shape {shapes.show(part)} has more axes than {shown}")
    return tuple(indices.checked(offset, "an offset", trace) for offset in value)


def _number(value: Any, dtype: DType, name: str) -> Node:
    if not isinstance(value, int | float | np.generic):
        raise InvalidType(f"{name} must be a number, got {type(value).__name__}")
    node = arithmetic.cast(value.item() if isinstance(value, np.generic) else value, dtype)
    if dtype not in dtypes.FLOATS and node.array != value:
        raise InvalidValue(f"{name}: the number {value} does not fit in {dtype}")
    return node


@at_user_line()
def copy_in(
    tensor: Any, offsets: Any, shape: Any, location: Any = TensorLocation.UB, *, pad_value: Any = 0
) -> LocalTensor:
    """Reads the tile of a global tensor, or of a constant array, that starts at these offsets.

    An out-of-bounds part reads as `pad_value`. A tile of lower rank lacks the leading axes.
    """
    trace, source = Trace.current("copy_in"), global_node(tensor, "copy_in")
    memory = Memory(source.dtype, _shape(shape), None, _location(location))
    locations.check_move(GLOBAL, memory.location)
    fill = np.asarray(_number(pad_value, source.dtype, "pad_value").array)
    bits = int(fill.view(dtypes.unsigned_like(fill.dtype)))
    at = checked_offsets(offsets, source, memory.shape, trace)
    checks.check_offsets(at, source, memory.shape)
    return make_tile("tile.copy_in", [source], memory, at=at, fill=bits)


@at_user_line()
def copy(src: Any, offsets: Any = None, shape: Any = None, location: Any = None) -> LocalTensor:
    """Copies a tile, or a part of it, to another location. With no location, it stays put.

    The part that lies outside `src` reads as 0.
    """
    trace, source = Trace.current("copy"), tile_node(src, "src")
    if location is not None:
        locations.check_move(source.memory.location, _location(location))
    sizes = source.shape if shape is None else _shape(shape)
    at = checked_offsets(
        [0] * len(source.shape) if offsets is None else offsets, source, sizes, trace
    )
    memory = Memory(source.dtype, sizes, None, _location(location or source.location))
    return make_tile("tile.copy_in", [source], memory, at=at, fill=0)


@at_user_line()
def copy_out(src: Any, tensor: Any, offsets: Any) -> None:
    """Writes a tile to a global tensor of its dtype, except for the part that is out of bounds."""
    trace, source = Trace.current("copy_out"), tile_node(src, "src")
    if not isinstance(tensor, GlobalTensor):
        raise InvalidType(f"copy_out writes to a global tensor, got {type(tensor).__name__}")
    locations.check_move(source.memory.location, GLOBAL)
    if source.dtype != tensor.dtype:
        raise InvalidTile(
            f"a tile of {source.dtype} cannot be stored in a tensor of {tensor.dtype}; "
            f"convert it with .to('{tensor.dtype}')"
        )
    at = checked_offsets(offsets, tensor.node, source.shape, trace)
    checks.check_offsets(at, tensor.node, source.shape)
    make_tile("tile.copy_out", [source, tensor.node], source.memory, at=at)


@at_user_line()
def matmul(input: Any, other: Any, bias: Any = None, *, hf32: bool = False) -> LocalTensor:
    """Returns L0A times L0B, plus a bias in BT, in L0C. Floats accumulate in float32 or float64,
    and 8-bit integers in int32. `hf32` first rounds float32 operands to ten fraction bits."""
    operands = [tile_node(input, "input"), tile_node(other, "other")]
    operands += [] if bias is None else [tile_node(bias, "bias")]
    result = locations.product(operands[0].memory, operands[1].memory, hf32)
    if operands[2:]:
        locations.check_bias(operands[2].memory, result)
    return make_tile("tile.matmul", operands, result, hf32=bool(hf32) or None)


@at_user_line()
def matmul_acc(acc: Any, a: Any, b: Any, *, hf32: bool = False) -> Any:
    """Add `a @ b` to an accumulator, in place."""
    operands = tile_node(a, "a"), tile_node(b, "b"), tile_node(acc, "acc")
    result = locations.product(operands[0].memory, operands[1].memory, hf32)
    locations.check_accumulator(operands[2].memory, result)
    acc.rebind(make_tile("tile.matmul", operands, result, hf32=bool(hf32) or None).node)
    return acc


@at_user_line()
def dot(a: Any, b: Any, acc: Any = None) -> LocalTensor:
    """Returns `a @ b`, plus `acc`, in L0C. The tiles may be in any location, and stay as they are.
    Floats of two dtypes are both converted to the wider."""
    lhs, rhs = tile_node(a, "a"), tile_node(b, "b")
    if lhs.dtype != rhs.dtype and lhs.dtype in dtypes.FLOATS and rhs.dtype in dtypes.FLOATS:
        wide = dtypes.F64 if dtypes.F64 in (lhs.dtype, rhs.dtype) else dtypes.F32
        lhs, rhs = arithmetic.cast(lhs, wide), arithmetic.cast(rhs, wide)
    operands = [_moved(lhs, "L0A"), _moved(rhs, "L0B")]
    result = locations.product(operands[0].memory, operands[1].memory, False)
    if acc is not None:
        operands.append(_moved(tile_node(acc, "acc"), "L0C"))
        locations.check_accumulator(operands[2].memory, result)
    return make_tile("tile.matmul", operands, result, hf32=None)


def _moved(node: Node, location: str) -> Node:
    """Views a tile in another location. There is a node even if it is there already, since a
    loop's first iteration may find it elsewhere than the second does."""
    return Node("broadcast", (node,), node.dtype, node.shape, location=location)


@at_user_line()
def zeros_acc(shape: Any, dtype: Any, *, bias: Any = None) -> LocalTensor:
    """Returns a zero accumulator in L0C. With a bias in BT, each row starts as that instead."""
    Trace.current("zeros_acc")
    memory = Memory(dtypes.as_dtype(dtype), _shape(shape), None, "L0C")
    if len(memory.shape) != 2 or memory.dtype not in locations.BIASES:
        raise InvalidTile(
            "an accumulator is a 2-D tile of float32, float64 or int32; "
            f"got {memory.dtype}{shapes.show(memory.shape)}"
        )
    if bias is not None:
        locations.check_bias(tile_node(bias, "bias").memory, memory)
    return make_tile(
        "broadcast", [arithmetic.cast(0 if bias is None else bias.node, memory.dtype)], memory
    )


@at_user_line()
def full(shape: Any, value: Any, dtype: Any) -> LocalTensor:
    """Returns a tile in UB, with one number or index everywhere."""
    Trace.current("full")
    memory = Memory(dtypes.as_dtype(dtype), _shape(shape), None, "UB")
    if isinstance(value, indices.Index):
        return make_tile("broadcast", [arithmetic.cast(value.operand, memory.dtype)], memory)
    return make_tile("broadcast", [_number(value, memory.dtype, "value")], memory)


@at_user_line()
def arange(start: Any, stop: Any = None, *, dtype: Any = "int64") -> LocalTensor:
    """Returns the integers from `start` up to `stop`, or from 0, in UB. Their count is static."""
    trace = Trace.current("arange")
    start, stop = (0, start) if stop is None else (start, stop)
    first = indices.checked(start, "the start of tile.arange", trace)
    count = indices.checked(stop, "the end of tile.arange", trace) - first
    node = indices.positions(_shape([indices.shown(count)]), first)
    return cast(LocalTensor, Tensor(arithmetic.cast(node, dtypes.as_dtype(dtype))))


def zeros(shape: Any, dtype: Any) -> LocalTensor:
    return full(shape, 0, dtype)
