"""Sessions and generation, on a small random model."""

import copy
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import qcc
from qcc import llm
from qcc.llm import generation
from qcc.llm.prompt_lookup import PromptLookupDrafter
from qcc.llm.sampling import Sampler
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
    session = model.session()
    for held in session._cache:
        held[...] = np.nan
    for ids in [5, 6, 7], [5, 6, 7], [5, 6], [5, 9]:
        assert_same_bits(session.resume(ids), model.session().feed(ids))
        assert session.tokens == ids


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
    with session._exclusive(), ThreadPoolExecutor(1) as pool:
        assert "another thread" in str(pool.submit(session.feed, [8]).exception())
    assert session.tokens == [5, 6]


def test_sessions_run_at_once(model):
    prompts = [f"the {n} seas" for n in range(6)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(text, [model] * 6, prompts)) == [text(model, p) for p in prompts]


@pytest.mark.parametrize("temperature", [0, 0.15])
def test_guessing_changes_no_text(temperature, model):
    steps = tokens = 0
    for prompt in "the", "sea", "a b a b a b", "1234", "x" * 40, "end":
        statistics, options = (
            llm.Statistics(),
            {"temperature": temperature, "seed": 3, "max_tokens": 300},
        )
        guessed = text(model, prompt, statistics=statistics, **options)
        assert guessed == text(model, prompt, guess=False, **options)
        steps, tokens = steps + statistics.steps + 1, tokens + statistics.tokens
    assert temperature or steps < 0.9 * tokens


def test_guessing_backs_off(random):
    """Every three tokens have come before, and hardly ever say what follows."""
    tokens, wasted = random.integers(6, size=3000).tolist(), 0
    drafter = PromptLookupDrafter(tokens[:2000])
    for token in tokens[2000:]:
        guesses = drafter.draft(7)
        drafter.report(len(guesses), int(guesses[:1] == [token]))
        drafter.append(token)
        wasted += len(guesses)
    assert wasted < 60


def test_a_seed_repeats_a_text(model):
    texts = [text(model, temperature=1, seed=seed) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize(
    ("options", "kept"),
    [({}, 4), ({"top_k": 3}, 3), ({"top_p": 0.7}, 2), ({"min_p": 0.2}, 3), ({"top_p": 0}, 1)],
)
def test_tokens_are_drawn_in_proportion(options, kept):
    chances = np.array([0.15, 0.5, 0.05, 0.3])
    sample = Sampler(**{"temperature": 2, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 0, **options})
    counts = np.bincount([sample(2 * np.log(chances, dtype="f4")) for _ in range(3000)], None, 4)
    expected = chances * (chances >= np.sort(chances)[-kept])
    np.testing.assert_allclose(counts / 3000, expected / expected.sum(), rtol=0.2)


def test_stop_strings_span_pieces():
    stream, statistics = SimpleNamespace(push=str, flush=str), llm.Statistics()
    pieces = generation.text(["a E", "N", "x E", "ND b"], stream, ["END"], statistics)
    assert (list(pieces), statistics.end) == (["a ", "ENx "], "stop")


def test_a_stop_token_ends_an_answer(model):
    text(model, session=(session := model.session()))
    start, statistics = len(model.tokenizer.prompt("the sea")), llm.Statistics()
    text(model, stop=[last := session.tokens[start + 5]], statistics=statistics)
    assert (statistics.tokens, statistics.end) == (session.tokens[start:].index(last), "stop")


@pytest.mark.parametrize("calls", [0, 1, 4])
def test_an_interrupted_answer_leaves_its_session_usable(calls, model, monkeypatch):
    session, expected, left = model.session(), text(model), iter(range(calls))

    def interrupted(*given):
        type(model.program).call_flat(model.program, *given)
        if next(left, None) is None:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(model.program, "call_flat", interrupted)
        text(model, session=session)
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


def test_keys_and_values_of_any_magnitude_fit_the_float16_cache(config, tensors, tmp_path, random):
    ids = random.integers(300, size=12).tolist()
    expected = made.llama_logits(config, tensors, ids)
    mixed = np.tile(random.integers(-40, 40, (2, 8)), 2).ravel()  # alike in each pair of RoPE
    for pair in "vo", "kq":
        for number, exponents in enumerate([np.full(32, 17), np.full(32, -24), mixed]):
            changed = _rescaled(tensors, *pair, exponents)
            model = llm.load(made.write_folder(tmp_path / f"{pair}{number}", config, changed))
            assert np.abs(model.session().feed(ids, all_logits=True) - expected).max() < 0.01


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
        (lambda m: m.generate("a " * 800), "do not fit the context of 700"),
    ],
)
def test_what_is_refused(use, message, model):
    with pytest.raises(qcc.Error, match=message):
        use(model)
