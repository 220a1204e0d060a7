"""Checks that a graph's sizes keep its indices in range and its integer accumulators exact.

What the solver cannot prove from the graph's own `qcc.require`s becomes another one. This is what
makes a graph safe to run, whoever wrote it: no loop or address depends on an unchecked size.

A function's conditions are lifted to its caller where they can be, and so are checked before
anything is written. `n - 1 - i >= 0` in a loop of m trips becomes `m == 0 or n - m >= 0`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import cast

from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from qcc.dialects import control, graph, language, module, plan, routing
from qcc.dialects.base import Op, index_expr
from qcc.dialects.composites import ConvOp
from qcc.dialects.fields import Exprs
from qcc.dialects.types import MemoryType, dtype_of, memory_of
from qcc.dialects.verify import place
from qcc.passes.analysis import kernels
from qcc.passes.analysis.values import Values
from qcc.passes.graph.index_checks import Indexed, add_check
from qcc.passes.settings import Settings
from qcc.support.errors import InvalidIR, InvalidValue
from qcc.symbolic import folding
from qcc.symbolic.constants import Constant
from qcc.symbolic.dtypes import I32, integer_range
from qcc.symbolic.expr import ONE, ZERO, Expr, at_most, maximum, minimum, product
from qcc.symbolic.solver import Requirement, Solver

Range = tuple[int, int]
_LOW, _HIGH = integer_range(I32)


@dataclass(frozen=True)
class _Constants:
    program: ModuleOp
    settings: Settings

    @cached_property
    def _ops(self) -> set[Operation]:
        return kernels.constants(self.program)

    def of(self, value: SSAValue) -> list[Constant]:
        """Returns a tensor's data in each call of its function, or nothing if it is no constant."""
        known = kernels.is_constant(value, self._ops)
        return Values(self.program, self.settings).of(value) if known else []


def add_requirements(program: ModuleOp, settings: Settings) -> None:
    entry = module.entry(program)
    for condition in _Checker(program, settings).conditions(entry, Solver()):
        control.add_requirement(entry.body.block, condition)


class _Checker:
    def __init__(self, program: ModuleOp, settings: Settings):
        self._constants, self._functions = _Constants(program, settings), module.routines(program)
        self._entry = module.entry(program)
        self._of_layers: dict[str, list[Requirement]] = {}

    def conditions(self, function: FuncOp, known: Solver) -> list[Requirement]:
        """Returns all that a function needs beyond what is known, and erases those that it states
        itself."""
        first, lifted = len(known.conditions), list[Requirement]()
        for op in list(function.walk()):
            try:
                _require_well_defined(known, op)
                _check(known, op, self._constants)
                lifted += self._of_call(known, op)
            except InvalidValue as error:
                if function is self._entry or isinstance(error, InvalidIR):
                    raise type(error)(f"{place(op)}{error}") from None
                return [*known.conditions[first:], Requirement(-ONE, str(error))]  # if it is run
        for op in [op for op in function.body.ops if isinstance(op, graph.RequireOp)]:
            kernels.erase(op)
        return [*known.conditions[first:], *lifted]

    def _of_call(self, known: Solver, op: Operation) -> list[Requirement]:
        if isinstance(op, graph.CallOp):
            for condition in self._of_layer(op.callee.data):
                known.require(condition.margin, condition.message)
        if not isinstance(op, control.IfOp | control.LoopOp):
            return []
        lifted: list[Requirement] = []
        for name, guard in _guards(op):
            function, inner = self._functions[name], known.assuming(guard)
            own = {size for other in (op, *function.body.ops) for size in plan.assigned(other)}
            for condition in self.conditions(function, inner):
                if (margin := _lifted(op, guard, condition.margin, own)) is None:
                    control.add_requirement(function.body.block, condition)
                elif not known.proves(margin):
                    lifted.append(Requirement(margin, condition.message))
        return lifted

    def _of_layer(self, name: str) -> list[Requirement]:
        """A layer assumes nothing, since its calls may stand in different branches."""
        if name not in self._of_layers:
            self._of_layers[name] = self.conditions(self._functions[name], Solver())
        return self._of_layers[name]


def _guards(op: control.IfOp | control.LoopOp) -> list[tuple[str, Expr]]:
    """Returns each function that an op calls, with a predicate that holds whenever it does."""
    if isinstance(op, control.IfOp):
        (predicate,) = op.predicate.data
        return [(op.then.data, predicate), (op.otherwise.data, -predicate - 1)]
    return [(op.callee.data, op.trips.data[0] - 1 - Expr.of(op.variable) if op.trips else ZERO)]


def _lifted(op: Operation, guard: Expr, margin: Expr, own: set[str]) -> Expr | None:
    """Returns a predicate, without the function's `own` sizes, that holds exactly if the margin
    does whenever the function runs. There may be none."""
    if isinstance(op, control.LoopOp):
        index = op.variable
        slope = margin.stride(index)
        if op.flag or slope is None or slope.constant is None:
            return None
        guard = guard.substitute({index: ZERO})
        margin = margin.substitute({index: guard if slope.constant < 0 else ZERO})
    # Where the guard fails, so may the conditions that keep a division defined.
    divides = any(call.op not in ("min", "max") for call in margin.calls())
    if divides or not own.isdisjoint(control.names_in([margin])):
        return None
    lifted = maximum(margin, -guard - 1)
    return None if lifted.constant is not None and lifted.constant < 0 else lifted


