"""Products in float64, and the errors that `docs/precision.md` bounds."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import qcc
from tests.support.machines import imitating

VNNI = imitating("avx512-vnni")
"""On any machine, a target for which scaled int16 is the fastest method."""


def high(function, *inputs, target=VNNI, **options):
    simulate = str(target).startswith("sm_")
    return qcc.compile(
        function, *inputs, target=target, simulate=simulate, **{"precision": "high"} | options
    )


def methods(program):
    """What `explain` says of each product."""
    lines = program.explain().partition("\nproducts\n")[2].partition("\n\n")[0].splitlines()
    return [line.rpartition(": ")[2] for line in lines]


def row_errors(actual, exact, axis=-1):
    scale = np.maximum(abs(exact).max(axis, keepdims=True), 1e-300)
    difference = np.linalg.norm((actual - exact) / scale, axis=axis)
    return difference / np.maximum(np.linalg.norm(exact / scale, axis=axis), 1e-300)


def conv(x, w, stride=1, padding=0, dilation=1, groups=1):
    rank = w.ndim - 2
    axes = tuple(range(2, 2 + rank))
    x = np.pad(x.astype("f8"), [(0, 0)] * 2 + [(padding, padding)] * rank)
    windows = sliding_window_view(x, [(n - 1) * dilation + 1 for n in w.shape[2:]], axes)
    steps = [slice(None, None, stride)] * rank + [slice(None, None, dilation)] * rank
    windows = windows[:, :, *steps]
    taps = [1, *range(2 + rank, 2 + 2 * rank)], [1, *axes]
    pairs = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
    parts = [np.tensordot(part, filters, taps) for part, filters in pairs]
    return np.moveaxis(np.concatenate(parts, -1), -1, 1)


def attention(q, k, v, mask=True):
    k, v = (np.repeat(side.astype("f8"), q.shape[-3] // side.shape[-3], -3) for side in (k, v))
    scores = np.where(mask, q @ k.mT / np.sqrt(q.shape[-1]), -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def in_int8(rows):
    """Rounds (n, k) weights as the format "int8" does."""
    groups = np.split(rows, range(128, rows.shape[1], 128), axis=1)
    steps = [abs(group).max(1, keepdims=True) / np.float32(127) for group in groups]
    return np.hstack([np.rint(g / step) * step for g, step in zip(groups, steps, strict=True)])
