"""`qcc.attention`, against a loop over queries."""

from functools import partial

import numpy as np
import pytest

import qcc
from tests.support.data import BF16, assert_same_bits
from tests.support.graphs import pick
from tests.support.lowering import kernel_count
from tests.support.machines import ANYWHERE, compiled, run


def reference(q, k, v, mask=None, causal=False, window=None, scale=None, softcap=None, sinks=None):
    (heads, queries, depth), keys = q.shape, k.shape[1]
    result = np.zeros((heads, queries, v.shape[2]))
    for head, query in np.ndindex(heads, queries):
        shared, own = head // (heads // len(k)), query + keys - queries
        scores = k[shared].astype(float) @ q[head, query] * (scale or depth**-0.5)
        scores = softcap * np.tanh(scores / softcap) if softcap else scores
        seen = np.ones(keys, bool)
        if causal or window:
            seen = np.array([own - (window or keys) < key <= own for key in range(keys)], bool)
        if mask is not None:
            row = np.broadcast_to(mask, (heads, queries, keys))[head, query]
            seen, scores = (seen & row, scores) if row.dtype == bool else (seen, scores + row)
        if seen.any():
            weights = np.exp(scores[seen] - scores[seen].max())
            sink = 0 if sinks is None else np.exp(sinks[head] - scores[seen].max())
            result[head, query] = weights / (weights.sum() + sink) @ v[shared][seen]
    return result


def inputs(random, queries, keys, dtype="float32"):
    q = random.standard_normal((4, queries, 8), np.float32)
    return q, *(random.standard_normal((2, keys, d)).astype(dtype) for d in (8, 16))


OPTIONS = [{}, {"causal": True}, {"window": 3, "scale": 0.5}, {"softcap": 0.7, "causal": True}]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("kind", [None, "bool", "float32"])
def test_on_arrays(options, kind, random):
    for queries, keys in (5, 9), (6, 4), (1, 1), (2, 0):
        given = inputs(random, queries, keys)
        mask = kind and random.integers(2, size=(4, 1, keys)).astype(kind)
        actual = qcc.attention(*given, mask=mask, **options)
        np.testing.assert_allclose(actual, reference(*given, mask, **options), atol=2e-6)


def step(q, k, v, keys, values, past):
    end = past + k.shape[1]
    keys[:, past:end], values[:, past:end] = k, v
    return qcc.attention(q, keys[:, :end], values[:, :end], window=20)


@pytest.mark.parametrize("target", ["host", "sm_80"])
def test_a_decoders_step_never_reads_past_its_length(target, random):
    new, held = ([qcc.Spec((2, n, d), "float16") for d in (8, 16)] for n in ("n", "capacity"))
    specs = qcc.Spec((4, "n", 8), "float32"), *new, *held, qcc.Size("past")
    program, (q, k, v) = compiled(step, *specs, target=target), inputs(random, 35, 35, "float16")
    caches = [np.full((2, 50, d), np.nan, np.float16) for d in (8, 16)]
    parts = [program(q[:, a:b], k[:, a:b], v[:, a:b], *caches, a) for a, b in [(0, 34), (34, 35)]]
    np.testing.assert_allclose(np.hstack(parts), reference(q, k, v, window=20), atol=5e-6)
    scratch = [program.workspace_size(n=n, past=0, capacity=10**6) for n in (1024, 2048)]
    assert kernel_count(program) == 5 - (target == "sm_80") and scratch[1] <= 2.5 * scratch[0]


def of_any_length(options, heads, target, dtype="float32", mask=None, **more):
    specs = [qcc.Spec((h, n, d), t) for h, n, d, t in zip(
        (heads, 2, 2), "nss", (8, 8, 16), ("float32", dtype, dtype), strict=True
    )]  # fmt: skip
    specs += [qcc.Spec(("n", "s"), mask)] if mask else []

    def attend(q, k, v, *mask):
        return qcc.attention(q, k, v, mask=mask[0] if mask else None, **options)

    return compiled(attend, *specs, target=target, **more)


@pytest.mark.seeds(9)
def test_random_attention(seed, random):
    options, kind = dict(pick(random, OPTIONS)), pick(random, [None, "bool", "float32"])
    options |= {"window": int(random.integers(1, 200))} if "window" in options else {}
    dtype, target = pick(random, ["float32", "float16", BF16]), ANYWHERE[seed % 3]
    program = of_any_length(options, 4, target, dtype, kind)
    for queries, keys in (1, 300), (2, 129), (37, 140), (5, 3), (3, 0), (0, 3):
        given = inputs(random, queries, keys, dtype)
        mask = [random.integers(2, size=(queries, keys)).astype(kind)] if kind else []
        expected = reference(*given, *mask, **options)
        np.testing.assert_allclose(run(program, *given, *mask), expected, atol=5e-6)


