"""How a schedule finds its kernels: by key or by label, and never by changing the graph."""

import json
import pickle
import re
import warnings

import numpy as np
import pytest

import qcc
from qcc.cli import main
from tests.support import deep
from tests.support.lowering import Lowering
from tests.support.transformer import Builder, transformer

W = np.ones((64, 64), np.float32)
KEY = "matmul(f32[?, 64], const f32[64, 64])"
GROUP = {"wide": {"group": 3}}


def three(x):
    return qcc.tanh(qcc.tanh(x @ W) @ (2 * W)) @ W[:, :7]


def grouped(function, schedule, *inputs):
    """The labels of the kernels that the schedule has reached."""
    ir = Lowering(function, *(inputs or [deep.ROWS]), schedule=schedule).ir("schedule")
    return re.findall(r'qcc.map "(\w+)".*group = 3', ir)


def released(tmp_path, kernels):
    (path := tmp_path / "old.json").write_text(json.dumps({"version": 1, "kernels": kernels}))
    return path


def sources(random):
    q4 = qcc.formats.quantize(W, "Q4_0")
    return {
        "layers": (deep.alternating(deep.weights(random, 6)), deep.ROWS),
        "concatenation": (lambda x: qcc.concat([x @ W, x * 2], 1) + 1, deep.ROWS),
        "groups": (lambda x: [qcc.linear(x, q4, precision="fast") + n for n in (1, 2)], deep.ROWS),
        "attention": (transformer(random, 1, quantized=False),),
    }


@pytest.mark.parametrize("kind", ["layers", "concatenation", "groups", "attention"])
def test_a_name_never_changes_the_graph(kind, random):
    source = sources(random)[kind]
    plain = Lowering(*source).ir("chain")
    for name in ("kernel0", "main_kernel0"):
        assert Lowering(*source, schedule=qcc.Schedule({name: GROUP})).ir("chain") == plain
    named = Lowering(*source, schedule=qcc.Schedule({"kernel0": GROUP}))
    assert named.ir("schedule").count("group = 3") == 1


def test_keys_and_labels_name_the_same_kernels():
    assert f"key      {KEY}\n" in qcc.compile(three, deep.ROWS).explain()
    for name, labels in [
        (KEY, ["kernel0", "kernel1"]),
        (f"{KEY}#1", ["kernel1"]),
        ("kernel1", ["kernel1"]),
        ("main_kernel2", ["kernel2"]),
    ]:
        assert grouped(three, qcc.Schedule({name: GROUP})) == labels
    overridden = qcc.Schedule({KEY: GROUP, "kernel0": {"wide": {"group": 2}}})
    assert grouped(three, overridden) == ["kernel1"]


def test_a_key_holds_when_the_labels_move():
    def longer(x):
        return three(qcc.tanh(x @ W[:, :5]) @ W[:5])

    spec = qcc.Spec(("rows", 64), "float32")
    assert grouped(longer, qcc.Schedule({KEY: GROUP}), spec) == ["kernel2", "kernel3"]


def test_a_key_holds_in_a_later_dump(tmp_path):
    path = tmp_path / "dump.mlir"
    qcc.compile(three, deep.ROWS).save(tmp_path / "three.qcc")
    assert main(["ir", str(tmp_path / "three.qcc"), "--after", "legalize", "-o", str(path)]) == 0
    program = qcc.compile(path, schedule=qcc.Schedule({KEY: GROUP}))
    assert program.ir("schedule").count("group = 3") == 2


def test_a_saved_program_keeps_its_schedule_by_key():
    program = qcc.compile(three, deep.ROWS, schedule=qcc.Schedule({"kernel1": GROUP}))
    loaded = pickle.loads(pickle.dumps(program))
    assert loaded._recipe.schedule.kernels == {f"{KEY}#1": GROUP}
    assert loaded.ir("schedule") == program.ir("schedule")


@pytest.mark.parametrize("name", ["kernel3", "kernl0", f"{KEY}#2", KEY.replace("64]", "63]")])
def test_a_mistyped_name_is_refused(name, tmp_path):
    qcc.Schedule({name: GROUP}).save(tmp_path / "new.json")
    with pytest.raises(qcc.Error, match=f"no kernel '{re.escape(name)}'"):
        grouped(three, tmp_path / "new.json")


def test_a_layers_instances_cannot_differ(random):
    schedule = qcc.Schedule({"kernel1": GROUP, "kernel5": {"wide": {"group": 2}}})
    with pytest.raises(qcc.Error, match="layer0_kernel1: two of its names have different values"):
        grouped(deep.alternating(deep.weights(random, 6)), schedule)


def test_a_released_file_applies_where_it_fits_and_reports_the_rest_once(tmp_path):
    kernels = {"kernel0": {"wide": {"tile": [1, 64]}}, "kernel1": GROUP, "kernel9": GROUP}
    kernels |= {"kernel2": {"wide": {"atom": "gone"}}, "kernel1_row_sums": GROUP}
    schedule = qcc.Schedule.load(released(tmp_path, kernels))
    assert schedule.kernels == kernels
    schedule.save(tmp_path / "again.json")
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        program = qcc.compile(three, deep.ROWS, schedule=tmp_path / "again.json")
        ir, _, loaded = (
            program.ir("schedule"),
            program.explain(),
            pickle.loads(pickle.dumps(program)),
        )
        assert loaded.ir("schedule") == ir
    (warning,) = seen
    assert sorted(re.findall(r"(kernel\d+) \(", str(warning.message))) == [
        "kernel0",
        "kernel2",
        "kernel9",
    ]
    assert re.findall(r'qcc.map "(\w+)".*group = 3', ir) == ["kernel1"]
    x = np.full((3, 64), 1e-4, "f4")
    np.testing.assert_allclose(program(x), three(x), rtol=1e-5)


def test_a_released_file_counts_a_layers_kernels_as_they_run(tmp_path, random):
    function = deep.alternating(deep.weights(random, 6))
    path = released(tmp_path, {"kernel1": GROUP, "kernel5": {"wide": {"group": 2}}})
    with pytest.warns(RuntimeWarning, match="kernel5 .*different values"):
        assert grouped(function, path) == ["layer0_kernel1"]


def test_zero_points_of_zero_need_no_sums():
    b = Builder(13)
    x = b.DequantizeLinear(b.input("x", "int8", ["m", 64]), 0.5, np.int8(0))
    w = b.DequantizeLinear(W.astype("i1"), W[0], np.zeros(64, "i1"), axis=1)
    assert "reduce" not in Lowering(b.model(b.MatMul(x, w))).ir("fuse")
