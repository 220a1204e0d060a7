"""The values of constant tensors, as derivations from the graph's own constants.

Nothing is computed here. A kernel is translated to whole-array steps once, and in a layer's
function it then gives one derivation for each call.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, Operation, SSAValue

from qcc.dialects import graph, kernel, module, pointwise
from qcc.dialects.base import Op
from qcc.dialects.kernel import ContractOp, FoldOp, MapOp, ReadOp, WriteOp
from qcc.dialects.types import dtype_of, memory_of
from qcc.passes.settings import Settings
from qcc.symbolic import folding
from qcc.symbolic.constants import Constant
from qcc.symbolic.dtypes import Array
from qcc.symbolic.expr import Expr, axis
from qcc.symbolic.folding import ArrayProgram, Step
from qcc.symbolic.indexing import flatten

Function = Callable[..., Array]


def sources(op: Operation) -> list[SSAValue]:
    """Returns the tensors that a kernel or a graph op reads."""
    reads = (read.source for read in op.reads) if isinstance(op, MapOp) else op.operands
    return list(dict.fromkeys(reads))


class Values:
    def __init__(self, program: ModuleOp, settings: Settings):
        self._calls, self._settings = module.layers(program), settings
        self.functions: dict[Operation, Function | None] = {}
        """What computes each op's result from its `sources`."""
        self._known: dict[tuple[SSAValue, graph.CallOp | None], Constant] = {}
        self._derived: dict[tuple[object, ...], Constant] = {}

    def of(self, value: SSAValue) -> list[Constant]:
        """Returns a constant tensor's data in each call of its function."""
        owner = value.owner if isinstance(value, BlockArgument) else cast(Op, value.owner).parent
        function = cast(FuncOp, cast(Any, owner).parent_op())
        return [self.in_call(value, call) for call in self._calls.get(function, [None])]

    def in_call(self, wanted: SSAValue, call: graph.CallOp | None) -> Constant:
        pending = [wanted]
        while pending:
            value = pending.pop()
            if (value, call) in self._known:
                continue
            if isinstance(value, BlockArgument):
                found = self.in_call(cast(Op, call).operands[value.index], None)
            elif isinstance(op := cast(Op, value.owner), graph.ConstantOp):
                found = op.elements.data
            elif missing := [v for v in sources(op) if (v, call) not in self._known]:
                pending += [value, *missing]
                continue
            else:
                found = self._derive(value, [self._known[v, call] for v in sources(op)])
            self._known[value, call] = found
        return self._known[wanted, call]

    def _derive(self, value: SSAValue, operands: Sequence[Constant]) -> Constant:
        """Calls that pass the same weights share what is derived from them."""
        op, memory = cast(Op, value.owner), memory_of(value)
        if op not in self.functions:
            self.functions[op] = _translated(op)
        if (key := (value, *operands)) not in self._derived:
            if function := self.functions[op]:
                made = Constant.derived(memory.dtype, memory.elements.at({}), function, operands)
            else:
                arrays = {
                    v: _logical(v)(c.array) for v, c in zip(sources(op), operands, strict=True)
                }
                array = self._settings.evaluate(op, arrays)[op.results.index(value)]
                made = Constant.of(memory.storage.pack(array) if memory.storage else array)
            self._derived[key] = made
        return self._derived[key]


def _shape(value: SSAValue) -> tuple[int, ...]:
    return tuple(size.at({}) for size in memory_of(value).shape)


def _logical(value: SSAValue) -> Function:
    return partial(folding.logical, _shape(value), memory_of(value).storage)


def _translated(op: Op) -> ArrayProgram | None:
    """Returns None for a kernel of a form that only an edit makes, or that has an empty loop."""
    writer = _Writer(op)
    if not isinstance(op, MapOp):
        writer.pointwise(op, _shape(op.results[0]))
    elif _is_regular(op):
        writer.kernel(op)
    else:
        return None
    return ArrayProgram(tuple(writer.steps))


