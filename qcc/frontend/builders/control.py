"""Builds branches, loops, and sizes that come from data.

A side of a branch, or a loop's body, is traced as a `Region`, whose nodes may use any from outside.
It is then closed into a `Function`, which takes those as further parameters.
"""

from collections.abc import Generator, Iterable, Sequence
from contextlib import contextmanager
from copy import copy
from functools import reduce
from typing import NamedTuple

from qcc.frontend import eager, graph
from qcc.frontend.builders import conform, slicing, views
from qcc.frontend.builders.arithmetic import apply, cast
from qcc.frontend.builders.sizes import dim
from qcc.frontend.graph import Call, Function, Node, ancestry, solver
from qcc.frontend.solving import simplify_nodes
from qcc.runtime.plan import checked_size
from qcc.support.errors import Error, InvalidType, InvalidValue
from qcc.symbolic import expr, shapes
from qcc.symbolic.dtypes import BOOL, FLOATS, I64, INTEGERS, U64
from qcc.symbolic.expr import ONE, ZERO, Expr, maximum, product
from qcc.symbolic.shapes import Shape
from qcc.symbolic.solver import Requirement

_FREE = ("reshape", "transpose", "slice", "window", "broadcast", "dim", "iota")
"""The ops that cost nothing once they are fused, and so are repeated inside a function."""
_WIDEST = 16
"""A product is batched if its rows have at most so many times its operand's elements."""
_NEVER_CONSTANT = ("input", "parameter", "result", "as_size", "iota", "update_slice", "scatter")


def as_size(x: Node, what: str = "a size") -> Expr:
    """Returns an integer scalar as a size. It is refused, now or in the call, if it is none."""
    if x.location:
        raise InvalidType("a tile is no size; use tile.load_index")
    if x.shape or x.dtype not in (*INTEGERS, BOOL):
        raise InvalidType(
            f"{what} must be one integer, of shape (); got {x.dtype}{shapes.show(x.shape)}"
        )
    message, known = f"{what} must be from 0 to 2^48", solver()
    if (value := eager.value_of(x)) is not None:
        return Expr.of(checked_size(int(value), message))
    if x.op == "dim":
        known.require(size := x.fields["at"][0], message)
        return size
    return graph.shared(("as_size", x), lambda: _bound_to(x, known.origin() + message))


def as_signed(x: Node) -> tuple[Expr, Expr]:
    """Returns an integer scalar as two sizes, of which it is the first less the second."""
    wide, zero = cast(x, I64), cast(0, I64)
    above, below = (apply("maximum", side, zero) for side in (wide, apply("neg", wide)))
    return as_size(above), as_size(below)


def _bound_to(x: Node, message: str) -> Expr:
    if x.dtype == U64:  # so that none turns negative
        x = apply("minimum", x, cast(2**62, U64))
    size, value = solver().new_size("n"), x if x.dtype == BOOL else cast(x, I64)
    fields = {"size": str(size), "message": message}
    solver().binders.append(Node("as_size", (value,), value.dtype, (), fields))
    return size


def require_no_trips(trips: Expr, failure: Error) -> None:
    """Defers the failure of a loop's body to the calls in which it would run."""
    if solver().proves(trips - 1):
        raise failure
    solver().require(-trips, str(failure))


def is_true(flag: Expr) -> Expr:
    """Returns a predicate for a size that is 0 or 1. That of `a < b` is `b - a - 1`, from which
    the solver learns more than from the flag."""
    for value, is_negated in (flag, False), (1 - flag, True):
        uncapped = _without_limit(value, "min", ONE)
        if uncapped is not value:
            gap = _without_limit(uncapped, "max", ZERO)
            return -gap if is_negated else gap - 1
    return flag - 1


def _without_limit(value: Expr, op: str, limit: Expr) -> Expr:
    """Returns x for `op(x, limit)`, and any other value itself."""
    call = value.factor
    if isinstance(call, expr.Call) and call.op == op and limit in (call.left, call.right):
        return call.left + call.right - limit
    return value


