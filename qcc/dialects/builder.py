"""Builds IR, reusing equal pure ops and folding trivial loops and branches as it goes."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Hashable, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar

from xdsl.dialects import scf
from xdsl.dialects.builtin import i1
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from qcc.dialects import kernel, vec
from qcc.dialects.base import Op, variable
from qcc.dialects.fields import Scalar
from qcc.dialects.pointwise import FAMILIES, Family, LiteralOp, dialect_for
from qcc.dialects.types import INDEX, SCALARS, dtype_of, lanes_of, vector, with_dtype
from qcc.support.errors import InvalidIR
from qcc.symbolic.dtypes import BOOL, Array, DType
from qcc.symbolic.expr import Expr, at_most, maximum
from qcc.symbolic.functions import FUNCTIONS
from qcc.symbolic.indexing import unproven

OpT = TypeVar("OpT", bound=Op)
Values = Sequence[SSAValue]
_NOT_PLAIN = re.compile(r"[^A-Za-z0-9_]")


def named(value: SSAValue, name: str | None) -> SSAValue:
    """Give a value a name in dumps, unless it has one."""
    if name and value.name_hint is None:
        value._name = _plain(name)  # pyright: ignore[reportPrivateUsage]
    return value


@lru_cache(maxsize=4096)
def _plain(name: str) -> str:
    name = _NOT_PLAIN.sub("_", name)
    name = name if name[0].isalpha() else f"v{name}"
    return re.sub(r"(_\d+)+$", "", name)  # the printer numbers equal names in that way


def loop_block(extents: Sequence[Expr], names: Sequence[str | None]) -> tuple[Block, list[Expr]]:
    """Returns a body for these loops, and their variables. A loop of extent 1 gets the constant 0
    as its variable."""
    block = Block(arg_types=[INDEX] * len(extents))
    loops = zip(block.args, extents, names, strict=True)
    variables = [variable(named(arg, name), extent) for arg, extent, name in loops]
    return block, [Expr.of(0) if e == 1 else v for v, e in zip(variables, extents, strict=True)]


def family(type_: Attribute) -> Family:
    if (dialect := dialect_for(type_)) is None:
        raise InvalidIR(f"there is no arithmetic on {type_}")
    return FAMILIES[dialect]


class Builder:
    def __init__(self, block: Block, before: Operation | None = None):
        self.block, self._before = block, before
        self._known: dict[Hashable, tuple[SSAValue, ...]] = {}

    @contextmanager
    def inside(self, block: Block, isolated: bool = False) -> Generator[None]:
        """Build in a nested block. An isolated one reuses no value from around it."""
        saved = self.block, self._before, self._known
        self.block, self._before = block, None
        self._known = {} if isolated else self._known.copy()
        yield
        self.block, self._before, self._known = saved

    def add(self, op: Operation) -> None:
        if self._before is None:
            self.block.add_op(op)
        else:
            self.block.insert_op_before(op, self._before)

    def make(
        self,
        cls: type[OpT],
        values: Values = (),
        types: Sequence[Attribute] = (),
        body: Block | None = None,
        **fields: Any,
    ) -> OpT:
        op = cls.make(values, types, body, **fields)
        self.add(op)
        return op

    def value(self, cls: type[Op], values: Values, type_: Attribute, **fields: Any) -> SSAValue:
        """Returns the result of a pure op, reusing an equal op if one is in scope."""
        key = (cls, *values, *[item for item in fields.items() if item[1] is not None])
        for result in (alike := self._known.get(key, ())):  # types are slow to hash
            if result.type == type_:
                return result
        (result,) = self.make(cls, values, [type_], **fields).results
        self._known[key] = *alike, result
        return result

    def apply(self, name: str, *values: SSAValue) -> SSAValue:
        dtype = FUNCTIONS[name].result_dtype([dtype_of(value) for value in values])
        type_ = with_dtype(values[0], dtype)
        return self.value(family(type_).apply[name], values, type_)

    def cast(self, value: SSAValue, dtype: DType) -> SSAValue:
        if dtype_of(value) == dtype:
            return value
        return self.value(family(value.type).cast, [value], with_dtype(value, dtype))

    def bitcast(self, value: SSAValue, dtype: DType) -> SSAValue:
        if dtype_of(value) == dtype:
            return value
        return self.value(family(value.type).bitcast, [value], with_dtype(value, dtype))

    def literal(self, number: Any, type_: Attribute) -> SSAValue:
        scalar = number if isinstance(number, Scalar) else Scalar.of(number, dtype_of(type_))
        return self.value(family(type_).literal, [], type_, value=scalar)

    def holds(self, predicates: Sequence[Expr]) -> SSAValue:
        """Returns a kernel's scalar that says whether every predicate is >= 0."""
        inside = unproven(predicates)
        if not inside or any(at_most(predicate, -1) for predicate in inside):
            return self.literal(not inside, SCALARS[BOOL])
        return named(self.value(kernel.HoldsOp, [], SCALARS[BOOL], inside=inside), "inside")

    def select(self, condition: SSAValue, chosen: SSAValue, otherwise: SSAValue) -> SSAValue:
        if isinstance(known := condition.owner, LiteralOp):
            return chosen if known.value.data.bits else otherwise
        return chosen if chosen is otherwise else self.apply("select", condition, chosen, otherwise)

    def gather(self, sources: Values, positions: Array) -> SSAValue:
        """Returns a vector of the lanes at these positions in the sources, laid end to end."""
        lanes = lanes_of(sources[0])
        numbers = list(dict.fromkeys((positions // lanes).tolist()))
        used = list(dict.fromkeys(sources[n] for n in numbers))
        start = {n: used.index(sources[n]) * lanes for n in numbers}
        picks = tuple(start[p // lanes] + p % lanes for p in positions.tolist())
        if len(used) == 1 and picks == tuple(range(lanes)):
            return used[0]
        return self.value(vec.ShuffleOp, used, vector(dtype_of(used[0]), len(picks)), lanes=picks)

    def index(self, value: Expr | int) -> SSAValue:
        value = Expr.of(value)
        name = "bound" if value.constant is None else f"c{value.constant}"
        return named(self.value(vec.IndexOp, [], INDEX, value=(value,)), name)

    def let(self, name: str | None, value: Expr) -> Expr:
        """Binds a non-negative expression to a variable. A plain polynomial is returned as is."""
        if not any(value.calls()):
            return value
        return variable(named(self.value(vec.LetOp, [], INDEX, named=(value,)), name))

    def load_index(
        self,
        source: SSAValue,
        at: Sequence[Expr],
        count: Expr,
        name: str | None = "index",
        shared: bool = False,
    ) -> Expr:
        """Loads an element of an integer tensor as a variable from 0 to `count` - 1, or else 0.
        An equal load may be `shared` where nothing writes the tensor, as within one kernel."""
        count = maximum(count, 1)
        if count == 1:
            return Expr.of(0)
        if shared:
            result = self.value(vec.LoadIndexOp, [source], INDEX, at=tuple(at), count=(count,))
        else:
            result = self.make(vec.LoadIndexOp, [source], [INDEX], at=at, count=[count]).result
        return variable(named(result, name), count)

    def arrive(self, counters: SSAValue, at: Expr, tasks: Expr) -> Expr:
        """Returns a variable that is 1 in the last of so many tasks to get here, and else 0."""
        op = self.make(vec.ArriveOp, [counters], [INDEX], at=[at], tasks=[tasks])
        return variable(named(op.result, "is_last"))

    def thread(self, count: int) -> Expr:
        if count == 1:
            return Expr.of(0)
        number = named(self.value(vec.ThreadOp, [], INDEX, count=count), "thread")
        return variable(number, Expr.of(count))

    def loop(
        self,
        name: str | None,
        count: Expr,
        body: Callable[[Expr, Values], Values | None],
        carried: Values = (),
    ) -> Values:
        """Builds a loop from 0 to `count`. `body(step, carried)` builds one iteration, and returns
        the next loop-carried values."""
        if at_most(count, 0):
            return carried
        if count == 1:
            return body(Expr.of(0), carried) or ()
        bounds = self.index(0), self.index(count), self.index(1)
        block = Block(arg_types=[INDEX, *(value.type for value in carried)])
        with self.inside(block):
            step = variable(named(block.args[0], name), count)
            self.add(scf.YieldOp(*(body(step, block.args[1:]) or ())))
        loop = scf.ForOp(*bounds, carried, block)
        self.add(loop)
        for start, inner, result in zip(carried, block.args[1:], loop.results, strict=True):
            named(inner, start.name_hint)
            named(result, start.name_hint)
        return loop.results

    def branch(
        self,
        predicates: Sequence[Expr],
        then: Callable[[], Values | None],
        otherwise: Callable[[], Values | None] | None = None,
    ) -> Values:
        """Builds a branch that runs `then` if every predicate is >= 0, and else `otherwise`."""
        predicates = unproven(predicates)
        if not predicates:
            return then() or ()
        if any(at_most(predicate, -1) for predicate in predicates):
            return (otherwise() or ()) if otherwise else ()
        condition = named(self.value(vec.TestOp, [], i1, predicates=predicates), "holds")
        return self.branch_on(condition, then, otherwise)

    def branch_on(
        self,
        condition: SSAValue,
        then: Callable[[], Values | None],
        otherwise: Callable[[], Values | None] | None,
    ) -> Values:
        """Builds an `scf.if` on the result of a `vec.test` or a `vec.any`."""
        regions, results = [Region(), Region()], ()
        for region, build in zip(regions, (then, otherwise), strict=True):
            if build:
                region.add_block(Block())
                with self.inside(region.block):
                    results = build() or ()
                    self.add(scf.YieldOp(*results))
        branch = scf.IfOp(condition, [value.type for value in results], regions[0], regions[1])
        self.add(branch)
        return branch.results
