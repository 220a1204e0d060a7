"""What every report shares."""

import re

import numpy as np

from qcc import targets
from qcc.inspection.timing import race

__all__ = ["atom_of", "onnx_runtime", "race", "session_of"]


def atom_of(program):
    return targets.find(program.target).atom(re.search(r'atom "(.*?)"', program.ir("legalize"))[1])


def session_of(model, threads=1):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def onnx_runtime(nodes, inputs, constants, dtype):
    """Returns a session on one thread, for nodes that give `y`."""
    from onnx import helper, numpy_helper

    def described(name, dtype, shape=None):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)

    given = [described(name, array.dtype, array.shape) for name, array in inputs.items()]
    tensors = [numpy_helper.from_array(np.asarray(a), name) for name, a in constants.items()]
    graph = helper.make_graph(nodes, "layer", given, [described("y", dtype)], tensors)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    return session_of(model.SerializeToString())
