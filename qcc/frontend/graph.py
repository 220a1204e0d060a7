"""A traced graph. It is plain data, so tracing imports no xDSL."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Generator, Hashable, Iterable, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from qcc.frontend.origins import Origin, traced_origin, user_line
from qcc.runtime import arguments
from qcc.runtime.gpu.frameworks import framework_of
from qcc.runtime.nesting import Nesting
from qcc.runtime.signature import SizeArgument, SizeElement
from qcc.support.arrays import is_mapped, is_masked, is_transposed
from qcc.support.errors import Error, InvalidType, OutOfMemory
from qcc.symbolic import dtypes, shapes
from qcc.symbolic.constants import Constant
from qcc.symbolic.dtypes import Array, DType
from qcc.symbolic.expr import Expr, Var
from qcc.symbolic.memory import GLOBAL, Memory
from qcc.symbolic.precision import Precision
from qcc.symbolic.shapes import Shape
from qcc.symbolic.solver import Requirement, Solver

T = TypeVar("T")

_SERIAL = itertools.count()
_KEEPS_LOCATION = ("transpose", "reshape", "slice", "broadcast", "cast", "bitcast")
"""The ops that leave a tile in its location."""

LAYER = "layer"
"""The name of a layer's `Function`."""

SMALLEST_MAPPED = 2**20
"""In bytes. Smaller weights are copied from their file."""

RECORDER: ContextVar[Callable[[Node], None] | None] = ContextVar("recorder", default=None)
"""While a function is being traced, this is told of each new node."""


class Scope(Solver):
    """A solver that also knows the nodes that bind sizes, up to the node that is being built. A
    branch or a loop's body gets a fork of it."""

    def __init__(self) -> None:
        super().__init__()
        self.binders: list[Node] = []
        self.shared: dict[Hashable, Any] = {}
        """What builders have made, and would share rather than make again."""
        self.indices: list[Expr] = []
        """Those of the loops around the node that is being built."""
        self.examples: dict[str, int] = {}
        """The sizes of the call that the graph is being built for, if there is one."""
        self.broadcasts_late = False
        """Whether a size from data may turn out to be 1, and broadcast."""
        self._visible: set[Var] = set()

    def new_size(self, stem: str, in_scope: bool = True) -> Expr:
        """Returns a name for a size that the program binds."""
        self.bound.append(Var("size", f"_{stem}{len(self.bound)}"))
        size = Expr.of(self.bound[-1])
        if in_scope:
            self.bring_into_scope(size)
        return size

    def bring_into_scope(self, size: Expr) -> None:
        self._visible.update(size.variables)

    def is_late(self, size: Expr) -> bool:
        """Whether a size is known only during the call."""
        return any(var in self.bound for var in size.variables)

    def example_of(self, size: Expr) -> int | None:
        is_known = all(var.key in self.examples for var in size.variables)
        return size.at(self.examples) if is_known else None

    def is_in_scope(self, size: Expr) -> bool:
        return all(var in self._visible or var not in self.bound for var in size.variables)


_SCOPE: ContextVar[Scope | None] = ContextVar("scope", default=None)


def solver() -> Scope:
    """Returns the solver of the graph that is being built. Arrays, whose sizes are all static,
    get one that is then dropped."""
    return _SCOPE.get() or Scope()


@contextmanager
def solving(scope: Scope | None = None) -> Generator[Scope]:
    token = _SCOPE.set(scope := scope or Scope())
    try:
        yield scope
    finally:
        _SCOPE.reset(token)


def shared(key: Hashable, build: Callable[[], T]) -> T:
    """Builds something once in a scope."""
    made = solver().shared
    if key not in made:
        made[key] = build()
    return made[key]


def next_serial() -> int:
    return next(_SERIAL)


@contextmanager
def recording(record: Callable[[Node], None]) -> Generator[None]:
    token = RECORDER.set(record)
    try:
        yield
    finally:
        RECORDER.reset(token)


