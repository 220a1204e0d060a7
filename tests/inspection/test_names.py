"""Kernels are shown under the names that the model's author knows."""

import json
import re
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from xdsl.dialects import func

import qcc
from qcc.api.tuning import search
from qcc.cli import main
from qcc.dialects.locations import location
from qcc.inspection import bench, bench_table, drawings, timing
from qcc.inspection.titles import title as title_of

RANDOM = np.random.default_rng(0)
LAYERS = [
    {name: RANDOM.standard_normal((64, 64), np.float32) for name in ("gate", "up", "down")}
    for _ in range(3)
]
ROWS = qcc.Spec((8, 64), "float32")


def mlp(x, w):
    return x + (qcc.silu(x @ w["gate"]) * (x @ w["up"])) @ w["down"]


def titles(program):
    return re.findall(r"^(\S.*) \| \w+: ", program.explain(), re.M)


def measured(program, **sizes):
    return bench.bench(program._recipe, timing.generated(program.signature, sizes), 1)


def test_a_function_and_its_arguments_name_a_product(here):
    def scores(x, keys):
        return x @ keys.T

    program = qcc.compile(lambda x, k: scores(x, k), ROWS, ROWS)
    program.save("a.qcc")
    assert "scores(k)" in titles(program) and titles(qcc.load("a.qcc")) == titles(program)
    assert "scores" not in program.ir()


@pytest.mark.parametrize("block", [mlp, qcc.layer(mlp)], ids=["inline", "layer"])
def test_repeated_layers_are_summed(block):
    def model(x):
        for w in LAYERS:
            x = block(x, w)
        return x

    summary = bench_table.table(measured(qcc.compile(model, ROWS))).partition("\n\n")[0]
    rows = re.findall(r"([\d.]+)% +[\d.]+ +(\d+) +(.*?) +test_names.py:\d+", summary)
    assert [row[1:] for row in rows] == [("3", "LAYERS.*.{gate, up}"), ("3", "LAYERS.*.down")]
    assert sum(float(row[0]) for row in rows) == pytest.approx(100, abs=0.2)


def test_an_update_counts_only_the_bytes_that_it_touches():
    def append(cache, row, past):
        cache[past] = row * 2

    specs = qcc.Spec((4096, 64), "float32"), qcc.Spec((64,), "float32"), qcc.Size("past")
    (row,) = measured(qcc.compile(append, *specs), past=7).kernels
    assert row.bytes == 2 * 64 * 4


def test_no_rate_is_given_where_data_decides_the_work():
    report = measured(qcc.compile(lambda x: x[x > 0] * 2, ROWS))
    assert re.search(r"- +- +data decides its work", bench_table.table(report, every_kernel=True))


def test_an_onnx_nodes_name_stays_text(here):
    name, helper = '/fc<b>"&\x1b[2J\n/MatMul', onnx.helper
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, (8, 64)) for n in "xy")
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"], name)]
    weight = onnx.numpy_helper.from_array(LAYERS[0]["up"], "w")
    onnx.save(helper.make_model(helper.make_graph(nodes, "g", [x], [y], [weight])), "m.onnx")
    program = qcc.compile("m.onnx")
    report = measured(program)
    assert titles(program) == [r'/fc<b>"&\x1b[2J\n/MatMul']
    assert "\x1b" not in bench_table.table(report) + program.explain()
    assert titles(program)[0] in "".join(ElementTree.XML(drawings.roofline(report)).itertext())


@pytest.mark.slow
def test_a_torch_module_has_its_path():
    torch = pytest.importorskip("torch")
    blocks = {"encoder": torch.nn.Linear(64, 32), "head": torch.nn.Linear(32, 8)}
    model = torch.nn.Sequential()
    for name, block in blocks.items():
        model.add_module(name, torch.nn.Sequential(block, torch.nn.ReLU()))
    assert titles(qcc.compile(model.eval(), torch.ones(8, 64))) == ["encoder.0", "head.0"]
    with torch.no_grad():
        torch.compile(lambda x: model(x), backend="qcc")(torch.ones(8, 64))
    assert titles(qcc.torch.programs()[-1]) == ["model.encoder.0", "model.head.0"]


def test_names_that_differ_in_one_word_are_joined():
    def title(*names, is_repeated=False):
        ops = [func.ReturnOp() for _ in names]
        for op, name in zip(ops, names, strict=True):
            op.location = location("model.py", 1, name)
        return title_of(ops, is_repeated)

    assert title("/l.0/q/MatMul", "/l.0/k/MatMul", is_repeated=True) == "/l.*/{q, k}/MatMul"
    assert title("mlp(w1)", "mlp(w3)", "mlp", "norm", "") == "mlp(w1, w3), mlp, norm"
    assert title("ws.0", is_repeated=True) == "ws.*" and title(*"abcd") == "a, b, c, ..."


def test_tune_says_what_it_tried(here, monkeypatch, capsys):
    changes = {"prefetch": 48}, {"tile": (1, 1, 1)}
    monkeypatch.setattr(search, "moves", lambda options, target: changes)
    monkeypatch.setattr(search, "_gain", lambda *_: 0.9)
    qcc.compile(lambda x: x @ LAYERS[1]["up"], ROWS).save("product.qcc")
    assert main(["tune", "product.qcc"]) == 0
    schedule, said = capsys.readouterr()
    assert not json.loads(schedule)["kernels"]
    assert re.search(r"LAYERS.1.up \| kernel0\n +prefetch +48 \(0.90\)\n +1 refused", said)
    assert "1 tried; none is reliably 1.5% faster" in said
    qcc.compile(lambda x: x + 1, ROWS).save("sum.qcc")
    assert main(["tune", "sum.qcc"]) == 0
    assert "nothing to tune" in capsys.readouterr().err


def test_equal_kernels_are_counted_apart():
    def hot(a, x):
        return qcc.fori_loop(0, 50, lambda _, x: qcc.tanh(a @ x), x)

    def once(a, x):
        return qcc.tanh(a @ x)

    inputs = np.ones((40, 40), np.float32), np.ones(40, np.float32)
    program = qcc.compile(lambda a, x: once(a, hot(a, x)), *inputs)
    rows = bench.bench(program._recipe, inputs, 1).kernels
    products = [row for row in rows if row.operations > 40 * 40]
    assert [(row.name[:3], row.launches) for row in products] == [("hot", 50), ("onc", 1)]
