"""Checks a whole module: each op's own rules, and the rules that span ops."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, cast

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import FileLineColLoc, IntegerAttr, ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from qcc.dialects import graph, kernel, language, module, tile, vec
from qcc.dialects.base import Op, expect, index_expr
from qcc.dialects.fields import Exprs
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
    tile_of,
)
from qcc.support.errors import Error, InvalidIR
from qcc.symbolic.expr import Expr, Var
from qcc.symbolic.layout import count
from qcc.symbolic.memory import GLOBAL
from qcc.targets import Target


def place(op: Operation) -> str:
    """Returns the `file:line: ` prefix for an op that has a location. ONNX nodes have no line."""
    location = op.location
    if not isinstance(location, FileLineColLoc):
        return ""
    return f"{location.filename.data}:{location.line.data}: ".replace(":0: ", ": ")


def verify(program: ModuleOp, target: Target | None) -> None:
    """Raises `InvalidIR` on malformed IR. `target` may be None only if the IR names no atom."""
    version: Any = program.attributes.get("qcc.format", IntegerAttr(module.FORMAT, 64))
    known = isinstance(version, IntegerAttr) and cast(Any, version).value.data == module.FORMAT
    expect(known, f"{place(program)}this qcc reads IR of format {module.FORMAT}, not {version}")
    _Verifier(program, target).block(program.body.block, set())


class _Verifier:
    def __init__(self, program: ModuleOp, target: Target | None):
        self.program, self.target = program, target
        self.graph_level = module.stage(program) == module.INPUT_STAGE
        try:
            self.entry = module.entry(program)
            expect(len(self.entry.body.blocks) == 1, "the function needs a body of one block")
            self.sizes = _bound_sizes(self.entry)
        except Error as error:
            raise InvalidIR(f"{place(program)}{error}") from None

    def block(self, block: Block, outside: set[SSAValue]) -> None:
        visible = outside | set(block.args)
        for op in block.ops:
            try:
                expect(all(v in visible for v in op.operands), "it uses a value too early")
                self.op(op)
            except (Error, VerifyException) as error:
                raise InvalidIR(f"{place(op)}{op.name}: {error}") from None
            for inner in (inner for region in op.regions for inner in region.blocks):
                self.block(inner, set() if isinstance(op, func.FuncOp) else visible)
            visible.update(op.results)

    def op(self, op: Operation) -> None:
        at_top = op.parent_op() is self.program
        expect(at_top == isinstance(op, func.FuncOp), "a module holds functions, and only it does")
        expect(all(len(region.blocks) <= 1 for region in op.regions), "a region has one block")
        op.verify_()
        for value in op.results:
            if is_vector(value):
                dtype_of(value), lanes_of(value)  # pyright: ignore[reportUnusedExpression]
        for var in (var for value in _expressions(op) for var in value.variables):
            expect(var.kind != "size" or var in self.sizes, f"no input has the size {var.key}")
            on_tile = isinstance(op, tile.MaskedOp | tile.StageOp)
            expect(var.kind != "axis" or on_tile, "d0 and d1 need a tile")
        if isinstance(op, func.FuncOp):
            self.function(op)
        elif isinstance(op, Op):
            op.check()
            self.check_context(op)
        else:
            _check_control_flow(op)
        if self.graph_level and not isinstance(op, func.FuncOp | func.ReturnOp):
            _check_graph_op(op)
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
        if function is not self.entry:
            buffers = arguments[module.is_kernel(function) :]
            expect(all(isinstance(v.type, BufferType) for v in buffers), "it takes only buffers")
            return
        gives = module.results(function) or "qcc.updates" in function.attributes
        expect(gives, "a program needs a result")
        for value in (*arguments, *module.results(function)):
            memory = memory_of(value)
            expect(not memory.storage and memory.location == GLOBAL, f"{value.type} is not dense")

    def check_context(self, op: Op) -> None:
        """Checks where an op is nested, and the buffers, functions and atoms that it refers to."""
        function = op.parent_op()
        while not isinstance(function, func.FuncOp):
            function = cast(Operation, function).parent_op()
        in_kernel = module.is_kernel(function) or tile.enclosing_kernel(op) is not None
        if isinstance(op, language.CopyOutOp | kernel.StoreOp):
            count = len(module.input_names(function)) if function is self.entry else 0
            buffer, inputs = op.operands[1], function.body.block.args[:count]
            updated = buffer in inputs and inputs.index(buffer) in module.updated(function)
            expect(
                buffer not in inputs or (updated and in_kernel),
                "a task stores only to inputs that qcc.updates names",
            )
        elif isinstance(op, graph.ConstantOp | graph.RequireOp | graph.AssertOp | tile.CallOp):
            expect(op.parent_op() is self.entry, "it belongs directly in the public function")
        elif isinstance(op, vec.LaunchOp | tile.ParallelOp):
            expect(not in_kernel, "it cannot be inside a kernel")
        elif isinstance(op, vec.PlaceOp):
            expect(op.local == in_kernel, "a task's buffers, and only they, are local")
        elif op.dialect_name() != "qcc" and not isinstance(
            op, vec.IndexOp | vec.TestOp | tile.AllocOp
        ):
            expect(in_kernel, "it belongs inside a kernel")
        if isinstance(op, vec.LaunchOp):
            callee = module.kernels(self.program).get(op.kernel.data)
            wanted = callee and callee.function_type.inputs.data[1:]
            expect(wanted == tuple(op.operand_types), "no kernel of that name takes these buffers")
        elif isinstance(op, tile.CallOp):
            callee = module.routines(self.program).get(op.routine.data)
            wanted = callee and callee.function_type.inputs.data
            expect(wanted == tuple(op.operand_types), "no routine of that name takes these buffers")
        elif "atom" in op.properties:
            self.atom(op)

    def atom(self, op: Op) -> None:
        expect(self.target, "the module must name its target in qcc.target")
        atom = cast(Target, self.target).atom(op.fields()["atom"])
        if isinstance(op, tile.StageOp):
            return
        values = (*op.inputs, op.result) if isinstance(op, kernel.ContractOp) else op.values
        if atom.reads_in_place and isinstance(op, vec.MmaOp):
            expect(isinstance(op.rhs.owner, vec.DescribeOp), f"{atom.name} takes a vec.describe")
            fragments = [(lanes_of(v), dtype_of(v)) for v in values[::2]]
            pairs = zip(atom.layouts[::2], atom.dtypes[::2], strict=True)
            return expect(fragments == [(count(a.element), t) for a, t in pairs], "wrong fragments")
        wanted = ", ".join(map(str, atom.dtypes))
        expect(tuple(map(dtype_of, values)) == atom.dtypes, f"{atom.name} works on {wanted}")
        for value, layout, shape in zip(values, atom.layouts, atom.operand_shapes, strict=True):
            if isinstance(op, vec.MmaOp):
                expect(lanes_of(value) == count(layout.element), f"{value.type} is no fragment")
            elif isinstance(op, tile.ContractOp):
                sizes = zip(tile_of(value).shape, shape, strict=True)
                expect(not any(a % b for a, b in sizes), f"{value.type} is not made of whole atoms")


def _bound_sizes(function: func.FuncOp) -> set[Var]:
    names, arguments = module.input_names(function), function.body.block.args
    expect(len(set(names)) == len(names) <= len(arguments), "each input has one name of its own")
    sizes = [size for value in arguments[: len(names)] for size in memory_of(value).shape]
    for size in sizes:
        plain = size.constant is not None or isinstance(size.factor, Var)
        expect(plain, f"an input's size is a number or a name, not {size}")
    passed = {Var("size", argument.size) for argument in module.size_arguments(function)}
    return passed | {var for size in sizes for var in size.variables}


def _expressions(op: Operation) -> Iterator[Expr]:
    arguments = (arg for region in op.regions for block in region.blocks for arg in block.args)
    for value in (*op.results, *arguments):
        if isinstance(value.type, MemoryType):
            yield from value.type.data.shape + value.type.data.padded
    for field in op.properties.values():
        if isinstance(field, Exprs):
            yield from field.data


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
        expect(isinstance(op.cond.owner, vec.TestOp), "the condition must come from vec.test")
        expect(op.true_region.blocks and (op.false_region.blocks or not op.results), "no region")


def _check_graph_op(op: Operation) -> None:
    """Checks that an op is allowed at the graph level. Well-formed IR at that level is safe to run,
    because no subscript goes unchecked."""
    if isinstance(op, tile.ParallelOp):
        return expect(not op.properties.keys() - {"label", "extents"}, "the compiler picks threads")
    if tile.enclosing_kernel(op) and isinstance(op, scf.ForOp | scf.YieldOp | vec.IndexOp):
        return
    tensors = all(isinstance(t, TensorType) and not t.data.storage for t in op.result_types)
    allowed = tensors and (isinstance(op, PointwiseOp) or type(op) in graph.OPS + language.OPS)
    expect(allowed, "this is not a graph op on dense tensors; lower IR must name its qcc.stage")
    buffers = type(op) in language.OPS or all(isinstance(t, TensorType) for t in op.operand_types)
    expect(buffers, "a buffer is read by tile.copy_in")
    whole = isinstance(
        op, graph.TakeOp | graph.ConcatOp | graph.WindowOp | graph.DimOp | graph.IotaOp
    )
    expect(not whole or not tile.enclosing_kernel(op), "it does not work on tiles")
    expect(not isinstance(op, graph.AssertOp), "only `decompose` makes it")
    products = isinstance(op, graph.MatmulOp | graph.EinsumOp)
    expect(not products or not tile.enclosing_kernel(op), "tiles are multiplied by tile.matmul")
