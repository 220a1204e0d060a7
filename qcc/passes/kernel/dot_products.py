"""Makes a CPU's float product by a vector a sum along each row. An atom would use one lane."""

from typing import cast

from xdsl.ir import SSAValue

from qcc.dialects import kernel
from qcc.dialects.kernel import ContractOp, MapOp
from qcc.dialects.types import dtype_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.agreement import TINY
from qcc.passes.analysis.operands import runs_along
from qcc.passes.analysis.problem import estimate
from qcc.passes.settings import Settings
from qcc.symbolic.dtypes import FLOATS
from qcc.symbolic.expr import Expr
from qcc.symbolic.schedule import VARIANTS


def sum_along_rows(op: MapOp, settings: Settings) -> None:
    if settings.target.is_gpu or op.spans or _is_scheduled_as_product(op, settings):
        return
    if all(map(_suits, op.contractions)):
        for contraction in op.contractions:
            _replace(contraction)


def _is_scheduled_as_product(op: MapOp, settings: Settings) -> bool:
    given = (settings.schedule.options(op.label.data, v, op.has_user_contraction) for v in VARIANTS)
    options = (item for own in given for item in own.items())
    return any(name not in ("block", "tile") or len(value) == 3 for name, value in options)


def _suits(op: ContractOp) -> bool:
    is_plain = dtype_of(op.result) in FLOATS and not (op.group or op.windows or op.atom)
    along_k = all(runs_along(operand, op.loops[0]) for operand in op.inputs)
    return bool(op.dot) and is_plain and along_k and estimate(op.length) > TINY


def _replace(op: ContractOp) -> None:
    builder, dtype = kernels.before(op), dtype_of(op.result)

    def term(k: Expr) -> SSAValue:
        factors = (kernels.recompute(builder, side, {op.block.args[0]: k}) for side in op.inputs)
        return builder.apply("mul", *(builder.cast(factor, dtype) for factor in factors))

    total = kernels.make_reduction(builder, "sum", "lanes", op.length, term)
    kernels.located(cast(kernel.ReduceOp, total.owner), op)
    kernels.replace(op, [total])
