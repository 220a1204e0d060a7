"""Models from `transformers`, with no operator left to PyTorch. `make test-models` runs a
sample that changes with the commit."""

import pytest
import torch

import qcc
from tests.support.architectures import ARCHITECTURES, EXAMPLE, module_of

pytest.importorskip("transformers")
pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore")]
SIZES = [dict(batch=3, length=21, past=5), dict(batch=2, length=8, past=40)]


def inputs(architecture, random, sizes, dtype):
    given = map(torch.from_numpy, architecture.arrays(random, sizes).values())
    return [x.to(dtype) if x.is_floating_point() else x for x in given]


def error(actual, expected):
    actual, expected = ([x] if not isinstance(x, tuple) else x for x in (actual, expected))
    pairs = zip(map(torch.as_tensor, actual), expected, strict=True)
    return max((a.double() - e).norm() / e.double().norm() for a, e in pairs)


@pytest.mark.sweep("name", "dtype", quick=5, rotating=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_compiled(name, dtype, random):
    exact = module_of(architecture := ARCHITECTURES[name]).to(dtype).float()
    model = module_of(architecture).to(dtype)
    options = {"fallback": False, "freeze": dtype == torch.float32}
    run = torch.compile(model, backend="qcc", options=options, dynamic=True)
    for sizes in SIZES:
        given = inputs(architecture, random, sizes, dtype)
        truth = exact(*(x.float() if x.is_floating_point() else x for x in given))
        assert error(run(*given), truth) < 2 * error(model(*given), truth) + 2e-5


@pytest.mark.sweep("name", quick=2, rotating=True)
@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_exported(name, random):
    model = module_of(architecture := ARCHITECTURES[name])
    given = inputs(architecture, random, EXAMPLE, torch.float32)
    assert error(qcc.compile(model, *given)(*given), model(*given)) < 2e-5
