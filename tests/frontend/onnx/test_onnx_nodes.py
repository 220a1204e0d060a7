"""ONNX's own tests of each operator, as the onnx package generates them."""

import re
import warnings
from collections import defaultdict
from functools import cache

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import qcc
from qcc.frontend.onnx.operation import OPERATORS

pytestmark = pytest.mark.slow

KNOWN_WHEN_COMPILING = {
    "Reshape": 1, "Expand": 1, "Squeeze": 1, "Unsqueeze": 1, "Slice": 1, "Split": 1, "Range": 0,
    "ReduceMean": 1, "ReduceSum": 1, "ReduceMax": 1, "ReduceMin": 1, "ConstantOfShape": 0,
    "CumSum": 1, "ReduceProd": 1,
}  # fmt: skip
"""From which input on, an operator's are shapes or axes."""

MISSING_TYPES = {
    "FLOAT8E4M3FN": "e4m3fn", "FLOAT8E4M3FNUZ": "e4m3fnuz", "FLOAT8E5M2": "e5m2",
    "FLOAT8E5M2FNUZ": "e5m2fnuz", "FLOAT8E8M0": "e8m0", "FLOAT6E2M3": "float6e2m3",
    "FLOAT6E3M2": "float6e3m2", "FLOAT4E2M1": "float4e2m1", "UINT4": "uint4", "INT2": "int2",
    "UINT2": "uint2", "STRING": "string",
}  # fmt: skip
"""The element types that qcc lacks, and their spelling in the names of cases other than casts."""

REFUSED = {
    rf"test_(cast(like)?(_\w+)?_{name}|((de)?quantizelinear|equal)_{spelling})(_\w+)?": (
        f"the element type {name} is not supported"
    )
    for name, spelling in MISSING_TYPES.items()
} | {
    "test_identity_(sequence|opt)": "it must be a tensor of known rank",
}
"""The names of the cases that must be refused, and the cause. Every other case must pass. These are
patterns because each version of onnx has other cases. docs/onnx.md lists the causes."""


@cache
def cases_by_operator():
    """Generating the cases takes seconds, so it is left until a test needs them."""
    found = defaultdict(list)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        for case in collect_testcases(None):
            if len(case.model.graph.node) == 1:
                found[case.model.graph.node[0].op_type].append(case)
    return found


def as_array(value):
    return (
        numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    )


def check(case):
    model, (inputs, outputs) = onnx.ModelProto(), case.data_sets[0]
    model.CopyFrom(case.model)
    node = model.graph.node[0]
    given = dict(zip((item.name for item in model.graph.input), inputs, strict=True))
    for name in filter(None, node.input[KNOWN_WHEN_COMPILING.get(node.op_type, 99) :]):
        model.graph.initializer.append(numpy_helper.from_array(as_array(given.pop(name)), name))
    causes = [cause for names, cause in REFUSED.items() if re.fullmatch(names, case.name)]
    try:
        program = qcc.compile(model)
    except qcc.Error as error:
        if any(cause in str(error) for cause in causes):
            return
        raise
    assert not causes, "this case now compiles, so take it out of REFUSED"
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


@pytest.mark.parametrize("operator", [name for name in OPERATORS if "." not in name])
def test_an_operator(operator):
    if not (cases := cases_by_operator()[operator]):
        pytest.skip(f"onnx {onnx.__version__} has no cases of it")
    failures = {}
    for case in cases:
        try:
            check(case)
        except Exception as error:
            error.add_note(f"in {case.name}")
            failures[case.name] = error
    if failures:
        raise ExceptionGroup(", ".join(failures), list(failures.values()))
