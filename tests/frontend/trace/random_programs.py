"""Draws NumPy programs that mix scalars, views, copies and writes, as Python source."""

import copy

import numpy as np

SHAPES = [(4,), (2, 3), (4, 2), (2, 2, 3), (3, 1, 2)]

VIEWS = [
    "{a}[{key}]", "{a}[{key}]", "{a}[{key}]", "{a}.T", "{a}.ravel()", "np.ravel({a})",
    "{a}.reshape(-1)", "{a}.reshape({shape})", "np.reshape({a}, {shape})", "{a}.squeeze()",
    "{a}.swapaxes(0, -1)", "np.moveaxis({a}, 0, -1)", "np.flip({a})", "np.expand_dims({a}, 0)",
    "np.split({a}, [1], {axis})[1]", "{a}.astype('int64', copy=False)", "np.diff({a}, 0)",
    "{a}[({b} % 2).argmax() % {a}.shape[0]]", "{a}[..., {b}.sum() % {a}.shape[-1]]", "{a}",
    "{a}[{b}.sum() % {a}.shape[0], {b}.max() % {a}.shape[1]]", "next(iter({a}))", "{a}[()]",
    "np.einsum('...i->i...', {a})", "{a}.view('uint64').view('int64')", "xp.asarray({a})",
]  # fmt: skip
COPIES = [
    "{a} + {b}", "{a} * 2", "+{a}", "{a}.copy()", "{a}.flatten()", "{a}.astype('int64')",
    "{a}.sum()", "{a}.sum({axis})", "{a}.max({axis}, keepdims=True)", "{a}.argmin({axis})",
    "{a}[[0, -1]]", "{a}[:, [-1, 0]]", "{a}[..., np.array(0)]", "{a}[{b} % {a}.shape[0]]",
    "{a}[0, ..., [0, 0]]", "{a}[:, [0, 0], [0, -1]]",
    "np.take({a}, 0, {axis})", "np.take({a}, [0, -1], {axis})",
    "np.where({a} > 0, {a}, 1)", "np.zeros_like({a})", "{a}.round()", "{a}.clip(-5, 5)",
    "np.concatenate([{a}, {a}], {axis})", "np.stack([{a}, {a}], {axis})", "np.roll({a}, 1, {axis})",
    "np.roll({a}, 1)", "np.tile({a}, 1)", "np.tile({a}, (2, 1))", "{a}.repeat(2, {axis})",
    "np.pad({a}, 0)", "np.sort({a}, {axis})", "{a}.cumsum({axis})", "np.tril({a})",
    "np.argsort({a}, {axis}, kind='stable')", "np.broadcast_to({a}, (2, *{a}.shape)) + 0",
    "copy.copy({a})", "np.diff({a}, 1, {axis})", "np.broadcast_to({a}, (2, *{a}.shape)).ravel()",
    "(({a} % 4 * 1.0) @ ({a} % 3 * 1.0).mT).astype('int64')",
    "np.einsum('ij,ij->ji', {a} % 4 * 1.0, {a} % 3 * 1.0).astype('int64')",
]  # fmt: skip
WRITES = [
    "{a} += {b}", "{a} += 1", "{a} *= -1", "{a} -= {b}.sum()", "{a} ^= 5", "{a}[{key}] = {b}",
    "{a}[{key}] += 3", "{a}[{key}] = {b}.max()", "{a}[...] = 7", "{a}[[0, -1]] += 2",
    "{a}[0], {a}[-1] = {a}[-1], {a}[0]", "{a}[{b}.sum() % {a}.shape[0]] -= 4", "{a}.sort()",
    "{a}[{a} > 2] = 1", "{a}.ravel()[-1] = 9", "{a}.reshape(-1)[0] += 6",
    "for item in {a}: {a}[-1] += item",
]  # fmt: skip
SUBSCRIPTS = ["0", "-1", ":", ":", "1:", ":1", "::-1", "::2", "None", "..."]


def defined(source, xp, layer=lambda function: function):
    scope = {"np": np, "xp": xp, "copy": copy, "layer": layer}
    exec(compile(source, "program.py", "exec"), scope)
    return scope["program"]


def drawn_inputs(random):
    return [random.integers(-9, 9, SHAPES[random.integers(len(SHAPES))]) for _ in "xy"]


def drawn_source(random, inputs, length=9):
    """Some of its lines are a function under `@layer`, which it calls twice."""
    names, lines = ["x", "y"], []

    def extended(lines, names, count, wrap):
        """Adds lines that NumPy can run, and that leave every variable small and not empty."""
        for _ in range(count):
            for _ in range(20):
                line, made = _drawn_line(random, names)
                if _runs(wrap([*lines, line], names + made), inputs):
                    lines, names = [*lines, line], names + made
                    break
        return lines, names

    lines, names = extended(lines, names, length // 3, _source)
    passed, returned = _pick(random, names), random.integers(99, size=2)

    def with_layer(body, inner):
        first, second = (inner[::-1][n % min(len(inner), 3)] for n in returned)
        calls = [f"r{n}, s{n} = block({passed})" for n in range(2)]
        body = [f"    {line}" for line in (*body, f"return {first}, {second}")]
        return [*lines, "@layer", "def block(p):", *body, *calls]

    results = ["r0", "s0", "r1", "s1"]
    inner = ["p", _pick(random, names)] if random.random() < 0.3 else ["p"]
    body, inner = extended([], inner, 3, lambda b, i: _source(with_layer(b, i), names + results))
    lines, names = extended(with_layer(body, inner), names + results, length // 2, _source)
    return _source(lines, [name for name in names if random.random() < 0.7] or names)


def _pick(random, items):
    return items[random.integers(len(items))]


def _drawn_line(random, names):
    """Returns a statement, and the variables that it defines."""
    fields = {
        "a": _pick(random, names[-3:] if random.random() < 0.6 else names),
        "b": _pick(random, names),
        "key": ", ".join(_pick(random, SUBSCRIPTS) for _ in range(random.integers(1, 4))),
        "shape": _pick(random, ["(2, -1)", "(-1, 2)", "(-1, 1, 3)", "(1, -1)", "()"]),
        "axis": _pick(random, [0, -1]),
    }
    kind = _pick(random, [VIEWS, VIEWS, COPIES, WRITES, WRITES])
    text = _pick(random, kind).format(**fields)
    if kind is WRITES:
        return text, []
    name = f"{'w' if names[0] == 'p' else 'v'}{len(names)}"
    return f"{name} = {text}", [name]


def _source(lines, results):
    body = [*lines, f"return {', '.join(results)},"]
    return "def program(x, y):\n" + "".join(f"    {line}\n" for line in body)


def _runs(source, inputs):
    try:
        results = defined(source, np)(*[array.copy() for array in inputs])
    except (ValueError, TypeError, IndexError, AttributeError, UnboundLocalError):
        return False
    return all(0 < np.size(result) < 200 for result in results)
