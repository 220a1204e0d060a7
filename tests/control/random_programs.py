"""Writes random functions with nested control flow, as Python source that a failure can show.

All values are small whole numbers, so floats are exact and both runs take the same branches.
"""

import numpy as np

from qcc import Spec

WIDTH = 4
KINDS = "matrix", "vector", "scalar"
"""Of shapes (n, WIDTH), (WIDTH,) and (). A scope also has "size", and "row", an index below n."""

EXPRESSIONS = {
    "matrix": [
        "{matrix} + {matrix}",
        "{matrix} * {vector}",
        "{matrix} @ W",
        "{matrix} @ w",
        "{matrix}[::-1] - {scalar}",
        "{matrix}[:, ids]",
        "np.cumsum({matrix}, 0)",
        "np.where({matrix} > 0, {matrix}, {vector})",
        "dense({matrix}, W)",
        "np.sort({matrix}, 0)",
        "np.roll({matrix}, 1, 0)",
        "({matrix} @ {matrix}.T) @ {matrix}",
        "np.concatenate([{matrix}[{row}:], {matrix}[:{row}]])",
    ],
    "vector": [
        "{vector} - {vector}",
        "{vector}[::-1] + {scalar}",
        "{vector} @ w.T",
        "{vector}[ids]",
        "w[ids, ids[::-1]]",
        "{vector} + {size}",
        "{matrix}[{row}] + 1",
        "{matrix}[{row} - 1] * {vector}",
        "{matrix}[:{size}].sum(0)",
        "({matrix}[{size}:] @ w).sum(0)",
        "{matrix}[{matrix}[:, 0] > 0].sum(0)",
        "w[{scalar}.astype('int32') % 4] + 1",
        "dense({vector}, w)",
    ],
    "scalar": [
        "{scalar} + {scalar}",
        "{vector}.max()",
        "{vector} @ {vector}",
        "{matrix}.sum()",
        "{matrix}[{row}, 1]",
        "{matrix}[{row}, ids[1]]",
        "{vector}[{size} % 4]",
        "{vector}[{vector} > 0].sum()",
        "np.unique({vector}).sum()",
        "q.cond({scalar} > 0, lambda: {vector}[{vector} > 0], lambda: {matrix}[:, 0]).sum()",
        "q.cond(ids.max() > 5, lambda: {vector}[ids + 9].max(), lambda: {scalar})",
        "q.cond(n > 2, lambda: {matrix}[2, 0], lambda: {scalar})",
    ],
}
VIEWS = {
    "matrix": ["{matrix}", "{matrix}[::-1]", "{matrix}[:, ::-1]"],
    "vector": ["{vector}", "{vector}[::-1]", "{matrix}[{row}]", "w[1]", "w[:, 2]"],
    "scalar": ["{scalar}", "{vector}[0]"],
}
WRITES = [
    "{matrix}[...] = {matrix}",
    "{matrix}[{row}] = {vector}",
    "{matrix}[{row}] = {matrix}[{row} - 1]",
    "{matrix}[:{row}] += 1",
    "{matrix}[:, 1] = {matrix}[::-1, 2]",
    "{matrix}[{matrix} > 1] = {scalar}",
    "{vector}[...] = {vector}",
    "{vector}[1:] = {vector}[:-1].copy()",
    "{vector}[{size} % 4] = {scalar}",
    "{vector}[ids[0]] -= 1",
    "w[ids[0], ids[1]] += w[ids[1], ids[0]] % 2",
    "np.add.at({vector}, ids, 1)",
    "w[{size} % 4] = {vector}.copy()",
    "w[...] = w.T.copy()",
    "w[...] = w @ w % 7 - 3",
    "{matrix}[...] = {matrix} @ w % 7 - 3",
    "{matrix}[1:] = {matrix}[:-1].copy()",
    "bump({vector})",
]
PREDICATES = ["{scalar} > 0", "{scalar} < {scalar}", "{size} > 1", "{size} % 2 == 0", "n == 0"]
BOUNDS = ["0, 2", "0, 3", "1, {size}", "0, count"]
HEADER = """\
def function(q, x, y, v, w, ids, count):
    n, s = x.shape[0], v[0]
    dense = q.layer(lambda x, w: x @ w + 1)
    @q.layer
    def bump(v):
        v[:2] += 1
"""


class Scope(dict):
    """The names of each kind. As a format's arguments, it picks one anew for each field."""

    def __init__(self, random, names):
        super().__init__({kind: list(each) for kind, each in names.items()})
        self.random = random

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def __getitem__(self, kind):
        return self.pick(self.get(kind))

    def fill(self, templates):
        usable = [text for text in templates if self.get("row") or "{row}" not in text]
        return self.pick(usable).format_map(self)

    def add(self, kinds, names):
        for kind, name in zip(kinds, names, strict=True):
            self.get(kind).append(name)

    def inner(self, kinds=(), names=()):
        scope = Scope(self.random, self)
        for _ in range(3):  # so that a body mostly works on its own state
            scope.add(kinds, names)
        return scope


