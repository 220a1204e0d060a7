"""What ONNX Runtime's quantizers, optimizer and exporter write, against ONNX Runtime."""

import re
from functools import partial

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import qcc
from tests.support.data import integers
from tests.support.peer import assert_agrees
from tests.support.transformer import Builder

OURS = {"domain": "com.microsoft"}


def normal(random, *shape):
    return random.standard_normal(shape, np.float32)


def network(random):
    b = Builder(17)

    def conv(x, channels, outputs, taps):
        w = normal(random, outputs, channels, taps, taps) / taps / channels**0.5
        return b.Conv(x, w, normal(random, outputs), pads=[taps // 2] * 4)

    x = b.input("x", "float32", ["batch", 3, 10, 10])
    x = b.MaxPool(b.Relu(conv(x, 3, 8, 3)), kernel_shape=[2, 2], strides=[2, 2])
    x = b.Flatten(b.GlobalAveragePool(b.Relu(b.Add(conv(x, 8, 8, 1), x))))
    model = b.model(b.Gemm(x, normal(random, 5, 8), normal(random, 5), transB=1))
    model.graph.output[0].type.tensor_type.elem_type, model.ir_version = 1, 10
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.sweep("form")
@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_a_quantized_network_runs_in_integers(form, here, random):
    """Weights have 7 bits, so that ONNX Runtime does not saturate."""
    batches = iter([{"x": normal(random, 4, 3, 10, 10)}])
    reader = type("Reader", (), {"get_next": lambda _: next(batches, None)})()
    onnx.save(network(random), "float.onnx")
    if form == "dynamic":
        quantization.quantize_dynamic("float.onnx", "int.onnx", reduce_range=True)
    else:
        options = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True}
        layout = quantization.QuantFormat[form]
        quantization.quantize_static(
            "float.onnx", "int.onnx", reader, layout, reduce_range=True, **options
        )
    program = qcc.compile("int.onnx")
    assert_agrees(program, "int.onnx", {"x": normal(random, 3, 3, 10, 10)}, 0.02)
    assert re.findall(r"qcc.(?:conv|matmul).*<(\w+)\[", program.ir()) == ["i32"] * 3
    if form != "dynamic":  # the pool and the Gemm's rows are summed, and no convolution's windows
        assert len(re.findall(r"fuses .*\bsum\b", program.explain())) <= 2


def skip_norms(b, given, random):
    x, w = given("x", normal(random, 2, 3, 8)), normal(random, 8)
    y, _, _, total = b.SkipLayerNormalization(x, b.Neg(b.Abs(x)), w, -w, w / 2, outputs=4, **OURS)
    z = b.SkipSimplifiedLayerNormalization(y, total, w, **OURS)
    z = b.FastGelu(b.BiasGelu(b.SimplifiedLayerNormalization(z, w), w, **OURS), w, **OURS)
    return [b.QuickGelu(z, alpha=1.3, **OURS)]


def bert(b, given, random):
    ids, mask = given("ids", random.integers(2, size=(2, 5), dtype="i4")), np.tri(2, 5, 3, "i4")
    tables, w = (normal(random, rows, 8) for rows in (9, 6, 2)), normal(random, 8)
    x, ends = b.EmbedLayerNormalization(
        ids, ids, *tables, w, -w, given("mask", mask), outputs=2, **OURS
    )
    return [
        b.Attention(x, normal(random, 8, 24) / 3, normal(random, 24), ends, num_heads=2, **OURS)
    ]


def decoder(b, given, random):
    x, past = given("x", normal(random, 2, 3, 8)), given("past", normal(random, 2, 2, 2, 4, 4))
    mask, w = given("mask", np.tri(2, 7, 5, "i4")), normal(random, 8, 24) / 3
    return b.Attention(x, w, w[0], mask, past, num_heads=2, unidirectional=1, outputs=2, **OURS)


def cross_attention(b, given, random):
    q, k, v = (
        given(name, normal(random, 2, n, 8)) for name, n in zip("qkv", (3, 5, 5), strict=True)
    )
    mask, bias = given("mask", np.tri(2, 5, 2, "i4")), normal(random, 1, 2, 3, 5)
    return [b.MultiHeadAttention(q, k, v, normal(random, 24), mask, bias, num_heads=2, **OURS)]


def grouped(past, new, lengths, b, given, random, shares_cache=False):
    q, added = given("q", normal(random, len(lengths), new, 64)), 0 if shares_cache else new
    k, v = (given(name, normal(random, len(lengths), added, 32)) for name in "kv")
    caches = (given(name, normal(random, len(lengths), 2, past, 16)) for name in ("keys", "values"))
    sizes = given("ends", np.int32(lengths) - 1), given("total", np.array(past + added, "i4"))
    options = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": 4}
    tables = normal(random, 2, 12, 8) / 2
    return b.GroupQueryAttention(q, k, v, *caches, *sizes, *tables, outputs=3, **options, **OURS)


def rotary(b, given, random):
    x, start = given("x", normal(random, 2, 3, 16)), given("start", np.int64([2]))
    options = {"interleaved": 1, "num_heads": 2, "rotary_embedding_dim": 4}
    return [b.RotaryEmbedding(x, start, *normal(random, 2, 9, 2), **options, **OURS)]


def lookups(b, given, random):
    ids, scales = given("ids", np.int64([[4, -1, 0]])), normal(random, 5, 3)
    words, points = integers(random, (5, 24), "uint8"), integers(random, (5, 2), "uint8")
    codes = random.integers(16, size=(5, 48)).astype(ml_dtypes.uint4)
    return [
        b.GatherBlockQuantized(words, ids, scales, points, block_size=16, **OURS),
        b.GatherBlockQuantized(codes, ids, scales, block_size=16, **OURS),
    ]


CASES = {
    case.__name__: case for case in (skip_norms, bert, decoder, cross_attention, rotary, lookups)
}
CASES |= {"prompt": partial(grouped, 0, 6, [6]), "steps": partial(grouped, 6, 1, [7, 3])}
CASES |= {
    "prompt on a shared cache": partial(grouped, 6, 6, [6, 4], shares_cache=True),
    "steps on a shared cache": partial(grouped, 7, 1, [7, 3], shares_cache=True),
    "chunk on a shared cache": partial(grouped, 7, 3, [7], shares_cache=True),
}


@pytest.mark.parametrize("how", ["evaluated", pytest.param("compiled", marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
def test_a_fused_operator(case, how, random):
    b, inputs = Builder(21), {}

    def given(name, array):
        inputs[name] = array
        return b.input(name, array.dtype, array.shape)

    model = b.model(*CASES[case](b, given, random))
    program = qcc.compile(model) if how == "compiled" else partial(qcc.evaluate, model)
    assert_agrees(program, model, inputs)


def test_new_keys_are_as_many_as_the_queries_or_none(random):
    b, shapes = Builder(21), {"q": [1, "n", 16], "k": [1, "added", 16], "v": [1, "added", 16]}
    shapes |= dict.fromkeys(["keys", "values"], (1, 1, "past", 16))
    given = [b.input(name, "f4", shape) for name, shape in shapes.items()]
    given += b.input("ends", "i4", [1]), b.input("total", "i4", [])
    options = {"num_heads": 1, "kv_num_heads": 1, "do_rotary": 1, **OURS}
    tables = normal(random, 2, 8, 8) / 2
    model = b.model(*b.GroupQueryAttention(*given, *tables, outputs=3, **options))
    program = qcc.compile(model)

    def inputs(n, added, past=3):
        sizes = {"n": n, "added": added, "past": past}
        made = {k: normal(random, *(sizes.get(s, s) for s in shape)) for k, shape in shapes.items()}
        return made | {"ends": np.int32([past + added - 1]), "total": np.array(past + added, "i4")}

    for n, added in (1, 0), (2, 0), (2, 2):
        assert_agrees(program, model, inputs(n, added))
    with pytest.raises(qcc.Error, match="a new key for each query, or none"):
        program(**inputs(2, 1))
