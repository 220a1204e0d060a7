"""Fuses kernels by inlining: a read of a tensor becomes the body of the kernel that wrote it.

    t[i] = exp(x[i])
    y[i] = t[n - 1 - i] * 2       ->      y[i] = exp(x[n - 1 - i]) * 2

Kernels are visited last to first, so each sees its final consumers, and constants after the rest.
There are no patterns. A kernel is inlined unless `inlining/obstacles.py` finds a reason, above all
that it would repeat real work, or that its consumer's contractions have other rows and columns.
Kernels that read the same data are then merged.
"""

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation

from qcc.dialects import module
from qcc.dialects.kernel import MapOp, ReadOp
from qcc.passes.analysis import agreement, kernels
from qcc.passes.analysis.carries import separate_carries
from qcc.passes.kernel import extremes, guards, naming
from qcc.passes.kernel.inlining import obstacles
from qcc.passes.kernel.inlining.dataflow import Dataflow
from qcc.passes.kernel.inlining.sites import sites_of
from qcc.passes.kernel.merging import is_movable, merge_siblings
from qcc.passes.kernel.splitting import split_divided_loop
from qcc.passes.settings import Settings
from qcc.targets import Target


def fuse(program: ModuleOp, settings: Settings) -> None:
    _inline_producers(program, settings.target)
    guards.split_slow_kernels(program, settings.target)
    separate_carries(program)
    constant = kernels.constants(program)
    extremes.fuse_with_producers(_not_folded(program, constant), constant)
    _merge_siblings(_not_folded(program, constant), constant)
    naming.name_kernels(program, constant)
    for op in _not_folded(program, constant):
        _split_divided_loops(op)
    kernels.remove_unused(program)
    for function in module.bodies(program):
        function.update_function_type()  # a result may now be a buffer


def _inline_producers(program: ModuleOp, target: Target) -> None:
    flow = Dataflow(program)
    for producer in agreement.inlining_order(kernels.maps(program), flow.constants, target):
        if producer.parent is None or not _is_inlinable(producer):
            continue
        if producer in flow.constants:
            obstacle = obstacles.to_constant(producer, flow)
        else:
            obstacle = obstacles.to_kernel(producer, flow, target)
        if obstacle:
            producer.attributes[kernels.KEPT] = StringAttr(obstacle)
        else:
            _inline(producer)


def _is_inlinable(op: MapOp) -> bool:
    """Whether a kernel is still as `decompose` left it, and only kernels read it, directly."""

    def is_direct(user: Operation) -> bool:
        if not isinstance(user, ReadOp) or user.among or (op.is_stage and user.inside):
            return False
        return len(user.at.data) == len(op.block.args)

    has_one_result = len(op.outputs) == 1 and op.is_direct(op.writes[0])
    return has_one_result and all(map(is_direct, kernels.users(op))) and is_movable(op)


def _inline(producer: MapOp) -> None:
    for site in sites_of(producer):
        indices = dict(zip(producer.block.args, site.at, strict=True))
        value = guards.inlined(site.reads[0], producer.writes[0].value, indices)
        for read in site.reads:
            kernels.replace(read, [value])
    kernels.erase(producer)


def _merge_siblings(ops: list[MapOp], constant: set[Operation]) -> None:
    """Block-scaled products merge last, once the kernels that they read have."""
    grouped = {op for op in ops if any(contraction.group for contraction in op.contractions)}
    merge_siblings([op for op in ops if op not in grouped], constant)
    merge_siblings([op for op in ops if op in grouped], constant)


def _split_divided_loops(op: MapOp | None) -> None:
    """Splits each loop that the subscripts divide, as those of a reshape do."""
    while op is not None and not op.is_for_registers:
        op = split_divided_loop(op, [index for read in op.reads for index in read.exprs("at")])


def _not_folded(program: ModuleOp, constant: set[Operation]) -> list[MapOp]:
    return [op for op in kernels.maps(program) if op not in constant]
