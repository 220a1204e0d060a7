"""Scaled dot-product attention, under the name of each of PyTorch's kernels for it."""

import numpy as np

from qcc.frontend.aten.operation import Declined, Operation, operator
from qcc.frontend.builders import arranging, attention, indexing, layers, quantization, views
from qcc.frontend.builders.arithmetic import apply, call, cast, where
from qcc.frontend.builders.sizes import dim
from qcc.frontend.graph import Node, solver
from qcc.symbolic.dtypes import BOOL, working_dtype
from qcc.symbolic.expr import ONE


def _mask(op: Operation, causal: bool) -> Node | None:
    """PyTorch's causal mask aligns the first query with the first key."""
    mask = op.get("attn_mask", op.get("attn_bias"))
    if mask is not None and mask.op == "select" and _is_additive(*mask.operands[1:]):
        mask = views.spread_to(mask.operands[0], mask.shape)
    if not causal:
        return mask
    shape = op[0].shape[-2], op[1].shape[-2]
    seen = call(np.less_equal, indexing.positions(shape, 1), indexing.positions(shape, 0))
    return seen if mask is None else where(seen, mask, False if mask.dtype == BOOL else -np.inf)


def _is_additive(kept: Node, hidden: Node) -> bool:
    """Whether these are what PyTorch makes of a boolean mask."""
    return [None if n.array is None else n.array.tolist() for n in (kept, hidden)] == [0, -np.inf]


@operator("scaled_dot_product_attention")
def whole(op: Operation) -> Node:
    q, k, v = (
        views.reshaped(op[n], [*[ONE] * (3 - len(op[n].shape)), *op[n].shape]) for n in range(3)
    )
    if op["dropout_p"] or not isinstance(op["scale"], int | float | None):
        raise Declined("it has dropout, or its scale depends on run-time sizes")
    if k.shape[-3] != v.shape[-3] or not solver().proves(q.shape[-3] - k.shape[-3]):
        raise Declined("its heads broadcast")
    is_square = solver().simplify(q.shape[-2] - k.shape[-2]) == 0
    options = attention.AttentionOptions(op["is_causal"] and is_square, None, op["scale"], None)
    return attention.attention(q, k, v, _mask(op, op["is_causal"] and not is_square), options)


@operator(
    "_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention "
    "_scaled_dot_product_cudnn_attention"
)
def on_gpu(op: Operation) -> list[Node]:
    return [whole(op)]


@operator("_scaled_dot_product_flash_attention_for_cpu")
def on_cpu(op: Operation) -> list[Node]:
    """The second result, the logarithm of each softmax's sum, is dropped unless it is read."""
    result, wide = whole(op), working_dtype(op.dtype)
    q, k = cast(op[0], wide), cast(op[1], wide)
    k = arranging.repeat(k, solver().floor_divide(q.shape[-3], k.shape[-3]), -3)
    root = apply("sqrt", cast(dim(q.shape[-1]), wide))
    scale = op.get("scale", call(np.reciprocal, root))
    scores = call(np.multiply, quantization.matmul(q, views.swap_axes(k, -2, -1), 0, 0), scale)
    if (mask := _mask(op, op["is_causal"])) is not None:
        scores = attention.masked(scores, mask)
    total = apply("add", *layers.log_sum_exp(scores, -1))
    return [result, where(call(np.equal, total, -np.inf), 0, total)]
