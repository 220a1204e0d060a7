"""Sessions whose caches forget: recurrent states, and sliding windows."""

import copy
import os

import numpy as np
import pytest

from qcc import llm
from tests.llm.watching import apart, resident, spoil_free_pages, steps_of, tokens_of
from tests.support import checkpoints as made
from tests.support import families
from tests.support.data import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore")
LONG = {"max_position_embeddings": 2**15}


@pytest.fixture(scope="module", params=["qwen3_5_text", "window"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("m")
    if request.param == "window":
        config = made.SMALL | made.ARCHITECTURES["mistral"] | LONG | {"head_dim": 128}
        made.write_folder(folder, config, dict(made.random_tensors(config)))
    else:
        pytest.importorskip("transformers")
        families.saved(families.random_model(request.param, **LONG), folder)
    return llm.load(folder, context=2**15)


@pytest.mark.seeds(3)
def test_any_history_gives_the_bits_of_a_fresh_session(model, seed, random, monkeypatch):
    session = model.session()
    spoil_free_pages(model, monkeypatch)
    for _ in range(40):
        ids = random.integers(300, size=random.choice([1, 3, 8, 31, 33, 64, 400, 700])).tolist()
        match random.integers(6):
            case 0:
                session = copy.copy(session)
            case 1 | 2:
                session.rewind(max(session.length - random.choice([1, 31, 32, 33, 260, 900]), 0))
            case 3:
                with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                    steps_of(model, patch, interrupt_after=1)
                    session.feed(ids[::-1])
        assert_same_bits(session.feed(ids), apart(model).session().feed(session.tokens))


def test_a_draft_and_a_new_answer_to_a_prompt_feed_nothing_again(model, random, monkeypatch):
    session, ids = model.session(), random.integers(300, size=1000).tolist()
    session.feed(ids[:600])
    for token in ids[600:]:
        session.feed([token])
    steps = steps_of(model, monkeypatch)
    for length in 992, 595:
        session.rewind(length)
        assert_same_bits(session.feed([7]), apart(model).session().feed([*ids[:length], 7]))
    assert steps == [[1], [1]]


def test_guesses_change_no_token(model):
    prompt = [5, 6, 7, 8] * 7
    assert tokens_of(model, prompt, max_tokens=60) == tokens_of(
        model, prompt, max_tokens=60, guess=False
    )


def test_a_prefix_is_computed_once(model, random, monkeypatch):
    prefix, ends = (
        random.integers(300, size=700).tolist(),
        random.integers(300, size=(3, 40)).tolist(),
    )
    steps = steps_of(model, monkeypatch)
    logits = model.feed_many([model.session() for _ in ends], [prefix + end for end in ends])
    assert sum(map(sum, steps)) <= 700 + 3 * 40
    assert_same_bits(logits, np.array([apart(model).session().feed(prefix + end) for end in ends]))


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="it reads /proc")
@pytest.mark.parametrize("model", ["window"], indirect=True)
def test_a_window_holds_little_more_than_itself(model):
    (session := apart(model).session()).feed([5] * 1000)
    before = resident()
    session.feed([6] * 20000)
    assert resident() - before < 20000 * 2 * 2 * 2 * 128 * 2 / 8
