"""ONNX's own tests of each operator, as the onnx package generates them. Each is run as it is.

All are evaluated, and every fourth is compiled. With QCC_TEST_SEEDS set, every one is compiled.
No operator may pass fewer than `node_counts.json` says, which `python -m tests.recount` writes.
"""

import os
import re
import warnings
from collections import Counter, defaultdict
from functools import cache

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import qcc
from tests.support.floors import ONNX_NODES

pytestmark = pytest.mark.slow
SHARES = 8
CAUSES = [
    r"element type \w+ is not supported", "unsupported operators",
    r"operator \w+ is not",
    "must be a constant", "at most 8 cases", "training mode", "1 to 3 spatial axes",
    "ONNX Runtime disagree", "from opset 9 on",
]  # fmt: skip
"""What a refusal may say. docs/onnx.md lists these causes."""


@cache
def cases():
    """Returns each operator's cases of one node on plain tensors. Generating them takes seconds."""
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        every = collect_testcases(None)
    found = defaultdict(list)
    for case in every:
        graph = case.model.graph
        is_plain = all(item.type.HasField("tensor_type") for item in (*graph.input, *graph.output))
        if is_plain and "expanded" not in case.name:
            found[graph.node[-1].op_type].append(case)
    return found


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return numpy_helper.to_array(value) if is_proto else np.asarray(value)


def with_constants(case):
    """Returns the model with all inputs but its first as initializers."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for item, value in list(zip(model.graph.input, case.data_sets[0][0], strict=True))[1:]:
        model.graph.initializer.append(numpy_helper.from_array(as_array(value), item.name))
    return model


def check(case, model, inputs, compiles):
    outputs, arrays = case.data_sets[0][1], list(map(as_array, inputs))
    results = qcc.compile(model)(*arrays) if compiles else qcc.evaluate(model, *arrays)
    pairs = zip(results if outputs[1:] else [results], map(as_array, outputs), strict=True)
    for actual, expected in pairs:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if case.model.graph.node[-1].op_type == "Bernoulli":  # it expects one generator's draws
            assert set(actual.flat) <= {0, 1}
        elif "dft_inverse" in case.name:  # it expects float32's rounding error, where 0 is right
            exact = np.fft.ifft(arrays[0].astype("f8").view("c16"), axis=1).view("f8")
            np.testing.assert_allclose(actual, exact, case.rtol, case.atol)
        elif expected.dtype.kind in "iub":
            np.testing.assert_array_equal(actual, expected)
        else:
            rtol = 2**-6 if expected.dtype == "bfloat16" else case.rtol  # as ONNX's own runner
            np.testing.assert_allclose(actual.astype("f8"), expected.astype("f8"), rtol, case.atol)


def outcome(case, compiles):
    inputs = case.data_sets[0][0]
    for name, make, given in ("passes", lambda: case.model, inputs), (
        "passes with constants", lambda: with_constants(case), inputs[:1]
    ):  # fmt: skip
        try:
            check(case, make(), given, compiles)
            return name
        except qcc.Error as error:
            assert any(re.search(cause, str(error)) for cause in CAUSES), str(error)
            if "constant" not in str(error):
                break
    return "refused"


def count(operators, compiled_every=0):
    """Returns how many of each operator's cases have each outcome. A wrong result raises."""
    counts, failures = {operator: Counter() for operator in operators}, {}
    own = [(operator, case) for operator in operators for case in cases()[operator]]
    for number, (operator, case) in enumerate(own):
        try:
            counts[operator][outcome(case, compiled_every and number % compiled_every == 0)] += 1
        except Exception as error:
            error.add_note(f"in {case.name}")
            failures[case.name] = error
    if failures:
        raise ExceptionGroup(", ".join(failures), list(failures.values()))
    return {
        operator: {
            "cases": found.total(),
            "pass": found["passes"],
            "pass with constants": found["passes"] + found["passes with constants"],
        }
        for operator, found in counts.items()
    }


@pytest.mark.parametrize("share", range(SHARES))
def test_none_is_wrong_and_none_is_lost(share):
    operators = sorted({*cases(), *ONNX_NODES.read()})[share::SHARES]
    counts = count(operators, compiled_every=1 if "QCC_TEST_SEEDS" in os.environ else 4)
    assert ONNX_NODES.shortfalls(counts) == []
