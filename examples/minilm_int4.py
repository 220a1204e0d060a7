"""A real feed-forward layer with int4 weights, in groups of 32 with zero points."""

import minilm
import numpy as np

import qcc

GROUP = 32

x, w, bias = minilm.feed_forward()
groups = w.T.reshape(-1, GROUP, len(w))
low, high = np.minimum(groups.min(axis=1), 0), np.maximum(groups.max(axis=1), 0)
scales = (high - low) / 15
zeros = (-8 - np.rint(low / scales)).astype(np.int8)
codes = qcc.quantize(groups, scales[:, None], zeros[:, None], dtype="int4").reshape(w.T.shape)


def layer(x):
    q, x_scale = qcc.quantize_rows(x)
    options = {"group_size": GROUP, "x2_zero_point": zeros, "activation": "gelu_erf"}
    return qcc.ops.grouped_quant_matmul(q, codes, x_scale, scales, bias=bias, **options)


program = qcc.compile(layer, qcc.Spec(("m", 384), "float32"))
minilm.report(program, x, w, bias, codes.size // 2 + scales.nbytes + zeros.nbytes)
