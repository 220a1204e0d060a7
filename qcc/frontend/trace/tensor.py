"""The tensor that a traced function computes with."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NoReturn, TypeVar, cast

import numpy as np

from qcc.frontend.builders import (
    accumulation,
    arithmetic,
    assignment,
    conform,
    contractions,
    indexing,
    layers,
    ordering,
    quantization,
    reductions,
    segments,
    slicing,
    subscripts,
    views,
)
from qcc.frontend.builders.arithmetic import Operand
from qcc.frontend.builders.sizes import Weak
from qcc.frontend.graph import Node, at_user_line, constant
from qcc.frontend.trace import layouts, numpy_calls
from qcc.frontend.trace.layouts import Layout
from qcc.frontend.trace.numpy_calls import IN_C_ORDER, METHODS, NEVER_SCALAR, VIEWS
from qcc.frontend.trace.scalars import Scalar, Size, shown
from qcc.frontend.trace.storage import Merge, Storage
from qcc.support.errors import InvalidAttribute, InvalidType, InvalidValue
from qcc.symbolic import dtypes, shapes
from qcc.symbolic.dtypes import Array, DType
from qcc.symbolic.expr import ONE, product

F = TypeVar("F", bound=Callable[..., Any])

_ROUND_COPIES_INTEGERS = np.lib.NumpyVersion(np.__version__) >= "2.4.0"


class RunTimeNumber:
    """An index or a condition of the tile language, which stands for a number beside a tile."""

    @property
    def operand(self) -> Operand:
        raise NotImplementedError


def operand(value: Any) -> Operand:
    if isinstance(value, Tensor):
        return Weak(value.node, wraps=True) if value.is_weak else value.node
    if isinstance(value, Scalar | RunTimeNumber):
        return value.operand
    return value if type(value) in (int, float) else constant(value)


def node(value: Any) -> Node:
    return arithmetic.strong(operand(value))


def computed(result: Node, *operands: Any, in_c_order: bool = False, array: bool = False) -> Tensor:
    """Wraps a new value as NumPy would allocate it.

    Its axes are ordered in memory as those of the operands are, unless it is always `in_c_order`.
    With no axes it is a scalar, unless it is always an `array`.
    """
    layout = layouts.allocated(result.shape, in_c_order or _is_c_ordered(operands))
    return Tensor(result).like(layout, is_scalar=not (result.shape or array))


def is_c_contiguous(value: Tensor | Array) -> bool:
    if isinstance(value, Tensor):
        return layouts.is_contiguous(value.layout)
    return value.flags.c_contiguous


def _is_c_ordered(value: Any, skipped: int = 0) -> bool:
    """Whether the strides of every array in a value decrease, but for its last `skipped` axes."""
    if isinstance(value, Tensor):
        axes = value.ndim - skipped
        return axes < 2 or layouts.is_c_ordered(value.layout and value.layout[:axes])
    if isinstance(value, np.ndarray):
        pairs = zip(value.shape[: value.ndim - skipped], value.strides, strict=False)
        strides = [abs(stride) for size, stride in pairs if size != 1]
        return strides == sorted(strides, reverse=True)
    if isinstance(value, tuple | list):
        return all(_is_c_ordered(item, skipped) for item in value)
    return True


def _operator(ufunc: np.ufunc, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Tensor:
        return operands[0].__array_ufunc__(ufunc, "__call__", *operands[:: -1 if reflected else 1])

    return method


def _operators(ufunc: np.ufunc) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(ufunc), _operator(ufunc, reflected=True)


def _in_place(ufunc: np.ufunc) -> Callable[..., Any]:
    @at_user_line()
    def method(self: Tensor, other: Any) -> Tensor:
        if self.is_scalar:  # it is immutable, so Python binds the name to a new one
            return _operator(ufunc)(self, other)
        result = _operator(ufunc)(self, other).node
        result = conform.broadcastable(result, self.node.shape)
        if self.dtype not in dtypes.FLOATS and not np.can_cast(
            result.dtype, self.dtype, "same_kind"
        ):
            raise InvalidType(
                f"a result of {result.dtype} cannot be stored in place in {self.dtype}"
            )
        self.assign(arithmetic.cast(result, self.dtype))
        return self

    return method


def _method(function: F) -> F:
    """Refuses the arguments that NumPy's method has and this one lacks."""

    @at_user_line()
    @functools.wraps(function)
    def checked(*arguments: Any, **named: Any) -> Any:
        try:
            inspect.signature(function).bind(*arguments, **named)
        except TypeError as error:
            raise InvalidType(f"{function.__name__} on a traced tensor: {error}") from None
        return function(*arguments, **named)

    return cast(F, checked)