def _is_regular(op: MapOp) -> bool:
    inner = list(op.walk())
    loops = (size for o in inner if isinstance(o, kernel.LoopsOp) for size in o.bounds)
    if len(op.writes) > 1 or any(size.at({}) <= 0 for size in loops):
        return False
    unusual = any(isinstance(o, pointwise.LookupOp) or "inside" in o.properties for o in inner)
    write = op.writes[0]
    return not unusual and isinstance(write, WriteOp) and bool(write.reduce or op.is_direct(write))


def _depth(op: Operation) -> int:
    """Returns how many reduction loops are nested in an op."""
    inner = (_depth(o) + 1 for o in op.regions[0].block.ops if isinstance(o, FoldOp))
    return max(inner, default=0)


class _Writer:
    """Writes the steps that compute an op."""

    def __init__(self, op: Op):
        given = sources(op)
        self.steps: list[Step] = []
        self._numbers, self._first = {v: n for n, v in enumerate(given)}, len(given)
        self._axes: dict[SSAValue, Expr] = {}
        for value in given:
            self._numbers[value] = self._add(_logical(value), value)

    def _add(self, function: Function, *operands: SSAValue | int) -> int:
        used = tuple(v if isinstance(v, int) else self._numbers[v] for v in operands)
        self.steps.append((function, used))
        return self._first + len(self.steps) - 1

    def pointwise(self, op: Op, shape: tuple[int, ...] = ()) -> int:
        name, dtype = op.name.removeprefix("qcc."), dtype_of(op.results[0])
        return self._add(partial(folding.graph_op, name, op.fields(), dtype, shape), *op.operands)

    def kernel(self, op: MapOp) -> None:
        extents = tuple(size.at({}) for size in op.bounds)
        self._axes |= {arg: Expr.of(axis(arg.index)) for arg in op.block.args}
        self._body(op, extents + (1,) * _depth(op), len(extents))
        if (write := op.writes[0]).reduce:
            self._add(partial(folding.write_extreme, write.reduce.data), write.value)
        else:
            self._add(partial(folding.write, extents, memory_of(write.tensor).storage), write.value)

    def _body(self, parent: Op, extents: tuple[int, ...], free_axis: int) -> None:
        for op in parent.block.ops:
            if isinstance(op, ReadOp):
                self._numbers[op.result] = self._read(op, extents)
            elif isinstance(op, FoldOp):
                self._numbers[op.result] = self._fold(op, extents, free_axis)
            elif isinstance(op, pointwise.LiteralOp):
                self._numbers[op.result] = self._add(partial(np.asarray, op.value.data.array))
            elif isinstance(op, pointwise.PointwiseOp):
                self._numbers[op.result] = self.pointwise(op)

    def _read(self, op: ReadOp, extents: tuple[int, ...]) -> int:
        at = op.exprs("at", self._axes.__getitem__)
        position = at[0] if len(at) == 1 else flatten(at, memory_of(op.source).shape)
        if not op.among:
            return self._add(partial(folding.read, position, extents), op.source)
        count, stride = (size.at({}) for size in op.among.data)
        return self._add(partial(folding.lookup, position, extents, (count, stride)), *op.values)

    def _fold(self, op: FoldOp, extents: tuple[int, ...], number: int) -> int:
        count = op.bounds[0].at({})
        self._axes[op.block.args[0]] = Expr.of(axis(number))
        self._body(op, (*extents[:number], count, *extents[number + 1 :]), number + 1)
        loop = tuple(count if n == number else 1 for n in range(len(extents)))
        values = [self._add(partial(folding.along, loop), value) for value in op.yielded]
        if isinstance(op, ContractOp):
            return self._add(partial(folding.contract, dtype_of(op.result), number), *values)
        return self._add(partial(folding.reduce, op.fields()["kind"], number), *values)
