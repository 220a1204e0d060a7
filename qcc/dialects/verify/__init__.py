"""Checks a whole module: each op's own rules, and the rules that span ops."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, cast

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import (
    ArrayAttr,
    BytesAttr,
    IntegerAttr,
    ModuleOp,
    StringAttr,
)
from xdsl.ir import Block, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from qcc.dialects import control, graph, kernel, language, module, plan, tile, vec
from qcc.dialects.base import Op, expect, index_expr
from qcc.dialects.fields import Exprs
from qcc.dialects.locations import source_of
from qcc.dialects.pointwise import PointwiseOp
from qcc.dialects.types import (
    INDEX,
    BufferType,
    MemoryType,
    TensorType,
    dtype_of,
    is_vector,
    lanes_of,
    memory_of,
)
from qcc.dialects.verify.atoms import check_atom
from qcc.dialects.verify.calls import Scopes, check_callee
from qcc.dialects.verify.levels import Level, check_graph_op, check_level
from qcc.support.errors import Error, InvalidIR
from qcc.symbolic.expr import Expr, Var, at_most
from qcc.symbolic.memory import GLOBAL
from qcc.targets import Target


def place(op: Operation) -> str:
    """Returns the `file:line: ` prefix for an op that has a location. ONNX nodes have no line."""
    file, line = source_of(op) or ("", 0)
    return f"{file}:{line}: ".replace(":0: ", ": ") if file else ""


_SELF_CONTAINED = PointwiseOp, graph.ViewOp, graph.MatmulOp, graph.ReduceAxisOp, graph.SoftmaxOp
_BETWEEN_KERNELS = (
    graph.ConstantOp, graph.RequireOp, graph.AssertOp, graph.CallOp, graph.UpdateSliceOp,
    graph.ScatterOp, graph.CommitOp, kernel.ReuseOp, tile.CallOp, *control.OPS, *plan.OPS,
)  # fmt: skip


def verify(program: ModuleOp, target: Target | None, level: Level) -> None:
    """Raises `InvalidIR` on malformed IR. `target` may be None only if the IR names no atom."""
    version: Any = program.attributes.get("qcc.format", IntegerAttr(module.FORMAT, 64))
    known = isinstance(version, IntegerAttr) and cast(Any, version).value.data == module.FORMAT
    expect(known, f"{place(program)}this qcc reads IR of format {module.FORMAT}, not {version}")
    _check_dominance(program.body.block, set())
    _Verifier(program, target, level).module()


def _check_dominance(block: Block, outside: set[SSAValue]) -> None:
    """Checks that each value is defined before its uses. The other checks rely on that."""
    visible = outside | set(block.args)
    for op in block.ops:
        if not visible.issuperset(op.operands):
            raise InvalidIR(f"{place(op)}{op.name}: it uses a value that is not defined before it")
        for inner in (inner for region in op.regions for inner in region.blocks):
            _check_dominance(inner, set() if isinstance(op, func.FuncOp) else visible)
        visible.update(op.results)


class _Verifier:
    def __init__(self, program: ModuleOp, target: Target | None, level: Level):
        self.program, self.target, self.level = program, target, level
        self._checked: dict[Hashable, Operation] = {}
        self.graph_level = module.stage(program) == module.INPUT_STAGE
        try:
            self.entry = module.entry(program)
            expect(len(self.entry.body.blocks) == 1, "the function needs a body of one block")
            _check_name_lists(self.entry)
            self.sizes = _given_sizes(self.entry)
            """The sizes that are in scope at the op that is being checked."""
        except Error as error:
            raise InvalidIR(f"{place(program)}{error}") from None
        self.scopes, self.current = Scopes(program, self.sizes), self.entry

    def module(self) -> None:
        others = (op for op in self.program.ops if not isinstance(op, func.FuncOp))
        self.ops(others)
        # Once functions are inlined, a size is a variable of the whole call.
        everywhere = self.sizes | set(module.bound_sizes(self.program))
        for function in self.scopes.in_order():
            self.current, scope = function, self.scopes.of.get(function, everywhere)
            self.sizes = set(scope if self.level < Level.BUFFERIZE else everywhere)
            self.ops([self.current])

    def ops(self, ops: Iterable[Operation]) -> None:
        for op in ops:
            try:
                if not self._repeats(op):
                    self.op(op)
            except (Error, VerifyException) as error:
                raise InvalidIR(f"{place(op)}{op.name}: {error}") from None
            for inner in (inner for region in op.regions for inner in region.blocks):
                self.ops(inner.ops)

    def _repeats(self, op: Operation) -> bool:
        """Whether an equal graph op has been checked in this block, as most of a deep model's have.
        These ops are valid or not by their properties and types alone."""
        if not isinstance(op, _SELF_CONTAINED) or op.regions or op.parent_op() is not self.entry:
            return False
        key = (
            type(op),
            *op.properties.items(),
            *[v.type for v in (*op.operands, *op.results)],
            len(op.results),
        )
        return self._checked.setdefault(key, op) is not op

    def op(self, op: Operation) -> None:
        at_top = op.parent_op() is self.program
        expect(at_top == isinstance(op, func.FuncOp), "a module holds functions, and only it does")
        expect(all(len(region.blocks) <= 1 for region in op.regions), "a region has one block")
        op.verify_()
        for value in op.results:
            if is_vector(value):
                dtype_of(value), lanes_of(value)  # pyright: ignore[reportUnusedExpression]
        if isinstance(op, control.AsSizeOp | control.Call) and self.level < Level.BUFFERIZE:
            self.control_flow(op)
        for var in (var for value in _expressions(op) for var in value.variables):
            expect(var.kind != "size" or var.key in self.sizes, f"no input has the size {var.key}")
            on_tile = isinstance(op, tile.MaskedOp | tile.StageOp)
            expect(var.kind != "axis" or on_tile, "d0 and d1 need a tile")
        if isinstance(op, func.FuncOp):
            self.function(op)
        elif isinstance(op, Op):
            op.check()
            _check_indices(op)
            self.check_context(op)
        else:
            _check_control_flow(op)
        if self.graph_level and not isinstance(op, func.FuncOp | func.ReturnOp):
            check_graph_op(op)
        check_level(op, self.level)
        for value in (value for value in op.results if isinstance(value.type, TensorType)):
            memory, local = memory_of(value), tile.enclosing_kernel(op) is not None
            expect(
                local == (memory.location != GLOBAL), "a task's tensors, and only they, are local"
            )
            sized = memory.elements.constant or (not self.graph_level and memory.elements != 0)
            expect(not local or sized, "a local tensor is static, and not empty")

    def function(self, function: func.FuncOp) -> None:
        block = function.body.blocks.first
        expect(block and isinstance(block.last_op, func.ReturnOp), "it must end with func.return")
        name, arguments = function.sym_name.data, function.body.block.args
        expect(re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII), f"{name!r} is not a plain name")
        expect(
            sum(f.sym_name.data == name for f in module.functions(self.program)) == 1, "name taken"
        )
        if function is not self.entry and self.level < Level.BUFFERIZE:
            expect(function in self.scopes.of, "nothing calls it")
            return check_callee(function, self.graph_level)
        if function is not self.entry:
            buffers = arguments[module.is_kernel(function) :]
            expect(all(isinstance(v.type, BufferType) for v in buffers), "it takes only buffers")
            return
        gives = module.results(function) or "qcc.updates" in function.attributes
        expect(gives, "a program needs a result")
        if self.level < Level.BUFFERIZE:
            all_named = len(module.input_names(function)) == len(arguments)
            expect(all_named, "before `bufferize`, qcc.inputs names every argument")
        for value in (*arguments, *module.results(function)):
            memory = memory_of(value)
            expect(not memory.storage and memory.location == GLOBAL, f"{value.type} is not dense")
        if nesting := module.nesting(function):
            count = len(module.input_names(function)) + len(module.size_arguments(function))
            fits = nesting.fits(count, len(module.results(function)))
            expect(fits, "qcc.nesting does not describe these arguments and results")

    def control_flow(self, op: control.AsSizeOp | control.Call) -> None:
        op.check()
        fields = (field for field in op.properties.values() if isinstance(field, Exprs))
        unbound = control.names_in(item for field in fields for item in field.data) - self.sizes
        expect(not unbound, f"no input has the size {min(unbound, default='')}")
        self.scopes.declare(op, self.current, self.sizes)
        if isinstance(op, control.Call):
            self.scopes.call(op, self.sizes)
        self.sizes.update(control.binds(op))

    def commit(self, op: graph.CommitOp) -> None:
        named = [self.entry.args[number] for number in module.updated(self.entry)]
        allowed = named if self.current is self.entry else self.current.args
        expect(op.input in allowed, "qcc.updates must name its input")
        commits = sum(
            isinstance(use.operation, graph.CommitOp) and use.index == 1 for use in op.input.uses
        )
        expect(commits == 1, "an input is committed to once")
        makers = graph.Update | kernel.ReuseOp | tile.AllocOp | control.Call
        expect(isinstance(op.value.owner, makers), "its value comes from a qcc.update_slice")
        shared = sum(isinstance(use.operation, graph.CommitOp) for use in op.value.uses) > 1
        expect(not shared, "each input needs a qcc.update_slice of its own")

    def check_context(self, op: Op) -> None:
        """Checks where an op is nested, and the buffers, functions and atoms that it refers to."""
        function = op.parent_op()
        while not isinstance(function, func.FuncOp):
            function = cast(Operation, function).parent_op()
        in_kernel = module.is_kernel(function) or tile.enclosing_kernel(op) is not None
        if isinstance(op, language.CopyOutOp | kernel.StoreOp):
            count = len(module.input_names(function)) if function is self.entry else 0
            if function is not self.entry and self.level < Level.BUFFERIZE:
                count = len(function.args)
            buffer, inputs = op.operands[1], function.body.block.args[:count]
            updated = buffer in inputs and inputs.index(buffer) in module.updated(function)
            expect(
                buffer not in inputs or (updated and (in_kernel or self.level >= Level.BUFFERIZE)),
                "a task stores only to inputs that qcc.updates names",
            )
        elif isinstance(op, plan.ClearOp):
            on_gpu = not self.target or self.target.is_gpu
            expect(on_gpu and not in_kernel, "it belongs between a GPU's kernels")
        elif isinstance(op, _BETWEEN_KERNELS) and self.level < Level.BUFFERIZE:
            expect(op.parent_op() is function, "it belongs directly in a function")
        elif isinstance(op, _BETWEEN_KERNELS):
            between = op.parent_op() is function or isinstance(op.parent_op(), plan.Nest)
            expect(between and function is self.entry, "it belongs directly in the public function")
        elif isinstance(op, vec.LaunchOp | tile.ParallelOp):
            expect(not in_kernel, "it cannot be inside a kernel")
        elif isinstance(op, vec.LoadIndexOp):
            in_map = isinstance(op.parent_op(), kernel.MapOp | kernel.FoldOp)
            expect(in_kernel or in_map, "it belongs inside a kernel")
        elif isinstance(op, vec.PlaceOp):
            expect(op.local == in_kernel, "a task's buffers, and only they, are local")
            if op.local and self.target and self.target.is_gpu:
                end = op.offset.data[0] + memory_of(op.result).bytes
                expect(not end.variables, "a buffer in shared memory has a static offset and size")
        elif op.dialect_name() != "qcc" and not isinstance(
            op, vec.IndexOp | vec.TestOp | tile.AllocOp
        ):
            expect(in_kernel, "it belongs inside a kernel")
        if isinstance(op, vec.LaunchOp):
            callee = module.kernels(self.program).get(op.kernel.data)
            wanted = callee and callee.function_type.inputs.data[1:]
            expect(wanted == tuple(op.operand_types), "no kernel of that name takes these buffers")
        elif isinstance(op, graph.CommitOp):
            self.commit(op)
        elif isinstance(op, tile.CallOp):
            callee = module.routines(self.program).get(op.routine.data)
            wanted = callee and callee.function_type.inputs.data
            expect(wanted == tuple(op.operand_types), "no routine of that name takes these buffers")
        elif "atom" in op.properties:
            check_atom(op, self.target)


def _check_name_lists(function: func.FuncOp) -> None:
    for key in ("qcc.inputs", "qcc.outputs", "qcc.updates"):
        names: Any = function.attributes.get(key, ArrayAttr([]))
        items = cast(Any, names).data if isinstance(names, ArrayAttr) else [None]
        strings = all(isinstance(item, StringAttr | BytesAttr) for item in items)
        expect(strings, f"{key} must be a list of strings")


def _given_sizes(function: func.FuncOp) -> set[str]:
    names, arguments = module.input_names(function), function.body.block.args
    expect(len(set(names)) == len(names) <= len(arguments), "each input has one name of its own")
    sizes = [size for value in arguments[: len(names)] for size in memory_of(value).shape]
    for size in sizes:
        plain = size.constant is not None or isinstance(size.factor, Var)
        expect(plain, f"an input's size is a number or a name, not {size}")
    given = *module.size_arguments(function), *module.size_elements(function)
    return {item.size for item in given} | control.names_in(sizes)


def _expressions(op: Operation) -> Iterator[Expr]:
    arguments = (arg for region in op.regions for block in region.blocks for arg in block.args)
    for value in (*op.results, *arguments):
        if isinstance(value.type, MemoryType):
            yield from value.type.data.shape + value.type.data.padded
    for field in op.properties.values():
        if isinstance(field, Exprs):
            yield from field.data


def _check_indices(op: Op) -> None:
    for count in (*op.exprs("extents"), *op.exprs("tasks")):
        expect(not at_most(count, -1), f"a loop cannot have {count} iterations")
    if isinstance(op, vec.IndexOp | vec.TestOp | vec.BulkCopyOp | vec.LoadIndexOp):
        expect(not _varies_by_thread(op), "it must be the same for all threads of a task")


def _varies_by_thread(op: Op) -> bool:
    sources = (value.owner for value in op.index_operands if isinstance(value.owner, Op))
    return isinstance(op, vec.ThreadOp) or any(map(_varies_by_thread, sources))


def _check_control_flow(op: Operation) -> None:
    known = scf.ForOp | scf.IfOp | scf.YieldOp | func.ReturnOp
    expect(isinstance(op, known), "qcc does not know this op")
    if isinstance(op, scf.YieldOp | func.ReturnOp):
        expect(op.next_op is None, "it must be the last op of its block")
        return
    for block in (block for region in op.regions for block in region.blocks):
        last = block.last_op
        matches = isinstance(last, scf.YieldOp) and last.operand_types == op.result_types
        expect(matches, "each region must yield the op's result types")
    barred = BufferType if isinstance(op, scf.ForOp) else MemoryType
    expect(all(not isinstance(t, barred) and t != INDEX for t in op.result_types), "bad result")
    if isinstance(op, scf.ForOp):
        counts = op.lb.type == INDEX and index_expr(op.lb) == 0 and index_expr(op.step) == 1
        expect(counts, "a loop counts from 0 in steps of 1")
    elif isinstance(op, scf.IfOp):
        tested = isinstance(op.cond.owner, vec.TestOp | vec.AnyOp)
        expect(tested, "the condition must come from vec.test or vec.any")
        expect(op.true_region.blocks and (op.false_region.blocks or not op.results), "no region")
