"""Files that protobuf can read, and that are no valid models."""

import numpy as np
import onnx
import pytest

import qcc
from tests.support.transformer import Builder


def model():
    b = Builder(19)
    padded = b.Pad(b.input("INPUT", "f4", ["SIZE"]), np.int64([1, 1]), mode="edge", name="NODE")
    made = b.model(b.Mul(padded, np.float32([2])))
    made.graph.node[-1].output[0] = made.graph.output[0].name = "RESULT"
    made.doc_string = "PROSE"
    return made


def spoiled(here, word):
    content = model().SerializeToString()
    assert word in content
    (here / "model.onnx").write_bytes(content.replace(word, b"\xff" + word[1:]))
    return "model.onnx"


@pytest.mark.parametrize("word", [b"INPUT", b"SIZE", b"NODE", b"RESULT", b"Pad", b"mode", b"v0"])
def test_a_name_that_is_not_utf8(here, word):
    with pytest.raises(qcc.Error, match=r"model\.onnx: .* is not UTF-8"):
        qcc.compile(spoiled(here, word))


def test_prose_may_be_in_any_encoding(here):
    assert qcc.evaluate(spoiled(here, b"PROSE"), np.float32([1])).tolist() == [2, 2, 2]


def test_a_value_that_is_defined_twice():
    made = model()
    made.graph.node[0].output[0] = made.graph.node[1].input[0] = "INPUT"
    with pytest.raises(qcc.Error, match="'INPUT' is defined 2 times"):
        qcc.compile(made)


def test_external_data_of_another_length(here):
    onnx.save(model(), "model.onnx", save_as_external_data=True, size_threshold=0)
    made = onnx.load("model.onnx", load_external_data=False)
    made.graph.initializer[0].dims[0] = 1
    (here / "model.onnx").write_bytes(made.SerializeToString())
    with pytest.raises(qcc.Error, match="has 16 bytes, and needs 8"):
        qcc.compile("model.onnx")
