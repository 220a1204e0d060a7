"""A program's signature: its inputs, its results, and the conditions on its run-time sizes."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import DType, as_dtype
from qcc.symbolic.expr import Expr, Var, size
from qcc.symbolic.shapes import Shape

SIZE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


@dataclass(frozen=True, init=False)
class Spec:
    """The shape and dtype of an input. A string in the shape names a run-time size.

    >>> Spec(("m", 768), "int8")
    Spec(('m', 768), 'int8')
    """

    shape: tuple[int | str, ...]
    dtype: DType

    def __init__(self, shape: Sequence[int | str] | int | str, dtype: Any):
        sizes: Any = (shape,) if isinstance(shape, str | Integral) else shape
        sizes = sizes.tolist() if isinstance(sizes, np.ndarray) else sizes
        if not isinstance(sizes, tuple | list):
            raise InvalidType(f"a Spec's shape is a tuple of sizes and names, got {shape!r}")
        object.__setattr__(self, "shape", tuple(map(_checked_size, sizes)))  # pyright: ignore[reportUnknownArgumentType]
        object.__setattr__(self, "dtype", as_dtype(dtype))
        shapes.check(self.sizes)

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {self.dtype.name!r})"

    @property
    def sizes(self) -> Shape:
        return tuple(size(item) if isinstance(item, str) else Expr.of(item) for item in self.shape)


def _checked_size(item: Any) -> int | str:
    if isinstance(item, str):
        if not SIZE_NAME.fullmatch(item):
            raise InvalidValue(f"a run-time size's name must be an identifier, got {item!r}")
        return item
    if isinstance(item, bool) or not isinstance(item, Integral):
        raise InvalidType(f"a size is an integer, or a name such as 'm'; got {item!r}")
    return operator.index(item)


@dataclass(frozen=True)
class Parameter:
    name: str
    dtype: DType
    shape: Shape

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"

    @cached_property
    def dtype_name(self) -> str:
        """The dtype's name. It is cached because NumPy takes microseconds to compute it."""
        return self.dtype.name

    def shape_at(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(item.at(sizes) for item in self.shape)


@dataclass(frozen=True)
class Requirement:
    """A condition on run-time sizes: the predicate `margin` must be >= 0."""

    margin: Expr
    message: str


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Parameter, ...]
    results: tuple[Parameter, ...]
    requirements: tuple[Requirement, ...] = ()
    updated: tuple[int, ...] = ()
    """The positions of the inputs that a tile kernel writes in place."""

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.inputs))}) -> ({', '.join(map(str, self.results))})"

    @cached_property
    def sizes(self) -> tuple[str, ...]:
        """The run-time sizes, in order of first use."""
        names = (str(v.key) for p in self.inputs for item in p.shape for v in item.variables)
        return tuple(dict.fromkeys(names))

    @property
    def names(self) -> list[str]:
        """The names of the compiled function's arrays and sizes, in order."""
        return [*(array.name for array in (*self.inputs, *self.results)), *self.sizes]

    def is_read_only(self, number: int) -> bool:
        return number < len(self.inputs) and number not in self.updated

    def bind(self, given: Sequence[tuple[int, ...]]) -> dict[str, int]:
        """Returns the run-time sizes that these input shapes imply."""
        sizes: dict[str, int] = {}
        origins: dict[str, str] = {}
        for parameter, shape in zip(self.inputs, given, strict=True):
            problem = (
                f"argument '{parameter.name}': expected shape {shapes.show(parameter.shape)}, "
                f"got {shape}"
            )
            if len(shape) != len(parameter.shape):
                raise InvalidValue(f"{problem}: rank {len(shape)}, not {len(parameter.shape)}")
            for axis, (wanted, actual) in enumerate(zip(parameter.shape, shape, strict=True)):
                if isinstance(var := wanted.factor, Var):
                    name = str(var.key)
                    origins.setdefault(name, f"axis {axis} of '{parameter.name}'")
                    if sizes.setdefault(name, actual) != actual:
                        raise InvalidValue(
                            f"{problem}: {name} is {sizes[name]}, from {origins[name]}"
                        )
                elif wanted != actual:
                    raise InvalidValue(problem)
        self.check(sizes)
        return sizes

    def checked_sizes(self, given: Mapping[str, Any]) -> dict[str, int]:
        for name in (*given, *self.sizes):
            if (name in given) != (name in self.sizes):
                problem = "is not one of them" if name in given else "is missing"
                listed = ", ".join(self.sizes)
                raise InvalidValue(
                    f"the program's run-time sizes are ({listed}); {name!r} {problem}"
                )
        for name, value in given.items():
            if isinstance(value, bool) or not isinstance(value, Integral):
                raise InvalidType(f"size {name} must be an integer, got {value!r}")
            if not 0 <= int(value) <= shapes.MAX_ELEMENTS:
                raise InvalidValue(f"size {name} must be from 0 to 2^48, got {value}")
        self.check(values := {name: int(value) for name, value in given.items()})
        return values

    def _origin(self, name: str) -> str:
        owner = next(parameter for parameter in self.inputs if size(name) in parameter.shape)
        return f" (axis {owner.shape.index(size(name))} of '{owner.name}')"

    def check(self, sizes: Mapping[str, int]) -> None:
        for requirement in self.requirements:
            if requirement.margin.at(sizes) < 0:
                names = [str(var.key) for var in requirement.margin.variables]
                got = ", ".join(f"{name} = {sizes[name]}{self._origin(name)}" for name in names)
                raise InvalidValue(f"{requirement.message}; got {got}")
        for result in self.results:
            shapes.check(shapes.static(result.shape_at(sizes)))
