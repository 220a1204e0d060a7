"""Layers that slice and join name their size twice, which must not double anything."""

import pickle

import numpy as np
import pytest

import qcc
from tests.support.machines import compiled

LAYERS = {
    "halves": lambda x: np.concatenate([x[::2], x[1::2] * 2]),
    "thirds": lambda x: np.concatenate([x[2::3], x[::3] * 2, x[1::3]]),
    "rotation": lambda x: np.concatenate([x[3:], x[:3] * 2]),
    "swap": lambda x: np.concatenate([x[x.shape[0] // 2 :], x[: x.shape[0] // 2] * 2]),
    "shrinking": lambda x: np.concatenate([x[::2], x[1::3] * 2]),
    "trimming": lambda x: x[x.shape[0] // 9 : x.shape[0] - x.shape[0] // 11] + 1,
}
SPEC = qcc.Spec(("n",), "float32")


def stack(name, depth):
    def function(x):
        for _ in range(depth):
            x = LAYERS[name](x)
        return x

    return function


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.sweep("name", quick=3)
def test_a_deep_stack_is_right_and_small(name):
    program = qcc.compile(function := stack(name, 12), SPEC)
    for n in (0, 1, 2, 7, 1000):
        x = np.arange(n, dtype="f4")
        assert np.array_equal(program(x), function(x))
    assert len(program.ir()) < 100_000  # it took megabytes as a tree


def test_a_size_with_definitions_is_stored_and_dumped(tmp_path):
    function, x = stack("shrinking", 6), np.arange(200, dtype="f4")
    program = qcc.compile(function, SPEC)
    assert "{#0 = " in program.ir()
    (path := tmp_path / "stack.mlir").write_text(program.ir())
    assert np.array_equal(qcc.evaluate(path, x), function(x))
    assert np.array_equal(pickle.loads(pickle.dumps(program))(x), function(x))


@pytest.mark.slow
def test_such_a_size_on_a_gpu():
    function, x = stack("shrinking", 6), np.arange(200, dtype="f4")
    assert np.array_equal(compiled(function, SPEC, target="sm_80")(x), function(x))