class _Nodes(NamedTuple):
    computed: list[Node]
    """Those of a region's function, in order."""
    captured: set[Node]


class Region:
    """Code that runs only where `guard >= 0`."""

    def __init__(self, guard: Expr = ZERO):
        self.solver = solver().assuming(guard)
        self._conditions, self._binders = len(self.solver.conditions), len(self.solver.binders)
        self._start, self._parameters = graph.next_serial(), list[Node]()
        self.results: list[Node] = []

    @contextmanager
    def tracing(self) -> Generator[None]:
        with graph.solving(self.solver):
            yield

    def parameter(self, like: Node, shape: Shape | None = None) -> Node:
        """Adds a parameter, which a loop carries."""
        self._parameters.append(Node("parameter", (), like.dtype, shape or like.shape))
        return self._parameters[-1]

    def fail(self, message: str, like: Sequence[Node]) -> None:
        """Makes this a region that only fails, where the other side of its branch gives `like`."""
        del self.solver.conditions[self._conditions :], self.solver.binders[self._binders :]
        self.solver.conditions.append(Requirement(-ONE, message))
        sizes = ([size if self.knows(size) else ZERO for size in node.shape] for node in like)
        self.results = [
            views.broadcast_to(cast(0, n.dtype), s) for n, s in zip(like, sizes, strict=True)
        ]

    def knows(self, size: Expr) -> bool:
        """Whether a size means something outside the region."""
        return solver().is_in_scope(size)

    def is_outside(self, node: Node) -> bool:
        return node.serial < self._start or node.op == "input"

    def nodes(self) -> _Nodes:
        roots = [*self.results, *self.solver.binders[self._binders :]]
        constant = _constants(roots)
        own, captured, pending = set[Node](), set[Node](), roots
        while pending:
            node = pending.pop()
            if node in own or node in self._parameters:
                continue
            # A constant stays one inside, where it can be packed while compiling.
            if self.is_outside(node) and node not in constant and node.op not in _FREE:
                captured.add(node)
            else:
                own.add(node)
                pending += node.operands
        return _Nodes(sorted(own, key=lambda node: node.serial), captured)

    def closed(self, name: str, captured: Sequence[Node], declared: Sequence[Shape]) -> Function:
        """Returns its function, whose results have these shapes. Its nodes are copies, since they
        are rewritten by what holds only here."""
        outer = [*self._parameters, *captured]
        parameters = [Node("parameter", (), node.dtype, node.shape) for node in outer]
        copies = {old: _whole(new, new.shape) for old, new in zip(outer, parameters, strict=True)}
        for node in self.nodes().computed:
            copies[node] = node if node.array is not None else _copied(node, copies)
        replaced = simplify_nodes(ancestry(copies.values()), self.solver, kept=parameters)
        results = [replaced.get(copies[node], copies[node]) for node in self.results]
        results = list(map(conform.respelled, results, declared))
        binders = [copies[node] for node in self.solver.binders[self._binders :]]
        conditions = self.solver.conditions[self._conditions :]
        return Function(name, parameters, results, binders, conditions)


def _whole(node: Node, shape: Shape) -> Node:
    return Node("window", (node,), node.dtype, shape, {"at": [ZERO] * len(shape)})


def _copied(node: Node, copies: dict[Node, Node]) -> Node:
    made = copy(node)
    made.operands, made.serial = tuple(copies[item] for item in node.operands), graph.next_serial()
    return made


def _constants(roots: Iterable[Node]) -> set[Node]:
    found = set[Node]()
    for node in ancestry(roots, callees=False):
        if node.op not in _NEVER_CONSTANT and node.is_static and found.issuperset(node.operands):
            found.add(node)
    return found


def _captured(regions: Sequence[Region]) -> list[Node]:
    nodes = set[Node]().union(*(region.nodes().captured for region in regions))
    return sorted(nodes, key=lambda node: node.serial)


