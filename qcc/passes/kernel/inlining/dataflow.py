"""Classifies kernels by what they compute, and by what they are computed from."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from qcc.dialects import graph, kernel, module
from qcc.dialects.kernel import FoldOp, MapOp, ReadOp, ReduceOp
from qcc.dialects.pointwise import ApplyOp, LiteralOp, LookupOp
from qcc.dialects.types import dtype_of, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.kernel import guards
from qcc.symbolic.dtypes import width
from qcc.symbolic.expr import product


class Dataflow:
    """A forward analysis of the kernels as `decompose` left them."""

    def __init__(self, program: ModuleOp):
        self.constants = kernels.constants(program)
        self.epilogues: set[Operation | SSAValue] = set()
        """The kernels, calls and arguments of layers that are downstream of a contraction or a
        gather. To duplicate one would duplicate that too."""
        self.products: set[Operation] = set()
        """The contractions, and the kernels of their shape that could be their epilogues."""
        self.statistics: set[Operation] = set()
        """The reductions, and the pointwise kernels downstream of them, such as a group's scale."""
        self.expanding: set[Operation] = set()
        """The constant pointwise kernels whose results are larger than what they are derived from,
        as dequantized weights are."""
        self._least_bits: dict[SSAValue, int] = {}
        for function, calls in module.calls(program).items():
            self.epilogues.update(calls)  # every layer has contractions
            for argument, value in zip(function.args, calls[-1].operands, strict=True):
                if isinstance(value.owner, graph.CallOp):
                    self.epilogues.add(argument)
        for op in kernels.maps(program):
            if op in self.constants:
                self._add_constant(op)
            else:
                self._add_running(op)

    def is_epilogue(self, tensor: SSAValue) -> bool:
        return tensor in self.epilogues or tensor.owner in self.epilogues

    def follows_contraction(self, op: MapOp) -> bool:
        return bool(op.contractions) or any(self.is_epilogue(read.source) for read in op.reads)

    def _add_running(self, op: MapOp) -> None:
        reads, contracts = op.reads, bool(op.contractions)
        # A reduction to one scalar, such as a scale, ends an epilogue: it is stored in any case.
        continued = (read for read in reads if not _is_reduced_to_scalar(read.source))
        if contracts or any(read.among or self.is_epilogue(read.source) for read in continued):
            self.epilogues.add(op)
        before = (read.source.owner for read in reads if not read.among)
        if contracts or any(
            isinstance(other, MapOp) and other in self.products and other.bounds == op.bounds
            for other in before
        ):
            self.products.add(op)
        follows_reduction = any(read.source.owner in self.statistics for read in reads)
        if not contracts and (reduces(op) or follows_reduction):
            self.statistics.add(op)

    def _add_constant(self, op: MapOp) -> None:
        result, sources = op.outputs[0], {read.source for read in op.reads}
        needed = sum(self._least_bits.get(source) or _bits(source) for source in sources)
        self._least_bits[result] = min(needed, _bits(result))
        is_cheap = not is_costly(op) and not has_fold(op)
        widens = _bits(result) > needed or isinstance(op.writes[0].value.owner, LookupOp)
        if is_cheap and width(dtype_of(result)) >= 8 and widens:
            self.expanding.add(op)


def reduces(op: MapOp) -> bool:
    return any(isinstance(inner, ReduceOp) for inner in op.block.ops)


def has_fold(op: MapOp | FoldOp) -> bool:
    return any(isinstance(inner, FoldOp) for inner in op.block.ops)


def is_costly(op: MapOp) -> bool:
    """Whether a kernel gathers, or has a function of many instructions."""
    return any(
        (isinstance(inner, ApplyOp) and inner.FUNCTION.costly) or "among" in inner.properties
        for inner in op.block.ops
    )


def is_view_or_literal(op: MapOp) -> bool:
    is_leaf = isinstance(op.writes[0].value.owner, ReadOp | LiteralOp | kernel.IndexOp)
    return is_leaf and not is_costly(op) and not guards.is_choice(op)


def is_transpose(op: MapOp) -> bool:
    """Whether a kernel is a view that only reorders its source, and moves the innermost axis."""
    read, loops = op.writes[0].value.owner, [loop for loop in op.loops if loop.extent != 1]
    if not isinstance(read, ReadOp) or memory_of(read.source).elements != product(op.bounds):
        return False
    offset = memory_of(read.source).offset(read.exprs("at"))
    return bool(loops) and offset.stride(loops[-1]) not in (1, None)


def _is_reduced_to_scalar(tensor: SSAValue) -> bool:
    op = tensor.owner
    is_reduced = isinstance(op, MapOp) and bool(op.extremes or reduces(op))
    return is_reduced and memory_of(tensor).elements == 1


def _bits(tensor: SSAValue) -> int:
    memory = memory_of(tensor)
    return memory.elements.at({}) * width(memory.dtype)
