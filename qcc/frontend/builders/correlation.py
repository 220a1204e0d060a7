"""Builds NumPy's `convolve` and `correlate` of vectors, as sums over a view of windows."""

from typing import Any

import numpy as np

from qcc.frontend import eager
from qcc.frontend.builders import arranging, layers, reductions, slicing, views
from qcc.frontend.builders.arithmetic import apply, cast, promote, where
from qcc.frontend.graph import Node, solver
from qcc.support.errors import InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import BOOL, FLOATS, I64, working_dtype
from qcc.symbolic.expr import ZERO, Expr

_MODES = ("full", "same", "valid")


def convolve(a: Node, v: Node, mode: Any = "full") -> Node:
    a, v = _vectors("convolve", mode, a, v)
    return _convolved(a, v, mode, ZERO)


def correlate(a: Node, v: Node, mode: Any = "valid") -> Node:
    """Where v is the longer, NumPy swaps the two and reverses the result, which moves "same"."""
    a, v = _vectors("correlate", mode, a, v)
    return _convolved(a, views.flip(v), mode, solver().less(a.shape[0], v.shape[0]))


def _vectors(name: str, mode: Any, *operands: Node) -> list[Node]:
    if mode not in _MODES:
        raise InvalidValue(f"{name}: mode must be one of {', '.join(_MODES)}, got {mode!r}")
    vectors = [x if x.shape else views.reshape(x, 1) for x in operands]
    for x in vectors:
        if len(x.shape) != 1:
            raise InvalidValue(f"{name} takes vectors, got shape {shapes.show(x.shape)}")
        solver().require(x.shape[0] - 1, f"{name} takes no empty vector")
    return promote(np.multiply, vectors)


def _convolved(a: Node, v: Node, mode: str, rounds_up: Expr) -> Node:
    """Returns the part of the full convolution that the mode asks for."""
    sizes = a.shape[0], v.shape[0]
    short, long = solver().minimum(*sizes), solver().maximum(*sizes)
    start, count = {
        "full": (ZERO, sizes[0] + sizes[1] - 1),
        "same": ((short - 1 + rounds_up) // 2, long),
        "valid": (short - 1, long - short + 1),
    }[mode]
    signal, kernel = _signal_and_kernel(a, v)
    wide = working_dtype(a.dtype) if a.dtype in FLOATS else I64 if a.dtype == BOOL else a.dtype
    taps = cast(views.expand_dims(views.flip(kernel), 1), wide)
    terms = apply("mul", cast(_windows(signal, kernel, start, count), wide), taps)
    if not _is_finite(kernel) and count != signal.shape[0] - kernel.shape[0] + 1:
        everywhere = views.broadcast_to(cast(1, BOOL), signal.shape)
        terms = where(_windows(everywhere, kernel, start, count), terms, 0)  # 0 * inf is no term
    return cast(reductions.reduce("sum", terms, 0), a.dtype)


def _signal_and_kernel(a: Node, v: Node) -> tuple[Node, Node]:
    """Either may be the kernel, but the work grows with the square of the kernel's length."""
    known, (n,), (m,) = solver(), a.shape, v.shape
    if known.proves(n - m) or known.proves(m - n):
        return (a, v) if known.proves(n - m) else (v, a)
    if m.constant or n.constant:
        return (a, v) if m.constant else (v, a)
    both, is_swapped = apply("keep", layers.concat([a, v], 0)), known.less(n, m)
    return (
        slicing.window(both, 0, is_swapped * n, known.maximum(n, m)),
        slicing.window(both, 0, (1 - is_swapped) * n, known.minimum(n, m)),
    )


def _is_finite(kernel: Node) -> bool:
    values = eager.value_of(kernel)
    return kernel.dtype not in FLOATS or (values is not None and bool(np.isfinite(values).all()))


def _windows(signal: Node, kernel: Node, start: Expr, count: Expr) -> Node:
    """Returns what each tap meets at each position, from `start` on in the full convolution."""
    taps = kernel.shape[0]
    padded = arranging.pad(signal, (taps - 1 - start, start + count - signal.shape[0]))
    fields = {"axis": 0, "step": 1, "dilation": 1}
    return Node("sliding", (padded,), signal.dtype, (taps, count), fields)
