"""A traced graph. It is plain data, so tracing imports no xDSL."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qcc.core import dtypes, shapes
from qcc.core.dtypes import Array, DType
from qcc.core.errors import Error, InvalidType, OutOfMemory
from qcc.core.shapes import Shape
from qcc.runtime import arguments
from qcc.runtime.gpu.frameworks import framework_of

_LIBRARIES = ("qcc", "numpy", "contextlib")
_SERIAL = itertools.count()


def user_line() -> tuple[str, int] | None:
    """The innermost line being run that is neither qcc's nor NumPy's."""
    frame = sys._getframe(1)  # pyright: ignore[reportPrivateUsage]
    while frame is not None:
        package, _, _ = str(frame.f_globals.get("__name__")).partition(".")
        if package not in _LIBRARIES:
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None


@contextmanager
def at_user_line() -> Generator[None]:
    """Put the user's `file:line` in front of a refusal. It is also a decorator."""
    try:
        yield
    except Error as error:
        if (line := user_line()) and not hasattr(error, "located"):
            error.args = (f"{line[0]}:{line[1]}: {error}",)
            error.__dict__["located"] = True
        raise


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    """"input", "constant", or the name of an op in the `qcc` dialect."""

    operands: tuple[Node, ...]
    dtype: DType
    shape: Shape
    fields: dict[str, Any] = field(default_factory=dict[str, Any])
    line: tuple[str, int] | None = field(default_factory=user_line)
    serial: int = field(default_factory=_SERIAL.__next__)

    def __post_init__(self) -> None:
        shapes.check(self.shape)

    @property
    def array(self) -> Array | None:
        return self.fields.get("array")


def constant(value: Any) -> Node:
    """A copy of an array, so that later changes to it do not reach the program."""
    if isinstance(value, np.ma.MaskedArray):
        raise InvalidType("a masked array cannot be a constant; fill it first")
    if library := framework_of(value, "a constant"):
        value = library().to_host(value)
    if hasattr(value, "__dlpack__"):
        value = arguments.as_array(value, "a constant")
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        array = None
    if array is None or array.dtype == object:
        raise InvalidType(f"expected a tensor, an array or a number, got {type(value).__name__}")
    dtype, shape = dtypes.as_dtype(array.dtype), shapes.check(shapes.static(array.shape))
    try:
        return Node("constant", (), dtype, shape, {"array": array.astype(dtype, order="K")})
    except MemoryError:
        raise OutOfMemory(f"no memory to copy a constant of shape {array.shape}") from None


@dataclass(frozen=True)
class Graph:
    name: str
    inputs: dict[str, Node]
    results: tuple[Node, ...]
    names: dict[Node, str]
    """What the user's function called some of the constants."""

    def nodes(self) -> list[Node]:
        """What the results depend on, operands first."""
        found: set[Node] = set()
        pending = list(self.results)
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += node.operands
        return sorted(found, key=lambda node: node.serial)
