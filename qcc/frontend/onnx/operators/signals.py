"""Signals: Fourier transforms, as products by a constant basis."""

import numpy as np

from qcc.frontend.builders import quantization, slicing, views
from qcc.frontend.builders.arithmetic import apply, cast
from qcc.frontend.builders.sizes import as_expr, as_integer
from qcc.frontend.builders.windows import geometry
from qcc.frontend.graph import Node, constant
from qcc.frontend.onnx.operation import Operation, operator
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import F64, Array
from qcc.symbolic.expr import ZERO, Expr

LONGEST = 4096
"""The basis and the work grow with the square of the length."""


def _fixed(length: Expr | int) -> int:
    if (number := as_expr(length).constant) is None or not 1 <= number <= LONGEST:
        raise InvalidValue(f"a transform's length is fixed, from 1 to {LONGEST}; got {length}")
    return number


def _basis(given: int, parts: int, length: int, onesided: bool, inverse: bool) -> Array:
    """Returns it as (given, parts, results, their parts). One side of a spectrum stands for the
    other too, so its inverse is real."""
    count = length // 2 + 1 if onesided and not inverse else length
    turns = np.outer(np.arange(given), np.arange(count)) % length / length
    # The basis keeps its rounding errors. With exact zeros, an empty bin's phase would be 0 / 0.
    waves = np.exp(2j * np.pi * turns) / length if inverse else np.exp(-2j * np.pi * turns)
    basis = np.stack([waves, 1j * waves][:parts], 1)
    if onesided and inverse:
        repeats = np.where(2 * np.arange(given) % length, 2, 1)
        return np.real(basis)[..., None] * repeats[:, None, None, None]
    return basis[..., None].view(F64)


def _transformed(x: Node, length: int, onesided: bool, inverse: bool = False) -> Node:
    """Transforms the axis before the last, which holds real parts or pairs. It sums in float64,
    since a plain sum loses more digits than a fast transform does."""
    needed = length // 2 + 1 if onesided and inverse else length
    given, parts = min(_fixed(x.shape[-2]), needed), x.shape[-1].constant
    if parts not in (1, 2):
        raise InvalidValue("the last axis must have size 1 for real numbers, or 2 for complex ones")
    whole = _basis(given, parts, length, onesided, inverse)
    basis = whole.reshape(given * parts, -1)
    rows = cast(slicing.index(x, (..., slice(given), slice(None))), F64)
    flat = quantization.matmul(
        views.reshape(rows, [*x.shape[:-2], len(basis)]), constant(basis), 0, 0
    )
    return cast(views.reshape(flat, [*x.shape[:-2], *whole.shape[2:]]), x.dtype)


@operator("DFT")
def fourier(op: Operation) -> Node:
    inverse, onesided = op.attribute("inverse", 0), op.attribute("onesided", 0)
    axis = op.known(2).item() if op.has(2) else op.attribute("axis", -2 if op.opset >= 20 else 1)
    if (axis := views.axis_number(axis, len(op[0].shape))) == len(op[0].shape) - 1:
        raise InvalidValue("its last axis holds real and imaginary parts")
    x = views.swap_axes(op[0], axis, -2)
    usual = 2 * (x.shape[-2] - 1) if inverse and onesided else x.shape[-2]
    length = _fixed(op.known(1).item() if op.has(1) else usual)
    return views.swap_axes(_transformed(x, length, onesided, inverse), axis, -2)


@operator("STFT")
def short_time_fourier(op: Operation) -> Node:
    x = op[0] if op[0].shape[2:] else views.expand_dims(op[0], -1)
    length = _fixed(op.known(3).item() if op.has(3) else op[2].shape[0])
    (step,) = geometry.each(as_integer(op.known(1).item(), "frame_step"), 1, "frame_step")
    axis = geometry.Axis(x.shape[1], length, step, 1, ZERO, ZERO)
    frames = views.swap_axes(geometry.slid(x, 1, [axis], [axis.count()], x), -2, -1)
    frames = apply("mul", frames, views.expand_dims(op[2], -1)) if op.has(2) else frames
    return _transformed(frames, length, op.attribute("onesided", 1))