def branch(predicate: Expr, then: Region, otherwise: Region) -> list[Node]:
    """Returns the results of the region that the predicate picks. They agree in dtype and rank."""
    # A side may write a tensor and also return it. As one result, that is updated in place.
    pairs = list(zip(then.results, otherwise.results, strict=True))
    distinct = list(dict.fromkeys(pairs))
    then.results, otherwise.results = [a for a, _ in distinct], [b for _, b in distinct]
    results = dict(zip(distinct, _branch(predicate, then, otherwise), strict=True))
    return [results[pair] for pair in pairs]


def _branch(predicate: Expr, then: Region, otherwise: Region) -> list[Node]:
    regions, binds, declared = (then, otherwise), list[Expr](), list[Shape]()
    for pair in zip(then.results, otherwise.results, strict=True):
        axes = zip(*(node.shape for node in pair), strict=True)
        declared.append(tuple(_common_size(predicate, regions, sizes, binds) for sizes in axes))
    captured, functions = _captured(regions), list[Function]()
    for name, region in zip(("then", "else"), regions, strict=True):
        pairs = zip(declared, region.results, strict=True)
        own = [_own_shape(shape, node, binds, region) for shape, node in pairs]
        functions.append(region.closed(name, captured, own))
    call = Call(
        "if", functions, {"predicate": [predicate], "binds": tuple(map(str, binds)) or None}
    )
    return _results(call, captured, then.results, declared, binds)


def _common_size(
    predicate: Expr, regions: Sequence[Region], sizes: Sequence[Expr], binds: list[Expr]
) -> Expr:
    """Returns the size of an axis after a branch. That is a new name, if it must be bound."""
    pairs = list(zip(regions, sizes, strict=True))
    for size in (size for size in sizes if regions[0].knows(size)):
        if all(region.solver.simplify(size - own) == 0 for region, own in pairs):
            return size
    if all(map(regions[0].knows, sizes)):  # as a maximum it stays one factor of a product
        taken = solver().less(-ONE, predicate)
        return reduce(maximum, (taken * sizes[0], (1 - taken) * sizes[1]))
    binds.append(solver().new_size("n", in_scope=False))
    return binds[-1]


def _own_shape(declared: Shape, node: Node, binds: Sequence[Expr], region: Region) -> Shape:
    pairs = zip(declared, node.shape, strict=True)
    return tuple(region.solver.simplify(own) if size in binds else size for size, own in pairs)


def _results(
    call: Call,
    operands: Sequence[Node],
    like: Sequence[Node],
    declared: Sequence[Shape],
    binds: Sequence[Expr],
) -> list[Node]:
    results = call.results(operands, [(n.dtype, s) for n, s in zip(like, declared, strict=True)])
    if not binds:
        return results
    # What is learned of a size rewrites it everywhere. The op's own names must stay as they are, so
    # the code that follows sees copies of them.
    solver().binders += results
    names = {size: _bound_to(dim(size), "a size must be from 0 to 2^48") for size in binds}
    return [conform.respelled(r, tuple(names.get(s, s) for s in r.shape)) for r in results]


