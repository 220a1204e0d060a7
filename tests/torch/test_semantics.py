"""`torch.compile` with qcc gives what eager mode does: values, dtypes, strides and aliases."""

import logging
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import qcc
from qcc.passes import PASSES
from tests.support.tools import shell

pytestmark = pytest.mark.filterwarnings("ignore")


def compiled(function, dynamic=None, **options):
    options = {"fallback": False, **options}
    return torch.compile(function, backend="qcc", options=options, dynamic=dynamic, fullgraph=True)


def agrees(function, *inputs, run=None, **options):
    """Each side gets its own copies, which are compared too."""
    ours, theirs = ([x.clone() if torch.is_tensor(x) else x for x in inputs] for _ in "ab")
    run = compiled(function, **options) if run is None else run
    actual, expected = run(*ours), function(*theirs)
    torch.testing.assert_close(
        (actual, ours), (expected, theirs), equal_nan=True, check_stride=True
    )
    return actual, ours


def test_promotion():
    def mixed(i, u, h, f):
        wide = torch.tensor(0.1, dtype=torch.float64)
        return (
            i * f,
            i / 2,
            i + 0.5,
            u + 300,
            u - i,
            h * wide,
            h + i,
            h * 0.1,
            h == 0.1,
            (u > 0).sum(),
        )

    i, u = (
        torch.tensor([-7, 0, 9], dtype=torch.int32),
        torch.tensor([0, 200, 255], dtype=torch.uint8),
    )
    agrees(mixed, i, u, torch.tensor([0.1, 2, -3]).bfloat16(), torch.randn(3))


def test_integer_division_and_its_error():
    def divided(a, b):
        return a // b, torch.div(a, b, rounding_mode="trunc"), a % b, a.fmod(b), a / b

    a, run = torch.tensor([7, -7, 7, -7]), compiled(divided)
    agrees(divided, a, torch.tensor([2, 2, -2, -2]), run=run)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run(a, torch.tensor([2, 0, 1, 1]))


@pytest.mark.parametrize("index", [5, -1])
def test_an_index_out_of_range_is_pytorchs_error(index):
    run = compiled(layer := nn.Embedding(5, 3))
    with pytest.raises(IndexError, match="out of range"), torch.no_grad():
        run(torch.tensor([0, index]))
    assert torch.equal(run(torch.tensor([4, 0])), layer.weight[[4, 0]])


def test_strides_are_eager_modes():
    def moved(x, image, w):
        return (
            x.t() + 1,
            (x * 2)[::2, 1:],
            (x - 1)[:, None].expand(-1, 3, -1),
            F.conv2d(image, w).relu(),
        )

    image = torch.randn(2, 4, 6, 5).contiguous(memory_format=torch.channels_last)
    agrees(moved, torch.randn(5, 4).t(), image, torch.randn(3, 4, 2, 2))


def test_inputs_with_gaps_and_repeats():
    x, run = torch.randn(6, 8), compiled(lambda a, b: a * b)
    assert torch.equal(run(x[::2, 1:5], x[0, :4].expand(3, 4)), x[::2, 1:5] * x[0, :4])


def test_results_alias_what_they_do_in_eager_mode():
    def views(x):
        y = x + 1
        return x, x[1:], x.clone(), y, y.t(), y.clone(), x + 1

    results, (x,) = agrees(views, torch.randn(3, 4))
    places = [t.untyped_storage().data_ptr() for t in (x, *results)]
    assert [places.index(place) for place in places] == [0, 0, 0, 3, 4, 4, 6, 7]
    results[-1].resize_(100)
    x.resize_(100)


def test_inputs_are_mutated():
    def step(cache, other, new, at):
        before = cache.sum(1)
        cache[at] = new
        other[1:] = other[:-1].clone()
        other.mul_(2)
        return before, cache * 2

    _, (cache, *_) = agrees(
        step, torch.randn(6, 4), torch.arange(5.0), torch.randn(2, 4), torch.tensor([4, 1])
    )
    assert cache._version and qcc.torch.programs()[-1].signature.updated


def test_mutated_inputs_that_overlap():
    def bump(a, b):
        a.add_(1)
        return a * b

    run = compiled(bump, fallback=True)
    for parts in (
        (slice(4), slice(4, 8)),
        (slice(4), slice(2, 6)),
        (slice(None, None, 2), slice(1, None, 2)),
    ):
        ours, theirs = torch.arange(8.0), torch.arange(8.0)
        actual, expected = run(*(ours[p] for p in parts)), bump(*(theirs[p] for p in parts))
        torch.testing.assert_close((actual, ours), (expected, theirs))


def test_a_mutated_input_that_is_a_parameter():
    def turned(x, w):
        return x.copy_(w.t() + 1) * 2

    run, w = compiled(turned), nn.Parameter(torch.randn(8, 8), requires_grad=False)
    expected = run(torch.zeros(8, 8), w)
    assert torch.equal(run(w.data, w), expected)


@pytest.mark.parametrize("freeze", [False, True])
def test_buffers_are_mutated(freeze, compiles):
    ours, theirs = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    run = compiled(ours, freeze=freeze)
    with torch.no_grad():
        for x in torch.randn(3, 5, 3):
            torch.testing.assert_close(
                (run(x), ours.state_dict()), (theirs(x), theirs.state_dict())
            )
    assert len(compiles) == 1


