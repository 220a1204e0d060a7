"""An option of the back end that cannot do its work says so."""

import pytest
import torch
from torch import nn

import qcc
from qcc.torch import reports

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(("name", "value"), [("freeze", True), ("precision", "fast")])
def test_a_graph_with_no_weights(name, value, caplog):
    reports.warn_once.cache_clear()
    torch.compile(lambda x: x + 1, backend="qcc", options={name: value})(torch.ones(2))
    assert f'"{name}" changes nothing' in caplog.text


def test_precision_for_a_module_of_floats():
    with pytest.warns(RuntimeWarning, match='precision="fast" changes nothing'):
        qcc.compile(nn.Linear(2, 2), torch.ones(2), precision="fast")


@pytest.mark.parametrize("is_first", [False, True])
def test_a_graph_break_without_fallback_is_reported(is_first, caplog):
    recurrent = torch.compiler.disable(nn.LSTM(2, 2).forward)

    def with_break(x):
        return recurrent(x if is_first else x + 1)[0] * 2

    with torch.no_grad():
        torch.compile(with_break, backend="qcc", options={"fallback": False})(torch.ones(3, 2))
    assert {found.operator for found in qcc.torch.fallbacks()} == {"a graph break"}
    assert f"a graph break at {__file__}" in caplog.text


def test_a_model_that_dynamo_never_hands_over_is_explained():
    torch.compile(nn.LSTM(2, 2), backend="qcc", options={"fallback": False})(torch.ones(3, 2))
    assert "LSTM" in qcc.torch.explain() and "qcc has compiled nothing" in qcc.torch.explain()
