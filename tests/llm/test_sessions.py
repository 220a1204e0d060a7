"""Sessions and generation, on a small random model."""

import copy
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import qcc
from qcc import llm
from qcc.llm.text.answer import Answer
from tests.llm.watching import steps_of
from tests.support import checkpoints as made
from tests.support.data import assert_same_bits


def text(model, prompt="the sea", **options):
    return "".join(model.generate(prompt, **{"max_tokens": 20, **options}))


def test_fast_logits_are_near_those_of_a_plain_decoder(model, config, tensors, random):
    ids = random.integers(300, size=40).tolist()
    expected = made.llama_logits(config, made.rounded(tensors, "Q4_0"), ids)
    actual = model.session().feed(ids, all_logits=True)
    assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)


def test_exact_logits_are_those_of_a_plain_decoder(folder, config, tensors, random):
    ids, session = (
        random.integers(300, size=40).tolist(),
        llm.load(folder, precision="exact").session(),
    )
    actual = [*session.feed(ids[:39], all_logits=True), session.feed(ids[39:])]
    np.testing.assert_allclose(actual, made.llama_logits(config, tensors, ids), atol=5e-5)


@pytest.mark.parametrize("past", [0, 61, 509])
def test_eight_tokens_in_a_step_have_the_bits_of_single_steps(past, model, random):
    ids, session = random.integers(300, size=past + 8).tolist(), model.session()
    if past:
        session.feed(ids[:past])
    singly = np.array([session.feed([token]) for token in ids[past:]])
    for count in range(2, 9):
        session.rewind(past)
        assert_same_bits(session.feed(ids[past:][:count], all_logits=True), singly[:count])


def test_a_long_prompt_is_read_in_chunks(model, random):
    ids, session = random.integers(300, size=650).tolist(), model.session()
    whole = model.session().feed(ids, all_logits=True)
    parts = [session.feed(ids[n : n + 50], all_logits=True) for n in range(0, 650, 50)]
    np.testing.assert_allclose(whole, np.vstack(parts), atol=0.1)
    assert_same_bits(model.session().feed(ids), whole[-1])


def test_a_prompt_is_repeated_shortened_and_changed(model):
    session, noted = model.session(), llm.Statistics()
    for ids, reused in ([5, 6, 7], 0), ([5, 6, 7], 2), ([5, 6], 1), ([5, 9], 1):
        assert text(model, ids, session=session, statistics=noted) == text(model, ids)
        assert (session.tokens[: len(ids)], noted.reused_tokens) == (ids, reused)


def test_a_prompt_past_the_context(file, model):
    session = llm.load(file, context=8).session()
    with pytest.raises(qcc.Error, match="9 tokens do not fit the context of 8"):
        session.feed([1] * 9)
    assert_same_bits(session.feed([1, 2, 3]), model.session().feed([1, 2, 3]))


def test_an_answer_ends_when_the_context_is_full(file):
    model, statistics = llm.load(file, context=8), llm.Statistics()
    text(model, "a", statistics=statistics)
    assert (statistics.prompt_tokens, statistics.tokens, statistics.end) == (2, 7, "context")


def test_a_session_is_forked_and_serves_one_thread(model):
    (session := model.session()).feed([5, 6])
    assert_same_bits(copy.copy(session).feed([7]), model.session().feed([5, 6, 7]))
    with session.exclusive(), ThreadPoolExecutor(1) as pool:
        assert "another thread" in str(pool.submit(session.feed, [8]).exception())
    assert session.tokens == [5, 6]


def test_sessions_run_at_once(model):
    prompts = [f"the {n} seas" for n in range(6)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(text, [model] * 6, prompts)) == [text(model, p) for p in prompts]


