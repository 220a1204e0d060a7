"""Keeps a loop's costly work apart from its other kernels, where no trip changes it.

`fuse` would inline it into a kernel that runs in every trip. It cannot inline a store to a buffer,
so `bufferize` still finds a kernel that it can run once.
"""

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from qcc.dialects import control, graph, module, plan
from qcc.dialects.pointwise import ApplyOp, PointwiseOp
from qcc.passes.analysis import kernels

_COSTLY = graph.MatmulOp | graph.EinsumOp | graph.ReduceAxisOp
_PURE = _COSTLY | PointwiseOp | graph.ViewOp | graph.ConcatOp | graph.ConstantOp | graph.TakeOp


def store_invariants(program: ModuleOp) -> None:
    constant = kernels.constants(program)
    for function, (loop, *_) in module.calls(program).items():
        if isinstance(loop, control.LoopOp):
            changing = {*loop.carried.data, *control.updated_positions(loop)}
            fixed = [arg.index for arg in function.args if arg.index not in changing]
            module.mark_invariant_arguments(function, fixed)
            for op in _invariant_ops(function, loop):
                if _is_costly(op) and op not in constant:
                    kernels.materialize(op)


def _invariant_ops(function: FuncOp, loop: control.LoopOp) -> list[Operation]:
    changing = {name for op in (loop, *function.body.ops) for name in plan.assigned(op)}
    invariant: set[SSAValue] = {arg for arg in function.args if module.is_invariant_argument(arg)}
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