@contextmanager
def at_user_line() -> Generator[None]:
    """Puts the user's `file:line` in front of a refusal. It is also a decorator."""
    try:
        yield
    except Error as error:
        at_line(error, user_line())
        raise


def at_line(error: Error, line: tuple[str, int] | None) -> Error:
    """Puts `file:line` in front of a refusal, unless it names a line already."""
    if line and not hasattr(error, "located"):
        error.args = (f"{line[0]}:{line[1]}: {error}",)
        error.__dict__["located"] = True
    return error


@dataclass(eq=False)
class Node:
    op: str
    """This is "input", "constant", "loop", "carried", "parameter", "result", or an op's name
    without any "qcc."."""

    operands: tuple[Node, ...]
    dtype: DType
    shape: Shape
    fields: dict[str, Any] = field(default_factory=dict[str, Any])
    line: Origin | None = field(default_factory=traced_origin)
    serial: int = field(default_factory=_SERIAL.__next__)

    location: str | None = None
    """The memory location of a tile in the tile language. By default the operands determine it."""

    def __post_init__(self) -> None:
        shapes.check(self.shape)
        if (record := RECORDER.get()) is None:
            return
        located = [operand.location for operand in self.operands if operand.location]
        if located and self.location is None:
            self.location = located[0] if self.op in _KEEPS_LOCATION else "UB"
        record(self)

    @property
    def array(self) -> Array | None:
        return self.fields.get("array")

    @property
    def is_weight(self) -> bool:
        """Whether it is a constant whose values the code is independent of. A single number is part
        of the code, unless an importer marks it as a scale."""
        return self.array is not None and (self.array.size > 1 or "is_scale" in self.fields)

    @property
    def sizes(self) -> tuple[Expr, ...]:
        """The expressions in its shape and its fields."""
        names = "at", "steps", "window"
        return *self.shape, *(item for name in names for item in self.fields.get(name) or ())

    @property
    def is_static(self) -> bool:
        return not any(item.variables for item in self.sizes)

    @property
    def body(self) -> list[Node]:
        """The nodes in a "loop", in order. The loop's operands initialize the nodes in its field
        "carried", which take the values of those in "following" after each iteration."""
        return self.fields.get("body", [])

    @property
    def call(self) -> Call | None:
        """The call that a "result" is one of. Its operands are the call's."""
        return self.fields.get("call")

    @property
    def memory(self) -> Memory:
        return Memory(self.dtype, self.shape, None, self.location or GLOBAL)


@dataclass(eq=False)
class Function:
    """A layer, a side of a branch or a loop's body. It uses nothing from outside but constants."""

    name: str
    parameters: Sequence[Node]
    results: Sequence[Node]
    binders: Sequence[Node] = ()
    conditions: Sequence[Requirement] = ()
    weights: Sequence[int] = ()
    """The parameters for which every call passes a constant."""

    @property
    def roots(self) -> list[Node]:
        return [*self.parameters, *self.results, *self.binders]


@dataclass(eq=False)
class Call:
    """An op that calls functions: a "call", an "if" or a "loop"."""

    op: str
    functions: Sequence[Function]
    fields: dict[str, Any] = field(default_factory=dict[str, Any])
    types: Sequence[Node] = ()
    """A node of each result's type, since a result that nothing uses is not in the graph."""

    def results(self, operands: Sequence[Node], types: Sequence[tuple[DType, Shape]]) -> list[Node]:
        self.types = [Node("parameter", (), *type_) for type_ in types]
        fields = ({"call": self, "number": number} for number in range(len(types)))
        return [Node("result", tuple(operands), *t, f) for t, f in zip(types, fields, strict=True)]

    @property
    def roots(self) -> list[Node]:
        return [*self.types, *(node for function in self.functions for node in function.roots)]


