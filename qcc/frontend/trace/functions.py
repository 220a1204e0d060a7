"""The functions of the graph language. On plain arrays they compute at once, in NumPy."""

import builtins
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from qcc.frontend import eager
from qcc.frontend.builders import (
    absmax,
    arithmetic,
    contractions,
    layers,
    ordering,
    quantization,
    reductions,
    statistics,
)
from qcc.frontend.builders import attention as attention_builder
from qcc.frontend.builders import paged_attention as paged
from qcc.frontend.builders.blocks import routed, scaling, weights
from qcc.frontend.graph import RECORDER, Node, at_user_line
from qcc.frontend.trace import scalars
from qcc.frontend.trace.scalars import Scalar
from qcc.frontend.trace.tensor import RunTimeNumber, Tensor, computed, operand
from qcc.support.errors import InvalidType, InvalidValue


@at_user_line()
def traced(
    build: Callable[..., Node | tuple[Node, ...]],
    *values: Any,
    lazily: bool = False,
    array: bool = False,
) -> Any:
    """Builds nodes, and returns them as tensors, or computes them if all values are arrays.

    `lazily` gives a tensor even for arrays, while a function is being traced. A result of rank 0
    is a scalar, unless it is always an `array`.
    """
    built = build(*map(operand, values))
    is_traced = builtins.any(
        isinstance(value, Tensor | Scalar | RunTimeNumber) for value in values
    ) or (lazily and RECORDER.get())

    def finish(result: Node) -> Any:
        if is_traced:
            return computed(result, values, array=array)
        value = eager.compute(result)
        return value if result.shape or array else value[()]

    return finish(built) if isinstance(built, Node) else tuple(map(finish, built))


def _floating(name: str, x: Any) -> Any:
    return traced(lambda value: arithmetic.floating(name, value), x)


def _ufunc(ufunc: np.ufunc, *values: Any) -> Any:
    if scalars.is_size_arithmetic(ufunc, values):
        return scalars.compute(ufunc, values, typed=True)
    return traced(lambda *operands: arithmetic.call(ufunc, *operands), *values)


def matmul(
    a: Any, b: Any, *, a_zero_point: Any = None, b_zero_point: Any = None, hf32: bool = False
) -> Any:
    """Returns `(a - a_zero_point) @ (b - b_zero_point)`, exact in int32 for int4, int8 or uint8.

    A zero point is one number, or one for each row of `a` or column of `b`.

    Floats are summed in, and give, float32 or float64. `hf32` first rounds float32 operands to ten
    fraction bits.
    """
    points = (0 if point is None else point for point in (a_zero_point, b_zero_point))
    return traced(partial(quantization.matmul, hf32=hf32), a, b, *points)


def einsum(subscripts: str, *operands: Any) -> Any:
    """Computes `numpy.einsum`, in the order of contraction that needs the least work.

    Types are those of `matmul`: 16-bit floats give float32, and 8-bit integers int32.
    """
    return traced(
        lambda *v: contractions.einsum(subscripts, list(map(arithmetic.strong, v))), *operands
    )


@at_user_line()
def gelu(x: Any, approximate: str = "none") -> Any:
    """Returns `x` times the normal distribution function, or its "tanh" approximation."""
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise InvalidValue(f"gelu: approximate must be 'none' or 'tanh', got {approximate!r}")
    return _floating("gelu" if approximate == "none" else "gelu_tanh", x)


def relu(x: Any) -> Any:
    """Returns `maximum(x, 0)`."""
    return maximum(x, 0)


def silu(x: Any) -> Any:
    """Returns `x * sigmoid(x)`."""
    return _floating("silu", x)


def sigmoid(x: Any) -> Any:
    """Returns `1 / (1 + exp(-x))`."""
    return _floating("sigmoid", x)


def tanh(x: Any) -> Any:
    return _floating("tanh", x)


def erf(x: Any) -> Any:
    return _floating("erf", x)


def exp(x: Any) -> Any:
    return _floating("exp", x)


def log(x: Any) -> Any:
    return _floating("log", x)


def expm1(x: Any) -> Any:
    return _floating("expm1", x)


def log1p(x: Any) -> Any:
    return _floating("log1p", x)


def log2(x: Any) -> Any:
    return _floating("log2", x)


