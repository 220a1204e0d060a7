"""Convolutions, block-scaled products and norms are whole ops until `decompose`."""

import numpy as np
import pytest

import qcc
from tests.support.lowering import dumped

RANDOM = np.random.default_rng(0)
FILTERS = RANDOM.normal(size=(32, 2, 3, 2)).astype("f4")
WEIGHT = qcc.formats.quantize(RANDOM.normal(size=(8, 32)), "Q4_1")
X = RANDOM.normal(size=(1, 4, 7, 6)).astype("f4")


def network(x):
    y = qcc.conv(x, FILTERS, stride=(2, 1), dilation=(1, 2), groups=2)
    return qcc.linear(qcc.layer_norm(y.transpose(0, 2, 3, 1)), WEIGHT, precision="fast")


@pytest.fixture(scope="module")
def program():
    return qcc.compile(network, X)


@pytest.fixture
def graph(program, tmp_path):
    return dumped(program, tmp_path, "canonicalize")["canonicalize"]


def test_they_reach_decompose_whole_and_say_what_they_are(program):
    whole, expanded = program.ir("outline-layers"), program.ir("decompose")
    for name in "qcc.conv", "qcc.norm", "qcc.scaled_matmul":
        assert whole.count(name) == 1 and name not in expanded
    assert expanded.count(" windows ") == 1
    np.testing.assert_allclose(program(X), network(X), atol=0.05)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("steps [2, 1]", "steps [3, 1]", "the windows must fit"),
        ("taps [3, 2]", "taps [3, 1]", "the weights do not fit the channels"),
        ("dilations [1, 2]", "dilations [1]", "each axis needs"),
        ('"mul mul add_product"', '"mul mul add"', "the steps take 3 operands"),
        ('"mul mul add_product"', '"mul div add_product"', "a step is one of"),
        ("axes [3] centred", "axes [4] centred", "no such axis"),
    ],
)
def test_an_edit_that_would_leave_the_arrays_is_refused(graph, old, new, cause):
    text = graph.read_text()
    assert old in text
    graph.write_text(text.replace(old, new))
    with pytest.raises(qcc.Error, match=cause):
        qcc.compile(graph)
