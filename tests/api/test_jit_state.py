"""What `jit` returns never depends on the calls that came before."""

import functools
import gc
import numbers
import sys
from dataclasses import dataclass
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

import qcc
from qcc import tile
from qcc.frontend.trace.state.reach import reach
from qcc.frontend.trace.state.snapshot import Snapshot

X = np.arange(1, 4, dtype="f4")
GAIN = 2.0
LARGE = 2**16


def gain():
    return GAIN


@dataclass(slots=True)
class Slotted:
    value: float = 1.0


class Block:
    shift = 0.0

    def __init__(self):
        self.parts = [{"w": np.ones(3, "f4")}]
        self.options, self.slotted = SimpleNamespace(scale=1.0), Slotted()
        self.unused = 0

    @property
    def scale(self):
        return self.options.scale * self.slotted.value * gain()

    def __call__(self, x):
        return x * self.parts[-1]["w"] * self.scale + self.shift


class Model:
    def __init__(self):
        self.block = functools.partial(Block())

    def forward(self, x):
        return self.block(x)

    jitted = qcc.jit(forward, target="generic")


CHANGES = {
    "element": lambda block, patch: block.parts[0]["w"].put(1, 5),
    "entry": lambda block, patch: block.parts[0].update(w=X),
    "list": lambda block, patch: block.parts.append({"w": X}),
    "nested": lambda block, patch: setattr(block.options, "scale", -1.0),
    "slot": lambda block, patch: setattr(block.slotted, "value", 3.0),
    "shadow": lambda block, patch: setattr(block, "shift", 1.0),
    "class": lambda block, patch: patch.setattr(Block, "shift", 1.0),
    "method": lambda block, patch: patch.setattr(Block, "__call__", lambda self, x: -x),
    "code": lambda block, patch: patch.setattr(gain, "__code__", (lambda: 5).__code__),
    "global": lambda block, patch: patch.setattr(sys.modules[__name__], "GAIN", 3.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_guard_sees_what_changes(change, monkeypatch):
    model = Model()
    state = Snapshot(reach([Model.forward, model]), freeze=True)
    model.block.func.unused += 1
    model.block.func.options.scale = float("1")
    assert state.holds()
    CHANGES[change](model.block.func, monkeypatch)
    assert not state.holds()


def test_a_method_sees_new_values_at_every_size():
    model = Model()
    for change in ("element", "nested"):
        for x in (X[None], np.stack([X, X])):
            np.testing.assert_equal(model.jitted(x), model.forward(x))
        CHANGES[change](model.block.func, None)
    np.testing.assert_equal(model.jitted(X[None]), model.forward(X[None]))


def test_a_large_array_is_read_only_while_a_program_depends_on_it():
    base = np.ones((2, LARGE), "f4")
    w, earlier_view, apart = base[0], base[:, 1], base[1]
    function = qcc.jit(lambda x: x * w[:3], target="generic")
    assert function(X).tolist() == [1, 2, 3]
    for array in (w, base, earlier_view):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 2
    apart[:] = 2

    base.flags.writeable = True
    base[0, 1] = 5
    assert function(X).tolist() == [1, 10, 3]

    old, w = w, np.full(LARGE, 3, "f4")
    assert function(X).tolist() == [3, 6, 9]
    assert base.flags.writeable and old.flags.writeable and not w.flags.writeable
    del function
    gc.collect()
    assert w.flags.writeable


def test_every_function_sees_that_a_shared_array_was_writable():
    w = np.ones(LARGE, "f4")
    functions = [qcc.jit(lambda x: x * w[:3], target="generic") for _ in range(2)]
    for value in (2, 5):
        w.flags.writeable = True
        w[1] = value
        assert [function(X)[1] for function in functions] == [2 * value] * 2


def test_a_function_that_changes_what_it_reads_runs_each_time():
    steps, random = 0, np.random.default_rng(0)

    @qcc.jit(target="generic")
    def function(x):
        nonlocal steps
        steps += 1
        return x * steps + int(random.integers(99))

    drawn = np.random.default_rng(0)
    for step in (1, 2):
        np.testing.assert_equal(function(X), X * step + int(drawn.integers(99)))


def test_a_generator_that_is_not_drawn_from_causes_no_compiles():
    random = np.random.default_rng(0)
    function = qcc.jit(lambda x: x + 1 if x.ndim else x + random.normal(), target="generic")
    function(X)
    programs = function.programs
    function(random.random(3, "f4"))
    assert function.programs == programs


def test_what_a_memoized_function_holds_is_guarded():
    table = functools.cache(lambda: np.ones(3, "f4"))
    function = qcc.jit(lambda x: x * table(), target="generic")
    function(X)
    table()[1] = 5
    assert function(X).tolist() == [1, 10, 3]


def test_entries_and_attributes_that_are_not_read_are_left_alone():
    state = {"scale": 2, "step": 0, "cache": np.zeros(LARGE, "f4")}
    options = SimpleNamespace(log=np.zeros(LARGE, "f4"))

    @qcc.jit(target="generic")
    def function(x, cache):
        cache[:3] += x * state["scale"] + getattr(options, "shift", 0)

    function(X, state["cache"])
    programs = function.programs
    state["step"] = options.log[0] = 1
    function(X, state["cache"])
    assert function.programs == programs
    state["scale"] = 3
    function(X, state["cache"])
    options.shift = 1
    function(X, state["cache"])
    np.testing.assert_equal(state["cache"][:3], X * 10 + 1)


def test_a_tally_causes_no_compiles():
    traces, count = [], 0

    @qcc.jit(target="generic")
    def function(x):
        nonlocal count
        count += 1
        traces.append(x.shape)
        return x + 1

    for n in (1, 1, 2, 3, 1):
        function(X[:n])
    assert count == len(traces) == len(function.programs) == 2


def test_a_scalar_argument_is_immutable_and_an_array_is_not():
    @qcc.jit(target="generic")
    def function(x, factor):
        factor *= 2
        return x * factor

    array = np.array(3, "f4")
    assert function(X, np.float32(3))[0] == function(X, array)[0] == array == 6


def test_a_tile_kernel_sees_new_values():
    @tile.jit(target="generic")
    def kernel(x, y):
        tile.copy_out(tile.copy_in(x, [0], [3]) * factor, y, [0])

    for factor in (2, 3):
        kernel[1](X, y := np.empty_like(X))
        np.testing.assert_equal(y, X * factor)


def validated(n):
    if not isinstance(n, int):
        raise TypeError(f"got {type(n).__name__}")
    return True


def caught(n):
    try:
        return n in {1, 2, 3}
    except TypeError:
        return False


@pytest.mark.parametrize(
    ("question", "programs"),
    [
        (lambda n: isinstance(n, int) and isinstance(n, numbers.Integral) and np.isscalar(n), 2),
        (lambda n: isinstance(n / 2, float) and isinstance(n > 1, bool), 2),
        (lambda n: type(n) is int, 3),
        (lambda n: f"{(n,)}"[1].isdigit(), 3),
        (lambda n: hasattr(n, "bit_length"), 3),
        (lambda n: (n, 1) == (2, 1), 3),
        (lambda n: n == Fraction(3), 3),
        (caught, 3),
        (validated, 2),
    ],
)
def test_a_run_time_size_takes_an_integers_branch(question, programs):
    function = qcc.jit(lambda x: x if question(x.shape[0]) else -x, target="generic")
    for x in (X[:1], X[:2], X):
        np.testing.assert_equal(function(x), function.__wrapped__(x))
    assert len(function.programs) == programs
