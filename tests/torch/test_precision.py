"""`precision` and `weights` through both of PyTorch's doors."""

import pytest
import torch
from torch import nn

import qcc

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("door", ["export", "compile"])
def test_weights_go_by_the_names_in_the_state_dict(door):
    torch.manual_seed(0)
    blocks = {"first": nn.Linear(128, 128), "second": nn.Sequential(nn.Linear(128, 128))}
    model, x = nn.Sequential(), torch.randn(5, 128)
    for name, block in blocks.items():
        model.add_module(name, block)
    weights = {"*": "int4", "second.0.weight": "bfloat16", "first.*": None}
    with torch.no_grad():
        if door == "export":
            y = torch.as_tensor(qcc.compile(model, x, weights=weights)(x))
        else:
            y = torch.compile(model, backend="qcc", options={"weights": weights})(x)
        assert (y - model(x)).abs().max() > 1e-4
        model.second[0].weight.copy_(model.second[0].weight.bfloat16())
        torch.testing.assert_close(y, model(x))
