"""What each graph op computes, in NumPy.

The evaluator runs IR with this table, and the frontend uses it on plain arrays, where no IR is
built. It assumes valid operands: its callers refuse what `qcc.require` would.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qcc.support.errors import InvalidIndex
from qcc.symbolic import composites, dtypes, functions, summation
from qcc.symbolic.dtypes import F32, F64, FLOATS, I32, I64, U64, Array, DType, working_dtype
from qcc.symbolic.expr import ONE, Expr
from qcc.symbolic.functions import FUNCTIONS
from qcc.symbolic.shapes import Shape, numpy_key
from qcc.symbolic.subscripts import Equation


@dataclass(frozen=True)
class Instance:
    """One execution of an op: its operands' values, its fields, and the type of its result."""

    arrays: Sequence[Array]
    fields: Mapping[str, Any]
    dtype: DType
    shape: Shape
    sizes: Mapping[str, int] = field(default_factory=dict[str, int])
    """The values of the run-time sizes that the shape and the fields name."""

    @property
    def source(self) -> Array:
        return self.arrays[0]

    @property
    def extents(self) -> list[int]:
        return [size.at(self.sizes) for size in self.shape]


def compute(name: str, op: Instance) -> Array:
    """Returns the result of the graph op with this name, which is given without "qcc."."""
    if name in FUNCTIONS:
        return np.asarray(FUNCTIONS[name].meaning(*op.arrays))
    return np.asarray(MEANINGS[name](op))


def matmul(lhs: Array, rhs: Array, dtype: DType, hf32: bool = False) -> Array:
    """Multiplies matrices in float64, which is fast and holds every integer sum that qcc allows."""
    if hf32:
        lhs, rhs = map(FUNCTIONS["hf32"].meaning, (lhs, rhs))
    product = lhs.astype(F64) @ rhs.astype(F64)
    return (product if dtype in FLOATS else product.astype(I64)).astype(dtype)


def _matmul(op: Instance) -> Array:
    return matmul(op.arrays[0], op.arrays[1], op.dtype, bool(op.fields.get("hf32")))


def _box(op: Instance, extents: Sequence[int]) -> tuple[Array, ...]:
    steps = op.fields.get("steps") or [ONE] * len(op.shape)
    positions = zip(op.fields["at"], steps, extents, strict=True)
    return np.ix_(*(_counted(op, *position) for position in positions))


def _update_slice(op: Instance) -> Array:
    result, value = op.source.copy(), op.arrays[1]
    result[_box(op, value.shape)] = value
    return result


def _take(op: Instance) -> Array:
    indices, axis = op.arrays[1], op.fields["axis"]
    if op.fields.get("clamped"):
        indices = indices.clip(-op.source.shape[axis], op.source.shape[axis] - 1)
    try:
        return functions.take(op.source, indices, axis)
    except InvalidIndex as error:
        raise InvalidIndex(op.fields.get("message") or str(error)) from None


def _scatter(op: Instance) -> Array:
    (base, indices, values), (first, end) = op.arrays, op.fields["axes"]
    sizes = base.shape[:first], base.shape[first:end], base.shape[end:]
    before, count, after = map(math.prod, sizes)
    indices = indices.clip(-count, count - 1) if op.fields.get("clamped") else indices
    places = functions.take(np.arange(count), indices.reshape(-1), 0)
    result, values = (
        base.reshape(before, count, after).copy(),
        values.reshape(before, len(places), after),
    )
    kind = op.fields.get("combine")
    if not kind:
        result[:, places] = values
    elif base.dtype in FLOATS or base.dtype == values.dtype:
        key: Any = slice(None), places
        functions.combiner(kind).at(result, key, values)
    else:  # NumPy's casts back to integers would not saturate
        for step, place in enumerate(places):
            old = dtypes.cast(result[:, place], values.dtype)
            new = functions.combiner(kind)(old, values[:, step])
            result[:, place] = dtypes.cast(new, base.dtype)
    return result.reshape(base.shape)


def _unsort(op: Instance) -> Array:
    (tiles, counts, places), (*rows, columns) = op.arrays, op.extents
    result = np.zeros((math.prod(rows), columns), op.dtype)
    live = np.arange(tiles.shape[1]) < counts[:, None]
    result[places[live].clip(-len(result), len(result) - 1)] = tiles[live]
    return result.reshape(op.extents)


def _scan(op: Instance) -> Array:
    return functions.combiner(op.fields["kind"]).accumulate(op.source, op.fields["axis"], op.dtype)


