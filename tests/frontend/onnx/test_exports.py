"""Models from `transformers`, through both of PyTorch's exporters, against ONNX Runtime.
`make test-models` installs those, and runs a sample that changes with the commit."""

import numpy as np
import pytest

import qcc
from tests.support.architectures import ARCHITECTURES, SIZES, export
from tests.support.peer import assert_agrees

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def exporters():
    for name in "transformers", "onnxscript":
        pytest.importorskip(name)


@pytest.mark.sweep("name", "dynamo", quick=7, rotating=True)
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture(name, dynamo, here, random):
    export(architecture := ARCHITECTURES[name], "model.onnx", dynamo)
    program = qcc.compile("model.onnx")
    for sizes in SIZES:
        assert_agrees(program, "model.onnx", architecture.arrays(random, sizes))


def test_what_the_exporter_returns(random):
    import torch

    layer, x = torch.nn.Conv1d(2, 3, 2).eval(), random.standard_normal((1, 2, 9), np.float32)
    program = qcc.compile(torch.onnx.export(layer, (torch.from_numpy(x),), verbose=False))
    np.testing.assert_allclose(program(x), layer(torch.from_numpy(x)).detach(), atol=1e-6)
