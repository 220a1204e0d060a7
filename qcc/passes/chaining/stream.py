"""Makes one task of a plan of sweeps. Its tiles have fixed sizes, and may overhang the tensors."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from xdsl.ir import Operation, SSAValue

from qcc.core.expr import Expr, ceildiv
from qcc.core.functions import REDUCTIONS, identity
from qcc.core.memory import Memory
from qcc.dialects import kernel
from qcc.dialects.base import Op
from qcc.dialects.builder import Builder, Values, named
from qcc.dialects.cloner import Cloner, with_margins
from qcc.dialects.fields import Scalar
from qcc.dialects.kernel import FoldOp, MapOp, ReadOp, ReduceOp, WriteOp, kernel_of
from qcc.dialects.types import TensorType, dtype_of, memory_of
from qcc.passes import kernels
from qcc.passes.chaining.join import Buffers, Places, new_task, readers, written_axes
from qcc.passes.chaining.sweeps import PIECE, ROWS, Plan, Sweep
from qcc.passes.kernels import Indices

Loops = list[tuple[str | None, Expr]]
_ROWS: Loops = [("i", Expr.of(ROWS))]
_PIECE: Loops = [("j", Expr.of(PIECE))]


def stream(plan: Plan) -> None:
    first = next(iter(plan.stages))
    *outer, rows = (first.extents.data[n] for n in plan.stages[first])
    with new_task(list(plan.stages), [*outer, ceildiv(rows, ROWS)]) as (builder, buffers, places):
        *starts, block = (builder.let("start", place) for place in places)
        task = _Task(builder, plan, buffers, starts, block * ROWS)
        for step in plan.steps:
            task.sweep(step) if isinstance(step, Sweep) else task.stage(step)


class _Task(Cloner):
    """A local tensor is indexed by the row, and then by the place in the piece or its own axes."""

    def __init__(self, builder: Builder, plan: Plan, buffers: Buffers, starts: Indices, top: Expr):
        super().__init__(builder)
        self.plan, self.buffers, self.starts, self.top = plan, buffers, starts, top
        self.left = Expr.of(0)
        """Where the piece starts."""
        self.margins: dict[SSAValue, Expr] = {}
        """For the loops, of the kernel being copied, that may now run past their ends."""
        self.folded: dict[Operation, SSAValue] = {}
        self.labels = Counter[str]()
        self.at: Indices = ()
        """The loops of the stage being made."""
        self.results: list[SSAValue] = []
        """Those of its tensors that later stages read."""
        self.shared: dict[SSAValue, Places] = {
            write.tensor: written_axes(write, loops) or ()
            for op, loops in plan.stages.items()
            for write in op.writes
        }

    def _label(self, op: MapOp, role: str = "") -> str:
        self.labels[name := op.label.data + role] += 1
        return name if self.labels[name] == 1 else f"{name}_{self.labels[name]}"

    def _loops(self, op: MapOp) -> Loops:
        is_long = op.outputs[0] in self.plan.axes
        return _ROWS + (_PIECE if is_long else [kernels.loops_of(op)[n] for n in self.plan.own(op)])

    def _move(self, loop: SSAValue, start: Expr, index: Expr, size: Expr, step: int) -> None:
        self.indices[loop] = start + index
        if size.divisor % step:
            self.margins[loop] = size - 1 - start - index

    def _enter(self, op: MapOp, row: Expr, own: Indices = ()) -> None:
        """Give a kernel's loops their values."""
        args, (*outer, last) = op.block.args, self.plan.stages[op]
        self.indices |= dict.fromkeys(args, Expr.of(0))
        self.indices |= {args[n]: start for n, start in zip(outer, self.starts, strict=True)}
        self._move(args[last], self.top, row, op.extents.data[last], ROWS)
        for number, index in zip(self.plan.own(op), own, strict=False):
            if op.outputs[0] in self.plan.axes:
                self._move(args[number], self.left, index, self.plan.length, PIECE)
            else:
                self.indices[args[number]] = index

    def _local(self, tensor: SSAValue, at: Indices) -> Indices:
        shared, long = self.shared[tensor], self.plan.axes.get(tensor)
        own = [index for n, index in enumerate(at) if n not in shared]
        return at[shared[-1]] - self.top, *(own if long is None else [at[long] - self.left])

    def _type(self, tensor: SSAValue) -> TensorType:
        own = [
            size for n, size in enumerate(memory_of(tensor).shape) if n not in self.shared[tensor]
        ]
        shape = Expr.of(ROWS), *([Expr.of(PIECE)] if tensor in self.plan.axes else own)
        return TensorType(Memory(dtype_of(tensor), shape, None, "UB"))

    def stage(self, op: MapOp) -> None:
        self.results = [t for t in op.outputs if any(r in self.plan.stages for r in readers(t))]

        def body(at: Indices) -> None:
            self.at = at
            self._enter(op, at[0], at[1:])
            self.run(op.block.ops)

        types = list(map(self._type, self.results))
        made = kernels.make_map(self.builder, self._label(op), self._loops(op), types, body)
        self.define(self.results, made.outputs)

    def visit(self, op: Operation) -> None:
        if op not in self.folded:
            return super().visit(op)
        sums, (row, *_) = self.folded[op], self.at
        if isinstance(op, ReduceOp):
            result = kernels.make_reduction(
                self.builder, op.kind.data, "steps", Expr.of(PIECE),
                lambda j: kernels.read(self.builder, sums, [row, j]),
            )  # fmt: skip
        else:
            result = kernels.read(self.builder, sums, self.at)
        self.define(op.results, [result])

    def copy(self, op: Op, fields: dict[str, Any]) -> None:
        margins = [self.margins[loop] for loop in op.index_operands if loop in self.margins]
        if isinstance(op, ReadOp) and op.source in self.shared:
            fields["at"] = self._local(op.source, fields["at"])
        elif isinstance(op, ReadOp):
            fields = with_margins(fields | {"fill": Scalar.of(0, dtype_of(op.result))}, margins)
        if not isinstance(op, WriteOp):
            return super().copy(op, fields)
        value, at = self.value(op.value), fields["at"]
        if op.tensor in self.results:
            local = self._local(op.tensor, at)
            self.builder.make(WriteOp, [value], output=self.results.index(op.tensor), at=local)
        if op.tensor in self.buffers:
            values = [value, self.buffers[op.tensor]]
            self.builder.make(kernel.StoreOp, values, [], None, **with_margins({"at": at}, margins))

    def sweep(self, sweep: Sweep) -> None:
        def piece(number: Expr, carried: Values) -> Values:
            self.left = number * PIECE
            for op in sweep.stages:
                self.stage(op)
            return list(map(self._advance, sweep.folds, carried))

        starts = list(map(self._start, sweep.folds))
        ends = self.builder.loop("piece", ceildiv(self.plan.length, PIECE), piece, starts)
        self.folded |= dict(zip(sweep.folds, ends, strict=True))

    def _carried(self, fold: FoldOp, role: str, element: Callable[[Indices], SSAValue]) -> SSAValue:
        """A reduction carries a partial result for each position in a piece, so that threads need
        to meet only after the sweep."""
        op = kernel_of(fold)
        loops = _ROWS + _PIECE if isinstance(fold, ReduceOp) else self._loops(op)
        made = kernels.make_tensor(self.builder, self._label(op, role), loops, element)
        return named(made, fold.result.name_hint)

    def _start(self, fold: FoldOp) -> SSAValue:
        number, type_ = _identity(fold), fold.result.type
        return self._carried(fold, "_start", lambda _: self.builder.literal(number, type_))

    def _advance(self, fold: FoldOp, old: SSAValue) -> SSAValue:
        builder, operands = self.builder, [self._operand(fold, n) for n in range(len(fold.yielded))]

        def element(at: Indices) -> SSAValue:
            before = kernels.read(builder, old, at)
            if isinstance(fold, ReduceOp):
                return builder.apply(REDUCTIONS[fold.kind.data], before, operands[0](at[:1], at[1]))
            sums = kernels.make_contraction(
                builder, Expr.of(PIECE), lambda k: [read(at, k) for read in operands]
            )
            return builder.apply("add", before, sums)

        return self._carried(fold, "_step", element)

    def _operand(self, fold: FoldOp, side: int) -> Callable[[Indices, Expr], SSAValue]:
        """How to read what a fold takes in, with nothing from beyond the row's end. Only a read
        can be masked, so what is computed goes through a tile first."""
        op, value, builder = kernel_of(fold), fold.yielded[side], self.builder

        def compute(at: Indices, j: Expr) -> SSAValue:
            self._enter(op, at[0], at[1:])
            self._move(fold.block.args[0], self.left, j, self.plan.length, PIECE)
            self.run(kernel.computing([value]))
            return self.value(value)

        def element(at: Indices) -> SSAValue:
            return compute([Expr.of(0), *at[1:]], at[0]) if side else compute(at[:1], at[1])

        source = value.owner.source if isinstance(value.owner, ReadOp) else None
        has_margin = side and source and fold.block.args[0] in kernel.loops_used(value)
        if self.plan.length.divisor % PIECE == 0 or has_margin:
            return compute
        if source and source in self.plan.axes:
            tile = self.value(source)
        else:
            loops = _PIECE + self._loops(op)[1:] if side else _ROWS + _PIECE
            tile = kernels.make_tensor(builder, self._label(op, "_operand"), loops, element)

        def masked(at: Indices, j: Expr) -> SSAValue:
            fields = {"at": (j, *at[1:]) if side else (at[0], j)}
            fields |= {"fill": Scalar.of(_identity(fold), dtype_of(value))}
            margins = [self.plan.length - 1 - self.left - j]
            return builder.value(ReadOp, [tile], value.type, **with_margins(fields, margins))

        return masked


def _identity(fold: FoldOp) -> float:
    return identity(fold.kind.data if isinstance(fold, ReduceOp) else "sum", dtype_of(fold.result))
