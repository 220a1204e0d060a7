"""Computes the kernels that read only constants, in the layout that `pack` chose."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from qcc.dialects import graph, module
from qcc.dialects.types import memory_of
from qcc.passes.analysis import kernels
from qcc.passes.settings import Settings
from qcc.symbolic.constants import Constant


def fold_constants(program: ModuleOp, settings: Settings) -> None:
    constant = kernels.constants(program)
    for op in (op for op in kernels.maps(program) if op in constant):
        builder, folded = kernels.before(op), []
        for result, array in zip(op.outputs, settings.fold(op), strict=True):
            storage = memory_of(result).storage
            elements = Constant.of(storage.pack(array) if storage else array)
            folded.append(
                builder.make(graph.ConstantOp, [], [result.type], elements=elements).result
            )
        sources = {read.source for read in op.reads}
        kernels.replace(op, folded)
        _release(sources)
    module.remove_unused(module.entry(program).body.block)


def _release(sources: set[SSAValue]) -> None:
    """Frees the constants that have no reader left. Intermediate ones may be far larger than the
    weights."""
    for source in sources:
        if isinstance(op := source.owner, graph.ConstantOp) and not source.first_use:
            kernels.erase(op)
            op.properties.clear()  # the op is in a cycle, and would keep its data until collected
