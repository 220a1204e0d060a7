"""A traced graph as `qcc` IR."""

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from qcc.core.constants import Constant
from qcc.core.dtypes import Array
from qcc.core.memory import Memory
from qcc.core.shapes import static
from qcc.dialects import graph, module, text
from qcc.dialects.builder import Builder, named
from qcc.dialects.pointwise import FAMILIES
from qcc.dialects.types import TensorType
from qcc.frontend.graph import Graph, Node

_OPS = {op.name.removeprefix("qcc."): op for op in (*graph.OPS, *FAMILIES["qcc"].ops)}


def emit(traced: Graph) -> ModuleOp:
    block = Block(arg_types=[_type(node) for node in traced.inputs.values()])
    values: dict[Node, SSAValue] = {}
    for (name, node), argument in zip(traced.inputs.items(), block.args, strict=True):
        values[node] = named(argument, name)
    builder = Builder(block)
    for node in traced.nodes():
        if node.array is not None:
            values[node] = _constant(builder, node.array, traced.names.get(node, "const"))
        elif node.op != "input":
            operands = [values[operand] for operand in node.operands]
            op = builder.make(_OPS[node.op], operands, [_type(node)], **node.fields)
            if node.line:
                op.location = text.location(*node.line)
            values[node] = named(op.results[0], node.op)
    builder.add(func.ReturnOp(*(values[node] for node in traced.results)))
    return module.create(traced.name, block, list(traced.inputs))


def _type(node: Node) -> TensorType:
    return TensorType(Memory(node.dtype, node.shape))


def _constant(builder: Builder, array: Array, name: str) -> SSAValue:
    type_ = TensorType(Memory(array.dtype, static(array.shape)))
    if array.flags.f_contiguous and not array.flags.c_contiguous:
        # Transposing now would be a slow copy, which packing might only undo.
        stored, order = _constant(builder, array.T, name), tuple(reversed(range(array.ndim)))
        return named(builder.make(graph.TransposeOp, [stored], [type_], order=order).result, name)
    op = builder.make(graph.ConstantOp, [], [type_], elements=Constant.of(array))
    return named(op.result, name)
