"""Modules and exported programs as sources of `qcc.compile`, and programs as operators."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import qcc
from qcc.cli import main

pytestmark = pytest.mark.filterwarnings("ignore")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.table = nn.Linear(4, 6), torch.randn(12, 6)

    def forward(self, x, *, extra, halve=True):
        y = self.layer(x) + self.table[: x.shape[0]]
        return {
            "y": y / 2 if halve else y,
            "nothing": None,
            "parts": [y.var(1), extra["mask"].any()],
        }


def check(program, model, rows):
    x, extra = torch.randn(rows, 4), {"mask": torch.rand(rows) < 0.5}
    actual, expected = program(x, extra=extra), model(x, extra=extra)
    assert list(actual) == ["y", "parts"] and isinstance(actual["y"], np.ndarray)
    for ours, theirs in zip(
        [actual["y"], *actual["parts"]], [expected["y"], *expected["parts"]], strict=True
    ):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-5)


def test_an_exported_program_and_its_file(here):
    model, rows = Model(), Dim("rows", max=12)
    named = {"extra": {"mask": torch.ones(5, dtype=bool)}, "halve": True}
    sizes = {"x": {0: rows}, "extra": {"mask": {0: rows}}, "halve": None}
    exported = torch.export.export(model, (torch.ones(5, 4),), named, dynamic_shapes=sizes)
    torch.export.save(exported, "model.pt2")
    (here / "model.pt2").rename("MODEL.PT2")
    assert main(["compile", "MODEL.PT2", "-o", "model.qcc"]) == 0
    for program in qcc.compile(exported), qcc.load("model.qcc"):
        for count in 1, 12:
            check(program, model, count)
        with pytest.raises(qcc.Error, match="at most 12"):
            check(program, model, 13)
    check(qcc.compile(exported, sizes={"rows": 3}), model, 3)


def test_a_module_with_specs_or_examples():
    model, x = (
        nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.Dropout()).eval(),
        torch.randn(4, 2, 9),
    )
    program = qcc.compile(model, qcc.Spec(("batch", 2, "n"), torch.float32))
    assert (
        str(program.signature) == "(input: float32[batch, 2, n]) -> (out: float32[batch, 3, n - 1])"
    )
    for made in program, qcc.compile(model, x), qcc.compile(model, x.numpy()):
        np.testing.assert_allclose(made(x), model(x).detach(), atol=1e-6)
    with pytest.raises(qcc.Error, match=r"changes 1\.\w+, and a program's weights are constants"):
        qcc.compile(nn.Sequential(*model[:2]).train(), x)


class Branching(nn.Module):
    def forward(self, x):
        x += 1
        return x * 2 if x.shape[0] % 3 == 1 else -x


def test_the_branch_that_was_exported_is_a_condition(here):
    exported = torch.export.export(Branching(), (torch.ones(4),), dynamic_shapes=[[Dim.AUTO]])
    torch.export.save(exported, "model.pt2")
    for source in exported, "model.pt2":
        program, x = qcc.compile(source), np.zeros(7, "f4")
        assert (program(x).tolist(), x.tolist()) == ([2] * 7, [1] * 7)
        with pytest.raises(qcc.Error, match="the export assumed"):
            program(x[:5])


def test_what_is_refused(here):
    class Lacking(nn.Module):
        def forward(self, x):
            return x.lgamma() + x.digamma()

    class Unexportable(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    (here / "damaged.pt2").write_bytes(b"PK")
    for source, inputs, message in (
        (Lacking(), [torch.ones(2)], r"(?s)lgamma.*test_programs.py.*digamma"),
        (Unexportable(), [torch.ones(2)], "torch.export could not export this Unexportable"),
        (nn.ReLU(), [], "could not export"),
        ("damaged.pt2", [], "damaged.pt2: torch.export.load cannot read it"),
        ("missing.pt2", [], "missing.pt2"),
    ):
        with pytest.raises(qcc.Error, match=message):
            qcc.compile(source, *inputs)


def test_a_module_that_is_written_in_qccs_functions_is_traced():
    class Ours(nn.Module):
        def forward(self, x):
            return qcc.relu(x) + 1

    assert qcc.compile(Ours(), x := np.float32([-1, 2]))(x).tolist() == [1, 3]


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "qcc"])
def test_a_program_is_an_operator(backend):
    def step(cache, new, past):
        cache[past : past + new["x"].shape[0]] = new["x"]
        return {"head": cache[: past // 2 + 1] * 2}

    held, new = (qcc.Spec(name, torch.bfloat16) for name in ("capacity", "n"))
    update = qcc.torch.as_op(qcc.compile(step, held, {"x": new}, qcc.Size("past")))
    negated = qcc.torch.as_op(qcc.compile(lambda x: -x, new))

    @torch.compile(backend=backend, fullgraph=True, dynamic=True)
    def model(cache, x, past):
        return update(cache, {"x": negated(x[::2])}, past=past)["head"] + 1

    cache = torch.zeros(9, dtype=torch.bfloat16)
    assert model(cache, torch.ones(4, dtype=torch.bfloat16), 2).tolist() == [1, 1]
    assert model(cache, torch.ones(6, dtype=torch.bfloat16) * 3, 4).tolist() == [1, 1, -1]
    assert cache.tolist() == [0, 0, -1, -1, -3, -3, -3, 0, 0] and not qcc.torch.fallbacks()


@pytest.mark.parametrize(
    "compile", [lambda f: f, torch.compile(backend="qcc")], ids=["eager", "qcc"]
)
def test_an_operator_fails_only_when_its_gradient_is_needed(compile):
    negated, x = (
        qcc.torch.as_op(qcc.compile(lambda x: -x, torch.ones(2))),
        torch.ones(2, requires_grad=True),
    )
    y = compile(lambda x: negated(x * 2))(x)
    assert y.tolist() == [-2, -2]
    with pytest.raises(qcc.Error, match="no gradient"):
        y.sum().backward()


def test_a_recurrent_layer_is_unrolled():
    layer, x = nn.LSTM(3, 4).eval(), torch.randn(2, 1, 3)
    np.testing.assert_allclose(qcc.compile(layer, x)(x)[0], layer(x)[0].detach(), atol=1e-6)


def test_an_operator_checks_what_it_passes_by_address():
    specs = qcc.Spec(("m", 3), "float32"), qcc.Spec(("m", 3), "float32"), qcc.Size("k")
    operator = qcc.torch.as_op(qcc.compile(lambda x, y, k: x - y * k, *specs))
    x = torch.arange(6.0).reshape(2, 3)
    with_gaps, negated = torch.arange(12.0).reshape(3, 4).T[::2], torch._neg_view(x)
    torch.testing.assert_close(operator(with_gaps, negated, 2), with_gaps + 2 * x)
    refusals = {"expected shape": (x[:1], 1), "expected dtype": (x.half(), 1), "'k'": (x, -1)}
    for message, others in refusals.items():
        with pytest.raises(qcc.Error, match=message):
            operator(x, *others)


def test_an_operator_cannot_have_sizes_from_data():
    with pytest.raises(qcc.Error, match="decide its results' shapes"):
        qcc.torch.as_op(qcc.compile(lambda x: np.bincount(x), np.arange(3)))
