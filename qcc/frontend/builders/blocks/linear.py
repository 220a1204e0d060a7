"""Builds `qcc.linear`: exactly, or with activations rounded to int8 in groups or to bfloat16."""

from collections.abc import Callable, Generator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from qcc.frontend.builders import absmax, conform, layers, quantization, reductions, views
from qcc.frontend.builders.arithmetic import apply, cast
from qcc.frontend.builders.blocks import scaling, weights
from qcc.frontend.builders.blocks.weights import Decoded, Grouped, Weight
from qcc.frontend.graph import Node, shared
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import BF16, F32, FLOATS, I8, I32, U8
from qcc.symbolic.expr import Expr
from qcc.symbolic.precision import EXACT, FAST

_GROUPS = range(128, 0, -16)
"""So many activations may share a scale. With more, a huge one would spoil too many others."""


_LEVEL = ContextVar("level", default=EXACT)


@contextmanager
def allowing(level: str) -> Generator[None]:
    """Traces a function that is compiled at this precision. A product by a `Weight` must know."""
    token = _LEVEL.set(level)
    try:
        yield
    finally:
        _LEVEL.reset(token)


class _Quantized(NamedTuple):
    """Activations, indexed [..., row, group, element]."""

    codes: Node
    scales: Node
    sums: Node
    """The sum of each group's dequantized elements."""


def linear(x: Node, w: Weight | Node, bias: Node | None, precision: str) -> Node:
    check_floats(x, w, bias)
    shape = shape_of(w)
    why = f"linear: x has shape {shapes.show(x.shape)}, and w has shape {shapes.show(shape)}"
    if len(shape) != 2 or not x.shape:
        raise InvalidValue(why + "; a stack needs `experts`" * (len(shape) == 3))
    x = conform.to_shape(x, shape[1:], why)
    if x.shape[-1] != shape[1]:
        raise InvalidValue(why)
    if isinstance(w, Weight) and w.order is not None:
        x = layers.take(x, weights.as_node(w.order), -1, clamped=True)
    result = views.reshaped(product(x, w, precision), [*x.shape[:-1], shape[0]])
    if bias is None:
        return result
    return apply("add", result, cast(conform.broadcastable(bias, result.shape), F32))


def check_floats(x: Node, w: Weight | Node, bias: Node | None) -> None:
    for name, node in ("x", x), ("w", w), ("bias", bias):
        if isinstance(node, Node) and node.dtype not in FLOATS:
            raise InvalidType(f"linear: {name} must be floats, got {node.dtype}")


def shape_of(w: Weight | Node) -> shapes.Shape:
    return w.shape if isinstance(w, Node) else shapes.static(w.shape)


def product(
    x: Node,
    w: Weight | Node,
    precision: str,
    sort: Callable[[Node, int], Node] = lambda rows, rank: rows,
    pick: Callable[[Node], Node] = lambda stack: stack,
) -> Node:
    """Returns `x @ w.T`, for an x whose columns are in the order of w's codes.

    A routed product has a `sort`, which puts rows of some rank into tiles, and a `pick`, which
    gives each tile's member of a stack. Everything else is the same, and so are the bits. A
    convolution's `sort` gives windows.
    """
    if isinstance(w, Weight):
        parts = w.decoded()
        size = _group_size(x, w, parts) if FAST in (precision, _LEVEL.get()) else None
        if size:
            rows = _Quantized(*(sort(part, 2) for part in _quantized(x, size)))
            in_integers = _by_codes(rows, parts, size, pick)
            halves = shared((product, x), lambda: cast(x, BF16))
            matrix = pick(views.swap_axes(weights.in_halves(parts), -2, -1))
            in_halves = quantization.matmul(sort(halves, 1), matrix, 0, 0)
            sides = in_integers, views.reshape(in_halves, in_integers.shape)
            return Node("either", sides, F32, in_integers.shape)
        w = weights.dequantized(parts)
    matrix = cast(views.swap_axes(w, -2, -1), F32, lazily=True)

    def marked(matmul: Node) -> Node:
        matmul.fields["precision"] = None if precision == EXACT else precision
        return matmul

    return quantization.matmul(cast(sort(x, 1), F32), pick(matrix), 0, 0, substitute=marked)


def _group_size(x: Node, w: Weight, parts: Decoded) -> int | None:
    """Returns how many activations share a scale, if the weight can be multiplied in integers."""
    if parts.codes.dtype not in (I8, U8) or not all(w.shape):
        return None
    lengths = [x.shape[-1].at({}), *(part.length for part in (*parts.scales, *parts.offsets))]
    return next((n for n in _GROUPS if not any(length % n for length in lengths)), None)


def _by_codes(x: _Quantized, parts: Decoded, size: int, pick: Callable[[Node], Node]) -> Node:
    """Multiplies each group in integers. Zero points and offsets meet the group's sum:

    x . (scale (code - zero) + offset) = scale (x . code - zero sum(x)) + offset sum(x)
    """
    *stack, n, k = parts.codes.shape

    def per_group(*factors: Grouped) -> Node:
        shape, spread = (*stack, k // size, Expr.of(1), n), list[Node]()
        for values, length in factors:
            turned = views.expand_dims(views.swap_axes(values, -2, -1), -2)
            spread.append(scaling.spread(turned, shape, [*[1] * len(stack), length // size, 1, 1]))
        return pick(weights.product(spread))

    codes = pick(views.move_axis(views.reshape(parts.codes, [*stack, n, k // size, size]), -3, -1))
    zero, steps = parts.zero, [("mul", [_by_group(x.scales)])]
    if isinstance(zero, Grouped):
        steps.append(("add_product", [_times(x.sums, 1), apply("neg", per_group(zero))]))
    elif zero:
        steps.append(("add", [_times(x.sums, -zero)]))
    steps.append(("mul", [per_group(*parts.scales)]))
    if parts.offsets:
        steps.append(("add_product", [_times(x.sums, parts.sign), per_group(*parts.offsets)]))
    factors = (factor for _, own in steps for factor in own)
    fields = {"scaling": " ".join(name for name, _ in steps)}
    shape = (*shapes.broadcast(x.codes.shape[:-3], codes.shape[:-3]), *x.codes.shape[-3:-2], n)
    return Node("scaled_matmul", (_by_group(x.codes), codes, *factors), F32, shape, fields)


def _times(x: Node, number: int) -> Node:
    if number == 1:
        return _by_group(x)
    return _by_group(shared((_times, x, number), lambda: apply("mul", x, cast(number, F32))))


def _by_group(x: Node) -> Node:
    return views.swap_axes(x, -3, -2)


def _quantized(x: Node, size: int) -> _Quantized:
    """Products of one x share its codes, so that they can merge."""

    def build() -> _Quantized:
        groups = views.reshape(cast(x, F32), [*(x.shape[:-1] or [1]), x.shape[-1] // size, size])
        quotient, scales = absmax.normalize(groups, absmax.row_magnitudes(groups), fast=True)
        codes, scales = absmax.nearest(quotient, I8), views.expand_dims(scales, -1)
        sums = cast(reductions.reduce("sum", cast(codes, I32), -1, keepdims=True), F32)
        return _Quantized(codes, scales, apply("mul", sums, scales))

    return shared((_quantized, x, size), build)
