"""An int8 layer whose weights follow a formula, so that main.c can check it."""

import numpy as np

import qcc

w = (np.arange(768 * 3072) % 255 - 127).astype(np.int8).reshape(768, 3072)


def layer(x, x_scale):
    y = (x @ w).astype("float32") * 3e-4 * x_scale[:, None] + 0.5
    return qcc.gelu(y)
