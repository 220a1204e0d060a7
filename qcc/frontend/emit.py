"""Converts a traced graph to `qcc` IR."""

from collections.abc import Sequence
from typing import Any, cast

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Block, Region, SSAValue

from qcc.dialects import graph, language, module, text, tile
from qcc.dialects.builder import Builder, Values, loop_block, named
from qcc.dialects.fields import Scalar
from qcc.dialects.pointwise import FAMILIES
from qcc.dialects.types import BufferType, TensorType
from qcc.frontend.graph import Graph, Node, loop_variable
from qcc.support.arrays import is_transposed
from qcc.support.names import identifier
from qcc.symbolic.constants import Constant
from qcc.symbolic.dtypes import Array
from qcc.symbolic.expr import Expr, Var
from qcc.symbolic.memory import Memory
from qcc.symbolic.shapes import static

_OPS = {
    op.name.removeprefix("qcc."): op for op in (*graph.OPS, *language.OPS, *FAMILIES["qcc"].ops)
}


def emit(traced: Graph) -> ModuleOp:
    kind = BufferType if traced.task else TensorType
    block = Block(arg_types=[kind(node.memory) for node in traced.inputs.values()])
    emitter, nodes = _Emitter(Builder(block), traced), traced.nodes(callees=False)
    for (name, node), argument in zip(traced.inputs.items(), block.args, strict=True):
        emitter.values[node] = named(argument, name)
    for condition in traced.conditions:
        emitter.builder.make(
            graph.RequireOp, predicate=[condition.margin], message=condition.message
        )
    emitter.outside_tasks(nodes)
    if traced.task:
        emitter.task(traced.task, identifier(traced.name))
    for name, node in traced.updates.items():
        values = emitter.values[node], emitter.values[traced.inputs[name]]
        emitter.builder.make(graph.CommitOp, values)
    emitter.builder.add(func.ReturnOp(*(emitter.values[node] for node in traced.results)))
    program = module.create(traced.name, block, list(traced.inputs))
    program.body.block.add_ops(emitter.functions.values())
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


class _Emitter:
    def __init__(self, builder: Builder, traced: Graph):
        self.builder, self.traced = builder, traced
        self.functions: dict[Node, func.FuncOp] = {}
        """The function of each `qcc.layer`, under its first parameter."""
        self.calls: dict[Node, graph.CallOp] = {}
        self.values: dict[Node, SSAValue] = {}
        self.loops: dict[Var, Expr] = {}

    def outside_tasks(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.array is not None:
                name, data = self.traced.names.get(node, "const"), self.traced.constants[node]
                self.values[node] = _constant(self.builder, node.array, data, name)
            elif node.op == "call":
                self._call(node)
            elif node.op == "result":
                self.values[node] = self.calls[node.operands[0]].outputs[node.fields["number"]]
            elif node.op not in ("input", "parameter", "loop") and not node.location:
                self.node(node)

    def _call(self, node: Node) -> None:
        if (key := node.fields["parameters"][0]) not in self.functions:
            self.functions[key] = self._function(node)
        callee, operands = self.functions[key], [self.values[n] for n in node.operands]
        types, name = callee.function_type.outputs.data, callee.sym_name.data
        self.calls[node] = self.builder.make(graph.CallOp, operands, types, callee=name)
        if node.line:
            self.calls[node].location = text.location(*node.line)

    def _function(self, call: Node) -> func.FuncOp:
        block = Block(arg_types=[TensorType(node.memory) for node in call.operands])
        inner = _Emitter(Builder(block), self.traced)
        inner.values.update(zip(call.fields["parameters"], block.args, strict=True))
        inner.outside_tasks(call.body)
        block.add_op(returned := func.ReturnOp(*(inner.values[n] for n in call.fields["results"])))
        taken = {identifier(self.traced.name), *(f.sym_name.data for f in self.functions.values())}
        name = module.fresh_name(taken, f"layer{len(self.functions)}")
        made = func.FuncOp(
            name, (block.arg_types, returned.operand_types), Region(block), "private"
        )
        module.mark_constant_arguments(made, call.fields["weights"])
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
        types = [] if node.op in ("tile.copy_out", "tile.check") else [TensorType(node.memory)]
        op = self.builder.make(_OPS[node.op], operands, types, **fields)
        if node.line:
            op.location = text.location(*node.line)
        if types:
            self.values[node] = named(op.results[0], node.op.removeprefix("tile."))

    def task(self, node: Node, label: str) -> None:
        block, (number,) = loop_block([node.fields["count"]], ["block"])
        self.loops[loop_variable(0)] = number
        with self.builder.inside(block, isolated=True):
            self._run(node.body)
        extents = [node.fields["count"]]
        op = self.builder.make(tile.ParallelOp, [], [], block, label=label, extents=extents)
        if node.line:
            op.location = text.location(*node.line)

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
        return named(builder.make(graph.TransposeOp, [stored], [type_], order=order).result, name)
    op = builder.make(graph.ConstantOp, [], [type_], elements=data)
    return named(op.result, name)
