"""Attention, and other products whose long rows are the K axis of a second product."""

import re

import numpy as np
import pytest

import qcc
from tests.support.data import assert_same_bits, softmax
from tests.support.gpu import assemble
from tests.support.graphs import pick
from tests.support.lowering import Lowering, launches
from tests.support.machines import call_fenced, compiled, run


def attention(q, k, v, mask):
    return qcc.softmax(q @ k.mT + mask) @ v


def test_a_fully_masked_row_is_the_mean():
    q, k, v = np.zeros((1, 1), "f4"), np.zeros((2, 1), "f4"), np.array([[2], [4]], "f4")
    assert qcc.jit(attention)(q, k, v, np.full(2, -3.4028235e38, "f4")).item() == 3


@pytest.mark.seeds(4)
def test_attention_is_one_task_without_the_scores(seed, random):
    k_size, heads = int(random.integers(1, 70)), pick(random, [1, 3, "h"])
    shapes = (heads, "m", k_size), (heads, "n", k_size), (heads, "n", 20), ("m", "n")
    program = qcc.compile(attention, *(qcc.Spec(s, "f4") for s in shapes), threads=1 + seed % 3)
    assert launches(program) == 1
    named = {"h": 2} if heads == "h" else {}
    assert program.workspace_size(m=4096, n=4096, **named) < 4096 * 4096
    for m, n in [(1, 1), (97, 5), (7, 300), (200, 131)]:
        sizes = named | {"m": m, "n": n}
        q, k, v, mask = (
            random.normal(size=[sizes.get(a, a) for a in s]).astype("f4") for s in shapes
        )
        actual = call_fenced(program, q, k, v, mask)
        np.testing.assert_allclose(actual, softmax(q.astype("f8") @ k.mT + mask) @ v, atol=3e-5)
        assert_same_bits(program(q[:, :1], k, v, mask[:1]), actual[:, :1])


@pytest.mark.parametrize("target", ["host", "sm_80"])
def test_no_keys_give_zeros_and_infinite_masks_hide_keys(target, random):
    shapes = ("m", 8), ("n", 8), ("n", 3), ("m", "n")
    program = compiled(attention, *(qcc.Spec(s, "f4") for s in shapes), target=target)
    q, k, v = (random.normal(size=s).astype("f4") for s in ((2, 8), (70, 8), (70, 3)))
    assert_same_bits(program(q, k[:0], v[:0], np.ones((2, 0), "f4")), np.zeros((2, 3), "f4"))
    mask = np.full((2, 70), -np.inf, "f4")
    mask[0, 69] = -1000  # so that a score of 0 beyond the end would outweigh it
    actual = run(program, q, k, v, mask)
    np.testing.assert_allclose(actual[0], v[69], rtol=1e-6)
    assert np.isnan(actual[1]).all()


@pytest.mark.seeds(3)
def test_a_gpu_takes_long_rows_in_subtiles(seed, random, tmp_path):
    dtype, bound = [("f4", 3e-5), ("f2", 3e-3), ("f8", 1e-12)][seed % 3]
    k_size, width = pick(random, [5, 16, 32, 64]), pick(random, [2, 20, 32, 64])
    sizes = {"h": 2, "m": pick(random, [2, 32, 45]), "n": pick(random, [65, 128, 150])}
    h, m, n = (pick(random, [name, size]) for name, size in sizes.items())
    shapes = (h, m, k_size), (h, n, k_size), (h, n, width), (n,)

    def function(q, k, v, mask):
        return qcc.softmax(q @ k.mT + mask).astype(dtype) @ v

    program = compiled(function, *(qcc.Spec(s, dtype) for s in shapes), target="sm_80")
    q, k, v, mask = (random.normal(size=[sizes.get(a, a) for a in s]).astype(dtype) for s in shapes)
    assert launches(program) == len(assemble(program, tmp_path)) == 1
    assert program.workspace_size(**{a: 4096 for a in (h, m, n) if isinstance(a, str)}) == 0
    actual = program(q, k, v, mask)
    np.testing.assert_allclose(actual, softmax(q.astype("f8") @ k.mT + mask) @ v, atol=bound)
    if m == "m":
        assert_same_bits(program(q[:, 1:], k, v, mask), actual[:, 1:])


