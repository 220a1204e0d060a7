"""Routed and ragged products: each row has the bits of the product with its own matrix."""

import itertools

import numpy as np
import pytest

import qcc
from qcc import formats
from qcc.formats.gguf import FORMATS
from tests.support.data import BF16, assert_same_bits, integers
from tests.support.lowering import dumped
from tests.support.machines import (
    ANYWHERE,
    CPUS,
    RUNNABLE,
    call_fenced,
    compiled,
    name_of,
    run,
)

EXPERTS, N, K = 5, 40, 256
RANDOM = np.random.default_rng(0)
W = RANDOM.normal(size=(EXPERTS, N, K)).astype("f4")
BIAS = RANDOM.normal(size=(EXPERTS, N)).astype("f4")


def floats(random, *shape):
    return random.normal(size=shape).astype("f4")


def by_each_matrix(product, x, ids, target=RUNNABLE[0]):
    """Multiplies every row by every matrix, one matrix at a time, and keeps the rows asked for."""
    rows = np.broadcast_to(x if x.ndim > ids.ndim else x[..., None, :], (*ids.shape, x.shape[-1]))
    rows = np.ascontiguousarray(rows).reshape(-1, x.shape[-1])
    every = compiled(
        lambda x: tuple(product(x, e) for e in range(ids.max() + 1)), rows, target=target
    )
    return np.stack(every(rows))[ids.ravel(), np.arange(len(rows))].reshape(*ids.shape, -1)


@pytest.mark.parametrize("target", ANYWHERE, ids=name_of)
@pytest.mark.parametrize("tokens", [23, 1])
@pytest.mark.parametrize("precision", ["fast", "exact"])
@pytest.mark.sweep("tokens", "precision")
def test_a_row_has_the_bits_of_linear(precision, tokens, target):
    assert_has_the_bits_of_linear("Q4_K", precision, tokens, target)


@pytest.mark.parametrize("type_", [*FORMATS, "FP8"])
@pytest.mark.sweep("type_")
def test_every_format_can_be_routed(type_):
    assert_has_the_bits_of_linear(type_, "fast", 7, RUNNABLE[0])


def assert_has_the_bits_of_linear(type_, precision, tokens, target):
    random = np.random.default_rng(tokens)
    x, ids = floats(random, tokens, K), random.integers(0, 3, (tokens, 2))
    members = [formats.quantize(matrix, type_) for matrix in W[:3]]
    stack = formats.stack(members)

    def routed(x, ids):
        return qcc.linear(x, stack, BIAS[:3], experts=ids, precision=precision)

    def dense(x, e):
        return qcc.linear(x, members[e], BIAS[e], precision=precision)

    result = run(compiled(routed, x, ids, target=target), x, ids)
    assert_same_bits(result, by_each_matrix(dense, x, ids, target))
    if precision == "fast" and target == "sm_80":  # it rounds to bfloat16, and a CPU to int8
        exact = qcc.linear(x, stack, BIAS[:3], experts=ids)
        assert np.linalg.norm(result - exact) < 0.008 * np.linalg.norm(exact)
    else:
        np.testing.assert_allclose(routed(x, ids), result, atol=1e-3)


def test_random_routings_stay_inside_their_arrays(seed):
    random = np.random.default_rng(seed)
    experts, n, k, top = (int(random.integers(1, most)) for most in (9, 70, 70, 4))
    dtype, target = ["f4", "f2", BF16][seed % 3], CPUS[seed % len(CPUS)]
    w, own_rows = floats(random, experts, n, k).astype(dtype), [top] * (seed % 2)
    specs = [qcc.Spec(("m", *own_rows, k), "f4"), qcc.Spec(("m", top), "int32")]
    given = [w] if random.random() < 0.5 else []
    program = compiled(
        lambda x, ids, *ws: qcc.linear(x, ws[0] if ws else w, experts=ids),
        *specs, *given, target=target,
    )  # fmt: skip
    for tokens in (0, 1, 7, 230):
        x = floats(random, tokens, *own_rows, k)
        skewed = random.dirichlet(np.full(experts, 0.3))
        ids = random.choice(experts, (tokens, top), p=skewed).astype("int32")
        rows = x if own_rows else x[:, None]
        expected = (rows[..., None, :].astype("f8") * w[ids].astype("f8")).sum(-1)
        result = call_fenced(program, x, ids, *given, at_end=tokens % 2)
        np.testing.assert_allclose(result, expected, atol=1e-4)