def _check(known: Solver, op: Operation, constants: _Constants) -> None:
    if isinstance(op, graph.RequireOp):
        return known.require(op.predicate.data[0], op.message.data)
    exact = any(dtype_of(result) == I32 for result in op.results if op.name in _CONTRACTIONS)
    if isinstance(op, ConvOp):
        for size, (count, *window) in zip(memory_of(op.lhs).shape[1:-1], op.axes, strict=True):
            _require_windows_fit(known, size, count, *window)
    if isinstance(op, graph.MatmulOp | ConvOp) and exact:
        _require_exact_matmul(known, constants, op)
    elif isinstance(op, graph.EinsumOp) and exact and op.equation.summed:
        sizes = op.equation.sizes([memory_of(value).shape for value in op.inputs])
        _require_k(known, op, product(sizes[letter] for letter in op.equation.summed))
    elif isinstance(op, language.MatmulOp) and exact:
        _require_k(known, op, _accumulated_k(op.result, set()))
    elif isinstance(op, graph.WindowOp):
        _require_inside(known, op, op.result)
    elif isinstance(op, graph.SlidingOp):
        size, shape = memory_of(op.source).shape[op.axis.data], memory_of(op.result).shape
        window = shape[-1], op.step.data, op.dilation.data
        _require_windows_fit(known, size, shape[op.axis.data], *window)
    elif isinstance(op, graph.UpdateSliceOp):
        _require_inside(known, op, op.value)
        for step in op.strides:
            known.require_nonzero(step, f"a slice's step cannot be zero, and one is {step}")
    elif isinstance(op, graph.TakeOp):
        _require_indices(known, op, memory_of(op.table).shape[op.axis.data], constants)
    elif isinstance(op, routing.UnsortOp):
        rows, count = product(memory_of(op.result).shape[:-1]), memory_of(op.places).elements
        known.require(rows - minimum(count, 1), "nothing can be placed in an empty tensor")
    elif isinstance(op, routing.PickOp):
        size, count = memory_of(op.stack).shape[0], memory_of(op.indices).elements
        known.require(size - minimum(count, 1), "nothing can be picked from an empty stack")
    elif isinstance(op, graph.ScatterOp):
        _require_indices(known, op, product(op.shapes[1]), constants)
    elif isinstance(op, graph.PagedAttentionOp):
        pages, queries = memory_of(op.k).shape[0], memory_of(op.q).shape[1]
        known.require(pages - minimum(queries, 1), "paged attention needs a page at least")
    elif isinstance(op, graph.SortingOp):
        size = memory_of(op.source).shape[-1]
        known.require(op.LONGEST - size, f"at most {op.LONGEST} elements can be sorted together")
    elif isinstance(op, graph.SliceOp):
        _require_in_range(known, op)
    elif isinstance(op, graph.ReduceAxisOp) and op.kind.data != "sum" and not op.empty:
        size = memory_of(op.source).shape[op.axis.data]
        known.require(size - 1, f"the {op.kind.data} of no elements has no value")


_CONTRACTIONS = {op.name for op in (graph.MatmulOp, ConvOp, graph.EinsumOp, language.MatmulOp)}


def _require_well_defined(known: Solver, op: Operation) -> None:
    """Requires that no size is negative, and that each division is one that `Expr` defines."""
    tensors = (memory_of(value) for value in op.results if isinstance(value.type, MemoryType))
    sizes = [size for memory in tensors for size in memory.shape if size.variables]
    fields = (field for field in op.properties.values() if isinstance(field, Exprs))
    for value in (*sizes, *(item for field in fields for item in field.data)):
        for call in sorted(value.calls(), key=lambda call: call.call_count):
            if call.op not in ("min", "max") and all(v.kind == "size" for v in call.variables):
                for side in (side for side in (call.left, call.right) if not known.proves(side)):
                    known.require(side, f"{side} must not be negative in {Expr.of(call)}")
    for size in (size for size in sizes if not known.proves(size)):
        known.require(size, f"a size cannot be negative, and one is {size}")


def _require_windows_fit(
    known: Solver, size: Expr, count: Expr, taps: Expr | int, step: int, dilation: int
) -> None:
    last = (count - 1) * step + (taps - 1) * dilation
    known.require(size - 1 - last, f"the windows must fit an axis of size {size}")


def _require_in_range(known: Solver, op: graph.SliceOp) -> None:
    for item, size in zip(op.subscripts.data, memory_of(op.source).shape, strict=True):
        if isinstance(item, int):
            _require_index(known, item, size)