@pytest.mark.parametrize("target", ["host", "sm_80"])
@pytest.mark.parametrize("dtype", ["f4", "i1"])
@pytest.mark.sweep("dtype")
def test_any_graph_of_that_form_is_one_task(target, dtype, random):
    """Small whole numbers keep every sum exact. Neither operand is 0 where its inputs are."""

    def function(q, k, v):
        s = q @ k.T if isinstance(q, qcc.Tensor) else q.astype("f4") @ k.T
        low, high = s.min(1, keepdims=True), (s - 900).max(1, keepdims=True)
        w = np.minimum(s - low + 1, 7)
        return (w + 2).sum(1, keepdims=True) + high + w.astype(v.dtype) @ (v + 1), low

    shapes, sizes = (("m", 8), ("n", 8), ("n", 6)), {"m": 35, "n": 70}
    q, k, v = (random.integers(-2, 3, [sizes.get(a, a) for a in s]).astype(dtype) for s in shapes)
    program = compiled(function, *(qcc.Spec(s, dtype) for s in shapes), target=target)
    assert launches(program) == 2  # the second copies `low`
    for actual, expected in zip(run(program, q, k, v), function(q, k, v.astype("f4")), strict=True):
        assert np.array_equal(actual, expected)


@pytest.mark.parametrize("target", ["host", "sm_80"])
@pytest.mark.parametrize("heads", [(), (2,)])
@pytest.mark.sweep("heads")
def test_constant_keys(target, heads, random):
    q, k, v = (random.normal(size=(*heads, *s)).astype("f4") for s in ((9, 16), (90, 16), (90, 7)))
    spec = qcc.Spec((*heads, "m", 16), "f4")
    program = compiled(lambda q: qcc.softmax(q @ k.mT) @ v, spec, target=target)
    assert launches(program) == 1
    np.testing.assert_allclose(run(program, q), softmax(q.astype("f8") @ k.mT) @ v, atol=3e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "width", "fits"),
    [("f4", 256, True), ("f8", 64, True), ("f8", 128, False), ("f4", 300, False)],
)
def test_wide_results_fit_shared_memory_or_are_left_apart(dtype, width, fits):
    shapes = ("m", 256), ("n", 256), ("n", width), ("n",)
    program = qcc.compile(attention, *(qcc.Spec(s, dtype) for s in shapes), target="sm_80")
    assert (launches(program) == 1) == fits


def test_weights_that_are_returned_too(anywhere, random):
    def function(q, k):
        weights = qcc.softmax(q @ k.T)
        return weights, weights @ k

    q, k = random.normal(size=(2, 70, 8)).astype("f4")
    program = compiled(function, q, qcc.Spec(("n", 8), "f4"), target=anywhere)
    weights, result = run(program, q, k)
    np.testing.assert_allclose(weights, softmax(q.astype("f8") @ k.T), atol=1e-5)
    np.testing.assert_allclose(result, softmax(q.astype("f8") @ k.T) @ k, atol=3e-5)


def heads(x, count):
    return x.reshape(x.shape[0], x.shape[1], count, 8).transpose(0, 2, 1, 3)


def merged(x):
    return x.transpose(0, 2, 1, 3).reshape(x.shape[0], x.shape[2], 32)


def with_merged_heads(soft, q, k, v):
    return merged(soft(heads(q, 4) @ heads(k, 4).mT) @ heads(v, 4)) + q


def with_repeated_keys(soft, q, k, v):
    def repeated(x):
        pairs = heads(x[..., :16], 2)[:, :, None] * np.ones((2, 1, 1), "f4")
        return pairs.reshape(x.shape[0], 4, x.shape[1], 8)

    return soft(heads(q, 4) @ repeated(k).mT) @ repeated(v)


