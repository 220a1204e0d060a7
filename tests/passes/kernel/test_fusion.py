"""Fusion is no menu: any prologue, epilogue and view is right, and needs no M x N temporary."""

import numpy as np
import pytest

import qcc
from tests.support import graphs
from tests.support.data import assert_same_bits, integers
from tests.support.graphs import matmul
from tests.support.lowering import final_ir
from tests.support.machines import CPUS, call_fenced


def kernels(program):
    return program.ir("fuse").count('qcc.map "kernel')


def check(function, program, *inputs):
    with np.errstate(all="ignore"):
        expected = function(*inputs)
    actual = call_fenced(program, *inputs)
    for a, e in zip(
        *((v if isinstance(v, tuple) else (v,)) for v in (actual, expected)), strict=True
    ):
        assert_same_bits(a, e, signed_zeros=False)


@pytest.mark.seeds(16)
def test_random_prologue_and_epilogue(seed, random):
    k, n = int(random.integers(1, 150)), int(random.integers(1, 150))
    w = integers(random, (k, n), graphs.pick(random, ["int8", "int8", "uint8"]))
    before, after = graphs.prologue(random, k), graphs.epilogue(random, n)

    def layer(x, column, full):
        return after(matmul(before(x), w), column[:, None], full)

    specs = qcc.Spec(("m", k), "int8"), qcc.Spec(("m",), "float32"), qcc.Spec(("m", n), "float32")
    program = qcc.compile(layer, *specs, target=CPUS[seed % len(CPUS)])
    assert kernels(program) == 1
    per_row = (program.workspace_size(m=200_000) - program.workspace_size(m=100_000)) / 100_000
    assert per_row <= 2 * 2 * (k + 64)  # at most two widened copies of the left operand
    for m in (1, 7, 45):
        floats = (random.normal(size=shape).astype(np.float32) for shape in (m, (m, n)))
        check(layer, program, integers(random, (m, k)), *floats)


@pytest.mark.seeds(24)
def test_random_views_of_a_pointwise_graph(seed, random):
    x = integers(random, tuple(random.integers(1, 13, random.integers(1, 4))), "int16")
    function = graphs.views(random, x, 4)
    check(function, qcc.compile(function, x, target=CPUS[seed % len(CPUS)]), x)
    assert_same_bits(qcc.evaluate(function, x), function(x))


@pytest.mark.seeds(24)
def test_random_views_around_a_matmul(seed, random):
    x = integers(random, tuple(random.integers(2, 20, random.integers(2, 4))))
    before = graphs.views(random, x, seed % 3)
    if np.ndim(before(x)) == 0:
        before = graphs.chain()
    w = integers(random, (before(x).shape[-1], random.integers(1, 40)))
    after = graphs.views(random, matmul(before(x), w), 3)

    def function(x, weights):
        return after(matmul(before(x), weights if seed % 2 else w))

    check(function, qcc.compile(function, x, w, target=CPUS[seed // 2 % len(CPUS)]), x, w)


RANDOM = np.random.default_rng(1)
W, V, U = integers(RANDOM, (40, 96)), integers(RANDOM, (40, 96)), integers(RANDOM, (96, 24))


def halves(x):
    y = matmul(x, W)
    return y[..., :48] * y[..., 48:]


def two_results(x):
    y = matmul(x, W) + 1
    return y.astype("float32"), y >> 2, y


def residual(x):
    hidden = matmul(x, W) >> 9
    return matmul(hidden.astype("int8"), U) + hidden[..., :24]


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x: matmul(x, W) * matmul(x, V), 1),
        (lambda x: matmul(x, W) + matmul(x[..., :7], V[:7]), 1),
        (halves, 1),
        (two_results, 1),
        (lambda x: matmul(x, W).reshape(-1) + 1, 1),
        (lambda x: matmul(x, W).reshape(*x.shape[:2], 3, 32).transpose(0, 2, 1, 3), 1),
        (lambda x: matmul(W.T, x.mT), 1),
        (lambda x: matmul(x, x.mT), 1),
        (lambda x: matmul((matmul(x, W) >> 9).astype("int8"), U), 2),
        (residual, 3),
        (lambda x: (y := matmul(x, W))[:, 1:] - y[:, :-1], 2),
        (lambda x: (x, W, x), 3),
    ],
)
@pytest.mark.sweep("function", "count", quick=4)
def test_what_fuses_into_how_many_kernels(function, count, random):
    program = qcc.compile(function, qcc.Spec(("b", "s", 40), "int8"))
    assert kernels(program) == count
    for shape in ((2, 3, 40), (3, 17, 40), (0, 2, 40), (2, 0, 40)):
        check(function, program, integers(random, shape))


def test_a_wide_layer_needs_no_scratch_for_its_width(random):
    def scratch(n):
        w = integers(random, (64, n))
        program = qcc.compile(
            lambda x: qcc.gelu((x @ w).astype("float32")), qcc.Spec(("m", 64), "int8"), threads=2
        )
        return program.workspace_size(m=1000)

    assert scratch(8192) == scratch(256) < 1000 * 256


@pytest.mark.parametrize(
    ("target", "limit"), [("avx2", 2**20), ("avx512-vnni", 2**20), ("amx", 2**21)]
)
def test_run_time_weights_are_packed_a_block_at_a_time(target, limit):
    """The blocks are sized for the target's L2. The weights are 64 MiB."""
    specs = qcc.Spec(("m", "k"), "int8"), qcc.Spec(("k", "n"), "int8")
    program = qcc.compile(matmul, *specs, threads=1, target=target)
    assert program.workspace_size(m=8, k=8192, n=8192) < limit


def test_equal_layers_share_their_code(random):
    first, second, third = (integers(random, (32, 32)) for _ in range(3))

    def layers(x):
        for w in (first, second, third):
            x = (matmul(x, w) >> 9).astype("int8")
        return x

    x = integers(random, (50, 32))
    program = qcc.compile(layers, x)
    assert final_ir(program).count("func.func private") <= 2
    check(layers, program, x)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "int64"])
@pytest.mark.sweep("dtype")
def test_a_transposition_in_registers(dtype, cpu, random):
    x = integers(random, (37, 83)).astype(dtype)
    check(np.transpose, qcc.compile(lambda x: x.T, qcc.Spec(("m", 83), dtype), target=cpu), x)
