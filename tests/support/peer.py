"""ONNX Runtime, as the reference for what a model means."""

import numpy as np
import onnx
import onnxruntime


def results_of(model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if isinstance(model, onnx.ModelProto):
        model.ir_version = 10
        model = model.SerializeToString()
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    given = {item.name: inputs[item.name] for item in session.get_inputs()}
    return given, session.run(None, given)


def assert_agrees(program, model, inputs, tolerance=1e-5):
    """The tolerance is a share of each result's largest element."""
    given, expected = results_of(model, inputs)
    results = program(*given.values())
    for actual, wanted in zip(results if expected[1:] else [results], expected, strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        bound = tolerance * np.abs(wanted.astype(float)).max(initial=0)
        np.testing.assert_allclose(actual.astype(float), wanted.astype(float), 0, bound)
