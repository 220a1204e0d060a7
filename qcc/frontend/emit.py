"""Converts a traced graph to `qcc` IR."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Block, Region, SSAValue

from qcc.dialects import control, graph, language, locations, module, tile
from qcc.dialects.base import Op
from qcc.dialects.builder import Builder, Values, loop_block, named
from qcc.dialects.fields import Scalar, Text
from qcc.dialects.pointwise import FAMILIES
from qcc.dialects.types import BufferType, TensorType
from qcc.frontend.graph import LAYER, Call, Function, Graph, Node, ancestry, loop_variable
from qcc.frontend.op_names import OpNames
from qcc.support.arrays import is_transposed
from qcc.support.names import identifier
from qcc.symbolic.constants import Constant
from qcc.symbolic.dtypes import FLOATS, Array
from qcc.symbolic.expr import Expr, Var
from qcc.symbolic.memory import Memory
from qcc.symbolic.shapes import static
from qcc.symbolic.solver import Requirement

_OPS = {
    op.name.removeprefix("qcc."): op
    for op in (*graph.OPS, *control.OPS, *language.OPS, *FAMILIES["qcc"].ops)
}
_WITHOUT_RESULTS = "tile.copy_out", "tile.check", "as_size"
_LONGEST_HINT = 64


def emit(traced: Graph) -> ModuleOp:
    kind = BufferType if traced.task else TensorType
    block = Block(arg_types=[kind(node.memory) for node in traced.inputs.values()])
    emitter, nodes = _Emitter(Builder(block), traced), traced.nodes(callees=False)
    for (name, node), argument in zip(traced.inputs.items(), block.args, strict=True):
        emitter.values[node] = named(argument, name)
    emitter.outside_tasks(nodes)
    if traced.task:
        emitter.task(traced.task, identifier(traced.name))
    for name, node in traced.updates.items():
        values = emitter.values[node], emitter.values[traced.inputs[name]]
        emitter.builder.make(graph.CommitOp, values)
    emitter.builder.add(func.ReturnOp(*(emitter.values[node] for node in traced.results)))
    _add_conditions(block, traced.conditions)
    program = module.create(traced.name, block, list(traced.inputs))
    program.body.block.add_ops(emitter.functions.values())
    module.set_precision(program, traced.precision)
    if traced.recognize_operators:
        module.entry(program).attributes[module.RECOGNIZE_OPERATORS] = UnitAttr()
    module.set_size_arguments(module.entry(program), traced.size_arguments)
    module.set_size_elements(module.entry(program), traced.size_elements)
    if traced.updates:
        module.set_names(module.entry(program), list(traced.updates), "updates")
    if traced.contiguous:
        module.set_names(module.entry(program), traced.contiguous, "contiguous")
    if traced.nesting:
        module.set_names(module.entry(program), [traced.nesting.text], "nesting")
    if traced.outputs:
        module.set_names(module.entry(program), traced.outputs, "outputs")
    if traced.task:
        written = {node.operands[1] for node in nodes if node.op == "tile.copy_out"}
        names = [name for name, node in traced.inputs.items() if node in written]
        module.set_names(module.entry(program), names, "updates")
    return program


def into(builder: Builder, result: Node, values: dict[Node, SSAValue]) -> None:
    """Adds the ops that compute a node to a function. `values` has the nodes that are there
    already, and gets the new ones. Their constants are no weights, but part of the code."""
    emitter = _Emitter(builder, Graph("", {}, (), {}))
    emitter.values = values
    for node in (node for node in ancestry([result], known=values) if node not in values):
        if node.array is None:
            emitter.node(node)
        else:
            array = np.asarray(node.array, order="C")
            values[node] = _constant(builder, array, Constant.of(array), "const")


def _add_conditions(block: Block, conditions: Sequence[Requirement]) -> None:
    for condition in conditions:
        control.add_requirement(block, condition)


class _Emitter:
    def __init__(self, builder: Builder, traced: Graph, caller: "_Emitter | None" = None):
        self.builder, self.traced = builder, traced
        self.functions: dict[Function, func.FuncOp] = caller.functions if caller else {}
        self.names: OpNames = caller.names if caller else OpNames(traced.names, traced.inputs)
        self.calls: dict[Call, Op] = {}
        self.values: dict[Node, SSAValue] = {}
        self.loops: dict[Var, Expr] = {}

    def outside_tasks(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self.names.follow(node)
            if node.array is not None:
                name, data = self.traced.names.get(node, "const"), self.traced.constants[node]
                self.values[node] = _constant(self.builder, node.array, data, name)
            elif call := node.call:
                if call not in self.calls:
                    self.calls[call] = self._call(call, node)
                self.values[node] = self.calls[call].results[node.fields["number"]]
            elif node.op not in ("input", "parameter", "loop") and not node.location:
                self.node(node)

    def _call(self, call: Call, result: Node) -> Op:
        names = [self._function(f, result.operands).sym_name.data for f in call.functions]
        callees = dict(zip(("then", "otherwise") if names[1:] else ("callee",), names, strict=True))
        operands = [self.values[operand] for operand in result.operands]
        types = [TensorType(node.memory) for node in call.types]
        op = self.builder.make(_OPS[call.op], operands, types, **callees, **call.fields)
        self._locate(op, result)
        return op

    def _locate(self, op: Op, node: Node) -> None:
        if node.line:
            name = self.names.name_of(node)
            op.location = locations.location(node.line.file, node.line.line, name)

    def _function(self, function: Function, operands: Sequence[Node]) -> func.FuncOp:
        if function in self.functions:
            return self.functions[function]
        block = Block(arg_types=[TensorType(node.memory) for node in function.parameters])
        self.names.bind(function.parameters, operands)
        inner = _Emitter(Builder(block), self.traced, self)
        inner.values.update(zip(function.parameters, block.args, strict=True))
        inner.outside_tasks(ancestry(function.roots, callees=False))
        block.add_op(returned := func.ReturnOp(*(inner.values[n] for n in function.results)))
        _add_conditions(block, function.conditions)
        number = sum(other.name == function.name for other in self.functions)
        name = module.fresh_name({identifier(self.traced.name)}, f"{function.name}{number}")
        types = block.arg_types, returned.operand_types
        made = self.functions[function] = func.FuncOp(name, types, Region(block), "private")
        if function.name == LAYER:
            module.mark_constant_arguments(made, function.weights)
            made.attributes[module.KEPT_LAYER] = UnitAttr()
        return made

    def node(self, node: Node) -> None:
        if node.op == "loop":
            return self._loop(node)
        if node.op == "load_index":
            source, count = self.values[node.operands[0]], Expr.of(node.fields["count"])
            self.loops[node.fields["variable"].factor] = self.builder.load_index(source, [], count)
            return None
        fields: dict[str, Any] = dict(node.fields)
        if "at" in fields:
            fields["at"] = [offset.substitute(self.loops) for offset in fields["at"]]
        if "fill" in fields:
            fields["fill"] = Scalar(node.dtype, fields["fill"])
        if "table" in fields:
            fields["table"] = tuple(Scalar.of(number, node.dtype) for number in fields["table"])
        operands = [self.values[operand] for operand in node.operands]
        types = [] if node.op in _WITHOUT_RESULTS else [TensorType(node.memory)]
        op = self.builder.make(_OPS[node.op], operands, types, **fields)
        self._locate(op, node)
        if types:
            self.values[node] = named(op.results[0], node.op.removeprefix("tile."))

    def task(self, node: Node, label: str) -> None:
        block, (number,) = loop_block([node.fields["count"]], ["block"])
        self.loops[loop_variable(0)] = number
        with self.builder.inside(block, isolated=True):
            self._run(node.body)
        extents = [node.fields["count"]]
        op = self.builder.make(tile.ParallelOp, [], [], block, label=label, extents=extents)
        self._locate(op, node)

    def _run(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self.node(node)

    def _loop(self, node: Node) -> None:
        carried, following = node.fields["carried"], node.fields["following"]

        def as_carried(nodes: Sequence[Node]) -> Values:
            """Converts to the carried types: a loop may start from a number or another location."""
            values = [self.values[item] for item in nodes]
            types = [TensorType(item.memory) for item in carried]
            return [
                v if v.type == t else self.builder.value(graph.BroadcastOp, [v], t)
                for v, t in zip(values, types, strict=True)
            ]

        def body(step: Expr, values: Values) -> Values:
            self.loops[loop_variable(node.fields["depth"])] = step
            self.values.update(zip(carried, values, strict=True))
            self._run(node.body)
            return as_carried(following)

        count = cast(Expr, node.fields["count"]).substitute(self.loops)
        results = self.builder.loop("step", count, body, as_carried(node.operands))
        self.values.update(zip(following, results, strict=True))


def _constant(builder: Builder, array: Array, data: Constant, name: str) -> SSAValue:
    type_ = TensorType(Memory(array.dtype, static(array.shape)))
    if is_transposed(array):
        # Transposing now would be a slow copy, which packing might only undo.
        stored, order = _constant(builder, array.T, data, name), tuple(reversed(range(array.ndim)))
        view = builder.make(graph.TransposeOp, [stored], [type_], order=order).result
        return named(view, stored.name_hint)
    op = builder.make(graph.ConstantOp, [], [type_], elements=data)
    named(op.result, name[-_LONGEST_HINT:])
    if op.result.name_hint != name and array.ndim > 1 and array.dtype in FLOATS:
        op.properties["label"] = Text(name)
    return op.result
