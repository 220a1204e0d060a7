"""A real feed-forward layer in int8: float in, float out, as one program."""

import minilm

import qcc

x, w, bias = minilm.feed_forward()
codes, w_scale = qcc.quantize_rows(w)  # on a plain array, this computes at once


def layer(x):
    q, x_scale = qcc.quantize_rows(x)
    return qcc.gelu((q @ codes.T).astype("float32") * w_scale * x_scale[:, None] + bias)


program = qcc.compile(layer, qcc.Spec(("m", 384), "float32"))
minilm.report(program, x, w, bias, codes.nbytes + w_scale.nbytes)
