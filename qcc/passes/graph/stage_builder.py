"""Lowers a traced kernel of `qcc.library` to the stages of a task.

A user's kernel becomes graph-level IR, which `decompose` and `fuse` turn into stages. The types of
that IR cannot hold a size that depends on a loop, as the last block's does. So a library's kernel
becomes stages directly: their loops have the true sizes, and their buffers the largest.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce

from xdsl.ir import SSAValue

from qcc.dialects.builder import Builder
from qcc.dialects.types import SCALARS, memory_of
from qcc.frontend.graph import Node, loop_variable
from qcc.passes.analysis import kernels
from qcc.passes.analysis.kernels import Indices
from qcc.passes.graph.stage_plan import (
    ARRIVE,
    LOAD_INDEX,
    VIEWS,
    StagePlan,
    TileLayout,
    is_load,
    is_position,
)
from qcc.symbolic.dtypes import F32, I16
from qcc.symbolic.expr import (
    ZERO,
    Expr,
    Var,
    ceildiv,
    maximum,
    minimum,
    round_up,
    total,
    upper_bound,
)
from qcc.symbolic.indexing import broadcast_indices
from qcc.symbolic.memory import Memory

Tensors = Mapping[Node, tuple[SSAValue, Callable[[Indices], Indices]]]
"""The value behind each of a kernel's global tensors, and the subscripts in it of an element."""

_RUN = 16
_ARITHMETIC = {"add": Expr.__add__, "sub": Expr.__sub__, "mul": Expr.__mul__}


