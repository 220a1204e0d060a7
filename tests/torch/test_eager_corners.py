"""Where a graph's operators alone do not say what eager mode does."""

import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import qcc
from tests.torch.test_semantics import compiled

pytestmark = pytest.mark.filterwarnings("ignore")


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def agrees(program, function, x):
    torch.testing.assert_close(torch.as_tensor(program(x.clone())), function(x.clone()))


ROWS = qcc.Spec(("n", 3), "float32")
OTHERWISE_AT_ONE = {
    "squeeze": lambda x: x.squeeze().softmax(0),
    "squeeze of an axis": lambda x: x.squeeze(0).sum(0),
    "branch": lambda x: x - x.mean(0) if x.shape[0] > 1 else x + 0,
    "branch that few values show": lambda x: x.clamp(max=6) if x.shape[0] == 1 else x + 0,
    "branch that writes": lambda x: x.mul_(2) + 0 if x.shape[0] == 1 else x * 2,
}


@pytest.mark.parametrize("name", OTHERWISE_AT_ONE)
def test_a_size_of_one_that_takes_another_path_is_refused_unless_it_is_fixed(name):
    model, x = Calling(OTHERWISE_AT_ONE[name]), torch.tensor([[1.0, 2, 7]])
    program = qcc.compile(model, ROWS)
    agrees(program, model, torch.randn(2, 3))
    with pytest.raises(qcc.Error, match="something else at n = 1"):
        program(x)
    agrees(qcc.compile(model, ROWS, sizes={"n": 1}), model, x)


def test_a_squeeze_in_an_exported_program_and_its_file(here):
    model = Calling(OTHERWISE_AT_ONE["squeeze"])
    exported = torch.export.export(model, (torch.ones(4, 3),), dynamic_shapes=[{0: Dim("n")}])
    torch.export.save(exported, "model.pt2")
    for source in exported, "model.pt2":
        agrees(program := qcc.compile(source), model, torch.randn(2, 3))
        with pytest.raises(qcc.Error, match="something else"):
            program(torch.ones(1, 3))


def test_sizes_that_differ_only_when_both_are_one():
    model = Calling(lambda x: -x if x.numel() == 1 else x * 2)
    program = qcc.compile(model, qcc.Spec(("n", "m"), "float32"))
    for shape in (1, 2), (2, 1):
        agrees(program, model, torch.randn(shape))
    with pytest.raises(qcc.Error, match="n = m = 1"):
        program(torch.ones(1, 1))


def test_a_size_of_one_runs_where_its_path_gives_the_same():
    def shortcuts(x):
        heads = x.squeeze().reshape(1, 1, -1, 3)
        return F.scaled_dot_product_attention(heads, heads, heads, is_causal=bool(x.shape[0] > 1))

    agrees(qcc.compile(Calling(shortcuts), ROWS), shortcuts, torch.randn(1, 3))


@pytest.mark.parametrize("crcs", [True, False])
def test_a_flipped_bit_in_a_saved_program(here, crcs):
    model, x = nn.Linear(4, 4, bias=False).requires_grad_(False), torch.ones(4)
    torch.serialization.set_crc32_options(crcs)
    try:
        torch.export.save(torch.export.export(model, (x,)), "model.pt2")
    finally:
        torch.serialization.set_crc32_options(True)
    np.testing.assert_allclose(qcc.evaluate("model.pt2", x.numpy()), model(x), atol=1e-6)
    if any(entry.CRC for entry in zipfile.ZipFile("model.pt2").infolist()):
        content = bytearray((here / "model.pt2").read_bytes())
        content[content.index(model.weight.numpy().tobytes()) + 2] ^= 64
        (here / "model.pt2").write_bytes(content)
        with pytest.raises(qcc.Error, match=r"model\.pt2.*Bad CRC"):
            qcc.compile("model.pt2")