def with_grouped_queries(soft, q, k, v):
    b, m, _ = q.shape
    k, v = (heads(x[..., :16], 2)[:, :, None] for x in (k, v))
    return (soft(heads(q, 4).reshape(b, 2, 2, m, 8) @ k.mT) @ v).reshape(b, 4, m, 8)


def with_heads_in_the_batch(soft, q, k, v):
    (b, m, _), n = q.shape, k.shape[1]
    q, keys, v = (heads(x, 4).reshape(4 * b, x.shape[1], 8) for x in (q, k, v))
    scores = (q @ keys.mT).reshape(b, 4, m, n) + k[:, None, None, :, 0]
    return merged((soft(scores.reshape(4 * b, m, n)) @ v).reshape(b, 4, m, 8))


@pytest.mark.parametrize("target", ["host", "sm_80"])
@pytest.mark.parametrize(
    "form", [with_merged_heads, with_repeated_keys, with_grouped_queries, with_heads_in_the_batch]
)
@pytest.mark.sweep("form")
def test_heads_may_be_split_grouped_and_merged(form, target, random):
    specs = (qcc.Spec(("b", length, 32), "f4") for length in "mnn")
    program = compiled(lambda q, k, v: form(qcc.softmax, q, k, v), *specs, target=target)
    q, k, v = (random.normal(size=(2, length, 32)).astype("f4") for length in (35, 66, 66))
    assert launches(program) == 1
    expected = form(softmax, q.astype("f8"), k, v)
    np.testing.assert_allclose(run(program, q, k, v), expected, atol=3e-5)


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.sweep("batch")
def test_one_static_query_has_the_bits_that_it_has_among_others(batch, anywhere, random):
    q, k, v = (random.normal(size=(*batch, n, 16)).astype("f4") for n in (5, 150, 150))
    arrays = [(rows, k, v, np.ones(150, "f4")) for rows in (q[..., :1, :].copy(), q)]
    one, all_ = (compiled(attention, *given, target=anywhere)(*given) for given in arrays)
    assert_same_bits(one, all_[..., :1, :])


def test_a_gpu_looks_up_a_bias_within_the_task(random):
    table, picks = random.normal(size=9).astype("f4"), random.integers(-9, 9, (5, 70))
    q, k = (random.normal(size=(n, 8)).astype("f4") for n in picks.shape)
    specs = qcc.Spec(("m", 8), "f4"), qcc.Spec(("n", 8), "f4"), qcc.Spec(("m", "n"), "i8")
    program = compiled(
        lambda q, k, picks: attention(q, k, k, qcc.take(table, picks)), *specs, target="sm_80"
    )
    assert len(program.launches(m=5, n=70)) == 2  # the second checks the indices
    expected = softmax(q.astype("f8") @ k.T + table[picks]) @ k
    np.testing.assert_allclose(program(q, k, picks), expected, atol=3e-5)


def test_a_schedule_for_every_product_leaves_the_subtiles_alone():
    specs = (qcc.Spec(s, "f4") for s in (("m", 8), ("n", 8), ("n", 8), ("n",)))
    schedule = qcc.Schedule({"*": {"wide": {"stages": 3, "warps": (4, 2)}}})
    program = qcc.compile(attention, *specs, target="sm_80", schedule=schedule)
    assert launches(program) == 1
    assert "on one subtile of a long row" in (report := program.explain())
    assert "prepares an operand" not in report


def with_tile(tile, **options):
    specs = (qcc.Spec(s, "f4") for s in (("m", 8), ("n", 8), ("n", 8), ("n",)))
    schedule = qcc.Schedule({"kernel0_chain": {"wide": {"tile": tile, **options}}})
    return qcc.compile(attention, *specs, target="sm_80", schedule=schedule, simulate=True)