def _sliding(op: Instance) -> Array:
    axis, extents = op.fields["axis"], op.extents
    shape = extents[axis], extents[-1]
    return _windows(op.source, axis, shape, op.fields["step"], op.fields["dilation"])


def _windows(x: Array, axis: int, shape: tuple[int, int], step: int, dilation: int) -> Array:
    """`shape` is the count of windows and their taps, which become the last axis."""
    places = np.arange(shape[0])[:, None] * step + np.arange(shape[1]) * dilation
    return np.moveaxis(x.take(places, axis), axis + 1, -1)


def _counted(op: Instance, start: Expr, step: Expr, count: int) -> Array:
    """Returns `count` integers from `start` on. Like the compiled code's, they wrap at 64 bits."""
    first, stride = (np.array(item.at(op.sizes) % 2**64, U64).view(I64) for item in (start, step))
    return first + np.arange(count) * stride


def adjacent_order(rank: int, axes: Sequence[int]) -> tuple[list[int], int]:
    """Returns the transposition that moves sorted axes next to the last of them, and where the
    first one lands. A reshape then merges them into the one axis that a reduction takes."""
    kept = [axis for axis in range(rank) if axis not in axes]
    first = sum(axis < max(axes, default=0) for axis in kept)
    return [*kept[:first], *axes, *kept[first:]], first


def _reduce_axes(kind: str, array: Array, axes: Sequence[int]) -> Array:
    """Reduces several axes as one, and keeps each with size 1."""
    order, first = adjacent_order(array.ndim, axes)
    moved, end = array.transpose(order), first + len(axes)
    count = int(np.prod(moved.shape[first:end]))
    merged = moved.reshape(*moved.shape[:first], count, *moved.shape[end:])
    return np.expand_dims(functions.reduce(kind, merged, first), tuple(axes))


def _softmax(op: Instance) -> Array:
    x, axes = dtypes.cast(op.source, working_dtype(op.dtype)), op.fields["axes"]
    weights = np.asarray(FUNCTIONS["exp"].meaning(x - _reduce_axes("max", x, axes)))
    return dtypes.cast(np.asarray(weights * (1 / _reduce_axes("sum", weights, axes))), op.dtype)


def _norm(op: Instance) -> Array:
    (x, eps), axes, results = op.arrays, op.fields["axes"], dict[str | None, Array]()

    def mean(terms: Array) -> Array:
        count = math.prod(terms.shape[axis] for axis in axes)
        wide = summation.accumulator(op.dtype, Expr.of(count))
        return (_reduce_axes("sum", terms.astype(wide), axes) / wide.type(count)).astype(op.dtype)

    if op.fields.get("centred"):
        results["mean"] = mean(x)
        x = x - results["mean"]
    results["scale"] = 1 / np.sqrt(mean(x * x) + eps)
    results[None] = x * results["scale"]
    return results[op.fields.get("statistic")]


def patches(op: Instance) -> Array:
    """Returns the windows that a convolution multiplies, indexed [group, position, K]."""
    x, (images, *counts, groups, _) = op.source, op.extents
    taps, rank = op.fields["taps"], len(counts)
    for axis, count in enumerate(counts):
        step, dilation = op.fields["steps"][axis], op.fields["dilations"][axis]
        x = _windows(x, axis + 1, (count, taps[axis]), step, dilation)
    rows, channels = images * math.prod(counts), x.shape[rank + 1] // groups
    x = x.reshape(rows, groups, channels, math.prod(taps))
    return x.transpose(1, 0, 3, 2).reshape(groups, rows, channels * math.prod(taps))


def _conv(op: Instance) -> Array:
    return matmul(patches(op), op.arrays[1], op.dtype).swapaxes(0, 1).reshape(op.extents)


def _scaled_matmul(op: Instance) -> Array:
    lhs, rhs, *factors = op.arrays
    products = matmul(lhs, rhs, I32).astype(F32)
    terms = composites.scaled(
        products, op.fields["scaling"], factors, lambda name, a, b: FUNCTIONS[name].meaning(a, b)
    )
    return functions.reduce("sum", terms, terms.ndim - 3)


def _transform(op: Instance) -> Array:
    matrix = np.array([entry.array for entry in op.fields["table"]], F64).reshape(op.extents[0], -1)
    return np.einsum("pi,qj,ij...->pq...", matrix, matrix, op.source, optimize=True).astype(F32)


