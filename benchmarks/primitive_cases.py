"""The functions that the sweep of primitives times, in each interface's words."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.nn import functional

import qcc


@dataclass
class Draw:
    """A matrix's shape, an axis of it and a dtype, from which a case makes its inputs."""

    random: np.random.Generator
    rows: int
    columns: int
    axis: int
    dtype: str

    def normal(self, *shape):
        return self.random.standard_normal(shape or (self.rows, self.columns)).astype(self.dtype)

    def indices(self, limit, *shape):
        return self.random.integers(limit, size=shape)

    @property
    def length(self):
        return (self.rows, self.columns)[self.axis]


@dataclass
class Case:
    """Each function takes the axis, and then the inputs."""

    numpy: Callable | None
    torch: Callable | None
    ours: Callable | None = None
    """By default `numpy`, traced."""
    inputs: Callable = lambda d: [d.normal()]
    onnx: Callable | None = None
    """Gives an operator, its constant inputs and its attributes, for an axis."""
    dtypes: tuple[str, ...] = field(default=("float32", "float32", "float64"))


def _positive(d):
    return [np.abs(d.normal()) + 0.1]


def _two(d):
    return [d.normal(), d.normal()]


def _pointwise(name, in_torch=None, onnx=None, inputs=lambda d: [d.normal()]):
    ours, theirs = getattr(np, name), getattr(torch, in_torch or name)
    node = onnx and (lambda _: (onnx, [], {}))
    return Case(lambda _, *x: ours(*x), lambda _, *x: theirs(*x), inputs=inputs, onnx=node)


def _activation(name, onnx=None):
    ours, theirs = getattr(qcc, name), getattr(functional, name, None) or getattr(torch, name)
    node = onnx and (lambda _: (onnx, [], {}))
    return Case(None, lambda _, x: theirs(x), lambda _, x: ours(x), onnx=node)


def _along(name, in_torch=None, onnx=None, **others):
    ours, theirs = getattr(np, name), getattr(torch, in_torch or name)
    return Case(lambda a, x: ours(x, a), lambda a, x: theirs(x, a), onnx=onnx, **others)


def _reduce(operator):
    return lambda a: (operator, [np.array([a])], {"keepdims": 0})


def _whole(name):
    ours, theirs = getattr(np, name), getattr(torch, name)
    return Case(lambda _, x: ours(x), lambda _, x: theirs(x))


def _both(function, inputs=lambda d: [d.normal()], onnx=None):
    """For code that NumPy and PyTorch spell alike."""
    return Case(function, function, inputs=inputs, onnx=onnx and (lambda _: (onnx, [], {})))


def _images(d):
    channels = int(2 ** d.random.integers(4, 9))
    side = max(8, int((d.rows * d.columns / channels) ** 0.5))
    return d.normal(1, channels, side, side)


def _depthwise(d):
    images = _images(d)
    return [images, d.normal(images.shape[1], 1, 3, 3)]


def _added_at(_, at, values):
    out = np.zeros_like(values)
    np.add.at(out, at, values)
    return out