class Writer:
    def __init__(self, random):
        self.random, self.lines, self.count, self.depth = random, [], 0, 1

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    def name(self, kind):
        self.count += 1
        return f"{kind}{self.count}"

    def value(self, scope, kind):
        if self.random.random() < 0.5:
            return scope.fill(VIEWS[kind])
        return f"({scope.fill(EXPRESSIONS[kind])}) % 7 - 3"

    def values(self, scope, kinds):
        return f"({', '.join(self.value(scope, kind) for kind in kinds)},)"

    def statements(self, scope, count):
        simple = [self.assign, self.write, self.write, self.size]
        nested = [self.cond, self.fori_loop, self.fori_loop, self.while_loop, self.scan]
        for _ in range(count):
            is_nested = self.random.random() < 0.7 / self.depth and self.depth < 4
            scope.pick(nested if is_nested else simple)(scope)

    def assign(self, scope):
        name = self.name(kind := scope.pick(KINDS))
        self.line(f"{name} = {self.value(scope, kind)}")
        scope.add([kind], [name])

    def write(self, scope):
        self.line(scope.fill(WRITES))

    def size(self, scope):
        name = self.name("size")
        self.line(f"{name} = q.as_size({scope['scalar']}.astype('int32') % 3)")
        scope.add(["size"], [name])

    def state(self, scope):
        kinds = [scope.pick(KINDS) for _ in range(self.random.integers(1, 4))]
        return kinds, [self.name(kind) for kind in kinds]

    def function(self, scope, parameters, first_line, kinds, returned="{}"):
        name = self.name("body")
        self.line(f"def {name}({parameters}):")
        self.depth += 1
        self.line(first_line)
        self.statements(scope, self.random.integers(3))
        self.line("return " + returned.format(self.values(scope, kinds)))
        self.depth -= 1
        return name

    def results(self, scope, kinds, call):
        names = [self.name(kind) for kind in kinds]
        self.line(f"{', '.join(names)}, = {call}")
        scope.add(kinds, names)

    def cond(self, scope):
        kinds, _ = self.state(scope)
        sides = ", ".join(self.function(scope.inner(), "", "pass", kinds) for _ in range(2))
        self.results(scope, kinds, f"q.cond({scope.fill(PREDICATES)}, {sides})")

    def fori_loop(self, scope):
        (kinds, names), index = self.state(scope), self.name("i")
        inner, over_rows = scope.inner(kinds, names), self.random.random() < 0.5
        inner.add(["size", "row" if over_rows else "size"], [index, index])
        body = self.function(inner, f"{index}, state", f"{', '.join(names)}, = state", kinds)
        bounds = "0, n" if over_rows else scope.fill(BOUNDS)
        self.results(scope, kinds, f"q.fori_loop({bounds}, {body}, {self.values(scope, kinds)})")

    def while_loop(self, scope):
        kinds, names = self.state(scope)
        unpack = f"trip, ({', '.join(names)},) = state"
        body = self.function(scope.inner(kinds, names), "state", unpack, kinds, "trip + 1, {}")
        test = f"lambda state: state[0] < {scope['scalar']} % 4"
        initial = f"(np.int32(0), {self.values(scope, kinds)})"
        self.results(scope, kinds, f"q.while_loop({test}, {body}, {initial})[1]")

    def scan(self, scope):
        (kinds, names), row, both = self.state(scope), self.name("vector"), self.name("both")
        inner = scope.inner([*kinds, "vector"], [*names, row])
        unpack, returned = f"{', '.join(names)}, = state", "{}, " + self.value(inner, "vector")
        body = self.function(inner, f"state, {row}", unpack, kinds, returned)
        operands = f"{self.values(scope, kinds)}, {scope['matrix']}.copy()"
        self.line(f"{both} = q.scan({body}, {operands}, reverse={scope.pick([False, True])})")
        self.results(scope, [*kinds, "matrix"], f"*{both}[0], {both}[1]")


def source(random):
    names = {"matrix": "xy", "vector": "v", "scalar": "s", "size": "n", "row": ""}
    writer, scope = Writer(random), Scope(random, names)
    writer.statements(scope, random.integers(2, 4))
    made = [name for kind in KINDS for name in scope.get(kind)[len(names[kind]) :]]
    writer.line(f"return {', '.join(f'{name}.copy()' for name in ['s', *made[-5:]])},")
    return HEADER + "\n".join(writer.lines)


def function_of(text, dtype):
    weights = (np.arange(WIDTH * WIDTH).reshape(WIDTH, WIDTH) % 5 - 2).astype(dtype)
    names = {"np": np, "W": weights}
    exec(text, names)
    return names["function"]


def specs(dtype):
    shapes = ("n", WIDTH), ("n", WIDTH), (WIDTH,), (WIDTH, WIDTH)
    return *(Spec(shape, dtype) for shape in shapes), Spec(WIDTH, "int32"), Spec((), "int32")


def inputs(random, dtype, rows):
    shapes = (rows, WIDTH), (rows, WIDTH), (WIDTH,), (WIDTH, WIDTH)
    arrays = [random.integers(-3, 4, shape).astype(dtype) for shape in shapes]
    return *arrays, random.integers(-4, 4, WIDTH, np.int32), np.int32(random.integers(-1, 4))
