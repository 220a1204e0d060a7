"""`qcc.onnx.InferenceSession`, against the one that it stands in for."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from onnx.parser import parse_model

import qcc

TEXT = """
<ir_version: 10, opset_import: ["" : 20], producer_name: "me", model_version: 3, doc_string: "Sums">
g (float[n, 2] "x:0", int64[?] "out") => (float[n, 2] "y/0", int64 total) <float[2] w = {1, 2}> {
  "y/0" = Mul("x:0", w)
  total = ReduceSum<keepdims = 0>("out")
}"""
FEED = {"out": np.int64([1, 2]), "x:0": [[1.0, 2.0]]}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    helper.set_model_props(model := parse_model(TEXT), {"character": "a\nb"})
    (path := tmp_path_factory.mktemp("m") / "m.onnx").write_bytes(model.SerializeToString())
    return path


def described(session):
    meta, items = session.get_modelmeta(), (*session.get_inputs(), *session.get_outputs())
    fields = [getattr(meta, name) for name in qcc.onnx.ModelMetadata.__annotations__]
    return fields, [(item.name, item.type, item.shape) for item in items], session.get_providers()


@pytest.mark.parametrize("form", ["path", "bytes", "another suffix"])
def test_it_answers_as_onnx_runtime_does(form, path, tmp_path):
    (other := tmp_path / "m.bin").write_bytes(path.read_bytes())
    source = {"path": str(path), "bytes": path.read_bytes()}.get(form, other)
    (options := onnxruntime.SessionOptions()).intra_op_num_threads = 1
    kinds = qcc.onnx.InferenceSession, onnxruntime.InferenceSession
    ours, theirs = (kind(source, options, [("CPUExecutionProvider", {})]) for kind in kinds)
    assert described(ours) == described(theirs) and ours.program.threads == 1
    for names in None, [], ["total"], ["total", "y/0"]:
        for pair in zip(ours.run(names, FEED), theirs.run(names, FEED), strict=True):
            np.testing.assert_array_equal(*pair, strict=True)


def test_what_it_refuses(path):
    session = qcc.onnx.InferenceSession(path)
    for names, feed, message in [
        (["z"], FEED, "and not 'z'"), (None, {"out": [1]}, "missing 'x:0'"),
        (None, FEED | {"w": 1}, "'w' is not one"),
        (None, FEED | {"x:0": np.ones((1, 3), "f4")}, "shape"),
    ]:  # fmt: skip
        with pytest.raises(ValueError, match=message):
            session.run(names, feed)
    with pytest.raises(qcc.Error, match="not a readable"):
        qcc.onnx.InferenceSession(b"words")
    with pytest.warns(Warning, match="target= chooses"):
        qcc.onnx.InferenceSession(path, providers=["CUDAExecutionProvider"])


def test_it_imports_no_onnx_runtime(path):
    code = "import sys, qcc; qcc.onnx.InferenceSession(sys.argv[1]);"
    code += "assert 'onnxruntime' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, path], check=True)
