"""Chooses a faster method for float32 attention, which stays one op."""

from xdsl.ir import SSAValue

from qcc.dialects.graph import AttentionOp
from qcc.dialects.types import dtype_of, memory_of
from qcc.library import attention_codes
from qcc.passes.analysis.problem import estimate
from qcc.passes.graph.approximation import methods
from qcc.passes.graph.approximation.methods import AS_WRITTEN, INT16, TF32, Method
from qcc.passes.graph.rewriter import Rewriter
from qcc.passes.graph.splicing import Splicer
from qcc.symbolic.dtypes import F32, I16
from qcc.targets import Target

_SOFTMAX_OPS, _ROUNDING_OPS = 24, 26
"""For a vector of scores."""
_USUAL_LENGTH = 512
_PREPARING_OPS = 28
"""For a vector of q, k or v."""


def fastest(op: AttentionOp, target: Target) -> tuple[Method, str]:
    """Returns the method, or else why the exact one is the fastest."""
    if op.steps or op.hf32 or any(dtype_of(side) != F32 for side in (op.q, op.k, op.v)):
        return AS_WRITTEN, "its operands are narrow already"
    if any(atom.hf32 for atom in target.atoms):
        return TF32, ""
    if op.causal or op.masks:  # channels are balanced over all keys
        return AS_WRITTEN, "keys that it hides could cost the others their bits"
    (*_, queries, depth), (*_, keys, width) = (memory_of(side).shape for side in (op.q, op.v))
    if queries.constant is None and queries != keys:
        return AS_WRITTEN, "it may have too few queries to repay rounding its keys and values"
    terms, softmax = estimate(depth + width), methods.pointwise(1, _SOFTMAX_OPS, target)
    preparing = estimate(depth) / estimate(keys, _USUAL_LENGTH)
    preparing += terms / (estimate(queries, _USUAL_LENGTH) * op.group)
    rounding = methods.pointwise(1, _ROUNDING_OPS + preparing * _PREPARING_OPS, target)
    exact, narrow = (methods.multiplying(terms, target, dtype) + softmax for dtype in (F32, I16))
    if depth.divisor % 2 == 0 and narrow + rounding <= methods.WORTH_IT * exact:
        return INT16, ""
    return AS_WRITTEN, methods.none_faster(target)


def rewritten(op: AttentionOp, method: Method, splicer: Splicer) -> SSAValue:
    operands, fields = list(op.operands), op.fields()
    if method is TF32:
        fields["hf32"] = True
    else:
        given = [splicer.node(side) for side in (op.q, op.k, op.v)]
        parts = splicer.run(lambda: attention_codes.rounded(*given))
        codes, steps = ([splicer.emit(node, op) for node in part] for part in parts)
        operands = [*codes, op.scale, *steps, *op.others]
    result = memory_of(op.result)
    return Rewriter(op).make(AttentionOp, operands, result.dtype, result.shape, **fields)
