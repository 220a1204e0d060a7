"""Weights in block formats: against the `gguf` package, and packers that are written here."""

import gguf
import ml_dtypes
import numpy as np
import pytest

import qcc
from qcc import formats
from qcc.formats import Field, Format, packed
from qcc.formats.gguf import FORMATS, TYPES
from qcc.passes.kernel import native_folds
from tests.support.data import assert_same_bits
from tests.support.lowering import kernel_count
from tests.support.machines import compiled, run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:gguf")


def normal(random, *shape):
    return random.standard_normal(shape, np.float32)


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", [name for name in TYPES if name != "Q1_0"])
def test_any_bytes_are_read_as_gguf_reads_them(name, random):
    kind = gguf.GGMLQuantizationType[name]
    blocks = random.integers(256, size=(9, 3 * gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    weight, expected = formats.from_gguf(blocks, kind), gguf.dequantize(blocks, kind)
    assert (weight.shape, weight.nbytes) == (expected.shape, blocks.nbytes)
    assert_same_bits(weight.dequantize(), expected, signed_zeros=False)


def test_q1_0_is_a_scale_and_signs(random):
    signs = random.integers(256, size=(3, 16), dtype="u1")
    blocks = np.hstack([np.full((3, 1), 1.5, "f2").view("u1"), signs])
    expected = np.unpackbits(signs, 1, bitorder="little") * 3.0 - 1.5
    assert (formats.from_gguf(blocks, "Q1_0").dequantize() == expected).all()


@pytest.mark.sweep("name", "anywhere", quick=3)
@pytest.mark.parametrize("name", [name for name in TYPES if name not in FORMATS])
def test_a_product_by_a_type_that_is_only_read(name, anywhere, random):
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][1]
    blocks = random.integers(256, size=(4000, size), dtype="u1")
    largest = abs(formats.from_gguf(blocks, name).dequantize()).max(1)
    w = formats.from_gguf(blocks[(largest > 0.1) & (largest < 1e4)][:128].reshape(32, -1), name)
    x = normal(random, 5, w.shape[1])
    program = compiled(lambda x: qcc.linear(x, w, precision="fast"), x, target=anywhere)
    assert error(run(program, x), x @ w.dequantize().T) < 0.01
    with pytest.raises(qcc.Error, match="cannot round to it"):
        formats.quantize(x, name)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4"])
def test_floats_are_rounded_as_gguf_rounds_them(name, random):
    w, kind = (
        normal(random, 7, 96) * np.arange(7, dtype="f4")[:, None],
        gguf.GGMLQuantizationType[name],
    )
    weight, blocks = formats.quantize(w, name.lower()), gguf.quantize(w, kind)
    assert weight.nbytes == blocks.nbytes
    assert_same_bits(weight.dequantize(), gguf.dequantize(blocks, kind), signed_zeros=False)


@pytest.mark.parametrize(
    ("name", "bound"),
    [
        ("Q2_K", 0.3), ("Q3_K", 0.155), ("Q4_K", 0.076), ("Q5_K", 0.038), ("Q6_K", 0.02),
        ("IQ4_NL", 0.085), ("IQ4_XS", 0.08), ("FP8", 0.03),
    ],
)  # fmt: skip
def test_the_other_types_lose_what_their_bits_must(name, bound, random):
    assert error(formats.quantize(w := normal(random, 130, 256), name).dequantize(), w) < bound


@pytest.mark.sweep("name", "anywhere", quick=2)
@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "Q5_1", "Q6_K", "FP8"])
def test_a_linear_layer(name, precision, anywhere, random):
    w, bias, x = (
        formats.quantize(normal(random, 37, 512), name),
        normal(random, 37),
        normal(random, 11, 512),
    )
    program = compiled(
        lambda x: qcc.linear(x, w, bias, precision=precision),
        qcc.Spec(("m", 512), "float32"),
        target=anywhere,
    )
    y = run(program, x)
    assert error(y, x @ w.dequantize().T.astype(float) + bias) < (
        0.01 if precision == "fast" else 1e-6
    )
    for rows in 1, 8:
        assert_same_bits(run(program, x[:rows]), y[:rows])
    assert program.workspace_size(m=1024) < 1024 * 512 * 3  # no product of each group is stored


@pytest.mark.sweep("name", "cpu", quick=3)
@pytest.mark.parametrize("name", FORMATS)
def test_one_packed_copy_is_about_as_large_as_the_file(name, cpu, random):
    w, x = formats.quantize(normal(random, 128, 512), name), normal(random, 40, 512)
    spec = qcc.Spec(("m", 512), "float32")
    program = qcc.compile(lambda x: qcc.linear(x, w, precision="fast"), spec, target=cpu)
    # Q2_K's scales take a byte each, and groups of 16 are too short for runs of 3 bits.
    growth = {"Q2_K": 1.2, "Q3_K": 1.35}.get(name, 1.1)
    assert sum(c.nbytes for c in program._content.executable.constants) <= growth * w.nbytes
    for rows in 3, 40:
        assert error(run(program, x[:rows]), x[:rows] @ w.dequantize().T) < 0.01