def _require_index(known: Solver, index: int, size: Expr) -> None:
    needed = index + 1 if index >= 0 else -index
    known.require(size - needed, f"index {index} needs an axis of size {needed} or more")


def _require_inside(known: Solver, op: graph.WindowOp | graph.UpdateSliceOp, box: SSAValue) -> None:
    whole, part = memory_of(op.source).shape, memory_of(box).shape
    for start, step, count, size in zip(op.at.data, op.strides, part, whole, strict=True):
        why = op.fields().get("message")
        why = why or f"the slice of {count} elements from {start} must fit an axis of size {size}"
        if step == 1:
            predicates = [start, size - start - count]
        else:  # its first and last elements must exist, if it has any
            ends, any_ = (start, start + (count - 1) * step), known.minimum(count, ONE)
            predicates = [any_ * gap for end in ends for gap in (end, size - 1 - end)]
        for predicate in predicates:
            known.require(predicate, why)


def _require_indices(known: Solver, op: Indexed, size: Expr, constants: _Constants) -> None:
    count, empty = memory_of(op.indices).elements, "nothing can be taken from an empty axis"
    if "clamped" in op.properties:
        known.require(size - minimum(count, 1), empty)
    elif values := constants.of(op.indices):
        for index in {end for data in values for end in data.ask(folding.extremes)}:
            _require_index(known, index, size)
    elif count != 0:
        known.require(size - minimum(count, 1), empty)
        add_check(constants.program, op, size)


def _operand_ranges(op: Op) -> list[Range]:
    """Returns the range of each operand after its zero point is subtracted."""
    points = op.fields().get("zero_points", (0, 0, 0, 0))
    pairs = zip(
        map(integer_range, map(dtype_of, op.operands[:2])), (points[:2], points[2:]), strict=True
    )
    return [(min(low - zero[1], 0), max(high - zero[0], 0)) for (low, high), zero in pairs]


def _largest_k(ranges: Sequence[Range]) -> int:
    """Returns the largest K at which operands in these ranges cannot overflow int32."""
    products = [a * b for a in ranges[0] for b in ranges[1]]
    return min(_HIGH // max(*products, 1), _LOW // min(*products, -1))


def _require_k(known: Solver, op: Op, k_size: Expr) -> None:
    types = " by ".join(str(dtype_of(side)) for side in op.operands[:2])
    types += " with these zero points" * any(op.fields().get("zero_points", ()))
    limit = _largest_k(_operand_ranges(op))
    message = f"a matmul of {types} could overflow int32 unless its inner size ({k_size}) is"
    known.require(limit - k_size, f"{message} at most {limit}")


def _require_exact_matmul(
    known: Solver, constants: _Constants, op: graph.MatmulOp | ConvOp
) -> None:
    """Bounds K, unless the values of a constant operand rule out an overflow that types allow."""
    k_size, ranges = memory_of(op.rhs).shape[-2], _operand_ranges(op)
    if k_size.constant is not None and k_size.constant > _largest_k(ranges):
        points = op.fields().get("zero_points", (0, 0, 0, 0))
        matrices = [(1, -2)] if isinstance(op, ConvOp) else [(1, -2), (0, -1)]
        for side, axis in matrices:
            if values := constants.of(operand := op.operands[side]):
                shape = tuple(size.at({}) for size in memory_of(operand).shape)
                own = points[2 * side : 2 * side + 2]
                fits = partial(folding.sums_fit_int32, shape, axis, own, ranges[1 - side])
                if all(data.ask(fits) for data in values):
                    return
    _require_k(known, op, k_size)


def _accumulated_k(value: SSAValue, inside: set[Operation]) -> Expr:
    """Returns a bound on the total K that has been added into an accumulator. Of the loops in
    `inside`, only one iteration counts."""
    op = value.owner
    if isinstance(op, language.MatmulOp):
        earlier = (_accumulated_k(added, inside) for added in op.inputs[2:])
        return sum(earlier, memory_of(op.inputs[0]).shape[1])
    if isinstance(op, graph.BroadcastOp):  # which moves it to another location
        return _accumulated_k(op.source, inside)
    loop = op.parent_op() if isinstance(op, Block) else op
    if not isinstance(loop, scf.ForOp) or loop in inside:
        return ZERO
    carried = isinstance(value, BlockArgument)
    number = value.index - 1 if carried else loop.results.index(value)
    following = cast(Operation, loop.body.block.last_op).operands[number]
    steps = _largest_trip_count(index_expr(loop.ub)) - int(carried)
    return _accumulated_k(loop.iter_args[number], inside) + steps * _accumulated_k(
        following, inside | {loop}
    )


def _largest_trip_count(count: Expr) -> Expr:
    """Returns the largest value of a trip count that depends on enclosing loops. That is taken to
    be at their first or last iteration, unless it is a `tile.when`'s."""
    if at_most(count, 1):
        return ONE
    while loops := [var for var in count.variables if var.kind == "value"]:
        ends = ZERO, cast(Expr, loops[0].extent) - 1
        count = maximum(*(count.substitute({loops[0]: end}) for end in ends))
    return count