def test_a_seed_repeats_a_text(model):
    texts = [text(model, temperature=1, seed=seed) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_stop_strings_span_pieces():
    answer = Answer(SimpleNamespace(push=str, flush=str), ["END"])
    pieces = [*map(answer.push, ["a E", "N", "x E", "ND b"]), answer.finish()]
    assert (pieces, answer.is_stopped) == (["a ", "", "ENx ", "", ""], True)


def test_a_stop_token_ends_an_answer(model):
    text(model, session=(session := model.session()))
    start, statistics = len(model.tokenizer.prompt("the sea")), llm.Statistics()
    text(model, stop=[last := session.tokens[start + 5]], statistics=statistics)
    assert (statistics.tokens, statistics.end) == (session.tokens[start:].index(last), "stop")


@pytest.mark.parametrize("calls", [0, 1, 4])
def test_an_interrupted_answer_leaves_its_session_usable(calls, model, monkeypatch):
    session, expected = model.session(), text(model)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        steps_of(model, patch, interrupt_after=calls + 1)
        text(model, session=session, guess=False)
    assert text(model, session=session) == expected


def test_the_residual_stream_is_not_held_in_float16(config, tensors, tmp_path):
    large = {name: t * (2.5e5 if "embed" in name else 1) for name, t in tensors.items()}
    assert large["model.embed_tokens.weight"][5:7].max() > 65504
    model = llm.load(made.write_folder(tmp_path, config, large), weights="Q4_0")
    expected = made.llama_logits(config, made.rounded(large, "Q4_0"), [5, 6])[-1]
    assert np.linalg.norm(model.session().feed([5, 6]) - expected) < 0.02 * np.linalg.norm(expected)


def _rescaled(tensors, first, second, exponents):
    """Scales the rows of one projection, and undoes that in the next. The model is the same."""
    scales, changed = np.exp2(exponents).astype("f4"), dict(tensors)
    undoing = (1 / scales).reshape(2, 16).repeat(2, 0).ravel()
    for prefix in "model.layers.0.self_attn", "model.layers.1.self_attn":
        changed[f"{prefix}.{first}_proj.weight"] = (
            tensors[f"{prefix}.{first}_proj.weight"] * scales[:, None]
        )
        changed[f"{prefix}.{second}_proj.weight"] = tensors[f"{prefix}.{second}_proj.weight"] * (
            undoing if second == "o" else undoing[:, None]
        )
    return changed


@pytest.mark.parametrize(("cache", "error"), [(None, 0.01), ("float16", 0.01), ("int8", 0.1)])
def test_keys_and_values_of_any_magnitude_fit_the_cache(
    cache, error, config, tensors, tmp_path, random
):
    ids = random.integers(300, size=12).tolist()
    expected = made.llama_logits(config, tensors, ids)
    mixed = np.tile(random.integers(-40, 40, (2, 8)), 2).ravel()  # alike in each pair of RoPE
    for pair in "vo", "kq":
        for number, exponents in enumerate([np.full(32, 17), np.full(32, -24), mixed]):
            changed = _rescaled(tensors, *pair, exponents)
            model = llm.load(
                made.write_folder(tmp_path / f"{pair}{number}", config, changed), cache=cache
            )
            assert np.abs(model.session().feed(ids, all_logits=True) - expected).max() < error


@pytest.mark.slow
def test_keys_that_a_norm_makes_large_fit_the_float16_cache(tmp_path):
    config = made.SMALL | made.ARCHITECTURES["qwen3"]
    tensors = dict(made.random_tensors(config))
    gains = {"k_norm": 2.0**18, "q_norm": 2.0**-18}
    large = {name: t * gains.get(name.split(".")[-2], 1) for name, t in tensors.items()}
    actual, expected = (
        llm.load(made.write_folder(tmp_path / name, config, own)).session().feed([5, 6, 7])
        for name, own in (("large", large), ("plain", tensors))
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda m: m.session().feed([300]), "token 300 is not in the vocabulary"),
        (lambda m: m.session().feed([]), "no tokens"),
        (lambda m: m.session().feed("text"), "a list of integers"),
        (lambda m: m.session().rewind(1), "cannot rewind to 1"),
        (lambda m: m.generate("a", temperature=-1), "temperature must be"),
        (lambda m: m.generate("a", top_p=1.5), "top_p must be from 0 to 1"),
        (lambda m: m.generate("a", stop=[np.int64(300)]), "token 300 is not in"),
        (lambda m: m.generate("a", statistics=True), "must be an llm.Statistics"),
        (lambda m: m.generate("a", stop=""), "cannot be empty"),
        (lambda m: m.generate([{"content": "a"}]), 'with a "role"'),
        (lambda m: m.generate([5, 300]), "token 300 is not in"),
        (lambda m: m.generate([5, 1.5]), "a list of integers"),
        (lambda m: m.generate("a", template={"x": 1}), "only with messages"),
        (lambda m: m.generate("a", logit_bias={300: 1}), "token 300 is not in"),
        (lambda m: m.generate("a", logit_bias={3: np.nan}), "bias must be"),
        (lambda m: m.generate("a", logprobs=-1), "logprobs must be at least 0"),
        (lambda m: m.generate_many("abc"), "prompts must be a list"),
        (lambda m: m.generate_many(["a", [300]]), "prompt 1: token 300"),
        (lambda m: m.generate_many(["a"], session=m.session()), "no option 'session'"),
        (lambda m: m.feed_many([m.session()] * 2, [[1], [2]]), "given twice"),
        (lambda m: m.feed_many([m.session()], [[1], [2]]), "1 sessions, and 2 lists"),
        (lambda m: llm.load("a/b", cache="int4"), "cache is one of"),
        (lambda m: m.generate("a " * 800), "do not fit the context of 700"),
    ],
)
def test_what_is_refused(use, message, model):
    with pytest.raises(qcc.Error, match=message):
        use(model)
