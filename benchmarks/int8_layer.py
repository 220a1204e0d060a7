"""The fused int8 layer: gelu(x @ w * x_scale * w_scale + bias), with a float32 result."""

import math
import time

import numpy as np

import qcc
from benchmarks.tables import label, with_mean
from benchmarks.timing import atom_of, race
from qcc.inspection import limits

SHAPES = [
    (2, 8192, 128), (1, 4096, 4096), (16, 4096, 4096), (128, 384, 1536), (128, 768, 3072),
    (512, 1024, 4096), (1024, 1024, 1024), (197, 771, 1001),
]  # fmt: skip


class Layer:
    def __init__(self, m, k, n, largest=63):
        random = np.random.default_rng(0)
        self.x = random.integers(-128, 128, (m, k), dtype=np.int8)
        # Without a dot-product instruction the peers saturate on larger weights.
        self.w = random.integers(-largest, largest + 1, (k, n), dtype=np.int8)
        self.w_scale = (random.uniform(0.5, 1.5, n) / (largest * math.sqrt(k / 3))).astype(
            np.float32
        )
        self.bias = random.normal(size=n).astype(np.float32)
        self.x_scale = np.float32(1 / 74)

    def expected(self):
        y = self.x.astype(np.float64) @ self.w * self.w_scale * self.x_scale + self.bias
        return 0.5 * y * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)))

    def source(self):
        def layer(x, x_scale):
            y = (x @ self.w).astype("float32") * self.w_scale * x_scale[:, None] + self.bias
            return qcc.gelu(y, approximate="tanh")

        return layer, qcc.Spec(("m", len(self.w)), "int8"), qcc.Spec(("m",), "float32")

    def compile(self, threads, schedule=None, target="host"):
        return qcc.compile(*self.source(), threads=threads, schedule=schedule, target=target)

    def qcc(self, threads, **options):
        program, scales = self.compile(threads, **options), np.full(len(self.x), self.x_scale)
        return lambda: program(self.x, scales)

    def onednn(self, threads, unsigned):
        import torch

        torch.set_num_threads(threads)
        x = torch.from_numpy(self.x.view(np.uint8) ^ 128 if unsigned else self.x)
        packed = torch.ops.onednn.qlinear_prepack(torch.from_numpy(self.w.T.copy()), list(x.shape))
        scale, bias = torch.from_numpy(self.w_scale), torch.from_numpy(self.bias)
        zeros = torch.zeros(len(scale), dtype=torch.int64)
        arguments = x, float(self.x_scale), 128 * unsigned, packed, scale, zeros, bias, 1.0, 0
        return lambda: torch.ops.onednn.qlinear_pointwise(
            *arguments, torch.float32, "gelu", [], "tanh"
        )

    def onnx_runtime(self, threads, unsigned):
        import onnxruntime
        from onnx import helper, numpy_helper

        x = self.x.view(np.uint8) ^ 128 if unsigned else self.x
        constants = {
            "w": self.w, "x_scale": np.array(self.x_scale), "w_scale": self.w_scale,
            "x_zero": np.array(128 * unsigned, x.dtype), "bias": self.bias,
        }  # fmt: skip
        inputs = ["x", "w", "x_scale", "w_scale", "x_zero", "", "bias"]
        graph = helper.make_graph(
            [
                helper.make_node("MatMulIntegerToFloat", inputs, ["y"], domain="com.microsoft"),
                helper.make_node("FastGelu", ["y"], ["out"], domain="com.microsoft"),
            ],
            "layer",
            [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
            [helper.make_tensor_value_info("out", 1, None)],
            [numpy_helper.from_array(array, name) for name, array in constants.items()],
        )
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        return lambda: session.run(None, {"x": x})[0]


def checked(layer, contenders):
    expected = layer.expected()
    for name, call in contenders.items():
        error = np.abs(np.asarray(call()) - expected).max()
        assert error < 1e-3, f"{name} is wrong by {error}"
    return contenders


PEERS = {"onednn": Layer.onednn, "ort": Layer.onnx_runtime}


def _with_limits(layer):
    """Calls of qcc and of its atom alone, and how long the layer's work takes in the latter."""
    loop, operations = limits.multiplier(atom_of(layer.compile(1)))
    calls = checked(layer, {"qcc": layer.qcc(1)}) | {"atom": loop}
    return calls, 2 * len(layer.x) * layer.w.size / operations


def faster_form(make, layer, threads):
    """A peer gets whichever of int8 and uint8 activations it is faster on. oneDNN can be thousands
    of times slower on int8, so a few rows decide."""
    few = Layer(min(len(layer.x), 2), min(len(layer.w), 512), min(layer.w.shape[1], 512))
    seconds = race({unsigned: make(few, threads, unsigned) for unsigned in (0, 1)}, rounds=3)
    return make(layer, threads, min(seconds, key=seconds.get))


def against_peers(m, k, n):
    layers = {"": Layer(m, k, n), "full_": Layer(m, k, n, largest=127)}  # by their fields' prefix
    calls = {peer: faster_form(make, layers[""], 1) for peer, make in PEERS.items()}
    calls, loops = checked(layers[""], calls) | {"read": limits.reader(k * n)}, {}
    for prefix, layer in layers.items():
        own, loops[prefix] = _with_limits(layer)
        calls |= {prefix + name: call for name, call in own.items()}
    seconds = race(calls, rounds=15)
    row = {"case": label(m, k, n)} | {f"{peer}_us": 1e6 * seconds[peer] for peer in PEERS}
    for prefix in layers:
        ours, multiplying = seconds[f"{prefix}qcc"], loops[prefix] * seconds[f"{prefix}atom"]
        row[f"{prefix}qcc_us"] = 1e6 * ours
        row[f"{prefix}speedup"] = min(seconds[peer] for peer in PEERS) / ours
        row[f"{prefix}share"] = max(multiplying, seconds["read"]) / ours
        if seconds["read"] > multiplying:
            row[f"{prefix}bound"] = "read"
    return row


def scaling(shapes):
    calls, costs = {}, {}
    for shape in shapes:
        layer, start = Layer(*shape), time.perf_counter()
        program = layer.compile(1)
        costs[shape] = {
            "compile_s": time.perf_counter() - start,
            "workspace_kib": program.workspace_size(m=shape[0]) // 1024,
        }
        calls |= checked(layer, {(shape, threads): layer.qcc(threads) for threads in (1, 2)})
    # A shared machine's second core can be busy for seconds, so all shapes run in one long race.
    best = race(calls, rounds=20)
    return [{"case": label(*s), "speedup": best[s, 1] / best[s, 2]} | costs[s] for s in shapes]


def call_overhead():
    array = np.ones(1, np.float32)
    one, nine = (qcc.compile(lambda *xs: sum(xs[1:], xs[0]), *[array] * n) for n in (1, 9))
    seconds = race({1: lambda: one(array), 9: lambda nine_arrays=[array] * 9: nine(*nine_arrays)})
    return {"first_us": 1e6 * seconds[1], "further_us": 1e6 * (seconds[9] - seconds[1]) / 8}


def report(shapes=SHAPES):
    yield "call", [call_overhead()]
    rows = scaling(shapes)
    yield "scaling", rows
    first, *others = (row["speedup"] for row in rows)
    if others:
        yield "threads", [{"first": first, "lowest": min(others), "highest": max(others)}]
    yield "layer", with_mean([against_peers(*s) for s in shapes], "speedup", "full_speedup")
