"""Parameters: read at each call, frozen, and quantized by torchao."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import qcc
from tests.torch.test_semantics import compiled

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


class Scale(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.w = nn.Parameter(torch.full((3000,), float(value)))

    def forward(self, x):
        return x * self.w


UPDATES = {
    "load_state_dict": lambda m: m.load_state_dict(Scale(5).state_dict()),
    "assign": lambda m: m.load_state_dict(Scale(5).state_dict(), assign=True),
    "one element": lambda m: m.w[1].fill_(5),
    "through data": lambda m: m.w.data.add_(3),
    "new data": lambda m: setattr(m.w, "data", Scale(5).w.data),
    "through NumPy": lambda m: m.w.detach().numpy().fill(5),
}


@pytest.mark.parametrize("freeze", [False, True])
def test_an_update_is_seen_and_compiles_nothing(freeze, compiles):
    x = torch.tensor([3.0])
    for name, update in UPDATES.items():
        run = compiled(model := Scale(2), freeze=freeze)
        assert run(x)[1] == 6
        update(model)
        assert run(x)[1] == 15, name
    assert len(compiles) == 1


def test_instances_share_code_and_no_weights(compiles, monkeypatch):
    a, b = (compiled(Scale(value), freeze=True) for value in (2, 5))
    assert [run(torch.ones(1))[0] for run in (a, b)] == [2, 5] and len(compiles) == 1
    monkeypatch.setattr(qcc.torch.piece.Piece, "_recipe", None)  # nothing is packed again
    assert [run(torch.ones(1))[0] for run in (a, b, a)] == [2, 5, 2]


def test_packed_weights_go_with_their_model():
    compiled(model := Scale(2), freeze=True)(torch.ones(1))
    (entry,) = list(qcc.torch.reports._PIECES)[-1]._frozen._entries.values()
    packed = weakref.ref(entry.made)
    del model, entry
    gc.collect()
    assert packed() is None


@pytest.mark.parametrize("forward", [lambda m, x: x * m.w, lambda m, x: m.w[1:][x.long()]])
def test_frozen_weights_are_copies(forward):
    """Compiling reads the model's own memory, and nothing that it makes may keep doing so."""
    model, x = type("Reader", (Scale,), {"forward": forward})(2), torch.ones(1)
    compiled(model, freeze=True)(x)
    (entry,) = list(qcc.torch.reports._PIECES)[-1]._frozen._entries.values()
    program = qcc.torch.programs()[-1]
    for array in *entry.made.executable.constants, *program._content.executable.constants:
        assert not np.shares_memory(array, model.w.detach().numpy())


def test_a_tensor_that_keeps_changing_is_no_longer_frozen():
    run = compiled(model := Scale(0), freeze=True)
    for step in range(8):
        assert run(torch.ones(1))[0] == step
        model.w += 1
    assert len(qcc.torch.programs()[-1].signature.inputs) == 2


def test_updates_that_change_no_version():
    def step(model):
        model.w.grad = torch.zeros(3000).index_fill(0, torch.tensor(1), -3)
        torch.optim.SGD(model.parameters(), lr=1, fused=True).step()

    for mode, update in (torch.no_grad, step), (torch.inference_mode, UPDATES["one element"]):
        with mode():
            run = compiled(model := Scale(2), freeze=True)
            assert run(torch.ones(1))[1] == 2
            update(model)
            assert run(torch.ones(1))[1] == 5


def schemes():
    from torchao import quantization as ao
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    return {
        "dynamic int8": (ao.Int8DynamicActivationInt8WeightConfig(), 1),
        "int8": (ao.Int8WeightOnlyConfig(), 1),
        "int4 in int8": (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)), 0.5),
        "packed int4": (PrototypeInt4WeightOnlyConfig(group_size=32), 0.5),
    }


@pytest.mark.sweep("dtype", "how", quick=1)
@pytest.mark.parametrize("how", ["frozen", "fast", "not frozen", "exported"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["dynamic int8", "int8", "int4 in int8", "packed int4"])
def test_torchao(name, dtype, how):
    quantize_ = pytest.importorskip("torchao.quantization").quantize_
    model = nn.Sequential(nn.Linear(256, 208), nn.GELU()).to(dtype).eval()
    (config, size), x = schemes()[name], torch.randn(2, 9, 256, dtype=dtype)
    quantize_(model, config)
    if how == "exported":
        actual = qcc.torch.as_op(program := qcc.compile(model, x))(x)
    else:
        precision = "fast" if how == "fast" else "exact"
        actual = compiled(model, freeze=how != "not frozen", precision=precision)(x)
        program = qcc.torch.programs()[-1]
    bound = 0.01 if how == "fast" or dtype == torch.bfloat16 else 1e-5
    assert (actual - model(x)).norm() < bound * actual.norm()
    if how != "not frozen":
        packed = sum(array.nbytes for array in program._content.executable.constants)
        assert packed < 256 * 208 * (size + 0.4)
        assert any(
            "contract" in part and "gelu" in part for part in program.explain().split("\n\n")
        )