def log10(x: Any) -> Any:
    return _floating("log10", x)


def sin(x: Any) -> Any:
    return _floating("sin", x)


def cos(x: Any) -> Any:
    return _floating("cos", x)


def tan(x: Any) -> Any:
    return _floating("tan", x)


def arctan2(y: Any, x: Any) -> Any:
    """Returns the angle of the point (x, y), from -pi to pi."""
    return _ufunc(np.arctan2, y, x)


def sqrt(x: Any) -> Any:
    return _floating("sqrt", x)


def abs(x: Any) -> Any:
    return _ufunc(np.absolute, x)


def round(x: Any) -> Any:
    """Rounds to the nearest integer, with ties to even. The dtype stays."""
    return traced(arithmetic.round_to_even, x)


def maximum(a: Any, b: Any) -> Any:
    """Returns the larger of each pair. As in NumPy, NaN on either side gives NaN."""
    return _ufunc(np.maximum, a, b)


def minimum(a: Any, b: Any) -> Any:
    """Returns the smaller of each pair. As in NumPy, NaN on either side gives NaN."""
    return _ufunc(np.minimum, a, b)


def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    """Returns `minimum(maximum(x, min), max)`. A bound may be None."""
    given = [value for value in (x, min, max) if value is not None]
    if scalars.is_size_arithmetic(np.maximum, given) and given[1:]:
        raised = x if min is None else maximum(x, min)
        return raised if max is None else minimum(raised, max)

    def build(value: arithmetic.Operand, *bounds: arithmetic.Operand) -> Node:
        rest = iter(bounds)
        return arithmetic.clip(value, *(None if b is None else next(rest) for b in (min, max)))

    return traced(build, x, *(bound for bound in (min, max) if bound is not None))


def where(condition: Any, a: Any, b: Any) -> Any:
    """Returns `a` where the condition holds, and `b` elsewhere."""
    if (size := scalars.chosen(condition, a, b)) is not None:
        return size
    return traced(arithmetic.where, condition, a, b, array=True)