def _attention(op: Instance) -> Array:
    q, k, v, scale = (array.astype(F64) for array in op.arrays[:4])
    steps = [other[..., None] for other in op.arrays[4:] if other.ndim == q.ndim - 1]
    if steps:
        q, k, v = map(np.multiply, (q, k, v[..., : k.shape[-2], :]), steps)
    k, v = (np.repeat(x, q.shape[-3] // max(x.shape[-3], 1), -3) for x in (k, v))
    scores, sinks = q @ k.mT * scale, np.array(-np.inf)
    fills = iter(op.fields.get("fills") or ())
    for other in sorted((a for a in op.arrays[4:] if a.ndim != q.ndim - 1), key=np.ndim):
        if other.ndim == q.ndim - 2:
            sinks = other[..., None, None]
        elif not other.ndim:
            scores = np.tanh(scores / other) * other
        elif other.dtype == bool:
            fill = next(fills, None)
            scores = np.where(other, scores, -np.inf if fill is None else fill.array)
        else:  # rounded, since a large mask absorbs the score
            scores = (scores.astype(F32) + other.astype(F32)).astype(other.dtype).astype(F32)
    if op.fields.get("causal"):
        queries, keys = scores.shape[-2:]
        behind = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
        (window,) = [size.at(op.sizes) for size in op.fields.get("window") or ()] or [keys]
        scores = np.where((behind >= 0) & (behind < window), scores, -np.inf)
    top = scores.max(-1, keepdims=True, initial=np.finfo(F32).min).astype(F64)
    top = np.maximum(top, sinks)
    weights = np.exp(scores - top)
    total = weights.sum(-1, keepdims=True) + np.exp(sinks - top)
    result = weights @ v / np.maximum(total, 0 if op.fields.get("nan") and k.shape[-2] else 1)
    if op.fields.get("no_nan"):
        result = np.where(np.isnan(total), 0, result)
    return dtypes.cast(result, op.dtype)


def _paged_attention(op: Instance) -> Array:
    q, k, v, scale, pages, spans, *others = op.arrays
    if steps := [other[..., None] for other in others if other.ndim == 3]:
        k, v = k * steps[0].astype(F64), v * steps[1].astype(F64)
    others, result = [a for a in others if a.ndim < 3], np.zeros(op.extents, op.dtype)
    for table, (first, count, length) in zip(pages.clip(0, len(k) - 1), spans.clip(0), strict=True):
        own = (np.concatenate([x[0, :, :0], *x[table]], 1)[:, :length] for x in (k, v))
        arrays, fields = (q[:, first:][:, :count], *own, scale, *others), {"causal": True}
        sequence = replace(op, arrays=arrays, fields={**op.fields, **fields})
        result[:, first:][:, :count] = _attention(sequence)
    return result


MEANINGS: dict[str, Callable[[Instance], Array]] = {
    "cast": lambda op: dtypes.cast(op.source, op.dtype),
    "bitcast": lambda op: op.source.view(op.dtype),
    "lookup": lambda op: np.array(op.fields["table"], op.dtype)[op.source % 16],
    "matmul": _matmul,
    "einsum": lambda op: Equation.parse(op.fields["letters"]).compute(op.arrays, op.dtype),
    "reduce_axis": lambda op: functions.reduce(op.fields["kind"], op.source, op.fields["axis"]),
    "conv": _conv,
    "scaled_matmul": _scaled_matmul,
    "either": lambda op: op.arrays[0],
    "transform": _transform,
    "norm": _norm,
    "softmax": _softmax,
    "attention": _attention,
    "paged_attention": _paged_attention,
    "transpose": lambda op: op.source.transpose(op.fields["order"]),
    "reshape": lambda op: op.source.reshape(op.extents),
    "broadcast": lambda op: np.broadcast_to(op.source, op.extents),
    "slice": lambda op: op.source[numpy_key(op.fields["subscripts"])],
    "window": lambda op: op.source[_box(op, op.extents)],
    "sliding": _sliding,
    "update_slice": _update_slice,
    "dim": lambda op: _counted(op, op.fields["at"][0], ONE, 1).reshape(()),
    "iota": lambda op: _counted(op, *op.fields["at"], *op.extents),
    "take": _take,
    "pick": lambda op: op.source[op.arrays[1].clip(0, len(op.source) - 1)],
    "unsort": _unsort,
    "ragged": lambda op: op.source,
    "scatter": _scatter,
    "scan": _scan,
    "sort": lambda op: np.sort(op.source),
    "argsort": lambda op: np.argsort(op.source, kind="stable"),
    "concat": lambda op: np.concatenate(op.arrays, op.fields["axis"]),
}
"""The graph ops that compute a tensor from others, apart from those in `FUNCTIONS`."""
