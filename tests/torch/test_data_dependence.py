"""Branches, loops, sizes from data, bags, experts and recurrent layers, against eager mode."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import _pytree as pytree

import qcc
from tests.support import families

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Of(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.table = function, nn.Parameter(torch.randn(9, 4))

    def forward(self, x):
        return self.function(x, self.table)


def branch(x, table):
    return torch.cond(x.sum() > 0, lambda x: (x @ table.T)[:, :4].sin(), lambda x: -x, (x,))


def loop(x, table):
    def body(trips, y):
        return trips + 1, y / 2 + table[0] / 64

    return torch.while_loop(
        lambda _, y: y.abs().max() > 0.3, body, (torch.zeros((), dtype=torch.long), x)
    )


def masks(x, table):
    rows, y = x[x[:, 0] > 0], x.clone()
    y[x > 0] = x[x > 0].sqrt()
    y = y.masked_scatter(x < -1, x * 2) + (x > 0).long().unique(dim=0).sum()
    return rows @ table.T, y, x.gt(0.5).nonzero(), x.masked_select(x[:, :1] < 0).sum()


def bags(x, table):
    ids, offsets = (x.abs().flatten() * 3).long() % 9, torch.tensor([0, 0, 3, 7])
    made = [F.embedding_bag(ids, table, offsets, mode=m, padding_idx=1) for m in ("mean", "max")]
    return *made, F.embedding_bag(ids.view(-1, 4), table, mode="sum", per_sample_weights=x)


def assert_same(actual, expected):
    for own, wanted in zip(*map(pytree.tree_leaves, (actual, expected)), strict=True):
        torch.testing.assert_close(torch.as_tensor(own), wanted, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("function", [branch, loop, masks, bags])
@pytest.mark.parametrize("way", ["qcc.compile", "torch.compile"])
@torch.no_grad()
def test_one_program_serves_any_data(function, way):
    module, options = Of(function), {"options": {"fallback": False}, "fullgraph": True}
    if way == "qcc.compile":
        compiled = qcc.compile(module, qcc.Spec(("n", 4), "float32"))
    else:
        compiled = torch.compile(module, backend="qcc", dynamic=True, **options)
    for x in torch.randn(6, 4), torch.rand(11, 4), -torch.rand(3, 4) / 9:
        assert_same(compiled(x), module(x))


def test_an_item_becomes_a_size():
    def head(x, table):
        torch._check((count := x.gt(0).sum().item()) <= 9)
        return table[:count] * x.max().item(), table[-count:]

    program = qcc.compile(module := Of(head), qcc.Spec(("n", 4), "float32"))
    with torch.no_grad():
        assert_same(program(x := torch.randn(2, 4)), module(x))
    with pytest.raises(qcc.Error, match="the model asserts"):
        program(torch.ones(3, 4))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (nn.LSTM, {"proj_size": 3, "bias": False}), (nn.GRU, {"bidirectional": True}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
)  # fmt: skip
@torch.no_grad()
def test_a_recurrent_layer_takes_any_length(kind, options):
    layer = kind(5, 7, **options).eval()
    program = qcc.compile(layer, qcc.Spec(("a", "b", 5), "float32"))
    for x in torch.randn(9, 2, 5), torch.randn(1, 1, 5), torch.randn(3, 40, 5):
        assert_same(program(x), layer(x))


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
@torch.no_grad()
def test_a_cell(kind):
    cell, x, hidden = kind(5, 7), torch.randn(3, 5), torch.randn(3, 7)
    state = (hidden, -hidden) if kind is nn.LSTMCell else hidden
    assert_same(qcc.compile(cell, x, state)(x, state), cell(x, state))


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "deepseek_v3"])
@torch.no_grad()
def test_a_mixture_of_experts_needs_no_fallback(name):
    pytest.importorskip("transformers")
    model, ids = families.random_model(name), torch.tensor([families.TOKENS[:19]])
    compiled = torch.compile(model, backend="qcc", options={"fallback": False}, fullgraph=True)
    actual, expected = (run(ids, use_cache=False).logits for run in (compiled, model))
    torch.testing.assert_close(actual, expected, atol=1e-4 * expected.abs().max().item(), rtol=0)