@pytest.mark.sweep("name", "cpu", quick=2)
@pytest.mark.parametrize("name", ["Q4_0", "Q5_0", "Q6_K", "Q8_0"])
def test_the_largest_codes_saturate_no_sum(name, cpu):
    blocks = formats.quantize(np.ones((16, 256), "f4"), name).tensors[0].copy()
    scale = slice(-18, None) if name == "Q6_K" else slice(2)
    blocks = blocks.reshape(-1, FORMATS[name].size)
    blocks[:, np.delete(np.arange(blocks.shape[1]), scale)] = 127 if name == "Q8_0" else 255
    w, x = formats.from_gguf(blocks.reshape(16, -1), name), np.float32([[1], [-1]]).repeat(256, 1)
    y = qcc.compile(lambda x: qcc.linear(x, w, precision="fast"), x, target=cpu)(x)
    np.testing.assert_allclose(y, x @ w.dequantize().T, rtol=2e-3)


@pytest.mark.sweep("name", quick=2)
@pytest.mark.parametrize("rows", [37, 64])
@pytest.mark.parametrize("name", FORMATS)
def test_large_weights_are_packed_by_compiled_code_to_the_same_bytes(
    name, rows, monkeypatch, random
):
    w, x = formats.quantize(normal(random, rows, 256), name), normal(random, 2, 256)

    def packed_bytes():
        program = qcc.compile(lambda x: qcc.linear(x, w, precision="fast"), x)
        return [c.tobytes() for c in program._content.executable.constants]

    expected = packed_bytes()
    monkeypatch.setattr(native_folds, "NATIVE_BYTES", 1)
    assert packed_bytes() == expected


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_products_of_one_input_are_one_kernel(precision, anywhere, random):
    weights, x = (
        [formats.quantize(normal(random, 48, 64), "Q4_0") for _ in "qkv"],
        normal(random, 9, 64),
    )

    def project(x):
        return tuple(qcc.linear(x, w, precision=precision) for w in weights)

    program = compiled(project, x, target=anywhere)
    assert "K = 64, K = 64, K = 64" in program.explain()
    # "fast" rounds differently on a GPU, so the reference is each product alone on this target.
    alone = [run(compiled(lambda x, n=n: project(x)[n], x, target=anywhere), x) for n in range(3)]
    assert error(np.array(run(program, x)), np.array(alone)) < 1e-6


def test_grouped_products_merge_whatever_the_schedule_names(random):
    x, ones = np.ones((4, 64), "i1"), np.ones((2, 48), "f4")
    weights = random.integers(-8, 8, (2, 64, 48), "i1")

    def pair(x):
        product = qcc.ops.grouped_quant_matmul
        return tuple(product(x, w, ones[0, :4], ones, group_size=32) for w in weights)

    schedule = qcc.Schedule({"kernel0": {"wide": {"group": 2}}})
    assert "kernel0: 4 x 48, K = 64, K = 64" in qcc.compile(pair, x).explain()
    assert "kernel0: 4 x 48, K = 64, K = 64" in qcc.compile(pair, x, schedule=schedule).explain()


def test_a_huge_activation_spoils_only_its_own_run(random):
    w, x = normal(random, 20, 512), normal(random, 512)
    w[:, :32], x[3] = 0, 1e6
    weight = formats.quantize(w, "Q8_0")
    assert error(qcc.linear(x, weight, precision="fast"), x @ weight.dequantize().T) < 0.015


def test_sums_are_not_held_in_float16():
    ones = formats.quantize(np.ones((1, 32), "f4"), "Q4_1")
    x = np.full(32, 4000, "f2")
    assert [qcc.linear(x, ones, precision=p).item() for p in ("exact", "fast")] == [128000] * 2


def test_rows_are_looked_up(anywhere, random):
    w, ids = formats.quantize(normal(random, 9, 256), "Q4_K"), np.array([[8, 0], [-2, 3]])
    program = compiled(lambda ids: qcc.take(w, ids, 0), ids, target=anywhere)
    assert_same_bits(program(ids), w.dequantize()[ids])


