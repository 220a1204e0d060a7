"""An LSTM that is written with `qcc.scan`, against the built-in ones of its peers."""

import numpy as np

import qcc
from benchmarks.tables import label
from benchmarks.timing import onnx_runtime, race

CASES = [(256, 200, 1), (256, 200, 16), (64, 1000, 1), (512, 50, 4)]
"""The width, the steps and the batch."""


def lstm(xs, input_weights, hidden_weights, bias):
    """The gates are in PyTorch's order."""

    def step(state, x):
        hidden, cell = state
        i, f, g, o = np.split(x @ input_weights.T + bias + hidden @ hidden_weights.T, 4, axis=-1)
        cell = qcc.sigmoid(f) * cell + qcc.sigmoid(i) * np.tanh(g)
        hidden = qcc.sigmoid(o) * np.tanh(cell)
        return (hidden, cell), hidden

    zeros = np.zeros((xs.shape[1], hidden_weights.shape[1]), np.float32)
    return qcc.scan(step, (zeros, zeros), xs)[1]


def with_pytorch(xs, *weights):
    import torch

    torch.set_num_threads(1)
    layer, given = torch.nn.LSTM(xs.shape[-1], xs.shape[-1]).requires_grad_(False), torch.tensor(xs)
    for parameter, value in zip(layer.parameters(), (*weights, 0 * weights[-1]), strict=True):
        parameter.copy_(torch.tensor(value))
    return torch.inference_mode()(lambda: layer(given)[0].numpy())


def with_onnx_runtime(xs, *weights):
    from onnx import helper

    width = xs.shape[-1]
    w, r, b = (np.concatenate([np.split(v, 4)[n] for n in (0, 3, 1, 2)])[None] for v in weights)
    node = helper.make_node("LSTM", ["x", "w", "r", "b"], ["y"], hidden_size=width)
    constants = {"w": w, "r": r, "b": np.concatenate([b, 0 * b], 1)}
    session = onnx_runtime([node], {"x": xs}, constants, xs.dtype)
    return lambda: session.run(None, {"x": xs})[0][:, 0]


def row(width, steps, batch):
    random = np.random.default_rng(0)
    xs = random.normal(size=(steps, batch, width)).astype(np.float32)
    shapes = (4 * width, width), (4 * width, width), (4 * width,)
    weights = [random.normal(0, width**-0.5, shape).astype(np.float32) for shape in shapes]
    program = qcc.compile(lambda xs: lstm(xs, *weights), xs, threads=1)
    contenders = {
        "qcc": lambda: program(xs),
        "pytorch": with_pytorch(xs, *weights),
        "onnx_runtime": with_onnx_runtime(xs, *weights),
    }
    for call in contenders.values():
        np.testing.assert_allclose(call(), program(xs), atol=1e-4)
    times = {name: 1e3 * seconds for name, seconds in race(contenders).items()}
    ratio = min(times["pytorch"], times["onnx_runtime"]) / times["qcc"]
    return {"case": label(width, steps, batch), "ratio": ratio} | times


def report():
    yield "lstm", [row(*case) for case in CASES]