def sum(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """Sums along axes: integers in 64 bits, as in NumPy, and floats in any order."""
    return traced(lambda v: reductions.total(arithmetic.strong(v), axis, keepdims=keepdims), x)


def mean(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return traced(lambda v: reductions.mean(arithmetic.strong(v), axis, keepdims=keepdims), x)


def max(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return traced(
        lambda v: reductions.extreme("max", arithmetic.strong(v), axis, keepdims=keepdims), x
    )


def min(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return traced(
        lambda v: reductions.extreme("min", arithmetic.strong(v), axis, keepdims=keepdims), x
    )


def _reduced(build: Callable[..., Node], x: Any, axis: Any, **options: Any) -> Any:
    return traced(lambda v: build(arithmetic.strong(v), axis, **options), x)


def prod(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """Multiplies along axes: integers in 64 bits, as in NumPy, and floats in any order."""
    return _reduced(reductions.prod, x, axis, keepdims=keepdims)


def argmax(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """Returns the position of the first NaN, or else of the first of the largest elements."""
    return _reduced(partial(statistics.position_of, "max"), x, axis, keepdims=keepdims)


def argmin(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """Returns the position of the first NaN, or else of the first of the smallest elements."""
    return _reduced(partial(statistics.position_of, "min"), x, axis, keepdims=keepdims)


def any(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return _reduced(partial(statistics.truth, "max"), x, axis, keepdims=keepdims)


def all(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return _reduced(partial(statistics.truth, "min"), x, axis, keepdims=keepdims)


def var(x: Any, axis: Any = None, keepdims: bool = False, *, ddof: float = 0) -> Any:
    """Returns the sum of the squared distances from the mean, over their count minus `ddof`."""
    return _reduced(statistics.var, x, axis, ddof=ddof, keepdims=keepdims)


def std(x: Any, axis: Any = None, keepdims: bool = False, *, ddof: float = 0) -> Any:
    """Returns the square root of `var`."""
    return _reduced(statistics.std, x, axis, ddof=ddof, keepdims=keepdims)


def cumsum(x: Any, axis: Any = None) -> Any:
    """Returns the running sums from first to last, with NumPy's bits."""
    return _reduced(partial(ordering.scan, "sum"), x, axis)


def cumprod(x: Any, axis: Any = None) -> Any:
    """Returns the running products from first to last, with NumPy's bits."""
    return _reduced(partial(ordering.scan, "prod"), x, axis)


def sort(x: Any, axis: Any = -1) -> Any:
    """Sorts in increasing order, with NaN last."""
    return _reduced(ordering.sort, x, axis)


def argsort(x: Any, axis: Any = -1) -> Any:
    """Returns the positions that sort, with equal elements in their own order."""
    return _reduced(ordering.argsort, x, axis)


def top_k(x: Any, k: Any, axis: Any = -1) -> tuple[Any, Any]:
    """Returns the k largest elements and their positions, largest first. Of equals the first wins,
    and NaN is the largest. A long axis is not sorted."""
    return traced(lambda v: ordering.top_k(arithmetic.strong(v), k, axis), x)


def softmax(x: Any, axis: Any = -1) -> Any:
    """Returns `exp(x - max(x))`, divided by its sum along the axis."""
    return traced(lambda v: layers.softmax(arithmetic.strong(v), axis), x)


def _norm(x: Any, weight: Any, bias: Any, eps: float, centred: bool) -> Any:
    def build(*values: arithmetic.Operand) -> Node:
        given = map(arithmetic.strong, values)
        first, scale, shift = (
            next(given),
            *(v if v is None else next(given) for v in (weight, bias)),
        )
        return layers.norm(first, scale, shift, eps, centred)

    return traced(build, x, *(value for value in (weight, bias) if value is not None))


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    """Returns `(x - mean) / sqrt(variance + eps) * weight + bias`.

    It normalizes the last axis, or as many as the weight spans.
    """
    return _norm(x, weight, bias, eps, centred=True)


def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6) -> Any:
    """Returns `x / sqrt(mean(x * x) + eps) * weight`, over the last axis or the weight's."""
    return _norm(x, weight, None, eps, centred=False)


def take(table: Any, indices: Any, axis: Any = None) -> Any:
    """Computes `numpy.take`. An index out of range is an error, when compiling or when called.
    Of a `qcc.formats.Weight` it gives rows, in float32."""
    if isinstance(table, weights.Weight):
        if axis not in (None, 0, -len(table.shape)):
            raise InvalidValue(f"take looks up the rows of a Weight, and the axis is {axis}")
        return traced(lambda ids: weights.rows(table, arithmetic.strong(ids)), indices)
    return traced(
        lambda t, i: layers.take(arithmetic.strong(t), arithmetic.strong(i), axis), table, indices
    )


@at_user_line()
def concat(tensors: Any, axis: Any = 0) -> Any:
    """Computes `numpy.concatenate`."""
    if not isinstance(tensors, tuple | list):
        raise InvalidType(f"concat takes a list of tensors, got {type(tensors).__name__}")
    return traced(lambda *parts: layers.concat(list(map(arithmetic.strong, parts)), axis), *tensors)


def quantize(
    x: Any, scale: Any, zero_point: Any = 0, *, dtype: Any = "int8", axis: Any = None
) -> Any:
    """Returns `saturate(round(x / scale) + zero_point)`, where NaN gives the zero point.

    With `axis`, a vector of scales or zero points lies along it. Otherwise they broadcast.
    """
    return traced(
        lambda *v: quantization.quantize(v[0], v[1], v[2], dtype, axis), x, scale, zero_point
    )


def quantize_rows(x: Any) -> tuple[Any, Any]:
    """Returns int8 codes, and for each row the float32 scale `absmax(row) / 127`."""
    return traced(absmax.quantize_rows, x)


def quantize_blocks(
    x: Any, block: Any, *, dtype: Any = "int8", scale_dtype: Any = "float32"
) -> tuple[Any, Any]:
    """Returns codes, and for each block of the last axes the scale `absmax / largest code`. A
    float8_e8m0fnu scale is OCP's power of two."""
    options = block, dtype, scale_dtype
    return traced(lambda value: scaling.quantize_blocks(arithmetic.strong(value), *options), x)


def ragged_matmul(x: Any, w: Any, counts: Any) -> Any:
    """Multiplies the first `counts[0]` rows of x by `w[0]`, the next `counts[1]` by `w[1]`, and so
    on. Rows that are left over give zeros. The dtypes are those of `matmul`."""
    return traced_with_weights(routed.ragged_matmul, x, w, counts)


def traced_with_weights(build: Callable[..., Node], x: Any, w: Any, *others: Any) -> Any:
    """Like `traced`, but w may be a `Weight`, and the others None. Those reach `build` as is."""
    values = x, w, *others
    is_operand = [True, not isinstance(w, weights.Weight), *(v is not None for v in others)]

    def with_nodes(*operands: arithmetic.Operand) -> Node:
        nodes = map(arithmetic.strong, operands)
        pairs = zip(values, is_operand, strict=True)
        return build(*(next(nodes) if converted else value for value, converted in pairs))

    return traced(with_nodes, *itertools.compress(values, is_operand))


def dequantize(
    q: Any,
    scale: Any,
    zero_point: Any = 0,
    *,
    axis: Any = None,
    group_size: int | None = None,
    block: Any = None,
) -> Any:
    """Returns `(q - zero_point) * scale`, in the scale's dtype.

    With `group_size`, the scale and zero point have q's shape, but only one entry for each group
    along `axis`. With `block`, they have one for each block of the last axes.

    While tracing, even constants give a tensor, so that `x @ dequantize(w, ...)` keeps w narrow.
    """
    if block is not None:
        if axis is not None or group_size is not None:
            raise InvalidValue("dequantize takes a block, or else an axis and a group_size")
        return traced(
            lambda *v: scaling.dequantize_blocks(*map(arithmetic.strong, v), block=block),
            q, scale, zero_point, lazily=True,
        )  # fmt: skip
    build = partial(quantization.dequantize, axis=axis, group_size=group_size)
    return traced(build, q, scale, zero_point, lazily=True)


def pack_int4(values: Any) -> Any:
    """Packs each eight values along the last axis into one int32 word, lowest four bits first."""
    return traced(quantization.pack_int4, values)


def unpack_int4(words: Any) -> Any:
    """Returns the int4 values in int32 words. In a graph nothing is copied."""
    return traced(quantization.unpack_int4, words)


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    causal: bool = False,
    window: Any = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Any = None,
) -> Any:
    """Returns `softmax(q @ k.mT * scale + mask) @ v`, for shapes (..., heads, length, d).

    k and v may have fewer heads, and a narrower float type. A boolean mask says which keys take
    part. With `causal`, the last query sees the last key, and each earlier one a key less. `window`
    is causal too, and lets a query see that many keys at most. A query that sees none gives zeros.
    `sinks` has a logit for each head, which takes part in the softmax and has no value.
    """
    given = {name: x for name, x in {"mask": mask, "sinks": sinks}.items() if x is not None}

    def build(*values: Any) -> Node:
        q, k, v, *others = map(arithmetic.strong, values)
        nodes = dict(zip(given, others, strict=True))
        options = attention_builder.AttentionOptions(causal, window, scale, softcap)
        return attention_builder.attention(q, k, v, nodes.get("mask"), options, nodes.get("sinks"))

    return traced(build, q, k, v, *given.values())


def paged_attention(
    q: Any, k: Any, v: Any, pages: Any, lengths: Any, counts: Any = None, *, window: Any = None,
    scale: float | None = None, softcap: float | None = None, sinks: Any = None,
    k_scales: Any = None, v_scales: Any = None,
) -> Any:  # fmt: skip
    """Returns causal `attention` for several sequences, whose keys and values lie in pages.

    q is (heads, queries, d), with the `counts[s]` last queries of each sequence in turn: by default
    one. k and v are (pages, heads, keys of a page, d). `pages[s]` lists the pages of a sequence's
    `lengths[s]` keys. k and v may be int8 or int16, with a scale for each key and each value.
    """
    given = {"counts": counts, "sinks": sinks, "k_scales": k_scales, "v_scales": v_scales}
    given = {name: x for name, x in given.items() if x is not None}

    def build(*values: Any) -> Node:
        q, k, v, pages, lengths, *others = map(arithmetic.strong, values)
        nodes = dict(zip(given, others, strict=True))
        options = attention_builder.AttentionOptions(True, window, scale, softcap)
        return paged.checked_attention(q, k, v, pages, lengths, options, **nodes)

    return traced(build, q, k, v, pages, lengths, *given.values())