def test_a_new_size_compiles_nothing(compiles):
    def sized(x, shift):
        n = x.shape[1]
        y = torch.cat([x, x[:, 1:] / n**0.5], 1).view(-1)[: n // 2 + 1]
        return y + shift + torch.arange(n)[-1] * int(n * 0.5), x.shape[0] * n

    run = compiled(sized, dynamic=True)
    for n, shift in (5, 3), (9, -4), (64, 7):
        agrees(sized, torch.randn(3, n), shift, run=run)
    assert len(compiles) == 1


def test_sizes_that_are_rounded_from_floats(compiles):
    def resized(x, w):
        y = F.conv_transpose2d(F.interpolate(x, scale_factor=1.2), w, stride=2).flatten(2)
        return y[..., : int(0.8 * y.shape[-1])] * 2

    run, w = compiled(resized, dynamic=True), torch.randn(3, 4, 2, 2)
    for height, width in (7, 9), (10, 15):
        agrees(resized, torch.randn(2, 3, height, width), w, run=run)
    assert len(compiles) == 1


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fast_path_of_an_encoder_layer(norm_first):
    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, norm_first=norm_first).eval()
    padding, future = torch.arange(5) > torch.tensor([[2], [4]]), torch.ones(5, 5).triu(1).bool()
    with torch.no_grad():
        agrees(lambda x: layer(x, future if norm_first else None, padding), torch.randn(2, 5, 16))


@pytest.mark.parametrize("keys", [5, 9])
def test_attention_is_one_op_and_aligned_at_the_start(keys):
    def attend(q, k, mask):
        sdpa = F.scaled_dot_product_attention
        return sdpa(q, k, k, is_causal=True, enable_gqa=True), sdpa(q, k, k, mask, enable_gqa=True)

    mask = (torch.rand(5, keys) < 0.5).index_fill(0, torch.tensor(1), False)
    agrees(attend, torch.randn(2, 4, 5, 8), torch.randn(2, 2, keys, 8), mask)
    assert qcc.torch.programs()[-1].ir().count("qcc.attention") == 2


def partly(x):
    y = torch.linalg.inv(x @ x.t() + torch.eye(len(x)))
    return y.t().relu() + x.lgamma().sum() + torch.linalg.inv(y), x * 2


def test_what_qcc_lacks_runs_in_pytorch_and_is_logged_once(caplog):
    run = compiled(partly, fallback=True)
    with caplog.at_level(logging.WARNING, "qcc.torch"):
        for rows in 3, 3, 4:
            agrees(partly, torch.rand(rows, 5) + 1, run=run)
    found = qcc.torch.fallbacks()
    assert [f.operator for f in found] == ["aten.linalg_inv_ex.default", "aten.lgamma.default"]
    assert [r.message for r in caplog.records if r.name == "qcc.torch"] == [
        f"qcc: {f}" for f in found
    ]
    assert f"{__file__}:{partly.__code__.co_firstlineno + 2}" in qcc.torch.explain()


def test_without_fallback_the_error_lists_the_operators():
    with pytest.raises(Exception, match=r"(?s)linalg_inv_ex.*test_semantics.py:.*lgamma"):
        compiled(partly)(torch.rand(3, 5))


def test_random_numbers_and_shapes_that_depend_on_data():
    def noisy(x):
        y = F.dropout(x.exp(), 0.5) + torch.rand_like(x)
        return y[y > 1.5].sin() * y.sum().item()

    x, results = torch.randn(40), []
    for function in noisy, torch.compile(noisy, backend="qcc"):
        torch.manual_seed(1)
        results.append(function(x))
    torch.testing.assert_close(*results)


@pytest.mark.provokes_internal_error
def test_a_graph_that_fails_to_compile_runs_in_pytorch(monkeypatch):
    monkeypatch.setitem(PASSES, "fuse", lambda *_: 1 / 0)
    agrees(lambda x: x + 1, torch.ones(3), fallback=True)
    assert "ZeroDivisionError" in qcc.torch.fallbacks()[0].reason


@pytest.mark.parametrize("freeze", [False, True])
def test_gradients_flow(freeze):
    model = nn.TransformerEncoderLayer(16, 2, 24, dropout=0, batch_first=True)
    x, found = torch.randn(2, 5, 16, requires_grad=True), []
    for function in model, compiled(model, freeze=freeze):
        found.append(torch.autograd.grad(function(x).sin().sum(), [x, *model.parameters()]))
    torch.testing.assert_close(*found, atol=2e-5, rtol=1e-4)


def test_autocast_and_inference_mode():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.RMSNorm(8), nn.Softplus()), torch.randn(3, 8)
    with torch.inference_mode(), torch.autocast("cpu"):
        torch.testing.assert_close(compiled(model, freeze=True)(x), model(x))


def test_a_gpu_target_in_the_simulator():
    options = {"target": "sm_80", "simulate": True}
    agrees(
        lambda x, w: F.gelu(F.linear(x, w).t()), torch.randn(5, 16), torch.randn(8, 16), **options
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freezing": True}, "no option 'freezing'"),
        ({"freeze": 1}, "True or False"),
        ({"threads": 0}, "threads"),
    ],
)
def test_options_that_are_refused(options, message):
    with pytest.raises(Exception, match=message):
        compiled(torch.sin, **options)(torch.ones(2))


@pytest.mark.slow
def test_the_back_end_needs_no_import():
    code = (
        "import torch; print(torch.compile(lambda x: x + x, backend='qcc')(torch.ones(1)).item())"
    )
    assert shell(sys.executable, "-c", code) == "2.0\n"