@pytest.mark.slow
def test_every_size_may_be_known_only_at_run_time():
    specs = [qcc.Spec(shape, "f4") for shape in (("b", "t", "k"), ("e", "n", "k"))]
    program = qcc.compile(
        lambda x, w, ids: qcc.linear(x, w, experts=ids), *specs, qcc.Spec(("b", "t", "top"), "u1")
    )
    x, ids = floats(RANDOM, 2, 9, K), RANDOM.integers(0, EXPERTS, (2, 9, 3), "u1")
    expected = np.einsum("btk,btenk->bten", x, W[ids])
    np.testing.assert_allclose(call_fenced(program, x, W, ids), expected, atol=1e-3)


def gated(x, ids, gate, up, down, precision="fast"):
    def linear(x, w):
        return qcc.linear(x, w, experts=ids, precision=precision)

    return linear(qcc.silu(linear(x, gate)) * linear(x, up), down)


@pytest.mark.parametrize(("tokens", "target"), [(1, "host"), ("m", "host"), (50, "sm_90a")])
@pytest.mark.sweep("tokens")
def test_a_gate_fuses_with_its_up_projection_and_is_routed_once(tokens, target):
    random = np.random.default_rng(1)
    arrays = [floats(random, 3, *shape) / 8 for shape in ((64, 32), (64, 32), (32, 64))]
    stacks = [formats.quantize(array, "Q4_0") for array in arrays]
    specs = qcc.Spec((tokens, 32), "f4"), qcc.Spec((tokens, 2), "int64")
    program = compiled(lambda x, ids: gated(x, ids, *stacks), *specs, target=target)
    counts = [text.count("qcc.contract") for text in program.ir("fuse").split("qcc.map")]
    assert [count for count in counts if count] == [2, 1]
    assert program.ir().count("qcc.scatter") == (tokens != 1)

    def dense(x, e):
        return gated(x, None, *(formats.quantize(array[e], "Q4_0") for array in arrays))

    count = 1 if tokens == 1 else 50
    x, ids = floats(random, count, 32), random.integers(0, 3, (count, 2))
    assert_same_bits(run(program, x, ids), by_each_matrix(dense, x, ids, target))


@pytest.mark.parametrize("tokens", [1, 9])
def test_an_expert_out_of_range_is_an_error(tokens):
    x, ids = floats(RANDOM, tokens, K), np.ones((tokens, 2), "int64")
    program = qcc.compile(lambda x, ids: qcc.linear(x, W, experts=ids), x, ids)
    good, wrong = program(x, ids), ids.copy()
    calls = program, lambda x, ids: qcc.linear(x, W, experts=ids)
    for call, bad in itertools.product(calls, [EXPERTS, -1, 2**60]):
        wrong[-1, 0] = bad
        with pytest.raises(qcc.Error, match="an expert is out of range for a stack of 5"):
            call(x, wrong)
    assert_same_bits(program(x, ids), good)


def by_runs(x, w, counts, dtype):
    result, start = np.zeros((len(x), w.shape[-1]), dtype), 0
    for matrix, count in zip(w, counts, strict=True):
        result[start : start + count] = x[start : start + count].astype(dtype) @ matrix
        start += count
    return result


@pytest.mark.parametrize("target", ANYWHERE, ids=name_of)
@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.sweep("dtype", "constant")
def test_ragged_integers_are_exact(dtype, constant, target):
    random = np.random.default_rng(2)
    w = integers(random, (4, 48, 21))
    specs = [qcc.Spec(("m", 48), dtype), qcc.Spec((4,), "int32"), *[w] * (not constant)]
    program = compiled(
        lambda x, counts, *ws: qcc.ragged_matmul(x, ws[0] if ws else w, counts),
        *specs, target=target,
    )  # fmt: skip
    for rows, counts in (
        (0, [0, 0, 0, 0]),
        (3, [0, 0, 0, 0]),
        (9, [2, 0, 6, 1]),
        (45, [1, 40, 0, 2]),
    ):
        x, counts = integers(random, (rows, 48), dtype), np.array(counts, "int32")
        expected = by_runs(x, w, counts, "int32")
        assert_same_bits(run(program, x, counts, *specs[2:]), expected)
        assert_same_bits(qcc.ragged_matmul(x, w, counts), expected)


def test_ragged_floats_have_the_bits_of_matmul():
    x, w, counts = floats(RANDOM, 30, K), np.ascontiguousarray(W.mT), np.array([3, 0, 20, 1, 6])
    ids = np.repeat(np.arange(EXPERTS), counts)[:, None]
    result = qcc.compile(qcc.ragged_matmul, x, w, counts)(x, w, counts)
    assert_same_bits(result, by_each_matrix(lambda x, e: x @ w[e], x, ids)[:, 0])


