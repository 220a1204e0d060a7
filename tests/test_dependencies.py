"""A smoke test of what qcc needs from each dependency. `.ci/floors` runs it on the oldest ones."""

import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import qcc
from qcc.frontend.model_file import OLDEST_ONNX
from tests.support.data import BF16, assert_same_bits, integers, product


class Foreign:
    """Another library's tensor, which only DLPack can reach."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


def test_a_quantized_layer_is_saved_loaded_and_written_through_dlpack(random, here):
    w, x = integers(random, (70, 35)) >> 4, integers(random, (9, 70))
    qcc.compile(lambda x: x @ w.astype("int4"), qcc.Spec(("m", 70), "int8")).save("p.qcc")
    qcc.load("p.qcc")(Foreign(x), out=Foreign(out := np.zeros((9, 35), np.int32)))
    assert_same_bits(out, product(x, w))


def test_an_einsum_of_three_in_bfloat16(random):
    arrays = [random.integers(-3, 4, shape).astype(BF16) for shape in ((2, 3), (3, 4), (4, 5))]

    def chain(a, b, c):
        return qcc.einsum("ij,jk,kl->il", a, b, c)

    expected = np.linalg.multi_dot([array.astype("f4") for array in arrays])
    assert np.array_equal(qcc.compile(chain, *arrays)(*arrays), expected)
    assert np.array_equal(qcc.evaluate(chain, *arrays), expected)


def model(nodes, initializers=()):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [3]) for name in "xy")
    graph = helper.make_graph(nodes, "g", [x], [y], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


@pytest.mark.parametrize(
    ("narrow", "given", "expected"),
    [
        (TensorProto.BFLOAT16, [1 + 2**-10, 257, -3], [1, 256, -3]),
        (TensorProto.INT4, [1.25, -2.25, 7], [1, -2, 7]),
    ],
)
def test_onnx_casts_to_narrow_types(narrow, given, expected):
    casts = [
        helper.make_node("Cast", ["x"], ["narrow"], to=narrow),
        helper.make_node("Cast", ["narrow"], ["y"], to=TensorProto.FLOAT),
    ]
    assert qcc.compile(model(casts))(np.array(given, np.float32)).tolist() == expected


@pytest.mark.parametrize("narrow", [TensorProto.BFLOAT16, TensorProto.INT4])
def test_onnx_constants_of_narrow_types(narrow):
    nodes = [
        helper.make_node("Cast", ["w"], ["wide"], to=TensorProto.FLOAT),
        helper.make_node("Add", ["x", "wide"], ["y"]),
    ]
    program = qcc.compile(model(nodes, [helper.make_tensor("w", narrow, [3], [-8, 7, 2])]))
    assert program(np.ones(3, np.float32)).tolist() == [-7, 8, 3]


def test_an_onnx_below_the_declared_floor_is_refused(monkeypatch):
    declared = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    floor = "onnx>={}.{}".format(*OLDEST_ONNX)
    assert declared["project"]["optional-dependencies"]["onnx"] == [floor]
    monkeypatch.setattr(onnx, "__version__", "1.18.0")
    with pytest.raises(qcc.Error, match=f"onnx 1.18.0 .*{floor}"):
        qcc.compile(model([helper.make_node("Relu", ["x"], ["y"])]))
