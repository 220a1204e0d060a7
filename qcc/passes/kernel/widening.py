"""Converts small integer codes to bfloat16 with no conversion instruction, which is slow on a GPU.

Below 128, a code fits the fraction of 128.0, whose last bit is worth 1. So one OR gives the float
`128 + code`, and the 128 goes with the zero point. That is exact. The method is Kim et al.'s, from
"Who Says Elephants Can't Run", and Marlin uses it too.
"""

from xdsl.ir import SSAValue

from qcc.dialects import kernel
from qcc.dialects.builder import Builder
from qcc.dialects.kernel import ContractOp
from qcc.dialects.pointwise import ApplyOp, CastOp, LiteralOp
from qcc.dialects.types import SCALARS, dtype_of
from qcc.passes.analysis import kernels, ranges
from qcc.symbolic.dtypes import BF16, I8, U8, U16

_BIAS, _BITS_OF_BIAS = 128, 0x4300


def widen_by_bias(contraction: ContractOp) -> None:
    for op in kernel.computing([contraction.inputs[1]]):
        if not (isinstance(op, CastOp) and op.result.uses and _is_small_code(op.result)):
            continue
        user = op.result.get_user_of_unique_use()
        subtracts = isinstance(user, ApplyOp) and user.FUNCTION.name == "sub"
        if subtracts and user and all(map(_has_biased_form, user.operands)):
            builder = kernels.before(user)
            code, zero = (_biased(builder, value) for value in user.operands)
            kernels.replace(user, [builder.apply("sub", code, zero)])
        else:
            builder = kernels.before(op)
            bias = builder.literal(_BIAS, SCALARS[BF16])
            kernels.replace(op, [builder.apply("sub", _biased(builder, op.result), bias)])


def _is_small_code(value: SSAValue) -> bool:
    op = value.owner
    if not isinstance(op, CastOp) or dtype_of(value) != BF16:
        return False
    if dtype_of(op.inputs[0]) not in (I8, U8):
        return False
    low, high = ranges.of(op.inputs[0])
    return low >= 0 and high < _BIAS


def _has_biased_form(value: SSAValue) -> bool:
    if isinstance(value.owner, LiteralOp):
        return float(value.owner.value.data.array) in range(_BIAS)
    return _is_small_code(value)


def _biased(builder: Builder, value: SSAValue) -> SSAValue:
    if isinstance(op := value.owner, LiteralOp):
        return builder.literal(_BIAS + float(op.value.data.array), value.type)
    assert isinstance(op, CastOp)
    bits = builder.cast(builder.bitcast(op.inputs[0], U8), U16)
    bits = builder.apply("or", bits, builder.literal(_BITS_OF_BIAS, SCALARS[U16]))
    return builder.bitcast(bits, BF16)
