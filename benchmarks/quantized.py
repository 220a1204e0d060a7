"""Int4, groups, zero points and the other forms of the layer, on one thread."""

import numpy as np

import qcc
from benchmarks.tables import label
from benchmarks.timing import atom_of, race
from qcc.inspection import limits

GROUP = 32
GROUPED_SHAPES = [(1, 4096, 4096), (64, 4096, 4096), (128, 768, 3072)]
RANDOM = np.random.default_rng(0)


def matmul_n_bits(codes, scales, level=4):
    """ONNX Runtime's int4 matmul. At level 4 it quantizes the activations, and at 0 not."""
    import onnxruntime
    from onnx import helper, numpy_helper

    (k, n), nibbles = codes.shape, (codes.T + 8).astype(np.uint8)
    packed = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).reshape(n, k // GROUP, GROUP // 2)
    options = {"K": k, "N": n, "bits": 4, "block_size": GROUP, "accuracy_level": level}
    graph = helper.make_graph(
        [
            helper.make_node(
                "MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", **options
            )
        ],
        "layer",
        [helper.make_tensor_value_info("x", 1, ["m", k])],
        [helper.make_tensor_value_info("y", 1, None)],
        [numpy_helper.from_array(packed, "w"), numpy_helper.from_array(scales.T.ravel(), "s")],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    session = onnxruntime.InferenceSession(model, settings)
    return lambda x: session.run(None, {"x": x})[0]


def grouped_layer(codes, scales, schedule=None):
    w = codes.astype("int4")

    def layer(x):
        q, scale = qcc.quantize_rows(x)
        return qcc.ops.grouped_quant_matmul(q, w, scale, scales, group_size=GROUP)

    return qcc.compile(layer, qcc.Spec(("m", len(w)), "float32"), threads=1, schedule=schedule)


def beside_peer(shape, ours, theirs):
    times = {"qcc_us": 1e6 * ours, "peer_us": 1e6 * theirs}
    return {"case": label(*shape), **times, "speedup": theirs / ours}


def grouped():
    rows = []
    for m, k, n in GROUPED_SHAPES:
        codes, x = RANDOM.integers(-8, 8, (k, n), np.int8), RANDOM.normal(size=(m, k)).astype("f4")
        scales = RANDOM.uniform(0.5, 1, (k // GROUP, n)).astype(np.float32)
        exact = x @ (codes * scales.repeat(GROUP, 0))
        layers = {"qcc": grouped_layer(codes, scales), "peer": matmul_n_bits(codes, scales)}
        for layer in layers.values():
            assert np.linalg.norm(layer(x) - exact) < 0.02 * np.linalg.norm(exact)
        calls = {name: lambda f=layer, x=x: f(x) for name, layer in layers.items()}
        loop, operations = limits.multiplier(atom_of(layers["qcc"]))
        ours, theirs, bare = race(calls | {"atom": loop}).values()
        limit = operations / bare
        rows.append(beside_peer((m, k, n), ours, theirs) | {"share": 2 * m * k * n / ours / limit})
    return rows


def _calls(functions, *inputs):
    programs = {name: qcc.compile(f, *inputs, threads=1) for name, f in functions.items()}
    for name, program in programs.items():
        assert np.array_equal(program(*inputs), qcc.evaluate(functions[name], *inputs)), name
    return {name: lambda p=program: p(*inputs) for name, program in programs.items()}


def beyond_the_cache():
    x = RANDOM.integers(-128, 128, (1, 8192), np.int8)
    w = RANDOM.integers(-8, 8, (16384, 8192), np.int8)
    narrow = w.astype("int4")
    seconds = race(_calls({8: lambda x: x @ w.T, 4: lambda x: x @ narrow.T}, x))
    return [{"case": label(*x.shape, len(w)), "speedup": seconds[8] / seconds[4]}]


def extras():
    x, w = (RANDOM.integers(-128, 128, s, np.int8) for s in ((2, 128, 768), (2, 768, 3072)))
    scale = RANDOM.uniform(1e-4, 2e-4, 3072).astype("f4")
    zeros = RANDOM.integers(-9, 9, 3072, np.int8)
    forms = {
        "Plain": lambda x: qcc.ops.quant_matmul(x, w[0], scale, out_dtype="float32"),
        "Zero points on both sides": lambda x: (
            qcc.matmul(x, w[0], a_zero_point=3, b_zero_point=zeros).astype("float32") * scale
        ),
        "A batch of two weights": lambda x: qcc.ops.quant_matmul(x, w, scale, out_dtype="float32"),
        "An int8 result": lambda x: qcc.ops.quant_matmul(x, w[0], scale, out_dtype="int8"),
    }
    seconds = race(_calls(forms, x))
    plain = seconds.pop("Plain")
    return [{"case": name, "extra": time / plain - 1} for name, time in seconds.items()]


def run_time_weights():
    import torch

    torch.set_num_threads(1)
    rows = []
    for m, k, n in ((1, 4096, 4096), (128, 768, 3072)):
        x = RANDOM.integers(-128, 128, (m, k), np.int8)
        w = RANDOM.integers(-63, 64, (k, n), np.int8)
        for order, stored, view in (
            ("(k, n)", w, lambda w: w),
            ("(n, k)", w.T.copy(), lambda w: w.T),
        ):
            calls = _calls({"qcc": lambda x, w, view=view: x @ view(w)}, x, stored)
            tensors = torch.from_numpy(x), view(torch.from_numpy(stored))
            assert np.array_equal(torch._int_mm(*tensors), calls["qcc"]())
            ours, theirs = race(
                calls | {"peer": lambda t=tensors: torch._int_mm(*t)}, rounds=5
            ).values()
            rows.append(beside_peer((m, k, n), ours, theirs) | {"order": order})
    return rows


def report():
    yield "grouped", grouped()
    yield "per_column", beyond_the_cache()
    yield "forms", extras()
    yield "run_time", run_time_weights()
