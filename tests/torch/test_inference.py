"""Graphs that need no gradient skip AOTAutograd, and trace each distinct call once."""

import math

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.fx.experimental import _config as shapes_config
from torch.nn import functional as F

import qcc.torch
from qcc.frontend.aten.importer import Importer
from qcc.torch import call_templates, inference
from tests.torch.test_semantics import agrees, compiled

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def no_gradients():
    counters.clear()
    with torch.no_grad():
        yield


def used_autograd():
    return counters["aot_autograd"]["total"] > 0


def spy(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or function(*given))
    return calls


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.epsilon = nn.Linear(16, 16), nn.Linear(16, 16), 1e-3

    def forward(self, x):
        y = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.epsilon)
        return x + (self.gate(y) - self.up(y)) / math.pi


def layers(count):
    return nn.Sequential(*(Layer() for _ in range(count)))


def test_more_layers_trace_and_survey_no_more_calls(monkeypatch):
    traced, lowered = spy(monkeypatch, call_templates, "trace"), spy(monkeypatch, Importer, "call")
    counts = []
    for count in 2, 6:
        torch.compiler.reset()
        traced.clear(), lowered.clear()
        agrees(layers(count), torch.randn(5, 16), freeze=True)
        surveyed = [call for call in lowered if call[0] is lowered[0][0]]
        counts.append((len(traced), len(surveyed)))
    assert counts[0] == counts[1] and not used_autograd()


def test_dynamic_sizes_trace_and_compile_once(monkeypatch, compiles):
    graphs = spy(monkeypatch, inference, "functional_graph")
    run = compiled(model := layers(2), dynamic=True, freeze=True)
    for rows in 5, 9:
        agrees(model, torch.randn(rows, 16), run=run)
    assert len(graphs) == len(compiles) == 1 and not used_autograd()
    assert len(qcc.torch.programs()[0].signature.inputs) == 1


def test_size_oblivious_graphs_take_a_size_of_one(compiles):
    run = compiled(model := Layer(), dynamic=True)
    with shapes_config.patch(backed_size_oblivious=True):
        for rows in 5, 1:
            agrees(model, torch.randn(rows, 16), run=run)
    assert len(compiles) == 1


def test_a_float_attribute_that_changes_compiles_once_more(compiles):
    run = compiled(model := Layer(), dynamic=True)
    for model.epsilon in 0.5, 2.0, 3.0, 4.0:
        agrees(model, torch.randn(5, 16), run=run)
    assert len(compiles) == 2


def test_a_float_argument_is_never_fixed(compiles):
    run = compiled(scaled := lambda x, factor: x * factor, dynamic=True)
    for factor in 0.5, 2.0:
        agrees(scaled, torch.randn(5), factor, run=run)
    assert len(compiles) == 1


def test_calls_that_differ_only_slightly():
    def similar(x, y, i):
        pairs = x - y, y - x, x - x, x.t() - y, torch.lerp(x, y, x), torch.lerp(x, x, y)
        return *pairs, i + 1, i + 1.0, 1 / (x * 0.0), 1 / (x * -0.0), x[1:], x[:1], x[:, 1:]

    agrees(similar, torch.randn(3, 3), torch.randn(3, 3), torch.arange(3))
    assert not used_autograd()


def in_place(x):
    y = x + 1
    same = y.contiguous()
    y *= 2
    y[0] = 5
    return F.relu(y.view(-1) - 3, inplace=True), same


def updates_its_input(x):
    before = x * 2
    x.add_(1).index_copy_(0, torch.tensor([1]), before[:1])
    return before + x.flip(0), x


def reads_an_older_view(x):
    row = (y := x + 1)[0]
    y.mul_(2)
    return row + 1


def writes_through_a_view(x):
    (y := x + 1).unbind()[0].mul_(2)
    return y


def writes_a_view_of_its_input(x):
    return x[0].mul_(2) + 1


def returns_a_view_of_a_write(x):
    return x.mul_(2)[1]


def changes_a_shape(x):
    return (x + 1).unsqueeze_(0) * 2


def turns_gradients_on(x):
    with torch.enable_grad():
        return x + 1


@pytest.mark.parametrize("function", [in_place, updates_its_input])
def test_writes_that_need_no_autograd(function):
    (_, last), (x,) = agrees(function, torch.randn(3, 4))
    assert not used_autograd()
    assert bool(x._version) == (last is x) == (function is updates_its_input)


@pytest.mark.parametrize(
    "function",
    [
        reads_an_older_view, writes_through_a_view, writes_a_view_of_its_input,
        returns_a_view_of_a_write, changes_a_shape, turns_gradients_on,
    ],
)  # fmt: skip
def test_what_is_left_to_autograd(function):
    agrees(function, torch.randn(3, 4))
    assert used_autograd() and not torch.is_grad_enabled()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_fallback_computes_its_own_sizes(mode):
    def function(x):
        rows = x.shape[0]
        return x.cummax(0)[0].view(2 * rows, -1)[rows:] / math.sqrt(rows), rows + 1

    run = compiled(function, dynamic=True, fallback=True)
    with mode():
        for rows in 3, 5:
            agrees(function, torch.randn(rows, 4), run=run)
    assert not used_autograd()