def loop_variable(depth: int, count: Expr | None = None) -> Var:
    """Returns the induction variable of a tile-language loop. The loop over blocks has depth 0."""
    return Var("loop", depth, count)


def constant(value: Any) -> Node:
    """Copies an array into a node, so that later changes do not reach the program. A large one
    that is mapped read-only from a file stays there."""
    if is_masked(value):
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
    # A broadcast view may be far larger than memory, so only what it repeats is copied.
    distinct = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
    if array.size > 1 and distinct.size < array.size:
        return Node("broadcast", (constant(distinct),), dtype, shape)
    if array.nbytes >= SMALLEST_MAPPED and array.flags.forc and is_mapped(array):
        if array.dtype == dtype:
            return Node("constant", (), dtype, shape, {"array": array})
    try:
        return Node("constant", (), dtype, shape, {"array": array.astype(dtype, order="K")})
    except MemoryError:
        raise OutOfMemory(f"no memory to copy a constant of shape {array.shape}") from None


def kept(array: Array) -> Array:
    """Returns a dense array that the caller cannot change: a copy, unless it is large and
    mapped."""
    stays = array.nbytes >= SMALLEST_MAPPED and array.flags.c_contiguous and is_mapped(array)
    return np.asarray(array) if stays else np.array(array, order="C")


def owned_constant(array: Array) -> Node:
    """Wraps an array that nobody will change, with no copy."""
    return Node("constant", (), array.dtype, shapes.static(array.shape), {"array": array})


@dataclass(frozen=True)
class Graph:
    name: str
    inputs: dict[str, Node]
    results: tuple[Node, ...]
    names: dict[Node, str]
    """The names that the user's function or model has for some of the constants."""
    task: Node | None = None
    """A kernel in the tile language has no results, but a "loop" node over its blocks."""
    outputs: tuple[str, ...] = ()
    """The results' names, if they have any."""
    recognize_operators: bool = False
    """Whether `canonicalize` may rewrite spelled-out GELUs, norms and attention, which changes last
    bits. Importers set it, and a traced function is computed as it is written."""
    conditions: tuple[Requirement, ...] = ()
    """What each call must check about its sizes."""
    size_arguments: tuple[SizeArgument, ...] = ()
    updates: dict[str, Node] = field(default_factory=dict[str, Node])
    """The final value of each input that the function assigns to."""
    nesting: Nesting | None = None
    size_elements: tuple[SizeElement, ...] = ()
    contiguous: tuple[str, ...] = ()
    """The inputs that must be C-contiguous: NumPy would run the function otherwise if not."""
    binders: tuple[Node, ...] = ()
    """The nodes that bind sizes. Others depend on them by those names alone."""
    precision: Precision = field(default_factory=Precision)

    @cached_property
    def constants(self) -> dict[Node, Constant]:
        """The data of each constant node, in the order in which it lies in memory."""
        arrays = ((node, node.array) for node in self.nodes() if node.array is not None)
        return {
            node: (Constant.weight if node.is_weight else Constant.of)(
                a.T if is_transposed(a) else a
            )
            for node, a in arrays
        }

    @property
    def weights(self) -> list[Constant]:
        return [constant for constant in self.constants.values() if constant.is_variable]

    def nodes(self, callees: bool = True) -> list[Node]:
        """Returns the nodes that the results depend on, in topological order."""
        roots = [*self.results, *self.updates.values(), *self.binders]
        return ancestry([*roots, self.task] if self.task else roots, callees)


def ancestry(
    nodes: Iterable[Node], callees: bool = True, known: Container[Node] = ()
) -> list[Node]:
    """Returns these nodes and all that they depend on, in the order in which they were made. It
    looks no further than those that are `known`."""
    found, calls, pending = set[Node](), set[Call](), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += () if node in known else [*node.operands, *node.body]
            if callees and node.call and node.call not in calls:
                calls.add(node.call)
                pending += node.call.roots
    return sorted(found, key=lambda node: node.serial)
