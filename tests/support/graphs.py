"""Random programs. Each is a Python function that runs on NumPy arrays and on traced tensors."""

import numpy as np

from tests.support.data import BF16, integers, product


def matmul(a, b):
    return product(a, b) if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) else a @ b


def pick(random, items):
    return items[random.integers(len(items))]


def chain(*steps):
    def run(value):
        for step in steps:
            value = step(value)
        return value

    return run


def prologue(random, k):
    """From int8 to int8 or uint8."""
    row, scale = integers(random, k), random.uniform(0.5, 3, k).astype(np.float32)
    steps = [
        lambda x: x + row,
        lambda x: np.maximum(x, -5) >> 1,
        lambda x: (x << 4) >> 4,
        lambda x: np.where(x > row, x, ~x),
        lambda x: np.clip(np.rint(x.astype("float32") / scale), -128, 127).astype("int8"),
        lambda x: x[..., ::-1],
    ]
    sign = pick(random, [lambda x: x, lambda x: x, lambda x: x.view("uint8")])
    return chain(*(pick(random, steps) for _ in range(random.integers(3))), sign)


def epilogue(random, n):
    """From an int32 accumulator, a column and a full matrix of float32, to any type."""
    row, bias = random.normal(size=n).astype(np.float32), integers(random, n, "int32")
    steps = [
        lambda y, column, full: y * row,
        lambda y, column, full: y * column,
        lambda y, column, full: y + full,
        lambda y, column, full: y / (abs(column) + 1.5),
        lambda y, column, full: np.sqrt(abs(y)) - y,
        lambda y, column, full: np.where(y > full, y * 0.25, row),
        lambda y, column, full: np.clip(y, -300, 6.5),
        lambda y, column, full: (y * 2**-12).astype("float16").astype("float32"),
        lambda y, column, full: (y.astype(BF16) + row.astype(BF16)).astype("float32"),
        lambda y, column, full: (y.astype("float64") * 0.1).astype("float32"),
    ]
    start = pick(random, [lambda acc: acc, lambda acc: acc + bias, lambda acc: acc >> 3])
    middle = [pick(random, steps) for _ in range(random.integers(5))]
    end = pick(random, [
        lambda y: y,
        lambda y: y.astype("float16"),
        lambda y: y.astype(BF16),
        lambda y: y > 0,
        lambda y: np.rint(np.clip(np.where(np.isnan(y), 0, y), -128, 127)).astype("int8"),
    ])  # fmt: skip

    def run(acc, column, full):
        y = start(acc).astype("float32")
        for step in middle:
            y = step(y, column, full)
        return end(y)

    return run


def view(random, shape):
    """One view of an array of this shape."""
    rank, size = len(shape), int(np.prod(shape))
    order, axis = tuple(map(int, random.permutation(rank))), int(random.integers(rank + 1))
    factor = pick(random, [d for d in range(1, 13) if size % d == 0])

    def subscript(length):
        ends = [
            pick(random, [None, None, int(random.integers(-length - 1, length + 2))]) for _ in "ab"
        ]
        if length and random.random() < 0.15:
            return int(random.integers(-length, length))
        return slice(*ends, pick(random, [1, 1, 1, 2, 3, -1, -2]))

    key = (*map(subscript, shape), ...)
    return pick(random, [
        lambda x: x.transpose(order),
        lambda x: x[key],
        lambda x: x.reshape(-1, factor),
        lambda x: x.reshape(factor, -1),
        lambda x: x.reshape(*x.shape[:-2], -1) if size else x,
        lambda x: np.expand_dims(x, axis),
        lambda x: np.broadcast_to(x, (2, *x.shape)),
        lambda x: x + x[(slice(None, None, -1),) * rank],
    ])  # fmt: skip


def views(random, example, count):
    steps = []
    for _ in range(count):
        steps.append(view(random, example.shape))
        with np.errstate(all="ignore"):
            example = np.asarray(steps[-1](example))
    return chain(*steps)


def schedule_options(random, atom):
    """A random legal variant."""
    counts = random.integers(1, 4, 3)
    tile = [int(size * count) for size, count in zip(atom.shape, counts, strict=True)]
    block = [int(size * random.integers(1, 5)) for size in tile]
    subtile = [pick(random, [d for d in range(1, size + 1) if size % d == 0]) for size in tile[:2]]
    options = {
        "tile": tile,
        "block": block,
        "epilogue": subtile,
        "edges": pick(random, ["mask", "shrink"]),
        "stage": pick(random, [[], ["lhs"], ["rhs"], ["lhs", "rhs"]]),
        "prefetch": pick(random, [0, 8]),
        "lookahead": pick(random, [0, 1]),
        "group": pick(random, [1, 2, 3]),
    }
    if random.random() < 0.3:
        options |= {"epilogue": None, "edges": "mask", "block": [tile[0], *block[1:]]}
        return options
    if random.random() < 0.5:
        options["overlap"] = subtile[1] if subtile[1] < tile[1] else subtile[0] * subtile[1]
    options["stationary"] = pick(random, ["lhs", "rhs"])
    options["stream"] = pick(random, [[], ["lhs"], ["rhs"]])
    return options


def arrangement(random, shape):
    """One step that joins, orders, scans or assigns, for an int32 array of this shape."""
    axis, shift = int(random.integers(len(shape))), int(random.integers(-3, 4))
    widths = random.integers(3, size=(len(shape), 2)).tolist()
    places = random.integers(-shape[axis], shape[axis], 3)

    def assigned(key, value):
        def step(x):
            x = x + 1
            x[(*[slice(None)] * axis, key)] = value(x)
            return x

        return step

    return pick(random, [
        lambda x: np.concatenate([x, -x], axis),
        lambda x: np.stack([x, x * 3], axis).max(-1),
        lambda x: np.pad(x, widths, constant_values=shift),
        lambda x: np.pad(x, widths, "edge"),
        lambda x: np.roll(x, shift, axis),
        lambda x: np.repeat(x, 2, axis),
        lambda x: np.cumsum(x, axis, "int32"),
        lambda x: np.sort(x, axis),
        lambda x: np.take_along_axis(x, np.argsort(x % 5, axis, stable=True), axis),
        lambda x: x - np.argmax(x, axis, keepdims=True).astype("int32"),
        lambda x: np.take(x, places, axis),
        lambda x: np.tril(x, shift),
        lambda x: np.swapaxes(x, axis, -1),
        assigned(slice(1, None), lambda x: x[(*[slice(None)] * axis, slice(-1))]),
        assigned(places, lambda x: np.take(x, places[::-1], axis)),
    ])  # fmt: skip
