"""A 3 x 3 convolution by Winograd's minimal filtering F(m x m, 3 x 3), after Lavin and Gray.

The filter g and a tile d of m + 2 pixels square are evaluated as polynomials at m + 2 points,
multiplied there, and interpolated: `y = A [(G g G') * (B d B')] A'`. Over the channels, that is one
matmul for each of the (m + 2)^2 points, where the direct form has 9 m^2 products.
"""

from collections.abc import Callable

import numpy as np

from qcc.frontend.builders import quantization, slicing, views
from qcc.frontend.builders.arithmetic import apply, cast
from qcc.frontend.builders.windows import geometry
from qcc.frontend.graph import Node, constant
from qcc.library.operands import Operands, Padding, padded
from qcc.symbolic.dtypes import F32, F64, Array
from qcc.symbolic.expr import ZERO, ceildiv
from qcc.symbolic.shapes import static

TAPS = 3
_POINTS = {2: (0, 1, -1), 4: (0, 3 / 2, -3 / 2, 2 / 3, -2 / 3)}
"""With infinity. For tiles of 4, these have half the error of the usual 1 and 2."""


def _evaluation(tile: int, coefficients: int) -> Array:
    at_infinity = np.eye(coefficients)[-1]
    return np.vstack([np.vander(_POINTS[tile], coefficients, increasing=True), at_infinity])


def _matrices(tile: int) -> tuple[Array, Array, Array]:
    """Returns A, G and B. Each row of B is scaled to a largest entry of 1, which takes no
    multiplication, and G makes up for that."""
    data = np.linalg.inv(_evaluation(tile, tile + 2)).T
    scales = abs(data).max(1, keepdims=True)
    return _evaluation(tile, tile).T, _evaluation(tile, TAPS) * scales, (data / scales).round(12)


def convolution(
    given: Operands, padding: Padding, tile: int, multiply: Callable[[Operands], Node]
) -> Node:
    """Takes images that are indexed [image, 1, row, column, channel], as the result is."""
    (outputs, filters, data), span = _matrices(tile), tile + 2
    (images, _, *sizes, channels), columns = given.x.shape, given.w.shape[-1]
    ends = [padding.get(axis, (ZERO, ZERO)) for axis in (2, 3)]
    counts = [size + before + after - 2 for size, (before, after) in zip(sizes, ends, strict=True)]
    tiles = [ceildiv(count, tile) for count in counts]
    whole = {
        axis: (before, after + number * tile - count)
        for axis, (before, after), number, count in zip((2, 3), ends, tiles, counts, strict=True)
    }
    axes = [geometry.Axis(ZERO, span, tile, 1, ZERO, ZERO)] * 2
    windows = geometry.as_windows(padded(cast(given.x, F32), whole), 2, axes, tiles)
    x = _transformed(views.transpose(windows, [5, 6, 0, 1, 2, 3, 4]), data)
    x = views.reshape(x, [span * span, images * tiles[0] * tiles[1], channels])

    w = views.reshape(cast(given.w, F64), [TAPS * TAPS, channels * columns])
    w = cast(quantization.matmul(constant(np.kron(filters, filters)), w, 0, 0), F32)
    w = apply("keep", views.reshape(w, [span * span, channels, columns]))
    products = multiply(Operands(x, w))

    y = _transformed(views.reshape(products, [span, span, images, *tiles, columns]), outputs)
    y = views.transpose(y, [2, 3, 0, 4, 1, 5])
    y = views.reshape(y, [images, 1, *(number * tile for number in tiles), columns])
    for axis, count in enumerate(counts, 2):
        y = slicing.window(y, axis, ZERO, count)
    return y


def _transformed(x: Node, matrix: Array) -> Node:
    shape = static([len(matrix)] * 2)
    fields = {"table": tuple(map(float, matrix.flat))}
    return Node("transform", (x,), F32, (*shape, *x.shape[2:]), fields)
