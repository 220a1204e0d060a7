"""`qcc.paged_attention`, against each sequence's attention in float64."""

import numpy as np
import pytest

import qcc
from qcc import Spec
from tests.support.data import assert_same_bits


def reference(q, k, v, window=None, softcap=None, sinks=None):
    k, v = (np.repeat(x.astype(float), len(q) // len(x), 0) for x in (k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    behind = np.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - np.arange(k.shape[1])
    weights = np.exp(scores) * ((behind >= 0) & (behind < (window or np.inf)))
    extra = 0 if sinks is None else np.exp(sinks)[:, None, None]
    return weights @ v / (weights.sum(-1, keepdims=True) + extra)


def scattered(random, lengths, size, dtype):
    """Returns pools whose unused parts are NaN, their table, and each sequence's k and v."""
    width = -(-max(lengths) // size)
    table = random.permutation(len(lengths) * width).reshape(-1, width)
    pools, own = [np.full((table.size, 2, size, d), np.nan, dtype) for d in (16, 8)], []
    for row, length in zip(table, lengths, strict=True):
        own.append([random.standard_normal((2, length, d)).astype(dtype) for d in (16, 8)])
        for pool, x in zip(pools, own[-1], strict=True):
            pool[row[np.arange(length) // size], :, np.arange(length) % size] = x.swapaxes(0, 1)
        row[-(-length // size) :] = -1
    return pools, table, own


def specs(size, dtype, q_dtype="f4"):
    pools = [Spec(("p", 2, size, d), dtype) for d in (16, 8)]
    return Spec((6, "n", 16), q_dtype), *pools, Spec(("s", "w"), "i8"), *[Spec("s", "i8")] * 2


@pytest.mark.parametrize(
    ("size", "dtype", "options"),
    [
        (16, "f4", {}), (256, "f2", {"window": 40, "softcap": 3.0}),
        (48, "f4", {"sinks": np.arange(6, dtype="f4")}),
    ],
)  # fmt: skip
def test_each_sequence_is_as_if_alone(size, dtype, options, random):
    program = qcc.compile(
        lambda *given: qcc.paged_attention(*given, **options), *specs(size, dtype)
    )
    lengths, counts = np.array([300, 1, 0, 257, 70, 128, 9]), np.array([1, 1, 0, 8, 70, 9, 0])
    (k, v), table, own = scattered(random, lengths, size, dtype)
    q, firsts = random.standard_normal((6, counts.sum(), 16), "f4"), counts.cumsum() - counts
    result = program(q, k, v, table, lengths, counts)
    for n in np.flatnonzero(counts):
        rows, one = slice(firsts[n], firsts[n] + counts[n]), slice(n, n + 1)
        np.testing.assert_allclose(
            result[:, rows], reference(q[:, rows], *own[n], **options), atol=1e-5
        )
        last = program(q[:, rows][:, -1:], k, v, table[one], lengths[one], np.array([1]))
        assert_same_bits(last, result[:, rows][:, -1:])


def test_codes_with_scales_and_no_compile(random):
    k, v = random.integers(-127, 128, (2, 4, 1, 16, 8), dtype="i1")
    scales, q = random.random((2, 4, 1, 16), "f4") / 100, random.standard_normal((2, 1, 8), "f4")
    keys, values = (
        np.hstack((x * s[..., None])[[3, 1]])[:, :20] for x, s in zip((k, v), scales, strict=True)
    )

    def attend(q, k, v, pages, lengths):
        return qcc.paged_attention(q, k, v, pages, lengths, k_scales=scales[0], v_scales=scales[1])

    given = q, k, v, np.int32([[3, 1]]), np.int32([20])
    for function in attend, qcc.compile(attend, *given):
        np.testing.assert_allclose(function(*given), reference(q, keys, values), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_on_a_simulated_gpu(dtype, random):
    program = qcc.compile(
        qcc.paged_attention, *specs(32, dtype, dtype), target="sm_80", simulate=True
    )
    lengths, counts = np.array([150, 1, 70]), np.array([2, 1, 20])
    (k, v), table, own = scattered(random, lengths, 32, dtype)
    q = random.standard_normal((6, 23, 16)).astype(dtype)
    expected = [reference(rows, *kv) for rows, kv in zip(np.split(q, [2, 3], 1), own, strict=True)]
    np.testing.assert_allclose(
        program(q, k, v, table, lengths, counts), np.hstack(expected), atol=3e-3
    )


def test_bad_tables_are_refused(random):
    program = qcc.compile(qcc.paged_attention, *specs(16, "f4"))
    (k, v), table, _ = scattered(random, [20, 5], 16, "f4")
    for changed, lengths, counts, message in [
        (table, [20, 5], [1, 1], "add up to"), (table, [20, 5], [4, -1], "not be negative"),
        (table, [33, 5], [2, 1], "fit its row"), (table, [1, 5], [2, 1], "at least its count"),
        (table, [20, 17], [2, 1], "a page is out"), (table, [2**60, 5], [2, 1], "fit its row"),
        (table + 2**32, [20, 5], [2, 1], "a page is out"),
    ]:  # fmt: skip
        with pytest.raises(qcc.Error, match=message):
            program(np.ones((6, 3, 16), "f4"), k, v, changed, np.array(lengths), np.array(counts))
    with pytest.raises(qcc.Error, match="multiple of 16"):
        qcc.compile(qcc.paged_attention, *specs(20, "f4"))
    with pytest.raises(qcc.Error, match="k_scales and v_scales"):
        qcc.compile(qcc.paged_attention, *specs(16, "i1"))
