"""Builds the task for a streaming plan. Its tiles have fixed sizes, and may run out of bounds."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from xdsl.ir import Operation, SSAValue

from qcc.dialects import kernel
from qcc.dialects.base import LoopValues, Op
from qcc.dialects.builder import Builder, Values, named
from qcc.dialects.cloner import with_predicates
from qcc.dialects.fields import Scalar
from qcc.dialects.kernel import FoldOp, MapOp, ReadOp, ReduceOp, WriteOp, kernel_of
from qcc.dialects.types import TensorType, dtype_of, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.kernels import Indices, Name
from qcc.passes.kernel.chaining.join import Buffers, StageCloner, new_task
from qcc.passes.kernel.chaining.shared_loops import intermediates
from qcc.passes.kernel.chaining.streaming_plan import SKEW, Plan, RowLoop
from qcc.symbolic.dtypes import DType
from qcc.symbolic.expr import ONE, ZERO, Expr, ceildiv
from qcc.symbolic.functions import REDUCTIONS, identity
from qcc.symbolic.memory import Memory
from qcc.symbolic.schedule import Options

Loops = list[tuple[str | None, Expr]]
Element = Callable[[Indices], SSAValue]


def stream(plan: Plan) -> None:
    first, shared = next(iter(plan.stages.items()))
    height = 1 if shared.row is None else plan.tile[0]
    blocks = ONE if shared.row is None else ceildiv(first.bounds[shared.row], height)
    schedule = (("wide", Options(plan.tile, plan.tile)),)
    with new_task(plan.stages, blocks, schedule=schedule) as (builder, buffers, indices, block):
        task = _Task(builder, indices, plan, buffers, builder.let("block", block) * height, height)
        for step in plan.steps:
            if isinstance(step, RowLoop):
                task.row_loop(step)
            else:
                task.stage(step, step.label.data)


class _Task(StageCloner):
    """Builds the stages. A local tensor is indexed by the row, and then by the position in the
    subtile or by its own axes."""

    def __init__(
        self,
        builder: Builder,
        batch: LoopValues,
        plan: Plan,
        buffers: Buffers,
        top: Expr,
        height: int,
    ):
        super().__init__(builder, batch, buffers)
        self.plan, self.top = plan, top
        self.rows: Loops = [("i", Expr.of(height))]
        self.width = plan.tile[1]
        self.columns: Loops = [("j", Expr.of(self.width))]
        self.left = ZERO
        """The position along the row at which the current subtile starts."""
        self.predicates: dict[SSAValue, Expr] = {}
        """The in-bounds predicates of those loops of the cloned kernel that may run past their
        ends."""
        self.accumulators: dict[Operation, SSAValue] = {}
        self.labels = Counter[str]()
        self.at: Indices = ()
        """The loop variables of the stage that is being built."""
        self.axes = {t: a for op in plan.stages for t, a in intermediates(op, plan.stages).items()}

    def _label(self, op: MapOp, role: str) -> Name:
        self.labels[label := f"{op.label.data}_{role}"] += 1
        return Name(f"{label}{self.labels[label] - 1 or ''}", role, op.label.data)

    def _loops(self, op: MapOp) -> Loops:
        own = [kernels.loops_of(op)[n] for n in self.plan.own(op)]
        return self.rows + (self.columns if op.outputs[0] in self.plan.axes else own)

    def _bind_loop(self, loop: SSAValue, start: Expr, index: Expr, size: Expr, step: int) -> None:
        self.indices[loop] = start + index
        if size.divisor % step:
            self.predicates[loop] = size - 1 - start - index

    def _bind_loops(self, op: MapOp, row: Expr, own: Indices = ()) -> None:
        """Binds a kernel's loops to their values within the task."""
        args, shared = op.block.args, self.plan.stages[op]
        self.indices |= {arg: ZERO for n, arg in enumerate(args) if n not in shared}
        if shared.row is not None:
            self._bind_loop(
                args[shared.row], self.top, row, op.bounds[shared.row], self.plan.tile[0]
            )
        for number, index in zip(self.plan.own(op), own, strict=False):
            if op.outputs[0] in self.plan.axes:
                self._bind_loop(args[number], self.left, index, self.plan.length, self.width)
            else:
                self.indices[args[number]] = index

    def local(self, tensor: SSAValue, at: Indices) -> Indices:
        shared, long = self.axes[tensor], self.plan.axes.get(tensor)
        own = [index for n, index in enumerate(at) if n not in shared]
        row = ZERO if shared.row is None else at[shared.row] - self.top
        return row, *(own if long is None else [at[long] - self.left])

    def _type(self, tensor: SSAValue) -> TensorType:
        own = [size for n, size in enumerate(memory_of(tensor).shape) if n not in self.axes[tensor]]
        shape = (
            self.rows[0][1],
            *([Expr.of(self.width + SKEW)] if tensor in self.plan.axes else own),
        )
        return TensorType(Memory(dtype_of(tensor), shape, None, "UB"))

    def _tile(self, label: Name, loops: Loops, dtype: DType, element: Element) -> SSAValue:
        *outer, last = (extent for _, extent in loops)
        type_ = TensorType(Memory(dtype, (*outer, last + SKEW * bool(outer)), None, "UB"))

        def body(at: Indices) -> None:
            self.builder.make(WriteOp, [element(at)], output=0, at=at)

        return kernels.make_map(self.builder, label, loops, [type_], body).outputs[0]

    def stage(self, op: MapOp, label: Name | str) -> None:
        self.results = [tensor for tensor in op.outputs if tensor in self.axes]

        def body(at: Indices) -> None:
            self.at = at
            self._bind_loops(op, at[0], at[1:])
            self.run(op.block.ops)

        types = list(map(self._type, self.results))
        made = kernels.make_map(self.builder, label, self._loops(op), types, body)
        self.define(self.results, made.outputs)

    def visit(self, op: Operation) -> None:
        if op not in self.accumulators:
            return super().visit(op)
        acc, (row, *_) = self.accumulators[op], self.at
        if isinstance(op, ReduceOp):

            def element(j: Expr) -> SSAValue:
                return kernels.read(self.builder, acc, [row, j])

            width = Expr.of(self.width)
            result = kernels.make_reduction(self.builder, op.kind.data, "steps", width, element)
        else:
            result = kernels.read(self.builder, acc, self.at)
        self.define(op.results, [result])

    def bounded(self, access: Op, fields: dict[str, Any]) -> dict[str, Any]:
        fill = {"fill": Scalar.of(0, dtype_of(access.result))} if isinstance(access, ReadOp) else {}
        loops = (loop for loop in access.index_operands if loop in self.predicates)
        return with_predicates(fields | fill, (self.predicates[loop] for loop in loops))

    def row_loop(self, row_loop: RowLoop) -> None:
        def subtile(number: Expr, carried: Values) -> Values:
            self.left = number * self.width
            for op in row_loop.stages:
                self.stage(op, self._label(op, "piece"))
            return list(map(self._accumulate, row_loop.folds, carried))

        starts = list(map(self._start, row_loop.folds))
        ends = self.builder.loop("piece", ceildiv(self.plan.length, self.width), subtile, starts)
        self.accumulators |= dict(zip(row_loop.folds, ends, strict=True))

    def _carried(self, fold: FoldOp, role: str, element: Element) -> SSAValue:
        """Returns a loop-carried accumulator. A reduction keeps a partial result for each position
        in a subtile, so that threads need to combine theirs only after the loop."""
        op = kernel_of(fold)
        loops = self.rows + self.columns if isinstance(fold, ReduceOp) else self._loops(op)
        made = self._tile(self._label(op, role), loops, dtype_of(fold.result), element)
        return named(made, fold.result.name_hint)

    def _start(self, fold: FoldOp) -> SSAValue:
        number, type_ = _identity(fold), fold.result.type
        return self._carried(fold, "start", lambda _: self.builder.literal(number, type_))

    def _accumulate(self, fold: FoldOp, old: SSAValue) -> SSAValue:
        builder, operands = self.builder, [self._operand(fold, n) for n in range(len(fold.yielded))]

        def element(at: Indices) -> SSAValue:
            before = kernels.read(builder, old, at)
            if isinstance(fold, ReduceOp):
                return builder.apply(REDUCTIONS[fold.kind.data], before, operands[0](at[:1], at[1]))
            acc = kernels.make_contraction(
                builder, Expr.of(self.width), lambda k: [read(at, k) for read in operands]
            )
            return builder.apply("add", before, acc)

        return self._carried(fold, "piece", element)

    def _operand(self, fold: FoldOp, side: int) -> Callable[[Indices, Expr], SSAValue]:
        """Returns a function that reads an operand of a reduction or a contraction, masked beyond
        the row's end. Only a read can be masked, so a computed operand goes through a local tile
        first."""
        op, value, builder = kernel_of(fold), fold.yielded[side], self.builder

        def compute(at: Indices, j: Expr) -> SSAValue:
            self._bind_loops(op, at[0], at[1:])
            self._bind_loop(fold.block.args[0], self.left, j, self.plan.length, self.width)
            self.run(kernel.computing([value]))
            return self.value(value)

        def element(at: Indices) -> SSAValue:
            return compute([ZERO, *at[1:]], at[0]) if side else compute(at[:1], at[1])

        source = value.owner.source if isinstance(value.owner, ReadOp) else None
        has_predicate = side and source and fold.block.args[0] in kernel.loops_used(value)
        if self.plan.length.divisor % self.width == 0 or has_predicate:
            return compute
        if source and source in self.plan.axes:
            tile = self.value(source)
        else:
            loops = self.columns + self._loops(op)[1:] if side else self.rows + self.columns
            tile = self._tile(self._label(op, "piece"), loops, dtype_of(value), element)

        def masked(at: Indices, j: Expr) -> SSAValue:
            fields = {"at": (j, *at[1:]) if side else (at[0], j)}
            fields |= {"fill": Scalar.of(_identity(fold), dtype_of(value))}
            predicates = [self.plan.length - 1 - self.left - j]
            return builder.value(ReadOp, [tile], value.type, **with_predicates(fields, predicates))

        return masked


def _identity(fold: FoldOp) -> float:
    return identity(fold.kind.data if isinstance(fold, ReduceOp) else "sum", dtype_of(fold.result))