WRITES = {
    "index_add": lambda x, i: x.clone().index_add_(0, i, x[:1], alpha=2),
    "index_copy": lambda x, i: x.index_copy(1, i, x[:, :1] * 2),
    "max_unpool": lambda x, i: F.max_unpool1d(x[None, :, :1], i.expand(1, 3, 1), 2),
    "sorter": lambda x, i: torch.searchsorted(x[0, :1], x[1], sorter=i),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_negative_index_raises_pytorchs_error(name):
    function, x = WRITES[name], torch.randn(3, 3)
    run, first, last = compiled(function), torch.tensor([0]), torch.tensor([-1])
    torch.testing.assert_close(run(x, first), function(x, first))
    with pytest.raises((IndexError, RuntimeError)) as theirs:
        function(x, last)
    with pytest.raises(theirs.type) as ours:
        run(x, last)
    assert str(ours.value) == str(theirs.value)


def assert_same_as_eager(function, *tensors):
    for ours, theirs in zip(compiled(function)(*tensors), function(*tensors), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_number_is_rounded_to_16_bits_where_eager_mode_rounds_it(dtype):
    def with_number(x, s):
        rounded = x + s, x - s, s - x, x % s, x.fmod(s), torch.remainder(s, x), torch.mul(s, x)
        return *rounded, x * s, x / s, x // s, torch.div(x * 30, s, rounding_mode="trunc")

    def parameters(x):
        return x.add(x.flip(0), alpha=0.3), F.leaky_relu(x, 0.3)

    x = torch.cat([torch.tensor([0.3]), torch.randn(255)]).to(dtype)
    assert_same_as_eager(lambda x: (*with_number(x, 0.3), *parameters(x)), x)
    assert_same_as_eager(with_number, x, torch.tensor(0.3))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_16_bit_floor_division_rounds_each_step(dtype):
    corners = torch.tensor([0, -0.0, 1, -1, torch.inf, -torch.inf, torch.nan])
    drawn = torch.randn(2000, 2) * torch.tensor([300, 1])
    a, b = torch.cat([torch.cartesian_prod(corners, corners), drawn]).to(dtype).T.contiguous()
    assert_same_as_eager(lambda a, b: (a // b,), a, b)


def test_binary_cross_entropy_takes_only_probabilities():
    def losses(x, target):
        weighted = F.binary_cross_entropy(x, target, x + 1, reduction="none")
        return weighted, F.binary_cross_entropy(x, target)

    run, valid = compiled(losses), torch.tensor([0, 0.25, 1])
    torch.testing.assert_close(run(valid, valid.flip(0)), losses(valid, valid.flip(0)))
    for pair in (valid * 2, valid), (valid, valid - 0.5), (valid * torch.nan, valid):
        with pytest.raises(RuntimeError, match="between 0 and 1"):
            run(*pair)


@pytest.mark.parametrize("shape", [(), (2,), (2, 2)], ids=str)
def test_a_16_bit_scatter_sums_as_eager_mode_does(shape):
    def sums(x, index, ones):
        places = index.view(-1, *[1] * len(shape)).expand_as(ones)
        axis = len(shape) // 2
        return (
            x.scatter_add(0, places, ones),
            x.scatter_reduce(0, places, ones * 1.01, "prod", include_self=False),
            x.index_add(axis, index, ones.movedim(0, axis)),
            x.index_add(0, index.int(), ones),
            x.index_add(0, index, ones, alpha=2),
            x.index_put((index,), ones, accumulate=True),
        )

    x, ones = (torch.ones(count, *shape, dtype=torch.bfloat16) for count in (2, 600))
    assert_same_as_eager(sums, x * 0, torch.zeros(600, dtype=torch.int64), ones)


OFFSETS = {
    "absolute": lambda x: x.as_strided((2,), (1,), 3) + 0,
    "of a view": lambda x: torch.as_strided(x[1:], (2,), (1,), storage_offset=4) + 0,
    "relative": lambda x: x.as_strided((2,), (1,), x.storage_offset() + 1) + 0,
    "as a number": lambda x: x + x.storage_offset(),
    "written": lambda x: x.as_strided((2,), (1,), 3).mul_(2) + x.sum(),
    "read after a write": lambda x: x.add_(1).as_strided((2,), (1,), 3) + 0,
}


@pytest.mark.sweep("name", "dynamic")
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("name", OFFSETS)
def test_an_input_at_another_storage_offset(name, dynamic):
    function = OFFSETS[name]
    run = torch.compile(function, backend="qcc", dynamic=dynamic)
    for start in 0, 2, 3:
        ours, theirs = (torch.arange(8.0 + start)[start:] for _ in "ab")
        torch.testing.assert_close((run(ours), ours), (function(theirs), theirs))


@pytest.mark.parametrize("exported_at", [0, 2])
def test_a_program_refuses_another_storage_offset_than_its_examples(exported_at):
    model = Calling(OFFSETS["of a view"])
    same, other = (torch.arange(10.0)[start:][:8] for start in (exported_at, 2 - exported_at))
    program = qcc.compile(model, same)
    assert program(same).tolist() == [4, 5]
    with pytest.raises(qcc.Error, match="storage offset of 'x'"):
        program(other)


def test_a_program_with_as_strided_refuses_other_strides():
    model = Calling(lambda x: x.as_strided((2,), (2,)) + 0)
    program = qcc.compile(model, torch.ones(4))
    assert program(torch.arange(8.0)[3:7]).tolist() == [3, 5]
    with pytest.raises(qcc.Error, match="C-contiguous"):
        program(torch.arange(8.0)[::2])


@torch.inference_mode()
def test_a_storage_offset_under_inference_mode():
    assert compiled(OFFSETS["absolute"])(torch.arange(10.0)[2:]).tolist() == [3, 4]
    run = torch.compile(OFFSETS["read after a write"], backend="qcc")
    assert run(torch.arange(10.0)[2:]).tolist() == [4, 5]


def test_an_exported_size_that_is_scaled_in_floats():
    model = Calling(lambda x: F.interpolate(x, scale_factor=1.15, mode="linear"))
    program = qcc.compile(model, qcc.Spec((1, 2, "n"), "float32"))
    for n in 7, 20, 100:
        agrees(program, model, torch.rand(1, 2, n))
