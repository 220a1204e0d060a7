"""Sessions whose caches forget: recurrent states, and sliding windows."""

import copy
import os
from pathlib import Path

import numpy as np
import pytest

from qcc import llm
from qcc.llm import generation
from qcc.llm.sampling import Sampler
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


def counting(session, monkeypatch, interrupt_after=None):
    """Returns a list that gets the length of each step."""
    counts, step = [], type(session._cache).step

    def counted(tokens, past, out):
        step(session._cache, tokens, past, out)
        counts.append(len(tokens))
        if len(counts) == interrupt_after:
            raise KeyboardInterrupt

    monkeypatch.setattr(session._cache, "step", counted, raising=False)
    return counts


@pytest.mark.seeds(3)
def test_any_history_gives_the_bits_of_a_fresh_session(model, seed, random, monkeypatch):
    session = model.session()
    for array in session._cache:
        array.reshape(-1)[:100_000] = np.nan
    for _ in range(40):
        ids = random.integers(300, size=random.choice([1, 3, 8, 31, 33, 64, 400, 700])).tolist()
        match random.integers(6):
            case 0:
                session = copy.copy(session)
            case 1 | 2:
                session.rewind(max(session.length - random.choice([1, 31, 32, 33, 260, 900]), 0))
            case 3:
                with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                    counting(session, patch, interrupt_after=1)
                    session.feed(ids[::-1])
        assert_same_bits(session.feed(ids), model.session().feed(session.tokens))


def test_a_draft_and_a_new_answer_to_a_prompt_feed_nothing_again(model, random, monkeypatch):
    session, ids = model.session(), random.integers(300, size=1000).tolist()
    session.feed(ids[:600])
    for token in ids[600:]:
        session.feed([token])
    counts = counting(session, monkeypatch)
    for length in 992, 595:
        session.rewind(length)
        assert_same_bits(session.feed([7]), model.session().feed([*ids[:length], 7]))
    assert counts == [1, 1]


def test_guesses_change_no_token(model):
    def tokens(guess):
        sample, prompt = Sampler(0, *[None] * 4), [5, 6, 7, 8] * 7
        given = model.session(), prompt, sample, 60, (), guess, llm.Statistics()
        return list(generation.tokens(*given))

    assert tokens(True) == tokens(False)


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="it reads /proc")
@pytest.mark.parametrize("model", ["window"], indirect=True)
def test_a_window_holds_little_more_than_itself(model):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    (session := model.session()).feed([5] * 1000)
    before = resident()
    session.feed([6] * 20000)
    fork = copy.copy(session)
    assert resident() - before < sum(array.nbytes for array in fork._cache) / 8