class Loop(Region):
    """A loop's body. It runs for each `index` below `trips`, and while the first of the values that
    it carries is true, if it `has_flag`."""

    def __init__(self, trips: Expr | None, has_flag: bool = False):
        self.index = solver().new_size("i", in_scope=False)
        super().__init__(ZERO if trips is None else trips - 1 - self.index)
        self.solver.bring_into_scope(self.index)
        self.solver.indices.append(self.index)
        self.trips, self._has_flag = trips, has_flag
        self._initial, self._binds = list[Node](), list[Expr]()
        self._rows, self._hoisted = dict[Node, tuple[Node, Expr]](), set[Node]()

    def carried(self, initial: Node, changing_axes: Iterable[int] = ()) -> Node:
        """Returns a value as each trip finds it. Its next value goes in `results`, in turn."""
        shape = list(initial.shape)
        for axis in changing_axes:
            shape[axis] = self.solver.new_size("n")
            self._binds.append(shape[axis])
        self._initial.append(initial)
        return self.parameter(initial, tuple(shape))

    def row(self, stacked: Node, position: Expr) -> Node:
        """Returns `stacked[position]`, where the position goes over all of the first axis."""
        if stacked.shape[0] == 0:  # there are no trips, but the body still gives the results' types
            return views.broadcast_to(cast(0, stacked.dtype), stacked.shape[1:])
        window = slicing.window(stacked, 0, position, ONE)
        self._rows[window] = stacked, position
        return views.reshaped(window, stacked.shape[1:])

    def _batch_products(self) -> None:
        """Multiplies all trips' rows by a fixed matrix at once, before the loop, where they share
        each load of it. A recurrent layer's input product is half of its work."""
        for node in (node for node in self.nodes().computed if node.op == "matmul"):
            (lhs, matrix), source = node.operands, node.operands[0]
            while source.op == "reshape":
                source = source.operands[0]
            if source not in self._rows or not self._is_worth_batching(lhs, matrix):
                continue
            stacked, position = self._rows[source]
            count = stacked.shape[0] * lhs.shape[0]
            rows = views.reshaped(stacked, [count, *lhs.shape[1:]])
            whole = Node(
                "matmul", (rows, matrix), node.dtype, (count, *node.shape[1:]), node.fields
            )
            whole.line = node.line
            self._hoisted.add(whole)
            at = [position * lhs.shape[0], *[ZERO] * len(node.shape[1:])]
            node.op, node.operands, node.fields = "window", (whole,), {"at": at}

    def _is_worth_batching(self, lhs: Node, matrix: Node) -> bool:
        """The products of all trips are kept, so they must not be far larger than the rows."""
        if lhs.dtype not in FLOATS or len(matrix.shape) != 2 or not all(map(self.knows, lhs.shape)):
            return False
        while not self.is_outside(matrix) and matrix.op in ("transpose", "reshape", "slice"):
            matrix = matrix.operands[0]
        is_fixed = self.is_outside(matrix) or matrix.array is not None
        return is_fixed and solver().proves(
            _WIDEST * lhs.shape[-1] * lhs.shape[-1] - product(matrix.shape)
        )

    def is_outside(self, node: Node) -> bool:
        return super().is_outside(node) or node in self._hoisted

    def stack(self, row: Node, position: Expr) -> None:
        """Adds a result that holds this row of each trip, along a new first axis."""
        assert self.trips is not None
        if not all(map(self.knows, row.shape)):
            raise InvalidValue(
                f"what each trip gives is stacked, so it must have one shape, and "
                f"{shapes.show(row.shape)} depends on the trip"
            )
        rows = views.broadcast_to(
            cast(0, row.dtype), [solver().maximum(self.trips, ZERO), *row.shape]
        )
        rows = self.carried(rows)
        with self.tracing():
            operands, at = (rows, views.expand_dims(row, 0)), [position, *[ZERO] * len(row.shape)]
            self.results.append(Node("update_slice", operands, row.dtype, rows.shape, {"at": at}))

    def finish(self) -> list[Node]:
        """Returns what it carries, after the last trip."""
        self._batch_products()
        captured, declared = _captured([self]), [node.shape for node in self._parameters]
        pairs = zip(declared, self.results, strict=True)
        own = [_own_shape(shape, node, self._binds, self) for shape, node in pairs]
        fields = {
            "index": str(self.index),
            "trips": None if self.trips is None else [self.trips],
            "flag": 0 if self._has_flag else None,
            "carried": tuple(range(len(declared))),
            "binds": tuple(map(str, self._binds)) or None,
        }
        call = Call("loop", [self.closed("body", captured, own)], fields)
        return _results(call, [*self._initial, *captured], self._initial, declared, self._binds)
