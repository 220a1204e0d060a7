"""ONNX's own tests of each operator, as the onnx package generates them."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import qcc
from qcc.frontend.onnx.operation import OPERATORS

pytestmark = pytest.mark.slow

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from onnx.backend.test.case.node import collect_testcases

    CASES = [
        case
        for case in collect_testcases(None)
        if len(case.model.graph.node) == 1 and case.model.graph.node[0].op_type in OPERATORS
    ]

KNOWN_WHEN_COMPILING = {
    "Reshape": 1, "Expand": 1, "Squeeze": 1, "Unsqueeze": 1, "Slice": 1, "Split": 1, "Range": 0,
    "ReduceMean": 1, "ReduceSum": 1, "ReduceMax": 1, "ReduceMin": 1, "ConstantOfShape": 0,
    "CumSum": 1,
}  # fmt: skip
"""From which input on, an operator's are shapes or axes."""

REASONS = [
    r"element type (FLOAT8\w+|FLOAT6\w+|FLOAT4E2M1|U?INT2|UINT4|STRING) is not supported",
    "it must be a tensor of known rank",  # a sequence or an optional
]
"""All that may be refused. docs/onnx.md lists them."""


def as_array(value):
    return (
        numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    )


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_node(case):
    model, (inputs, outputs) = onnx.ModelProto(), case.data_sets[0]
    model.CopyFrom(case.model)
    node = model.graph.node[0]
    given = dict(zip((item.name for item in model.graph.input), inputs, strict=True))
    for name in filter(None, node.input[KNOWN_WHEN_COMPILING.get(node.op_type, 99) :]):
        model.graph.initializer.append(numpy_helper.from_array(as_array(given.pop(name)), name))
    try:
        program = qcc.compile(model)
    except qcc.Error as error:
        assert any(re.search(reason, str(error)) for reason in REASONS), error
        return
    results = program(*map(as_array, given.values()))
    for actual, expected in zip(
        results if outputs[1:] else [results], map(as_array, outputs), strict=True
    ):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind in "iub":
            np.testing.assert_array_equal(actual, expected)
        else:
            rtol = 2**-6 if expected.dtype == "bfloat16" else case.rtol  # as ONNX's own runner
            np.testing.assert_allclose(actual.astype("f8"), expected.astype("f8"), rtol, case.atol)
