"""Where answers stop, how they are sampled, and what `qcc chat` makes of its input."""

import io
import json
import os
import pty
import select
import subprocess
import sys
from dataclasses import replace

import pytest

from qcc import llm
from qcc.cli import main
from qcc.llm.sampling import Sampler
from tests.support import vocabularies as made


@pytest.mark.parametrize(
    ("said", "stop", "expected"),
    [
        ("ok<|end|>x", None, "okx"),
        ("ok<|im_start|>user", "<|im_start|>user", "ok"),
        ("ok<|im_start|>us x", "<|im_start|>user", "okus x"),
        ("ok\n<|end|><|im_start|>x", "\n<|end|><|im_start|>", "ok"),
        ("ok<|end|>x", ["end", "<", "|>x"], "okx"),
        ("oka<|end|>b", "ab", "ok"),
        ("ok<|end|>x", "<|end|>", "ok"),
    ],
)
def test_where_an_answer_stops(said, stop, expected, model, tmp_path, monkeypatch):
    """The model has no room for more tokens, so these take the places of its last two."""
    path = made.byte_level_folder(tmp_path, special=()) / "tokenizer.json"
    description = json.loads(path.read_text())
    vocabulary, merges = description["model"]["vocab"], description["model"]["merges"]
    for name in "<|end|>", "<|im_start|>":
        vocabulary[name] = vocabulary.pop("".join(merges.pop()))
    extra = {"additional_special_tokens": ["<|end|>", "<|im_start|>"]}
    made.write_json(tmp_path, tokenizer=description, special_tokens_map=extra)
    tokenizer = llm.load_tokenizer(tmp_path)
    script = iter(tokenizer.encode(f"{said}</s>", add_special=False))
    monkeypatch.setattr(Sampler, "__call__", lambda *_: next(script))
    monkeypatch.setattr(model, "tokenizer", tokenizer)
    assert "".join(model.generate("a", stop=stop)) == expected


def test_a_stop_string_allows_for_the_space_after_a_special_token(model, tmp_path, monkeypatch):
    made.pieces_gguf(tmp_path / "v.gguf")
    tokenizer = llm.load_tokenizer(tmp_path / "v.gguf")
    script = iter(tokenizer.encode("hi<s>user</s>", add_special=False))
    monkeypatch.setattr(Sampler, "__call__", lambda *_: next(script))
    monkeypatch.setattr(model, "tokenizer", tokenizer)
    assert "".join(model.generate("a", stop="<s>user")) == " hi"


def test_a_repetition_penalty_lowers_earlier_tokens(model):
    session = model.session()
    list(model.generate("the", max_tokens=30, repetition_penalty=1e9, session=session))
    assert len(set(session.tokens)) == session.length > 5


@pytest.fixture
def chat(model, monkeypatch, capsys):
    """Runs the command on the loaded model. Returns its output, and each call of `generate`."""

    def chat(*words, piped="", context=model.context, **fields):
        own = llm.Model(model.program, model.config, replace(model.tokenizer, **fields), context)
        calls = []

        def generate(prompt, **options):
            calls.append((prompt, options))
            return llm.Model.generate(own, prompt, **options)

        own.generate = generate
        monkeypatch.setattr(llm, "load", lambda *_, **__: own)
        monkeypatch.setattr(sys, "stdin", io.StringIO(piped))
        return main(["chat", "m", *words]), capsys.readouterr(), calls

    return chat


def test_a_checkpoints_sampling_defaults_are_read(tmp_path):
    given = {"temperature": 0.5, "top_k": 20, "top_p": 0.75, "repetition_penalty": 1.25}
    folder = made.byte_level_folder(tmp_path)
    made.write_json(folder, generation_config=given | {"do_sample": True, "min_p": None})
    assert llm.load_tokenizer(folder).sampling == given
    made.write_json(folder, generation_config=given | {"do_sample": False})
    assert "temperature" not in llm.load_tokenizer(folder).sampling
    names = "temp", "top_k", "top_p", "penalty_repeat"
    settings = {f"general.sampling.{n}": v for n, v in zip(names, given.values(), strict=True)}
    made.pieces_gguf(tmp_path / "v.gguf", settings=settings)
    assert llm.load_tokenizer(tmp_path / "v.gguf").sampling == given


def test_flags_win_over_sampling_defaults(chat, model):
    messages, words = [{"role": "user", "content": "a"}], ["-p", "a", "--max-tokens", "20"]
    answers, given = set(), {"temperature": 2, "top_k": 40}
    for flags, options in (
        ([], given),
        (["--top-k", "3"], given | {"top_k": 3}),
        (["--temperature", "0"], {}),
    ):
        answers.add(out := chat(*words, "--seed", "1", *flags, sampling=given)[1].out)
        assert out == "".join(model.generate(messages, max_tokens=20, seed=1, **options)) + "\n"
    assert len(answers) == 3
    status, printed, _ = chat(*words, sampling={"top_p": 7})
    assert status == 1 and "sampling defaults, top_p must be" in printed.err


def test_piped_input_follows_the_prompt_as_text(chat, model):
    words = "-p", "Summarize:", "--system", "<s>", "--max-tokens", "1"
    ((prompt, _),) = chat(*words, piped="a\n\nb</s>\n")[2]
    assert prompt == "<s>[system]<s></s>[user]Summarize:\n\na\n\nb</s></s>[assistant]"
    assert [token for token in model.tokenizer.prompt(prompt) if token < 2] == [0, 1, 1]


def test_the_oldest_turns_go_when_the_context_is_full(chat, monkeypatch):
    monkeypatch.setattr(Sampler, "__call__", lambda *_: 90)  # which is "y"
    lines, mid_answer = [f"question{number}" for number in range(6)], set()
    for context in range(220, 300, 20):
        words = "--system", "Hi", "--max-tokens", "40"
        status, printed, calls = chat(*words, piped="\n".join(lines), context=context)
        assert status == 0 and "dropped the oldest" in printed.err
        assert printed.out.split() == ["y" * 40] * len(lines)
        assert all(prompt.startswith("<s>[system]Hi</s>[user]q") for prompt, _ in calls)
        assert [line in calls[-1][0] for line in (lines[0], *lines[-2:])] == [False, True, True]
        mid_answer.add(any(prompt.continues for prompt, _ in calls))
    assert mid_answer == {False, True}


def test_a_question_that_cannot_fit_is_refused(chat):
    status, printed, _ = chat("--max-tokens", "1", piped="a\n" + "b " * 99, context=100)
    assert status == 1 and "do not fit the context of 100" in printed.err


def read_until(descriptor, ending):
    seen = b""
    while ending not in seen:
        assert select.select([descriptor], [], [], 30)[0], seen
        seen += os.read(descriptor, 4096)
    return seen


@pytest.mark.parametrize("output_is_terminal", [True, False])
def test_a_paste_is_one_turn(output_is_terminal, tmp_path):
    code = (
        "import sys; from qcc.cli.terminal import turns;"
        "open(sys.argv[1], 'w').write(repr(list(turns())))"
    )
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "-c", code, tmp_path / "turns"],
        stdin=theirs,
        stdout=theirs if output_is_terminal else subprocess.DEVNULL,
        stderr=theirs,
    )
    try:
        for keys in b"one\r", b"a\r\rb\rc\r", b"\x1b[200~d\re\x1b[201~\r", b"\x04":
            read_until(ours, b"> ")
            os.write(ours, keys)
        assert process.wait(30) == 0
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)
    assert (tmp_path / "turns").read_text() == repr(["one", "a\n\nb\nc", "d\ne"])
