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

from qcc.runtime import abi
from qcc.runtime.nesting import Nesting
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import DType, as_dtype
from qcc.symbolic.expr import Expr, Var, size
from qcc.symbolic.shapes import Shape
from qcc.symbolic.smallest_sizes import smallest_sizes
from qcc.symbolic.solver import Requirement, magnitude

IF_FIXED = (
    "only if the sizes are fixed, by sizes= or a Spec, or if a second program can be compiled"
)
"""It ends each refusal that an ONNX model's second program may mend, and marks it as one."""
NO_BROADCAST = f"; a run-time size of 1 broadcasts {IF_FIXED}"
MAX_MAGNITUDE = 2**62
ENDLESS = 2**40
"""As the end of a slice, this is beyond any axis, and arithmetic on it does not overflow."""
SEED = "random_seed"
"""A last size argument of this name seeds random numbers. By default each call has a fresh one."""
SIZE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class SizesDiffer(InvalidValue):
    """Two axes that have one name have different sizes."""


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


def checked_size_name(name: Any) -> str:
    if not isinstance(name, str):
        raise InvalidType(f"a run-time size's name is a string such as 'm', got {name!r}")
    if not SIZE_NAME.fullmatch(name):
        raise InvalidValue(f"a run-time size's name must be an identifier, got {name!r}")
    return name


def _checked_size(item: Any) -> int | str:
    if isinstance(item, str):
        return checked_size_name(item)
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
class SizeArgument:
    """An argument that is a run-time size: an `int` in Python, and one of the sizes in C."""

    position: int
    """Its place among all of the arguments."""
    name: str
    size: str

    def __str__(self) -> str:
        return f"{self.name}: Size({self.size!r})"

    def checked(self, value: Any) -> int:
        return checked_size_value(f"argument '{self.name}'", value)


STORAGE_OFFSET = -1
"""In place of an element's index: the storage offset of a PyTorch tensor, and 0 for an array."""


@dataclass(frozen=True)
class SizeElement:
    """A run-time size that is an element of a small integer input. Sizes are never negative, so an
    element has one for each sign, of which one at least is 0. C passes them as other sizes."""

    input: int
    index: int
    sign: int
    size: str

    def value(self, arrays: Sequence[Any]) -> int:
        """An array that has no such element gives 0, and is then refused for its shape or dtype."""
        array = arrays[self.input]
        if self.index == STORAGE_OFFSET:
            return array.storage_offset() if hasattr(array, "storage_offset") else 0
        try:
            items = np.ravel(array.tolist() if hasattr(array, "tolist") else array)
            number = operator.index(items[self.index])
        except (TypeError, ValueError, IndexError):
            return 0
        if abs(number) >= 2**63 - 1:  # as the end of a slice, it means "to the end"
            number = ENDLESS if number > 0 else -ENDLESS
        return checked_size_value(f"size {self.size}", max(number * self.sign, 0))


