"""`weights=` rounds the constant weights of products, and `verify --against` tells the cost."""

import numpy as np
import onnx
import pytest

import qcc
from qcc import Spec
from qcc.cli import main
from qcc.compiler.recipe import Recipe
from tests.compiler.test_caching import counting
from tests.precision import reference
from tests.precision.reference import in_int8, methods, row_errors
from tests.support.machines import compiled
from tests.support.transformer import Builder


def relative(actual, exact):
    return np.linalg.norm(actual - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("k", [256, 200, 33])
def test_int8_has_a_scale_for_each_128(k, anywhere, random):
    x, w = random.standard_normal((5, k), "f4"), random.standard_normal((70, k), "f4")
    w[:, :128] *= 100
    exact = x.astype("f8") @ in_int8(w).T
    np.testing.assert_array_equal(qcc.formats.quantize(w, "int8").dequantize(), in_int8(w))
    for precision, bound in ("exact", 1e-6), ("fast", 0.01):
        options = {"weights": "int8", "precision": precision, "target": anywhere}
        assert (
            relative(compiled(lambda x: x @ w.T, Spec(("m", k), "f4"), **options)(x), exact) < bound
        )


@pytest.mark.sweep("name", quick=4)
@pytest.mark.parametrize(
    ("name", "bits", "error"),
    [("int4", 5, 0.1), ("bfloat16", 16, 2e-3), ("float16", 16, 3e-4), ("Q4_0", 4.5, 0.1),
     ("q4_k", 4.5, 0.1), ("Q8_0", 8.5, 6e-3), ("FP8", 8.25, 0.03), ("MXFP4", 4.25, 0.13)],
)  # fmt: skip
def test_a_format_is_what_quantize_gives(name, bits, error, random):
    x, w = random.standard_normal((3, 512), "f4"), random.standard_normal((512, 512), "f4")
    program = qcc.compile(lambda x: x @ w.T, x, weights=name)
    assert relative(program(x), qcc.linear(x, w, weights=name)) < 1e-6
    assert error / 5 < relative(program(x), x @ w.T) < error
    stored = sum(array.nbytes for array in program._content.executable.constants)
    assert stored < 1.35 * w.size * bits / 8


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize(
    ("channels", "taps", "options"),
    [(64, (3, 3), {"padding": 1}), (128, (3, 2), {"stride": 2, "groups": 2}), (40, (5,), {})],
)
def test_a_convolution(channels, taps, options, precision, random):
    x = random.standard_normal((2, channels, *[7] * len(taps)), "f4")
    w = random.standard_normal((64, channels // options.get("groups", 1), *taps), "f4")
    program = qcc.compile(
        lambda x: qcc.conv(x, w, **options), x, weights="int8", precision=precision
    )
    assert methods(program)[0].startswith("int8 weights")
    assert 3e-3 < relative(program(x), reference.conv(x, w, **options)) < 0.012


def test_small_and_sensitive_products_stay_in_floats_unless_they_are_named(random):
    first, depthwise = (random.standard_normal((64, c, 7, 7), "f4") for c in (3, 1))
    tiny, x = random.standard_normal((8, 8), "f4"), random.standard_normal((1, 3, 20, 20), "f4")

    def model(x):
        return qcc.conv(qcc.conv(x, first), depthwise, groups=64) @ tiny

    with pytest.warns(RuntimeWarning, match="changes nothing: .*first layer.*too small"):
        program = qcc.compile(model, x, weights="int8")
    np.testing.assert_array_equal(program(x), qcc.compile(model, x)(x))
    assert 1e-3 < relative(qcc.compile(model, x, weights={"first": "int8"})(x), program(x)) < 0.02


def test_a_batch_norm_is_folded_first(random):
    b, shape = Builder(19), (32, 32, 1, 1)
    w, (bias, gain, shift, mean) = random.normal(size=shape), random.normal(size=(4, 32))
    w, bias, gain, shift, mean = (a.astype("f4") for a in (w, bias, gain, shift, mean))
    w = np.tile(w, (1, 4, 1, 1))
    y = b.Conv(b.input("x", "f4", ["n", 128, 4, 4]), w, bias)
    model = b.model(b.BatchNormalization(y, gain, shift, mean, np.ones(32, "f4"), epsilon=0.0))
    x = random.standard_normal((2, 128, 4, 4), "f4")
    folded = (w * gain[:, None, None, None]).astype("bfloat16").astype("f8")
    exact = reference.conv(x, folded) + ((bias - mean) * gain + shift)[:, None, None]
    assert relative(qcc.compile(model, weights="bfloat16")(x), exact) < 1e-6


@pytest.mark.parametrize("name", ["Q8_0", "float16", "FP8", "int8"])
def test_a_scale_cannot_push_weights_out_of_their_formats_range(name, random):
    x, w = random.standard_normal((2, 128, 128), "f4")
    scale = np.float32(10) ** random.integers(-9, 7, 128).astype("f4")
    y = qcc.compile(lambda x: (x @ w) * scale, x, weights=name)(x)
    assert relative(y / scale, x @ w) < 0.05


def test_fast_rounds_the_activations_of_a_traced_weight(random):
    x = random.standard_normal((8, 64), "f4")
    w = qcc.formats.quantize(random.standard_normal((32, 64), "f4"), "Q8_0")
    rounded = qcc.compile(lambda x: qcc.linear(x, w, precision="fast"), x)(x)
    assert (qcc.compile(lambda x: qcc.linear(x, w), x, precision="fast")(x) == rounded).all()
    assert (qcc.jit(precision="fast")(lambda x: qcc.linear(x, w))(x) == rounded).all()


def test_a_scale_of_rows_is_not_folded(random):
    x, w = random.standard_normal((2, 64, 64), "f4")
    scale = random.standard_normal((64, 1), "f4")
    for function in lambda x: (x @ w) * scale, lambda x: (x @ w).T * scale.T:
        assert relative(qcc.compile(function, x, weights="float16")(x), function(x)) < 1e-3


def test_the_most_specific_pattern_decides(random):
    x = random.standard_normal((2, 64), "f4")
    layers = [{name: random.standard_normal((64, 64), "f4") for name in "ab"} for _ in range(2)]
    block = qcc.layer(lambda x, own: x @ own["a"] @ own["b"])

    def model(x):
        return block(block(x, layers[0]), layers[1])

    rules = {"layers.1.b": None, "*": "int8", "*.a": "Q4_0"}
    for given in rules, dict(reversed(rules.items())):
        found = [line.partition(",")[0] for line in methods(qcc.compile(model, x, weights=given))]
        assert found == ["Q4_0 weights", "int8 weights", "Q4_0 weights", "exact; not rounded"]
    with pytest.warns(RuntimeWarning, match="the pattern 'layer.0.a' changes nothing"):
        qcc.compile(model, x, weights={"*": "int8", "layer.0.a": None})


@pytest.mark.parametrize(
    ("options", "fill", "message"),
    [
        ({"weights": "int7"}, 1, "'int7' is not supported; qcc has int8, int4"),
        ({"weights": {3: "int8"}}, 1, "a pattern is a string"),
        ({"precision": "highest"}, 1, "'exact', 'high' or 'fast'"),
        ({"weights": "int8"}, np.nan, "w cannot be rounded to int8, since .* NaN"),
        ({"weights": "float16"}, 1e6, "w cannot be rounded to float16, since .* too large"),
    ],
)
def test_what_is_refused(options, fill, message):
    w = np.full((64, 64), fill, "f4")
    with pytest.raises(qcc.Error, match=message):
        qcc.compile(lambda x: x @ w, w, **options)


def test_cached_code_serves_other_weights_and_no_other_options(here, monkeypatch, random):
    monkeypatch.setenv("QCC_CACHE_DIR", str(here / "cache"))
    monkeypatch.setenv("QCC_CACHE_MB", "50")
    misses, x = counting(monkeypatch, Recipe, "_compile"), random.standard_normal((3, 256), "f4")
    for count, (options, least, most) in enumerate(
        [({}, 0, 1e-5), ({"weights": "int8"}, 3e-3, 0.01), ({"weights": "int4"}, 0.03, 0.15),
         ({"precision": "high", "target": reference.VNNI}, 1e-5, 1e-3)], 1,
    ):  # fmt: skip
        for w in random.standard_normal((2, 256, 256), "f4"):
            program = qcc.compile(lambda x, w=w: x @ w, x, **options)
            assert least <= row_errors(program(x), x.astype("f8") @ w).max() < most
        assert len(misses) == count


def test_verify_names_the_product_that_costs_the_most(here, capsys, random):
    b, x = Builder(19), random.standard_normal((20, 128), "f4")
    y, x[:, 0] = b.input("x", "f4", ["m", 128]), 0
    for number, w in enumerate(random.standard_normal((5, 128, 128), "f4")):
        w[0] *= 1 if number else 300  # it meets only zeros, and takes the others' bits
        y = b.MatMul(y, w)
    onnx.save(b.model(y), "model.onnx")
    np.save("x.npy", x)
    words = ["verify", "model.onnx", "x=x.npy", "--weights", "int8", "--against", "exact"]
    assert main(words) == 0
    first, speed, _, _, worst, *_, advice = capsys.readouterr().out.splitlines()
    name = b.constants[0].name
    error = relative(qcc.compile("model.onnx", weights="int8")(x), qcc.compile("model.onnx")(x))
    assert f"relative error {error:.1e}" in first and speed.startswith("speed: ")
    assert worst.split()[1] == name and advice.split() == ["--weights", f"{name}=none"]
    assert main(words + advice.split()) == 0
    assert float(capsys.readouterr().out.split()[3]) < error / 10
    assert main([*words[:-2], "--precision", "fast"]) == 0