@pytest.mark.parametrize("tile", [(16, 32), (64, 48)])
def test_a_schedule_sets_the_tile_on_a_gpu(tile, random):
    program = with_tile(tile)
    assert launches(program) == 1
    assert f"tile = {list(tile)}" in program.ir("chain")
    q, k, v, mask = (random.normal(size=s).astype("f4") for s in ((70, 8), (75, 8), (75, 8), 75))
    expected = softmax(q.astype("f8") @ k.mT + mask) @ v
    np.testing.assert_allclose(program(q, k, v, mask), expected, atol=3e-5)


@pytest.mark.parametrize(
    ("tile", "options", "message"),
    [
        ((24, 64), {}, "16"),
        ((32, 64, 16), {}, "16"),
        ((512, 512), {}, "shared memory"),
        ((32, 64), {"stages": 3}, "tile"),
    ],
)
def test_an_illegal_tile_on_a_gpu_is_refused(tile, options, message):
    with pytest.raises(qcc.Error, match=f"kernel0_chain.*{message}"):
        with_tile(tile, **options)


def test_no_rows_take_no_scratch_away_from_other_kernels(random):
    k, v, w = (random.normal(size=s).astype("f4") for s in ((32, 1500), (1500, 20), (64, 64)))

    def function(q, x):
        return qcc.softmax(q @ k) @ v, qcc.softmax(q @ k + 1), np.tanh(x @ w) @ w

    program = qcc.compile(function, qcc.Spec(("m", 32), "f4"), qcc.Spec(("r", 64), "f4"), threads=1)
    x = random.normal(size=(200, 64)).astype("f4")
    assert program.workspace_size(m=0, r=200) >= x.nbytes
    *empty, actual = call_fenced(program, np.ones((0, 32), "f4"), x)
    assert [result.shape for result in empty] == [(0, 20), (0, 1500)]
    np.testing.assert_allclose(actual, np.tanh(x @ w) @ w, atol=1e-4)


def test_the_next_head_is_prefetched_unless_the_schedule_says_not():
    def fetched(schedule):
        specs = (qcc.Spec(("b", length, 32), "f4") for length in "mnn")
        program = Lowering(
            lambda q, k, v: with_merged_heads(qcc.softmax, q, k, v),
            *specs,
            target="avx512",
            schedule=schedule,
        )
        return set(re.findall(r"tile.prefetch %(\w+)\[[^]]*%next", program.ir("tile")))

    assert fetched(None) == {"q", "k", "v", "out"}
    off = {variant: {"lookahead": 0} for variant in ("small", "wide")}
    assert not fetched(qcc.Schedule({"*": off}))


def test_most_shared_accesses_have_no_bank_conflict():
    specs = (qcc.Spec(s, "f4") for s in (("m", 32), ("n", 32), ("n", 32), ("n",)))
    program = compiled(attention, *specs, target="sm_90a")
    program(np.ones((32, 32), "f4"), *np.ones((2, 128, 32), "f4"), np.ones(128, "f4"))
    (counted,) = program._call.statistics.values()
    assert counted.bank_conflicts < counted.shared_wavefronts / 4


@pytest.mark.parametrize("target", ["host", "sm_80", "sm_90a"])
def test_equal_layers_of_attention_share_their_code(target, random):
    def layers(x, k, v, mask):
        for _ in range(3):
            x = attention(x, k, v, mask)
        return x

    shapes = ("m", 16), ("n", 16), ("n", 16), ("n",)
    program = compiled(layers, *(qcc.Spec(s, "f4") for s in shapes), target=target)
    assert program.ir("tile").count("tile.call") >= 2
    x, k, v, mask = (random.normal(size=s).astype("f4") for s in ((5, 16), (70, 16), (70, 16), 70))
    expected = x.astype("f8")
    for _ in range(3):
        expected = softmax(expected @ k.T + mask) @ v
    np.testing.assert_allclose(run(program, x, k, v, mask), expected, atol=1e-4)
