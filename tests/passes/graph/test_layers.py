"""A layer that repeats is lowered once, and computes what the flat graph does."""

import re
from collections import Counter

import numpy as np
import pytest

import qcc
from qcc.api import driver
from qcc.cli import main
from qcc.inspection.kernels import describe
from qcc.passes.graph import layers
from tests.support import deep
from tests.support.data import assert_same_bits
from tests.support.lowering import Lowering, dumped
from tests.support.machines import compiled, run
from tests.support.transformer import transformer

MODELS = [deep.pre_norm, deep.post_norm, deep.decoder, deep.quantized, deep.alternating]


@pytest.fixture
def flatten(monkeypatch):
    return lambda: monkeypatch.setattr(layers, "FEWEST_INSTANCES", 1000)


def rows(random, count=5):
    return random.standard_normal((count, deep.WIDTH), np.float32)


def listed(results):
    return results if isinstance(results, tuple) else (results,)


def launches(source, *specs):
    """The work of each launch, in any order."""
    found = describe(driver.recipe(source, specs, "avx512-vnni").pipeline)
    forms = ([(s.extents, s.k_sizes, s.functions) for s in k.stages] for k in found)
    return Counter(str(form) for form, k in zip(forms, found, strict=True) for _ in range(k.count))


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.sweep("model", quick=2)
def test_no_fusion_is_lost_at_a_boundary(model, random, flatten):
    """The first layer is left out. With no matmul before it, it fuses in other ways when flat."""
    short, long = (model(deep.weights(random, count)) for count in (6, 8))
    assert "qcc.call" in Lowering(short, deep.ROWS).ir("outline-layers")
    added = launches(long, deep.ROWS) - launches(short, deep.ROWS)
    flatten()
    assert added == launches(long, deep.ROWS) - launches(short, deep.ROWS)


def test_an_imported_model_keeps_its_fusions(random, flatten):
    model = transformer(random, layers=5)
    assert Lowering(model).ir("outline-layers").count("qcc.call") >= 4
    outlined = launches(model)
    flatten()
    assert outlined == launches(model)


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (deep.post_norm, "host"),
        (deep.decoder, "generic"),
        (deep.quantized, "host"),
        (deep.alternating, "sm_80"),
    ],
)
@pytest.mark.sweep("model")
def test_the_bits_are_those_of_the_flat_graph(model, target, random, flatten):
    function, x = model(deep.weights(random, 6)), rows(random)
    actual = listed(run(compiled(function, deep.ROWS, target=target), x))
    flatten()
    flat = listed(compiled(function, deep.ROWS, target=target)(x))
    for ours, theirs, plain in zip(actual, flat, listed(qcc.evaluate(function, x)), strict=True):
        assert_same_bits(ours, theirs)
        assert np.linalg.norm(ours - plain) < 0.01 * np.linalg.norm(plain)


def test_a_dump_does_not_grow_by_more_than_its_calls(random):
    def kernels(count):
        function = deep.pre_norm(deep.weights(random, count))
        text = Lowering(function, deep.ROWS, target="generic").ir("fold-constants")
        assert text.count("qcc.call") == count
        return text.count("qcc.map")

    assert kernels(3) == kernels(9)


@pytest.mark.parametrize("stage", ["outline-layers", "chain", "fold-constants", "bufferize"])
@pytest.mark.sweep("stage")
def test_a_dump_compiles_again(stage, random, tmp_path):
    function, x = deep.post_norm(deep.weights(random, 4)), rows(random)
    path = dumped(Lowering(function, deep.ROWS, target="generic"), tmp_path, stage)[stage]
    for result in qcc.compile(path)(x), qcc.evaluate(path, x):
        np.testing.assert_allclose(result, function(x), atol=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('qcc.call "layer0"', 'qcc.call "other"', "no function has that name"),
        (r"(qcc.call \S+ )%(\w+), %\w+", r"\1%\2", "its types are not those of layer0"),
        (
            r"qcc.constants = \[",
            "qcc.constants = [0 : i64, 1 : i64, ",
            "a weight is a qcc.constant",
        ),
    ],
)
def test_a_bad_call_is_refused(old, new, message, random, tmp_path):
    function = deep.alternating(deep.weights(random, 6))
    path = dumped(Lowering(function, deep.ROWS), tmp_path, "outline-layers")["outline-layers"]
    path.write_text(re.sub(old, new, path.read_text(), count=1))
    with pytest.raises(qcc.Error, match=message):
        qcc.compile(path)


def test_explain_shows_a_kernel_once_with_its_count(random, here, capsys):
    program = qcc.compile(deep.quantized(deep.weights(random, 7)), deep.ROWS, target="generic")
    report = program.explain()
    assert report.count("K = 64") == 1 and "runs     7 times" in report
    program.save("a.qcc")
    assert main(["verify", "a.qcc", "--size", "m=3"]) == 0
    assert main(["bench", "a.qcc", "--size", "m=3", "--json"]) == 0
    assert '"launches": 7' in capsys.readouterr().out


def test_a_schedule_names_a_layers_kernel_or_one_of_the_flat_graphs(random):
    body, options = deep.alternating(deep.weights(random, 6)), {"wide": {"group": 3}}

    def function(x):
        return body(x) @ np.ones((deep.WIDTH, 7), np.float32)

    def scheduled(name):
        pipeline = driver.recipe(function, [deep.ROWS], "generic", qcc.Schedule({name: options}))
        found = describe(pipeline.pipeline)
        return [(k.label, k.count) for k in found if dict(k.stages[0].variants)["wide"].group == 3]

    assert scheduled("layer0_kernel1") == [("layer0_kernel1", 3)]
    assert scheduled("main_kernel0") == [("main_kernel0", 1)]
    assert scheduled("kernel9") == [("layer0_kernel1", 3)]  # as it is launched in the third call


def test_every_calls_weights_count(random):
    """Only one layer has weights that would saturate the fast instruction of AVX2."""

    def model(x, weights):
        for w in weights:
            x = qcc.clip((x @ w) >> 6, 0, 100).astype("uint8")
        return x

    small, spec = [np.full((64, 64), n, np.int8) for n in range(5)], qcc.Spec(("m", 64), "uint8")
    for last, saturates in (63, True), (127, False):
        weights = [*small, np.full((64, 64), last, np.int8)]
        text = Lowering(lambda x, w=weights: model(x, w), spec, target="avx2").ir("legalize")
        assert "qcc.call" in text and ("maddubs" in text) == saturates


def test_weights_may_be_inputs_and_a_layer_needs_some():
    def model(x, weights):
        for w in weights:
            x = x + qcc.gelu(qcc.rms_norm(x) @ w.T)
        return x

    matrices = [qcc.Spec((deep.WIDTH, deep.WIDTH), "float32")] * 4
    assert Lowering(model, deep.ROWS, matrices).ir("outline-layers").count("qcc.call") == 4
    assert Lowering(sum, [qcc.Spec(1, "int32")] * 40).ir("fuse").count("qcc.map") == 1
