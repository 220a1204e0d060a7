"""The library's recurrences, against one token at a time in float64."""

from itertools import pairwise

import numpy as np
import pytest

import qcc
from qcc import Spec
from qcc.library import recurrences
from tests.support.data import assert_same_bits


def alone(start, end):
    return np.int32([[0, end - start, end, 1]])


def attention_program(key_heads, heads, is_delta):
    def function(q, k, v, log_decay, beta, chunks, sequences):
        given = (
            q,
            k,
            v,
            log_decay,
            beta if is_delta else None,
            recurrences.Chunks(*chunks),
            sequences,
        )
        return recurrences.linear_attention(*given)

    shapes = [(2, *shape) for shape in recurrences.chunk_shapes(key_heads, heads, 6, 5)]
    rows = [(*key_heads, "n", 6)] * 2 + [(*heads, "n", 5)] + [(*heads, "n")] * 2
    specs = [Spec(shape, "f4") for shape in rows], [Spec(shape, "f4") for shape in shapes]
    program = qcc.compile(function, *specs[0], specs[1], Spec(("s", 4), "i4"))
    assert not program.signature.allocates
    return program, [np.full(shape, np.nan, "f4") for shape in shapes]


@pytest.mark.parametrize("is_delta", [False, True])
def test_linear_attention_however_it_is_cut(is_delta, random):
    program, chunks = attention_program((2, 1), (2, 3), is_delta)
    q, k = random.standard_normal((2, 2, 1, 130, 6), "f4") / 3
    v, (log_decay, beta) = (
        random.standard_normal((2, 3, 130, 5), "f4"),
        random.random((2, 2, 3, 130), "f4"),
    )
    log_decay = -log_decay * np.float32([0.01, 1, 200])[:, None]
    state, expected = np.zeros((2, 3, 6, 5)), []
    for at in (np.s_[:, :, t, None] for t in range(130)):
        state *= np.exp(log_decay[at])[..., None]
        state += k[at].mT @ (beta[at][..., None] * (v[at] - k[at] @ state) if is_delta else v[at])
        expected.append(q[at] @ state)

    def run(start, end):
        return program(
            *(x[:, :, start:end] for x in (q, k, v, log_decay, beta)), chunks, alone(start, end)
        )

    whole = run(0, 130)
    np.testing.assert_allclose(whole, np.concatenate(expected, 2), atol=2e-4)
    for start, end in pairwise([0, 1, 31, 32, 33, 100, 128, 130]):
        assert_same_bits(run(start, end), whole[:, :, start:end])
        back = max(end - recurrences.REWIND, 0)
        assert_same_bits(run(back, end), whole[:, :, back:end])


def test_a_state_can_be_cut_short():
    """h = h / 2 + x."""
    program, chunks = attention_program((), (), is_delta=False)

    def feed(values, past):
        ones = np.ones(len(values), "f4")
        q, v = np.outer(ones, np.eye(6, dtype="f4")[0]), np.float32(values)[:, None].repeat(5, 1)
        return program(
            q, q, v, ones * np.float32(np.log(0.5)), ones, chunks, alone(past, past + len(values))
        )[-1, 0]

    assert [feed([4, 2], 0), feed([8], 2), feed([6], 2)] == pytest.approx([4, 10, 8])


def test_a_causal_convolution_however_it_is_cut(random):
    x, filters = random.standard_normal((150, 3), "f4"), random.standard_normal((4, 3), "f4")
    ring = np.full((2, recurrences.convolution_rows(4), 3), np.nan, "f4")

    def convolve(x, ring, sequences):
        rows = recurrences.Rows.of(sequences, x.shape[0])
        return recurrences.causal_convolution(x, filters, ring, rows)

    program = qcc.compile(convolve, Spec(("n", 3), "f4"), ring, Spec(("s", 4), "i4"))
    columns = [np.convolve(own, taps[::-1])[:150] for own, taps in zip(x.T, filters.T, strict=True)]
    for first, end in pairwise([0, 1, 2, 34, 36, 120, 150]):
        for start in first, max(end - recurrences.REWIND, 0):
            y = program(x[start:end], ring, alone(start, end))
            np.testing.assert_allclose(y, np.transpose(columns)[start:end], atol=1e-5)