CASES = {
    **{name: _pointwise(name, onnx=name.title()) for name in ("exp", "tanh", "sin", "cos", "abs")},
    **{name: _pointwise(name) for name in ("expm1", "tan", "floor", "sign", "round")},
    **{
        name: _pointwise(name, inputs=_positive, onnx=onnx)
        for name, onnx in {"log": "Log", "sqrt": "Sqrt"}.items()
    },
    **{name: _pointwise(name, inputs=_positive) for name in ("log2", "log10", "log1p")},
    **{name: _pointwise(name, inputs=_two) for name in ("arctan2", "maximum", "fmod")},
    **{name: _pointwise(name) for name in ("sinh", "cosh", "arctan", "arcsinh", "nan_to_num")},
    "arcsin": _pointwise("arcsin", inputs=lambda d: [np.tanh(d.normal())]),
    "hypot": _pointwise("hypot", inputs=_two),
    "add": _pointwise("add", onnx="Add", inputs=_two),
    "divide": _pointwise("divide", onnx="Div", inputs=_two),
    "x ** y": _pointwise("power", "pow", "Pow", lambda d: [*_positive(d), d.normal()]),
    "x ** -1.5": _both(lambda _, x: x**-1.5, _positive),
    "x ** -2": _both(lambda _, x: x**-2, _positive),
    "x ** 0.3": _both(lambda _, x: x**0.3, _positive),
    "x + row": _both(lambda _, x, y: x + y, lambda d: [d.normal(), d.normal(d.columns)], "Add"),
    "x * column": _both(lambda _, x, y: x * y, lambda d: [d.normal(), d.normal(d.rows, 1)], "Mul"),
    "where": Case(
        lambda _, x, y: np.where(x > 0, x, y), lambda _, x, y: torch.where(x > 0, x, y), inputs=_two
    ),
    "clip": _both(lambda _, x: x.clip(-1, 1)),
    **{name: _activation(name) for name in ("gelu", "silu")},
    **{name: _activation(name, name.title()) for name in ("sigmoid", "erf", "relu")},
    "sum": _along("sum", onnx=_reduce("ReduceSum")),
    "mean": _along("mean", onnx=_reduce("ReduceMean")),
    "max": _along("max", "amax", _reduce("ReduceMax")),
    "min": _along("min", "amin", _reduce("ReduceMin")),
    "cumprod": _along("cumprod", inputs=lambda d: [1 + d.normal() / 1000]),
    "argmin": _along("argmin"),
    "std": Case(lambda a, x: x.std(a), lambda a, x: x.std(a, correction=0)),
    "all": _both(lambda a, x: (x < 9).all(a)),
    "x[::2]": _both(lambda _, x: x[:, ::2] + 1),
    "dot of rows": Case(
        lambda _, x, y: np.einsum("ij,ij->i", x, y), lambda _, x, y: torch.einsum("ij,ij->i", x, y),
        inputs=_two,
    ),
    "prod": _along("prod", inputs=lambda d: [1 + d.normal() / 1000]),
    "var": Case(lambda a, x: x.var(a), lambda a, x: x.var(a, correction=0)),
    "norm": Case(lambda a, x: np.linalg.norm(x, axis=a), lambda a, x: torch.linalg.norm(x, dim=a)),
    "any": _both(lambda a, x: (x > 9).any(a)),
    "argmax": _along("argmax", onnx=lambda a: ("ArgMax", [], {"axis": a, "keepdims": 0})),
    **{f"{name} of all": _whole(name) for name in ("sum", "max", "argmax")},
    "cumsum": _along("cumsum", onnx=lambda a: ("CumSum", [np.array(a)], {})),
    "sort": Case(lambda a, x: np.sort(x, a), lambda a, x: torch.sort(x, a)[0]),
    "argsort": Case(
        lambda a, x: np.argsort(x, a, kind="stable"),
        lambda a, x: torch.argsort(x, dim=a, stable=True),
    ),
    "top_k": Case(
        None, lambda a, x: torch.topk(x, 8, a)[0], lambda a, x: qcc.top_k(x, 8, a)[0],
        lambda d: [d.normal(max(d.rows, 8), max(d.columns, 8))],
    ),
    "softmax": Case(
        None, lambda a, x: x.softmax(a), lambda a, x: qcc.softmax(x, a),
        onnx=lambda a: ("Softmax", [], {"axis": a}),
    ),
    "layer_norm": Case(
        None, lambda _, x: functional.layer_norm(x, x.shape[-1:]), lambda _, x: qcc.layer_norm(x)
    ),
    "rms_norm": Case(
        None, lambda _, x: functional.rms_norm(x, x.shape[-1:], eps=1e-6),
        lambda _, x: qcc.rms_norm(x),
    ),
    "transpose": Case(
        lambda _, x: x.T.copy(), lambda _, x: x.T.contiguous(), onnx=lambda _: ("Transpose", [], {})
    ),
    "concatenate": Case(
        lambda a, x, y: np.concatenate([x, y], a), lambda a, x, y: torch.cat([x, y], a),
        inputs=_two, onnx=lambda a: ("Concat", [], {"axis": a}),
    ),
    "roll": Case(lambda a, x: np.roll(x, 3, a), lambda a, x: torch.roll(x, 3, a)),
    "flip": Case(lambda a, x: np.flip(x, a).copy(), lambda a, x: torch.flip(x, [a])),
    "pad": Case(lambda _, x: np.pad(x, 1), lambda _, x: functional.pad(x, [1] * 4)),
    "diff": Case(lambda a, x: np.diff(x, axis=a), lambda a, x: torch.diff(x, dim=a)),
    "take": Case(
        lambda a, x, at: np.take(x, at, a), lambda a, x, at: x.index_select(a, at),
        inputs=lambda d: [d.normal(), d.indices(d.length, d.length)],
        onnx=lambda a: ("Gather", [], {"axis": a}),
    ),
    "take_along_axis": Case(
        lambda a, x, at: np.take_along_axis(x, at, a), lambda a, x, at: x.gather(a, at),
        inputs=lambda d: [d.normal(), d.indices(d.length, d.rows, d.columns)],
    ),
    "sum over a table": _both(
        lambda _, x, at: x[at].sum(1),
        lambda d: [d.normal(50_000), d.indices(50_000, d.rows, d.columns)],
    ),
    "add.at": Case(
        _added_at, lambda _, at, x: torch.zeros_like(x).index_add(0, at, x),
        inputs=lambda d: [d.indices(d.rows, d.rows), d.normal()],
    ),
    "median": Case(lambda a, x: np.median(x, a), lambda a, x: x.quantile(0.5, a)),
    "gradient": Case(lambda a, x: np.gradient(x, axis=a), lambda a, x: torch.gradient(x, dim=a)[0]),
    "searchsorted": Case(
        lambda _, a, x: np.searchsorted(a, x), lambda _, a, x: torch.searchsorted(a, x),
        inputs=lambda d: [np.sort(d.normal(d.length)), d.normal()],
    ),
    "cross": Case(
        lambda _, x, y: np.cross(x, y), lambda _, x, y: torch.linalg.cross(x, y),
        inputs=lambda d: [d.normal(d.rows * d.columns // 3, 3) for _ in "xy"],
    ),
    "tril": _pointwise("tril"),
    "x[mask]": _both(lambda _, x: x[x > 0]),
    "vector @ vector": _both(
        lambda _, x, y: x @ y, lambda d: [d.normal(d.rows * d.columns) for _ in "xy"], "MatMul"
    ),
    "matrix @ vector": _both(
        lambda _, x, y: x @ y, lambda d: [d.normal(), d.normal(d.columns)], "MatMul"
    ),
    "vector @ matrix": _both(
        lambda _, x, y: x @ y, lambda d: [d.normal(d.rows), d.normal()], "MatMul"
    ),
    "Gram matrix": _both(
        lambda _, x: x.T @ x,
        lambda d: [d.normal(max(d.rows, d.columns), min(d.rows, d.columns, 256))],
    ),
    "outer": Case(
        lambda _, x, y: np.outer(x, y), lambda _, x, y: torch.outer(x, y),
        inputs=lambda d: [d.normal(d.rows), d.normal(d.columns)],
    ),
    "depthwise, stride 2": Case(
        None, lambda _, x, w: functional.conv2d(x, w, stride=2, padding=1, groups=w.shape[0]),
        lambda _, x, w: qcc.conv(x, w, stride=2, padding=1, groups=w.shape[0]), _depthwise,
        dtypes=("float32",),
    ),
    "max_pool": Case(
        None, lambda _, x: functional.max_pool2d(x, 2), lambda _, x: qcc.max_pool(x, 2),
        lambda d: [_images(d)],
    ),
    "avg_pool": Case(
        None, lambda _, x: functional.avg_pool2d(x, 2), lambda _, x: qcc.avg_pool(x, 2),
        lambda d: [_images(d)],
    ),
}  # fmt: skip