def _numpy_method(function: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: args[0].__array_function__(function, (), args, kwargs)


def _unwrapped(value: Any) -> Any:
    """Replaces the tensors in nested arguments by their nodes."""
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(map(_unwrapped, value))
    return value.node if isinstance(value, Tensor) else value


def _one_or_all(arguments: tuple[Any, ...]) -> Any:
    return arguments[0] if len(arguments) == 1 else arguments


def _items(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


class Tensor:
    """Behaves like a NumPy array or scalar, but records what is done to it, and has no values."""

    __array_priority__ = 1000

    _tile_class: ClassVar[type[Tensor] | None] = None

    def __init_subclass__(cls) -> None:
        Tensor._tile_class = cls

    def __new__(cls, node: Node, storage: Storage | None = None) -> Tensor:
        """Makes the tile language's subclass if the node has a memory location."""
        return object.__new__((node.location and cls._tile_class) or cls)

    def __init__(self, node: Node, storage: Storage | None = None):
        self.layout: Layout | None = layouts.dense(node.shape)
        self.is_scalar = False
        """Whether NumPy would have an immutable scalar here, and not an array of rank 0."""
        self.is_weak = False
        """Whether it stands for a Python number that a loop or a branch has given."""
        self._picked_by: tuple[weakref.ref[Tensor], Any] | None = None
        """The tensor and the key, if this is a view by a subscript that is data."""
        self._merge: Merge | None = None
        self._attach(node, storage or Storage(node))

    def _attach(self, node: Node, storage: Storage, path: assignment.Path = ()) -> None:
        self.storage, self._path = storage, path
        self._node, self._seen = node, storage.value
        """Its value, and what the storage held when that was made."""
        storage.add_tensor(self)

    def like(self, layout: Layout | None, is_scalar: bool = False) -> Tensor:
        """Sets how NumPy would hold this new tensor, and returns it."""
        self.layout, self.is_scalar = layout, is_scalar
        return self

    @property
    def node(self) -> Node:
        if (value := self.storage.read()) is not self._seen:
            self._node, self._seen = assignment.followed(self._path, value), value
        return self._node

    def _view(self, view: Node, keeps_scalar: bool = True) -> Tensor:
        """Wraps a node that shows this tensor's elements, and that NumPy would not copy."""
        steps, layout = assignment.path_to(view, self.node), self.layout
        if steps is None:
            return self._alias(view, None)
        for step in steps:
            layout = layouts.viewed(layout, step)
        if self.is_scalar:  # NumPy first puts it in a new array
            return Tensor(view).like(layout, is_scalar=keeps_scalar and not view.shape)
        return self._sharing(view, steps, layout)

    def _sharing(self, view: Node, steps: assignment.Path, layout: Layout | None) -> Tensor:
        made = Tensor(view, self.storage).like(layout)
        made._path, made._merge = (*self._path, *steps), self._merge
        return made

    def _alias(self, value: Node, layout: Layout | None) -> Tensor:
        """Wraps a node that may share this tensor's elements, by a way that cannot be followed."""
        if self.is_scalar:
            return computed(value)
        made = Tensor(value).like(layout)
        self.storage.add_alias(made.storage)
        return made

    def _reshaped(self, result: Node, contiguous: bool = False) -> Tensor:
        """Wraps a reshape, which NumPy copies if no strides describe it. It also copies a result
        that must be `contiguous`, and would not be."""
        if self.is_scalar or (
            not contiguous and layouts.only_splits(self.node.shape, result.shape)
        ):
            return self._view(result)
        layout = layouts.reshaped(self.layout, result.shape)
        if layouts.is_contiguous(layout) if contiguous else layout is not None:
            made = self._view(result).like(layout)
        elif layouts.is_static(self.layout):
            made = Tensor(result)
            made.storage.is_reshaped_copy = True
        else:
            return self._alias(result, layouts.dense(result.shape) if contiguous else None)
        made._merge = self.storage.add_merge()
        return made

    def rebind(self, value: Node) -> None:
        """Gives a tile a new value, which its views cannot follow."""
        made = Storage(value)
        for storage in self.storage.group:
            storage.invalidate(made)
        self._attach(value, made)

    def assign(self, value: Node) -> None:
        """Overwrites the elements, with a value of the same dtype that broadcasts to them."""
        storage, old = self.storage, self.node
        is_tile = bool(old.location or value.location)
        if storage.is_private and (is_tile or value.shape == old.shape):
            self._merge = None  # nothing else can see the old value, or the rest of the storage
            storage.write(value)
            self._node, self._seen, self._path = value, value, ()
        elif is_tile:
            raise InvalidType(
                "this tensor cannot be changed in place while it shares its elements with a view "
                "of a tile; use .copy()"
            )
        else:
            value = assignment.fitted(value, old.shape)
            storage.write(assignment.written(storage.value, self._path, value))

    def __repr__(self) -> str:
        return f"qcc.Tensor({shapes.show(self.node.shape)}, {self.dtype})"

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def shape(self) -> tuple[Size | int, ...]:
        return tuple(map(shown, self.node.shape))

    @property
    def ndim(self) -> int:
        return len(self.node.shape)

    @property
    def size(self) -> Size | int:
        return shown(product(self.node.shape))

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        return self.swapaxes(-2, -1)

    @_method
    def astype(self, dtype: Any, *, copy: bool = True) -> Tensor:
        if dtypes.as_dtype(dtype) == self.dtype and not copy:
            return self
        result = arithmetic.cast(self.node, dtypes.as_dtype(dtype))
        return computed(result, self, array=not self.is_scalar)

    @_method
    def view(self, dtype: Any) -> Tensor:
        return self._view(views.view(self.node, dtypes.as_dtype(dtype)))

    @_method
    def reshape(self, *shape: Any) -> Tensor:
        return self._reshaped(views.reshape(self.node, _one_or_all(shape)))

    @_method
    def ravel(self) -> Tensor:
        return self._reshaped(views.reshape(self.node, -1), contiguous=True)

    @_method
    def flatten(self) -> Tensor:
        return Tensor(views.reshape(self.node, -1))

    @_method
    def copy(self) -> Tensor:
        return computed(self.node, array=not self.is_scalar)

    def __copy__(self) -> Tensor:
        return self.astype(self.dtype)

    def __deepcopy__(self, _: object) -> Tensor:
        return self.__copy__()

    @_method
    def transpose(self, *axes: Any) -> Tensor:
        return self._view(views.transpose(self.node, _one_or_all(axes) if axes else None))

    @_method
    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        return self._view(views.swap_axes(self.node, axis1, axis2))

    @_method
    def squeeze(self, axis: Any = None) -> Tensor:
        return self._view(views.squeeze(self.node, axis))

    @_method
    def clip(self, min: Any = None, max: Any = None) -> Tensor:
        return computed(_clip(self.node, min, max), self, min, max)

    @_method
    def round(self, decimals: int = 0) -> Tensor:
        if decimals != 0:
            raise InvalidValue(f"round takes only decimals=0, got {decimals!r}")
        if self.dtype not in dtypes.INTEGERS:
            return computed(arithmetic.round_to_even(self.node), self)
        if _ROUND_COPIES_INTEGERS:
            return self.__copy__()
        return self

    @_method
    def sum(self, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        return computed(reductions.total(self.node, axis, dtype, keepdims=keepdims), self)

    @_method
    def mean(self, axis: Any = None, *, keepdims: bool = False) -> Tensor:
        return computed(reductions.mean(self.node, axis, keepdims=keepdims), self)

    @_method
    def max(self, axis: Any = None, *, keepdims: bool = False) -> Tensor:
        return computed(reductions.extreme("max", self.node, axis, keepdims=keepdims), self)

    @_method
    def min(self, axis: Any = None, *, keepdims: bool = False) -> Tensor:
        return computed(reductions.extreme("min", self.node, axis, keepdims=keepdims), self)

    argmax, argmin, prod, dot = map(_numpy_method, (np.argmax, np.argmin, np.prod, np.dot))
    any, all, var, std, repeat = map(_numpy_method, (np.any, np.all, np.var, np.std, np.repeat))

    cumsum, cumprod, argsort = map(_numpy_method, (np.cumsum, np.cumprod, np.argsort))
    nonzero, searchsorted = map(_numpy_method, (np.nonzero, np.searchsorted))
    diagonal, trace = map(_numpy_method, (np.diagonal, np.trace))

    @_method
    def sort(self, axis: int = -1, kind: Any = None, *, stable: Any = None) -> None:
        self.assign(
            ordering.sort(self.node, views.axis_number(axis, self.ndim), kind, stable=stable)
        )

    @at_user_line()
    def __getitem__(self, key: Any) -> Tensor:
        items = _items(key)
        arrays = [i for i in items if isinstance(i, Tensor | np.ndarray | list | tuple | range)]
        if subscripts.has_arrays(_unwrapped(key)):
            picks = subscripts.Picks.of(self.node, _unwrapped(key))
            result = indexing.pick(picks.view, picks.indices, picks.axis)
        else:
            picks, result = None, slicing.index(self.node, key)
        if not result.shape and not any(item is Ellipsis for item in items):
            return computed(result)
        if not arrays:
            return self._view(result, keeps_scalar=False)
        if picks and not self.is_scalar and all(map(_may_be_scalar, arrays)):
            made = self._picked(picks, result, cast(list[Tensor], arrays))
            made._picked_by = weakref.ref(self), key
            return made
        # NumPy puts the indices' axes outermost in memory, wherever they are in the shape.
        is_moved = picks and picks.axis and any(index.shape for index in picks.indices)
        in_c_order = not is_moved and _is_c_ordered((self, arrays))
        return Tensor(result).like(layouts.allocated(result.shape, in_c_order))

    def _picked(self, picks: subscripts.Picks, result: Node, indices: list[Tensor]) -> Tensor:
        """Wraps what tensors of rank 0 pick, which is a view if they are scalars."""
        if not all(index.is_scalar for index in indices):
            return self._alias(result, None)
        whole, end = self._view(picks.view), picks.axis + len(picks.indices)
        layout = whole.layout and whole.layout[: picks.axis] + whole.layout[end:]
        return whole._sharing(result, (assignment.Pick(picks.indices, picks.axis),), layout)

    @at_user_line()
    def __len__(self) -> int:
        if not self.ndim:
            raise InvalidType("a tensor of rank 0 has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))  # lazily, to see what the loop writes

    __add__, __radd__ = _operators(np.add)
    __sub__, __rsub__ = _operators(np.subtract)
    __mul__, __rmul__ = _operators(np.multiply)
    __truediv__, __rtruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__ = _operators(np.remainder)
    __pow__, __rpow__ = _operators(np.power)
    __matmul__, __rmatmul__ = _operators(np.matmul)
    __and__, __rand__ = _operators(np.bitwise_and)
    __or__, __ror__ = _operators(np.bitwise_or)
    __xor__, __rxor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__ = _operators(np.right_shift)
    __iadd__, __isub__, __imul__ = map(_in_place, (np.add, np.subtract, np.multiply))
    __itruediv__, __ifloordiv__, __imod__ = map(
        _in_place, (np.divide, np.floor_divide, np.remainder)
    )
    __iand__, __ior__, __ixor__ = map(_in_place, (np.bitwise_and, np.bitwise_or, np.bitwise_xor))
    __ilshift__, __irshift__, __ipow__ = map(_in_place, (np.left_shift, np.right_shift, np.power))
    __imatmul__ = _in_place(np.matmul)
    __lt__, __gt__ = _operators(np.less)
    __le__, __ge__ = _operators(np.less_equal)
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)
    __neg__, __pos__ = _operator(np.negative), _operator(np.positive)
    __abs__, __invert__ = _operator(np.absolute), _operator(np.invert)

    @at_user_line()
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = f"numpy.{ufunc.__name__}"
        if method == "at" and ufunc in accumulation.UFUNCS:
            return _ufunc_at(ufunc, *inputs)
        if method == "reduceat" and ufunc in segments.UFUNCS:
            return computed(numpy_calls.reduceat(ufunc, _unwrapped(inputs), options), inputs)
        if method != "__call__":
            raise InvalidType(f"{name}.{method} is not supported on traced tensors")
        if options:
            hint = "; write `a = a + x`, not `a += x`, for an array a" * ("out" in options)
            raise InvalidType(f"{name} on a traced tensor takes no {', '.join(options)}{hint}")
        if ufunc is np.matmul:
            result = quantization.matmul(node(inputs[0]), node(inputs[1]), 0, 0)
            ordered = _is_c_ordered(inputs, skipped=2)  # only the batches follow the operands
            return Tensor(result).like(layouts.allocated(result.shape, ordered), not result.shape)
        operands = list(map(operand, inputs))
        made = computed(numpy_calls.call_ufunc(ufunc, *operands), *inputs)
        are_numbers = not any(isinstance(value, Node) for value in operands)
        made.is_weak = are_numbers and isinstance(self, Tensor) and made.dtype != dtypes.BOOL
        return made

    @classmethod
    @at_user_line()
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise InvalidType(
            f"qcc cannot trace PyTorch's {function.__name__}; use qcc's or NumPy's functions, or "
            "write the model with torch.onnx.export and compile that file"
        )

    @at_user_line()
    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = function.__name__
        if name in ("shape", "ndim") or (name == "size" and len(args) == 1 and not kwargs):
            return getattr(self, name)
        if name == "where" and len(args) == 1:
            return np.nonzero(self)
        if name == "einsum" and not kwargs.keys() - {"optimize"}:
            return _einsum(args[0], args[1:], bool(kwargs.get("optimize")))
        if name in ("concatenate", "concat") and not kwargs.keys() - {"axis"} and len(args) < 3:
            axis = args[1] if args[1:] else kwargs.get("axis", 0)
            return computed(layers.concat(list(map(node, args[0])), axis), args[0])
        wrap = functools.partial(
            computed, in_c_order=name in IN_C_ORDER, array=name in NEVER_SCALAR
        )
        if function in numpy_calls.BUILDERS:
            named = {key: _unwrapped(value) for key, value in kwargs.items()}
            built = numpy_calls.build(function, _unwrapped(args), named)
            if isinstance(built, tuple):
                return tuple(map(Tensor, built))
            if not isinstance(built, Node):
                whole = _tensor(args[0] if args else kwargs["ary"])
                return [whole._view(part) for part in built]
            if name in ("diag", "diagonal") and len(built.shape) < self.ndim:
                return self._view(built)
            if name == "diff" and built is self.node:  # of order 0
                return self
            return wrap(built, args, list(kwargs.values()))
        if name not in _FUNCTIONS | VIEWS | METHODS:
            raise InvalidType(f"{numpy_calls.name_of(function)} is not supported on traced tensors")
        try:
            if name in METHODS:
                return METHODS[name](_tensor(args[0]), *args[1:], **kwargs)
            if name in VIEWS:
                view = VIEWS[name](node(args[0]), *args[1:], **kwargs)
                return _tensor(args[0])._view(view, keeps_scalar=name not in NEVER_SCALAR)
            result = _FUNCTIONS[name](node(args[0]), *args[1:], **kwargs)
            return wrap(result, args, list(kwargs.values()))
        except InvalidType:
            raise
        except (TypeError, IndexError) as error:
            if isinstance(error, InvalidValue):
                raise
            named = f", among {', '.join(kwargs)}" * bool(kwargs)
            problem = f"numpy.{name} on a traced tensor: unsupported arguments{named}"
            raise InvalidType(problem) from None

    @at_user_line()
    def __bool__(self) -> NoReturn:
        raise InvalidType(
            "a traced tensor has no value, so Python control flow (if, while, and, or, not, max) "
            "cannot depend on it; use qcc.cond, qcc.while_loop, qcc.where, qcc.maximum, & or |"
        )

    @at_user_line()
    def _no_value(self, *_: object, **__: object) -> NoReturn:
        raise InvalidType(
            "a traced tensor has no value, so it cannot become a number or an array; to look it up "
            "in a NumPy array, write qcc.take(table, ids, axis=0), not table[ids]; for a shape or "
            "a slice, use qcc.as_size"
        )

    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    __round__ = __int__ = __float__ = __index__ = __array__ = item = tolist = _no_value

    @at_user_line()
    def __setitem__(self, key: Any, value: Any) -> None:
        if self.is_scalar:
            raise InvalidType("a scalar does not support item assignment; use qcc.asarray(scalar)")
        if isinstance(value, Tensor) and value._is_picked_by(self, key):  # as after `x[i] += 1`
            if value.storage is self.storage:
                return None
            if self.storage.undefined_by is value.storage:  # view or copy, it ends up the same
                self.storage.undefined_by = None
        if isinstance(key, Tensor | np.ndarray) and key.dtype == dtypes.BOOL:
            new = arithmetic.cast(operand(value), self.dtype)
            if all(size == 1 for size in new.shape[::-1][self.ndim - key.ndim :]):
                return self._assign_where(node(key), new)  # which needs no count of the picks
        if subscripts.has_arrays(arrays := _unwrapped(key)):
            return self._assign_at(arrays, arithmetic.cast(operand(value), self.dtype))
        assignment.require_inside(self.node.shape, key)
        view = self._view(slicing.index(self.node, key))
        if not (isinstance(value, Tensor) and view._is_same_view(value)):  # as after `x[0] += 1`
            view.assign(arithmetic.cast(operand(value), self.dtype))

    def _assign_at(self, key: Any, value: Node) -> None:
        picks = subscripts.Picks.of(self.node, key)
        assignment.require_inside(self.node.shape, picks.slices)
        view = self._view(picks.view)
        view.assign(picks.replaced(assignment.fitted(value, picks.shape)))

    def _is_same_view(self, other: Tensor) -> bool:
        return other.storage is self.storage and assignment.are_same(self._path, other._path)

    def _is_picked_by(self, whole: Tensor, key: Any) -> bool:
        picked_by = self._picked_by
        return picked_by is not None and picked_by[0]() is whole and picked_by[1] is key

    def _assign_where(self, mask: Node, value: Node) -> None:
        shape, rank = self.node.shape, len(mask.shape)
        why = f"a mask of shape {shapes.show(mask.shape)} does not fit shape {shapes.show(shape)}"
        if rank > len(shape):
            raise InvalidValue(why)
        mask = conform.to_shape(mask, shape[:rank], why)
        if mask.shape != shape[:rank]:
            raise InvalidValue(why)
        mask = views.reshaped(mask, (*mask.shape, *[ONE] * (len(shape) - rank)))
        self.assign(arithmetic.where(mask, assignment.fitted(value, shape), self.node))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("node",):
            raise AttributeError(name)
        with at_user_line():
            raise InvalidAttribute(f"a traced tensor has no attribute {name!r}")


Scalar.on_tensors = functools.partial(Tensor.__array_ufunc__, cast(Any, None))


def _tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else Tensor(node(value))


def _ufunc_at(ufunc: np.ufunc, target: Any, key: Any, given: Any) -> None:
    if not isinstance(target, Tensor) or target.is_scalar:
        raise InvalidType(
            f"numpy.{ufunc.__name__}.at can write traced values only into a traced array; start "
            "from qcc.zeros(shape) or qcc.asarray(array)"
        )
    value, key = node(given), _unwrapped(key)  # here NumPy gives a Python number its own dtype
    if subscripts.has_arrays(key):
        picks = subscripts.Picks.of(target.node, key)
        view = target._view(picks.view)
        view.assign(accumulation.ufunc_at(ufunc, picks, value))
    else:  # no element is picked twice
        view = target._view(slicing.index(target.node, key))
        result = arithmetic.call(ufunc, view.node, assignment.fitted(value, view.node.shape))
        view.assign(arithmetic.cast(result, view.dtype))


def _may_be_scalar(index: Any) -> bool:
    """A scalar subscript gives a view, and an array of rank 0 a copy. An argument may be either."""
    return (
        isinstance(index, Tensor) and not index.ndim and (index.is_scalar or index.storage.is_input)
    )


def _einsum(subscripts: str, operands: Any, optimize: bool) -> Tensor:
    result = contractions.einsum(subscripts, list(map(node, operands)))
    given, arrow, kept = subscripts.partition("->")
    letters = [letter for letter in given if letter.isalpha()]
    is_summed = not set(letters) <= set(kept) if arrow else len(set(letters)) < len(letters)
    if result.shape and len(operands) == 1 and not is_summed:
        return operands[0]._view(result)
    # The result's strides follow those of all the operands, if they agree on the letters' order.
    output = [letter for letter in kept if letter.isalpha()] if arrow else sorted(set(letters))
    orders = ([output.index(c) for c in term if c in output] for term in given.split(","))
    agree = all(order == sorted(order) for order in orders) and "." not in given and not optimize
    layout = layouts.allocated(result.shape, agree and _is_c_ordered(operands))
    return Tensor(result).like(layout, is_scalar=not result.shape)


def _clip(
    x: Node, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Node:
    bounds = (min if a_min is None else a_min, max if a_max is None else a_max)
    return arithmetic.clip(x, *(None if bound is None else operand(bound) for bound in bounds))


def _full_like(x: Node, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Node:
    value = arithmetic.cast(operand(fill_value), dtypes.as_dtype(dtype or x.dtype))
    return views.broadcast_to(value, x.shape if shape is None else shape)


def _filled_with(number: int) -> Callable[..., Node]:
    return lambda x, dtype=None, *, shape=None: _full_like(x, number, dtype, shape=shape)


_FUNCTIONS: dict[str, Callable[..., Node]] = {
    "where": lambda condition, x, y: arithmetic.where(condition, operand(x), operand(y)),
    "take": lambda table, indices, axis=None: layers.take(table, node(indices), axis),
    "clip": _clip,
    **dict.fromkeys(("zeros_like", "empty_like"), _filled_with(0)),
    "ones_like": _filled_with(1),
    "full_like": _full_like,
    "sum": reductions.total,
    "mean": reductions.mean,
    **dict.fromkeys(("max", "amax"), functools.partial(reductions.extreme, "max")),
    **dict.fromkeys(("min", "amin"), functools.partial(reductions.extreme, "min")),
}
