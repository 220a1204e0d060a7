"""Arguments and results that are tuples, lists and dicts."""

import pickle

import numpy as np
import pytest

import qcc
from qcc.cli import main

SPEC, X = qcc.Spec("n", "int32"), np.arange(3, dtype=np.int32)


def function(x, state, scale):
    state["counts"][0] += 1
    return {"sum": x + state["a b"], "parts": [state["counts"][1] * scale, (x,)]}


@pytest.fixture(scope="module")
def program():
    return qcc.compile(function, SPEC, {"a b": SPEC, "counts": [SPEC, SPEC]}, qcc.Size("scale"))


def state():
    return {"counts": [X.copy(), X + 1], "a b": X * 10}


def test_leaves_are_flattened_in_order(program, tmp_path):
    leaves = "x state_a_b state_counts_0 state_counts_1 out_sum out_parts_0 out_parts_1_0 n scale"
    assert program.signature.names == leaves.split()
    program.dump(tmp_path)
    path = tmp_path / "00-input.mlir"
    for run in program, pickle.loads(pickle.dumps(program)), lambda *a: qcc.evaluate(path, *a):
        given, expected = state(), state()
        np.testing.assert_equal(run(X, given, 2), function(X, expected, 2))
        np.testing.assert_equal(given, expected)
    assert main(["verify", str(path)]) == 0


def test_out_has_the_shape_of_the_results(program):
    out = {"sum": X * 0, "parts": [X * 0, (X * 0,)]}
    assert program(scale=2, state=state(), x=X, out=out)["sum"] is out["sum"]
    assert out["parts"][0].tolist() == [2, 4, 6]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (X, r"argument 'state': expected a dict with the keys \['a b', 'counts'\], got ndarray"),
        (state() | {"counts": [X]}, r"'state'\['counts'\]: expected a list of 2, got 1"),
        (state() | {"a b": X[:2]}, "argument 'state_a_b': expected shape"),
    ],
)
def test_another_structure_is_refused(program, given, message):
    with pytest.raises(qcc.Error, match=message):
        program(X, given, 2)


def test_an_edited_tree_is_refused(program, tmp_path):
    (path := tmp_path / "a.mlir").write_text(program.ir().replace("null", "[]", 1))
    with pytest.raises(qcc.Error, match=r"qcc\.nesting does not describe"):
        qcc.compile(path)
