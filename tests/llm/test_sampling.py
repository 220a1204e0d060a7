"""Sampling, against the definitions written out with a sort."""

import numpy as np
import pytest

from qcc import llm
from qcc.llm.sampling import Logprobs, Sampler
from tests.llm.watching import tokens_of


def drawn(sampler, logits):
    sampler.accept(token := sampler(logits))
    return token


def chances_of(logits, temperature, top_k=None, top_p=1, min_p=0):
    order = np.argsort(-logits, kind="stable")[:top_k]
    weights = np.exp((logits[order] - logits.max()).astype(float) / temperature)
    is_kept = (np.cumsum(weights) - weights < max(top_p, 1e-9) * weights.sum()) & (weights >= min_p)
    chances = np.zeros(len(logits))
    chances[order] = weights * is_kept
    return chances / chances.sum()


@pytest.mark.parametrize("size", [700, 20_001])
@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 3}, {"top_k": 90}, {"top_p": 0.3}, {"top_p": 0}, {"min_p": 0.2},
     {"top_p": 0.6, "min_p": 0.1}, {"top_k": 9, "top_p": 0.7}],
)  # fmt: skip
def test_tokens_are_drawn_in_proportion(size, options, random):
    logits = random.standard_normal(size, "f4") - np.float32(2 * np.log(size))
    logits[places := random.choice(size, 8, replace=False)] = 2 * np.log([9, 5, 5, 5, 3, 2, 1, 1])
    sampler, expected = (
        Sampler(size, temperature=2, seed=0, **options),
        chances_of(logits, 2, **options),
    )
    shares = np.bincount([drawn(sampler, logits) for _ in range(2000)], None, size) / 2000
    assert not shares[expected == 0].any()
    np.testing.assert_allclose(shares[places], expected[places], atol=0.035)


@pytest.mark.parametrize("options", [{}, {"top_k": 2}, {"top_p": 0.99}])
def test_a_guess_tends_to_agree_and_biases_nothing(options):
    sampler, pairs = Sampler(2, temperature=1, seed=0, **options), []
    for _ in range(2000):
        guess = sampler(np.log(np.float32([0.55, 0.45])))
        pairs.append((guess, drawn(sampler, np.log(np.float32([0.6, 0.4])))))
    guesses, tokens = np.transpose(pairs)
    assert abs(np.mean(tokens == 0) - 0.6) < 0.03 and np.mean(guesses == tokens) > 0.93


def test_penalties_and_biases():
    def first(logits, prompt, answer, **options):
        (sampler := Sampler(3, **options)).start(prompt)
        for token in answer:
            sampler.accept(token)
        return sampler(np.float32(logits))

    assert [first([3, 2, 1], p, [], repetition_penalty=2) for p in ([], [0, 0], [0, 1])] == [
        0,
        1,
        0,
    ]
    assert first([-2, -3, -9], [], [0], repetition_penalty=2) == 1
    assert [first([3, 2, 0], [0], [0] * n, frequency_penalty=0.6) for n in (1, 2)] == [0, 1]
    assert [first([3, 2, 0], [1], [0] * 5, presence_penalty=p) for p in (0.6, 1.1)] == [0, 1]
    assert first([3, 2, 0], [0], [], presence_penalty=5, repetition_penalty=1.01) == 0
    assert first([3, 2, 0], [], [], logit_bias={0: -np.inf, 2: 2.5}) == 2


@pytest.mark.parametrize("size", [5, 20_001])
def test_logprobs(size, random):
    logits = 4 * random.standard_normal(size, "f4")
    expected, found = logits - np.logaddexp.reduce(logits.astype(float)), Logprobs.of(logits, 3, 7)
    assert list(found.top) == np.argsort(-logits)[:7].tolist()
    np.testing.assert_allclose(
        [found.logprob, *found.top.values()], expected[[3, *found.top]], atol=1e-5
    )


def test_an_answers_logprobs_are_the_models_own(model):
    noted, prompt = llm.Statistics(), [5, 6, 7] * 4
    options = {"max_tokens": 30, "temperature": 0.3, "seed": 1, "logprobs": 2, "logit_bias": {9: 2}}
    tokens = tokens_of(model, prompt, statistics=noted, **options)
    rows = model.session().feed(prompt + tokens[:-1], all_logits=True)[len(prompt) - 1 :]
    rows = rows - np.logaddexp.reduce(rows, 1, keepdims=True)
    assert [own.token for own in noted.logprobs] == tokens
    np.testing.assert_allclose(
        [own.logprob for own in noted.logprobs], rows[range(30), tokens], atol=1e-4
    )