def test_an_invented_format_gets_one_fused_kernel(random):
    """Sixteen codes of 3 bits, and a bfloat16 scale."""
    format_ = Format(8, Field(packed(0, 3, 16)), [Field(packed(6, 16), "bfloat16")], zero=3)
    codes, scales = (
        random.integers(8, size=(20, 4, 16)),
        normal(random, 20, 4, 1).astype("bfloat16"),
    )
    streams = (codes << 3 * np.arange(16)).sum(-1, keepdims=True).view(np.uint8)[..., :6]
    w = format_.read(np.concatenate([streams, scales.view(np.uint8)], -1).reshape(20, -1))
    program = qcc.compile(lambda x: qcc.relu(qcc.linear(x, w)), x := normal(random, 5, 64))
    expected = x @ ((codes - 3) * scales.astype(float)).reshape(20, 64).T
    assert error(program(x), np.maximum(expected, 0)) < 1e-6 and kernel_count(program) == 1


def words(codes, bits):
    """Packs each row as one stream of bits."""
    stream = (codes[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % 32)])
    return np.packbits(stream, 1, bitorder="little").copy(order="C").view(np.int32)


def layer(random, bits, groups):
    codes, zero = (random.integers(2**bits, size=(32, k)) for k in (96, 3))
    scale = normal(random, 32, 3).astype("f2")
    return codes, zero, scale, (codes - zero[:, groups]).astype("f4") * scale[:, groups]


def gptq_zeros(zero, bits, less):
    """GPTQModel subtracts from whole words, and so borrows, unless fields straddle them."""
    if bits == 3:
        return words(zero - less, bits)
    return words(zero, bits) - words(np.full_like(zero, less), bits)


def test_a_gptq_zero_point_of_zero_borrows():
    stored = np.array([[0x88888880 - 0x11111111]], np.uint32)
    w = formats.from_gptq(np.zeros((1, 8), np.int32), stored, -np.ones((1, 8), "f2"))
    assert w.dequantize()[:, 0].tolist() == [0, 8, 8, 8, 8, 8, 8, 8]


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("kind", "less"), [("gptq", 1), ("gptq_v2", 0)])
def test_gptq_in_any_order_of_groups(bits, kind, less, random):
    groups = random.permutation(96) // 32
    codes, zero, scale, expected = layer(random, bits, groups)
    given = words(codes, bits).T, gptq_zeros(zero.T, bits, less), scale.T, groups
    w, x = formats.from_gptq(*given, bits=bits, checkpoint_format=kind), normal(random, 8, 96)
    assert_same_bits(w.dequantize(), expected, signed_zeros=False)
    assert error(qcc.linear(x, w, precision="fast"), x @ expected.T) < 0.01


def test_awq_and_compressed_tensors(random):
    codes, zero, scale, expected = layer(random, 4, np.arange(96) // 32)
    order = (np.arange(0, 32, 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
    for w in (
        formats.from_awq(words(codes[order].T, 4), words(zero[order].T, 4), scale.T),
        formats.from_compressed_tensors(words(codes, 4), scale, words(zero.T, 4).T),
        formats.from_compressed_tensors(codes.astype("i1"), scale, zero.astype("i1")),
    ):
        assert_same_bits(w.dequantize(), expected, signed_zeros=False)


def test_fp8_with_short_last_blocks(random):
    codes, scale = normal(random, 130, 200).astype(ml_dtypes.float8_e4m3fn), normal(random, 2, 2)
    expected = codes.astype("f4") * scale.repeat(128, 0).repeat(128, 1)[:130, :200]
    assert_same_bits(formats.from_fp8(codes, scale).dequantize(), expected)


WORDS, HALVES = np.zeros((4, 8), np.int32), np.ones((1, 8), "f2")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: formats.from_gguf(np.zeros((2, 18), "u1"), "Q9_K"), "'Q9_K' is not supported"),
        (lambda: formats.from_gguf(np.zeros((2, 19), "u1"), "Q4_0"), "whole blocks of 18 bytes"),
        (lambda: formats.quantize(np.zeros((2, 40), "f4"), "Q4_0"), "a multiple of 32, got 40"),
        (lambda: formats.quantize(np.full((2, 32), 1e9), "Q4_0"), "too large for the float16"),
        (
            lambda: formats.from_gptq(WORDS, WORDS[:1, :1], HALVES.T),
            r"scales must have shape \(any, 8",
        ),
        (lambda: formats.from_gptq(WORDS, WORDS[:1, :1], HALVES, np.ones(32, int)), "g_idx must"),
        (lambda: qcc.linear(np.ones(3), np.ones((2, 4))), r"x has shape \(3,\)"),
        (lambda: qcc.linear(np.ones(4), np.ones((2, 4)), precision="low"), "'high' or 'fast'"),
    ],
)
def test_what_is_refused(make, message):
    with pytest.raises(qcc.Error, match=message):
        make()