def test_a_querys_bits_depend_neither_on_threads_nor_on_keys_that_it_cannot_see(random):
    one, three = (of_any_length({"window": 200}, 4, "host", threads=n) for n in (1, 3))
    q, k, v = inputs(random, 400, 400)
    whole = one(q, k, v)
    assert_same_bits(three(q, k, v), whole)
    for start, end in (0, 1), (127, 129), (399, 400), (250, 333):
        assert_same_bits(three(q[:, start:end], k[:, :end], v[:, :end]), whole[:, start:end])


def with_block(options, strict=True):
    return qcc.Schedule({"attention": {"wide": options}}, strict=strict)


def test_a_schedule_sets_the_blocks(anywhere, random):
    q, k, v = inputs(random, 30, 100)
    schedule, causal = with_block({"block": (16, 48)}), partial(qcc.attention, causal=True)
    many, one = (
        compiled(lambda *a: causal(*a), rows, k, v, target=anywhere, schedule=schedule)
        for rows in (q, q[:, -1:])
    )
    assert '"attention0" (%task in 8) schedule [wide(block = [16, 48]' in many.ir("decompose")
    np.testing.assert_allclose(run(many, q, k, v), reference(q, k, v, causal=True), atol=5e-6)
    alone, together = one(q[:, -1:], k, v), many(q, k, v)[:, -1:]
    np.testing.assert_allclose(alone, together, rtol=0, atol=2e-7 * (anywhere == "sm_80"))


@pytest.mark.parametrize("options", [{"block": (16, 40)}, {"block": (16, 16, 16)}, {"group": 2}])
def test_an_illegal_schedule_is_refused_or_left_out(options, random):
    arrays = inputs(random, 1, 2)
    with pytest.raises(qcc.Error, match=r"schedule of attention.*block"):
        qcc.compile(lambda *a: qcc.attention(*a), *arrays, schedule=with_block(options))
    with pytest.warns(RuntimeWarning, match="schedule of attention"):
        qcc.compile(lambda *a: qcc.attention(*a), *arrays, schedule=with_block(options, False))
    with pytest.raises(qcc.Error, match="no kernel 'attention'"):
        qcc.compile(np.negative, arrays[0], schedule=with_block(options))


def test_a_block_that_shared_memory_cannot_hold_is_named():
    specs, schedule = [qcc.Spec((2, 1024, 128), "f2")] * 3, with_block({"block": (512, 512)})
    with pytest.raises(qcc.Error, match=r"block \(512, 512\) needs \d+ bytes of shared memory"):
        qcc.compile(lambda *a: qcc.attention(*a), *specs, target="sm_80", schedule=schedule)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(3, 2, 8), (2, 2, 8), (2, 2, 8)], {}, "heads of k must divide those of q"),
        ([(2, 2, 8), (2, 3, 8), (2, 4, 8)], {}, "the same heads and length"),
        ([(2, 8)] * 3, {}, r"\(\.\.\., heads, length, d\)"),
        ([(1, 2, 8)] * 3, {"window": 0}, "the window must be 1 or more"),
        ([(1, 2, 8)] * 3, {"softcap": 0}, "softcap must be positive"),
        ([(1, 2, 8)] * 3, {"mask": np.ones((2, 2), int)}, "a mask is boolean"),
    ],
)
def test_what_is_refused(shapes, options, message):
    with pytest.raises(qcc.Error, match=message):
        qcc.attention(*map(np.ones, shapes), **options)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sinks(dtype, random):
    sinks, specs = np.array([-np.inf, 0, 3, 90], "f4"), [(4, "n", 8), (2, "m", 8), (2, "m", 16)]
    attend = partial(qcc.attention, causal=True, sinks=sinks)
    program = qcc.compile(lambda *x: attend(*x), *(qcc.Spec(shape, dtype) for shape in specs))
    for queries, keys in (9, 300), (1, 200), (6, 4):
        q, k, v = (x.astype(dtype) for x in inputs(random, queries, keys))
        for actual in program(q, k, v), attend(q, k, v):
            expected = reference(q, k, v, causal=True, sinks=sinks)
            np.testing.assert_allclose(actual, expected, atol=2e-6)
        if dtype == "float32":
            assert_same_bits(program(q[:, -1:], k, v), program(q, k, v)[:, -1:])
    for bad, cause in (sinks[:3], "each of the 4 heads"), (np.arange(4), "sinks are floats"):
        with pytest.raises(qcc.Error, match=cause):
            qcc.attention(q, k, v, sinks=bad)