def test_bad_counts_are_an_error():
    x, w = floats(RANDOM, 6, 8), floats(RANDOM, 4, 8, 3)
    program = qcc.compile(qcc.ragged_matmul, x, w, np.zeros(4, "int64"))
    for counts in [3, -1, 0, 0], [2**60, 0, 0, 0], [2, 2, 2, 1], [2**62] * 4:
        for call in (program, qcc.ragged_matmul):
            with pytest.raises(qcc.Error, match="negative, or they add up to more than the 6 rows"):
                call(x, w, np.array(counts))


def test_a_gather_of_matrices_copies_none():
    x, ids = floats(RANDOM, 2, 3, K), np.array([4, -2])
    program = qcc.compile(lambda x, ids: x @ qcc.take(W, ids, 0).mT, x, ids)
    assert "vec.load_index" in program.ir("fuse") and "packed" in program.explain()
    np.testing.assert_allclose(call_fenced(program, x, ids), x @ W[ids].mT, atol=1e-3)
    with pytest.raises(qcc.Error, match="out of range"):
        program(x, np.array([0, 5]))


@pytest.mark.slow
def test_dumps_evaluate_and_compile_again(tmp_path):
    stack = formats.quantize(W[:, :, :64], "Q4_0")
    x, ids = floats(RANDOM, 11, 64), RANDOM.integers(0, EXPERTS, (11, 2))
    program = qcc.compile(lambda x, e: qcc.linear(x, stack, experts=e, precision="fast"), x, ids)
    for dump in dumped(program, tmp_path, "canonicalize", "fuse", "pack", "tile").values():
        np.testing.assert_allclose(qcc.evaluate(dump, x, ids), program(x, ids), atol=1e-4)
        assert_same_bits(qcc.compile(dump)(x, ids), program(x, ids))


def test_a_stack_keeps_each_members_zero_points_and_order():
    random, members = np.random.default_rng(3), []
    for zeros, g_idx in (0x77777777, None), (0x12345670, random.permutation(64) // 32):
        words = random.integers(0, 2**32, (8, 16), dtype="uint32")
        scales = floats(random, 2, 16)
        members.append(formats.from_gptq(words, np.full((2, 2), zeros, "uint32"), scales, g_idx))
    stack, matrices = formats.stack(members), np.stack([m.dequantize() for m in members])
    assert_same_bits(stack.dequantize(), matrices)
    x, ids = floats(random, 6, 64), random.integers(0, 2, (6, 2))
    result = qcc.compile(lambda x, ids: qcc.linear(x, stack, experts=ids), x, ids)(x, ids)
    np.testing.assert_allclose(result, np.einsum("mk,mtnk->mtn", x, matrices[ids]), atol=1e-3)


def test_gguf_blocks_with_three_axes_are_a_stack():
    stack = formats.quantize(W, "Q6_K")
    assert stack.shape == W.shape
    assert_same_bits(formats.from_gguf(stack.tensors[0], "Q6_K").dequantize(), stack.dequantize())


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: formats.stack([]), "at least one"),
        (lambda: formats.stack([W[0]]), "each a qcc.formats.Weight"),
        (lambda: formats.stack([formats.quantize(W[0], t) for t in ("Q4_0", "Q8_0")]), "format"),
        (lambda: qcc.linear(W[0], W), "a stack needs `experts`"),
        (lambda: qcc.linear(W[0], W[0], experts=np.zeros((N, 1), int)), r"\(experts, n, k\)"),
        (lambda: qcc.linear(W[0], W, experts=np.zeros((3, 1), int)), r"\(\.\.\., top\)"),
        (lambda: qcc.linear(W[0], W, experts=np.zeros((N, 1))), "must be integers"),
        (lambda: qcc.ragged_matmul(W[0], W.mT, np.zeros(2, int)), r"\(groups,\)"),
    ],
)
def test_refusals_name_the_cause(call, cause):
    with pytest.raises(qcc.Error, match=cause):
        call()


def test_experts_are_checked_only_in_the_branch_that_is_taken(random):
    stack = qcc.formats.quantize(random.normal(size=(4, 16, 32)).astype("f"), "Q8_0")

    def function(x, ids, uses):
        def routed():
            return qcc.linear(x, stack, experts=ids).sum(1)

        return [qcc.cond(use, routed, lambda: x[:, :16]) for use in uses]

    x, ids = random.normal(size=(9, 32)).astype("f"), random.integers(0, 4, (9, 2))
    program = qcc.compile(function, x, ids, np.ones(2, bool))
    expected = np.einsum("mk,mtnk->mn", x, stack.dequantize()[ids])
    np.testing.assert_allclose(program(x, ids, [False, True])[1], expected, atol=1e-4)
    assert (program(x, ids + 4, [False, False])[1] == x[:, :16]).all()
    with pytest.raises(IndexError, match="an expert is out of range"):
        program(x, ids + 4, [False, True])
