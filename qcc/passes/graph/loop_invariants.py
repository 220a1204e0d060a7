"""Keeps a loop's costly work apart from its other kernels, where no trip changes it.

`fuse` would inline it into a kernel that runs in every trip. It cannot inline a store to a buffer,
so `bufferize` still finds a kernel that it can run once. On a CPU, a matrix that the loop only
reads is also marked, to be packed as a constant would be.
"""

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from qcc.dialects import control, graph, module, plan
from qcc.dialects.composites import ConvOp, ScaledMatmulOp
from qcc.dialects.pointwise import ApplyOp, PointwiseOp
from qcc.passes.analysis import kernels
from qcc.targets import Target

_COSTLY = graph.MatmulOp | graph.EinsumOp | graph.ReduceAxisOp | ConvOp | ScaledMatmulOp
_PURE = _COSTLY | PointwiseOp | graph.ViewOp | graph.ConcatOp | graph.ConstantOp | graph.TakeOp


def store_invariants(program: ModuleOp, target: Target) -> None:
    constant = kernels.constants(program)
    for function, (loop, *_) in module.calls(program).items():
        if isinstance(loop, control.LoopOp):
            changing = {*loop.carried.data, *control.updated_positions(loop)}
            fixed = [arg for arg in function.args if arg.index not in changing]
            if not target.is_gpu:  # which reads a run-time matrix as fast where it lies
                module.mark_invariant_arguments(function, [arg.index for arg in fixed])
            for op in _invariant_ops(function, loop, set(fixed)):
                if _is_costly(op) and op not in constant:
                    kernels.materialize(op)


def _invariant_ops(
    function: FuncOp, loop: control.LoopOp, invariant: set[SSAValue]
) -> list[Operation]:
    changing = {name for op in (loop, *function.body.ops) for name in plan.assigned(op)}
    found: list[Operation] = []
    for op in function.body.ops:
        if not isinstance(op, _PURE | graph.DimOp | graph.IotaOp):
            continue
        if invariant.issuperset(op.operands) and changing.isdisjoint(control.sizes_used(op)):
            invariant.update(op.results)
            found.append(op)
    return found


def _is_costly(op: Operation) -> bool:
    return isinstance(op, _COSTLY) or (isinstance(op, ApplyOp) and op.FUNCTION.costly)