def checked_size_value(what: str, value: Any) -> int:
    try:
        number = operator.index(None if isinstance(value, bool) else value)  # pyright: ignore[reportArgumentType]
    except TypeError:
        raise InvalidType(f"{what} must be an integer, got {value!r:.60}") from None
    if not 0 <= number <= shapes.MAX_ELEMENTS:
        raise InvalidValue(f"{what} must be from 0 to 2^48, got {number}")
    return number


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Parameter, ...]
    results: tuple[Parameter, ...]
    requirements: tuple[Requirement, ...] = ()
    updated: tuple[int, ...] = ()
    """The positions of the inputs that are written in place."""
    size_arguments: tuple[SizeArgument, ...] = ()
    nesting: Nesting | None = None
    """How Python groups the arguments and the results, if not each on its own."""
    size_elements: tuple[SizeElement, ...] = ()
    contiguous: tuple[int, ...] = ()
    """The positions of the inputs that must be C-contiguous."""
    bound: tuple[str, ...] = ()
    """The sizes that the program binds itself: its loops' indices, and those from data."""
    allocates: bool = False
    """Whether some tensor has such a size, so that its memory comes from an allocator."""

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.arguments))}) -> ({', '.join(map(str, self.results))})"

    @cached_property
    def arguments(self) -> tuple[Parameter | SizeArgument, ...]:
        """What a call from Python takes, in order: the input arrays, and any sizes among them."""
        every: list[Parameter | SizeArgument] = list(self.inputs)
        for argument in self.size_arguments:
            every.insert(argument.position, argument)
        return tuple(every)

    @cached_property
    def sizes(self) -> tuple[str, ...]:
        """The run-time sizes, in order of first use."""
        names: list[str] = []
        for argument in self.arguments:
            if isinstance(argument, SizeArgument):
                names.append(argument.size)
            else:
                names += [str(var.key) for item in argument.shape for var in item.variables]
        return tuple(dict.fromkeys([*names, *(element.size for element in self.size_elements)]))

    @cached_property
    def seed(self) -> SizeArgument | None:
        last = self.arguments[-1] if self.arguments else None
        return last if isinstance(last, SizeArgument) and last.size == SEED else None

    @property
    def all_sizes(self) -> tuple[str, ...]:
        """The sizes that each kernel takes."""
        return *self.sizes, *self.bound

    def is_late(self, *values: Expr) -> bool:
        """Whether any of these is known only during the call."""
        return any(var.key in self.bound for value in values for var in value.variables)

    @cached_property
    def late_results(self) -> tuple[int, ...]:
        """The positions of the results that the program allocates."""
        return tuple(n for n, result in enumerate(self.results) if self.is_late(*result.shape))

    def early_shapes(self, sizes: Mapping[str, int]) -> tuple[tuple[int, ...], ...]:
        """Returns the results' shapes, of which a late one is empty."""
        return tuple((0,) if self.is_late(*r.shape) else r.shape_at(sizes) for r in self.results)

    def extras(self, is_exported: bool) -> list[str]:
        """Returns what a CPU's entry takes after its pool."""
        is_monitored = bool(self.bound) and not is_exported
        return [abi.ALLOCATOR] * self.allocates + [abi.MONITOR] * is_monitored

    def check_takes_out(self) -> None:
        for result in (self.results[number] for number in self.late_results):
            raise InvalidValue(
                f"the size of the result '{result.name}' is known only during the call, so the "
                "program allocates it, and takes no out="
            )

    def split(self, given: Sequence[Any]) -> tuple[Sequence[Any], tuple[int, ...]]:
        """Splits a call's arguments into its arrays and its checked sizes."""
        if not (self.size_arguments or self.size_elements):
            return given, ()
        pairs = zip(self.arguments, given, strict=True)
        arrays = [value for argument, value in pairs if isinstance(argument, Parameter)]
        sizes = [argument.checked(given[argument.position]) for argument in self.size_arguments]
        return arrays, (*sizes, *(element.value(arrays) for element in self.size_elements))

    def join(self, arrays: Sequence[Any], sizes: Sequence[int]) -> list[Any]:
        """Returns a call's arguments, given its arrays and the values of its size arguments."""
        given = list(arrays)
        for argument, value in zip(self.size_arguments, sizes, strict=True):
            given.insert(argument.position, value)
        return given

    def sizes_of(self, given: Sequence[Any]) -> dict[str, int]:
        """Returns the run-time sizes that a call's arguments imply."""
        arrays, values = self.split(given)
        return self.bind([array.shape for array in arrays], values)

    def updated_among(self, given: Sequence[Any]) -> list[Any]:
        """Returns those of a call's arguments that it writes in place."""
        arrays = self.split(given)[0]
        return [arrays[number] for number in self.updated]

    @cached_property
    def magnitudes(self) -> tuple[Expr, ...]:
        """Bounds on the numbers that checking the requirements computes. Compiled code has 64 bits
        for them, so sizes that put a bound over `MAX_MAGNITUDE` are refused."""
        bounds = dict.fromkeys(magnitude(requirement.margin) for requirement in self.requirements)
        largest = dict.fromkeys(self.sizes, shapes.MAX_ELEMENTS)
        return tuple(bound for bound in bounds if bound.at(largest) > MAX_MAGNITUDE)

    @property
    def names(self) -> list[str]:
        """The names of the compiled function's arrays and sizes, in order."""
        return [*(array.name for array in (*self.inputs, *self.results)), *self.sizes]

    def is_read_only(self, number: int) -> bool:
        return number < len(self.inputs) and number not in self.updated

    def bind(self, given: Sequence[tuple[int, ...]], values: Sequence[int] = ()) -> dict[str, int]:
        """Returns the run-time sizes that these input shapes and size arguments imply."""
        origins, count = dict[str, str](), len(self.size_arguments)
        sizes = {e.size: value for e, value in zip(self.size_elements, values[count:], strict=True)}
        for argument, value in zip(self.size_arguments, values[:count], strict=True):
            origins.setdefault(argument.size, f"argument '{argument.name}'")
            if (known := sizes.setdefault(argument.size, value)) != value:
                origin = f"{argument.size} is {known}, from {origins[argument.size]}"
                raise InvalidValue(f"argument '{argument.name}' is {value}, and {origin}")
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
                        hint = NO_BROADCAST * (1 in (actual, sizes[name]))
                        origin = f"{name} is {sizes[name]}, from {origins[name]}"
                        raise SizesDiffer(f"{problem}: {origin}{hint}")
                elif wanted != actual:
                    raise InvalidValue(problem + NO_BROADCAST * (actual == 1))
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
        self.check(values := {n: checked_size_value(f"size {n}", v) for n, v in given.items()})
        return values

    def completed_sizes(self, given: Mapping[str, Any]) -> dict[str, int]:
        """Gives each size that is left out the value nearest to 1 that the conditions allow."""
        fixed = {name: checked_size_value(f"size {name}", v) for name, v in given.items()}
        margins = [requirement.margin for requirement in self.requirements]
        free = [name for name in self.sizes if name not in fixed]
        return self.checked_sizes(smallest_sizes(margins, fixed, free))

    def _origin(self, name: str) -> str:
        for argument in (a for a in self.size_arguments if a.size == name):
            return f" (argument '{argument.name}')"
        for element in (e for e in self.size_elements if e.size == name):
            is_offset = element.index == STORAGE_OFFSET
            part = "the storage offset" if is_offset else f"element {element.index}"
            return f" (from {part} of '{self.inputs[element.input].name}')"
        owner = next(parameter for parameter in self.inputs if size(name) in parameter.shape)
        return f" (axis {owner.shape.index(size(name))} of '{owner.name}')"

    def _described(self, value: Expr, sizes: Mapping[str, int]) -> str:
        names = [str(var.key) for var in value.variables]
        return ", ".join(f"{name} = {sizes[name]}{self._origin(name)}" for name in names)

    def check_requirements(self, sizes: Mapping[str, int]) -> None:
        for requirement in self.requirements:
            if requirement.margin.at(sizes) < 0:
                got = self._described(requirement.margin, sizes)
                raise InvalidValue(f"{requirement.message}; got {got}")

    def check(self, sizes: Mapping[str, int]) -> None:
        self.check_requirements(sizes)
        for bound in self.magnitudes:
            if bound.at(sizes) > MAX_MAGNITUDE:
                got = self._described(bound, sizes)
                raise InvalidValue(f"the arithmetic on these sizes could pass 2^62; got {got}")
        for shape in self.early_shapes(sizes):
            shapes.check(shapes.static(shape))