class StageBuilder:
    def __init__(self, builder: Builder, label: str, tensors: Tensors, layout: TileLayout):
        self.builder, self.label, self.tensors, self.layout = builder, label, tensors, layout
        self.loops: dict[Var, Expr] = {}
        self.buffers: dict[Node, SSAValue] = {}
        self.computed: dict[Node, SSAValue] = {}
        """The elements that the stage which is being built has yet to store."""

    def build(self, nodes: Sequence[Node], block: Mapping[Var, Expr]) -> None:
        self.plan = StagePlan(nodes, self.layout)
        self.loops.update(block)
        self._block(nodes)

    def _block(self, nodes: Sequence[Node]) -> None:
        stages = self.plan.stages(nodes)
        for number, stage in enumerate(stages):
            if stage[0].op == "loop":
                self._loop(stage[0])
                continue
            if stage[0].op == ARRIVE:
                self._arrive(stage[0])
                continue
            if stage[0].op == LOAD_INDEX:
                self._load_index(stage[0])
                continue
            later = [node for following in stages[number + 1 :] for node in following]
            for node in stage:
                if node.op != "tile.copy_out" and node not in self.buffers:
                    self.buffers[node] = self._dead_buffer(node, nodes, later) or self._buffer(node)
            self._stage(stage, stage)

    def _arrive(self, node: Node) -> None:
        counters, at = self._place(node, ())
        tasks, counter = node.fields["tasks"].substitute(self.loops), memory_of(counters).offset(at)
        self.loops[node.fields["is_last"]] = self.builder.arrive(counters, counter, tasks)

    def _load_index(self, node: Node) -> None:
        variable = node.fields["variable"]
        self.loops[variable] = self.builder.load_index(*self._place(node, ()), variable.extent)

    def _loop(self, loop: Node) -> None:
        carried = loop.fields["carried"]
        for old, new in zip(carried, loop.fields["following"], strict=True):
            self.buffers[old] = self.buffers[new] = self._buffer(old)
        starts = dict(zip(carried, loop.operands, strict=True))
        for stage in self.plan.stages(carried):
            self._stage(stage, [starts[node] for node in stage])

        def body(step: Expr, _: object) -> None:
            self.loops[loop_variable(loop.fields["depth"])] = step
            self._block(loop.body)

        self.builder.loop("step", loop.fields["count"].substitute(self.loops), body)

    def _dead_buffer(
        self, node: Node, block: Sequence[Node], later: Sequence[Node]
    ) -> SSAValue | None:
        """Returns the buffer of a matrix that this one can overwrite, element by element."""
        if len(node.shape) != 2 or any(other.op == "loop" for other in later):
            return None
        reads = list(self.plan.reads(node))
        live = {source for other in later for source, _ in self.plan.reads(other)}
        live |= {source for source, aligned in reads if not aligned} | self.plan.carried
        for source, _ in reads:
            if source in block and source not in live and source.dtype == node.dtype:
                return self.buffers[source]
        return None

    def _order(self, node: Node) -> slice:
        """Returns the slice that puts a tile's axes in the order in which memory has them."""
        is_global = node.op == "tile.copy_out" or is_load(node)
        return slice(None, None, -1 if self.layout.column_major and not is_global else 1)

    def _extents(self, node: Node) -> list[Expr]:
        return [size.substitute(self.loops) for size in node.shape[self._order(node)]]

    def _buffer(self, node: Node) -> SSAValue:
        def bound(size: Expr) -> int:
            longest = self.layout.longest
            return size.constant or min(upper_bound(size) or longest, longest)

        *outer, last = (Expr.of(bound(size)) for size in self._extents(node))
        skew = self.layout.skew
        pitch = round_up(last, 2 * skew) + skew if outer and skew else last
        memory = Memory(node.dtype, (*outer, pitch), None, "UB")
        return kernels.allocate(self.builder, memory, node.op.removeprefix("tile."))

    def _stage(self, targets: Sequence[Node], values: Sequence[Node]) -> None:
        """Computes all the values at a point before it stores any, since they may share buffers
        with their operands."""

        def body(loops: Indices) -> None:
            at = loops[self._order(targets[0])]
            for target, value in zip(targets, values, strict=True):
                element = self._compute if target is value else self._element
                self.computed[target] = element(value, at)
            for target, value in self.computed.items():
                kernels.store(self.builder, value, *self._place(target, at))
            self.computed.clear()

        loops = list(zip("ij", self._extents(targets[0]), strict=False))
        kernels.make_map(self.builder, self.label, loops, [], body)

    def _place(self, node: Node, at: Indices) -> tuple[SSAValue, Indices]:
        """Returns where an element of a stored tile, a load or a write lies."""
        if node in self.buffers:
            return self.buffers[node], at[self._order(node)]
        tensor, subscripts = self.tensors[node.operands[-1]]
        offsets = [offset.substitute(self.loops) for offset in node.fields["at"]]
        within = [*[ZERO] * (len(offsets) - len(at)), *at]
        return tensor, subscripts([a + b for a, b in zip(offsets, within, strict=True)])

    def _element(self, node: Node, at: Indices) -> SSAValue:
        if node in self.computed:
            return self.computed[node]
        if node in self.plan.stored:
            return kernels.read(self.builder, *self._place(node, at))
        return self._compute(node, at)

    def _compute(self, node: Node, at: Indices) -> SSAValue:
        builder = self.builder
        if node.array is not None:
            return builder.literal(node.array, SCALARS[node.dtype])
        if node.op == "tile.copy_in":
            return kernels.read(builder, *self._place(node, at))
        if node.op == "tile.copy_out":
            return self._element(node.operands[0], at)
        if node.op == "tile.matmul":
            return self._product(node, at)
        if node.op == "reduce_axis":
            return self._reduction(node, at)
        if is_position(node):
            return builder.holds(self._predicates(node, at))
        values = [self._element(*operand) for operand in _operands(node, at)]
        if node.op in VIEWS:
            return values[0]
        if node.op == "cast":
            return builder.cast(values[0], node.dtype)
        if node.op == "bitcast":
            return builder.bitcast(values[0], node.dtype)
        return builder.select(*values) if node.op == "select" else builder.apply(node.op, *values)

    def _product(self, node: Node, at: Indices) -> SSAValue:
        """Integers of 16 bits are multiplied in whole runs. Zeros fill up a computed left tile, and
        the tensor of the right one has room."""
        builder, (lhs, rhs), (row, column) = self.builder, node.operands, at
        length = lhs.shape[1].substitute(self.loops)
        whole = self._whole_runs(length) if lhs.dtype == I16 and not is_load(lhs) else length

        def factors(k: Expr) -> list[SSAValue]:
            """The operand that varies along the vectors comes second."""
            values = [self._element(lhs, [row, k]), self._element(rhs, [k, column])]
            if whole != length:
                zero = builder.literal(0, values[0].type)
                values[0] = builder.select(builder.holds([length - 1 - k]), values[0], zero)
            if node.fields.get("hf32"):
                values = [builder.apply("hf32", value) for value in values]
            return values[:: -1 if self.layout.column_major else 1]

        return kernels.make_contraction(builder, whole, factors)

    def _whole_runs(self, length: Expr) -> Expr:
        """The bounds let later passes see that it has a trip, and fits one block."""
        return _RUN * minimum(maximum(ceildiv(length, _RUN), 1), self.layout.longest // _RUN)

    def _reduction(self, node: Node, at: Indices) -> SSAValue:
        """A sum of floats runs first to last, so that its bits do not depend on the layout."""
        (source,), kind, axis = node.operands, node.fields["kind"], node.fields["axis"]

        def element(step: Expr) -> SSAValue:
            return self._element(source, [*at[:axis], step, *at[axis:]])

        count = source.shape[axis].substitute(self.loops)
        order = "steps" if kind == "sum" and node.dtype == F32 and self.layout.skew else None
        return kernels.make_reduction(self.builder, kind, order, count, element)

    def _predicates(self, node: Node, at: Indices) -> list[Expr]:
        """Returns a comparison of positions as predicates, which whole register tiles can skip."""
        operands = _operands(node, at)
        if node.op == "and":
            return [predicate for operand in operands for predicate in self._predicates(*operand)]
        low, high = (self._position(*operand) for operand in operands)
        return [high - low - int(node.op == "lt")]

    def _position(self, node: Node, at: Indices) -> Expr:
        if node.array is not None:
            return Expr.of(int(node.array))
        if node.op == "tile.arange":
            return total([node.fields["at"][0].substitute(self.loops), *at])
        values = [self._position(*operand) for operand in _operands(node, at)]
        return values[0] if node.op in VIEWS else reduce(_ARITHMETIC[node.op], values)


def _operands(node: Node, at: Indices) -> list[tuple[Node, Indices]]:
    """Returns each operand of a view or a pointwise op, with the position of its element."""
    source = node.operands[0]
    if node.op == "transpose":
        order = list(node.fields["order"])
        return [(source, [at[order.index(axis)] for axis in range(len(at))])]
    if node.op == "reshape":  # which only adds axes of size 1
        kept = iter(index for index, size in zip(at, node.shape, strict=True) if size != 1)
        return [(source, [ZERO if size == 1 else next(kept) for size in source.shape])]
    return [(operand, broadcast_indices(operand.shape, at)) for operand in node.operands]
