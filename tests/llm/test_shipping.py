"""A language model from the command, from C, saved, and on a GPU."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import qcc
from qcc import llm
from qcc.cli import main
from tests.support.data import assert_same_bits
from tests.support.tools import shell

EXAMPLE = Path(__file__).parents[2] / "examples/c_chat/main.c"


def test_a_conversation_on_standard_input(file, model, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffone\r\n\ntwo\n"))
    assert main(["chat", str(file), "--max-tokens", "9", "--system", "Be brief."]) == 0
    messages, printed = [{"role": "system", "content": "Be brief."}], capsys.readouterr()
    for line in "one", "two":
        messages.append({"role": "user", "content": line})
        answer = "".join(model.generate(messages, max_tokens=9))
        messages.append({"role": "assistant", "content": answer})
    assert printed.out == f"{messages[2]['content']}\n{messages[4]['content']}\n"
    assert printed.err.count("tokens a second") == 2


def test_a_cached_chat_imports_no_compiler_and_no_pytorch(file, model):
    code = (
        "import sys; from qcc.cli import main; main(sys.argv[1:]);"
        "print({'xdsl', 'torch'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", code, "chat", file, "-p", "the", "--raw", "--max-tokens", "5"]
    printed = subprocess.run(command, input=b"", capture_output=True, check=True).stdout.decode()
    assert printed == "".join(model.generate("the", max_tokens=5)) + "\nset()\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["chat", "missing.gguf", "--top-p", "2"], "top_p must be"),
        (["chat", "missing.gguf"], "missing.gguf"),
        (["explain", ".", "--weights", "Q9_K"], "'Q9_K' is not supported"),
        (["explain", "."], "no config.json"),
        (["explain", ".", "--weights", "*.q.*=Q4_0"], "one format, with no pattern"),
    ],
)
def test_what_the_command_refuses(words, message, here, capsys):
    assert main(words) == 1 and message in capsys.readouterr().err


def test_a_step_is_explained_and_saved(file, folder, model, here, capsys):
    assert main(["explain", str(folder), "--weights", "Q4_0"]) == 0
    explained = capsys.readouterr().out
    assert "K = 96" in explained and ".mlp.down | " in explained
    assert "feed_forward.py:" in explained and "functools.py" not in explained
    assert main(["compile", str(file), "-o", "step.qcc"]) == 0
    step = qcc.load("step.qcc")
    arrays = [np.empty(x.shape_at({"capacity": 1}), x.dtype) for x in step.signature.inputs[4:]]
    cache, sequences = [arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]], [[0, 3, 3, 0, 3]]
    logits = step(*map(np.int32, ([5, 6, 7], sequences, [[[0]]], [2])), 1, 1, cache)
    assert_same_bits(logits[0], model.session().feed([5, 6, 7]))


@pytest.mark.slow
def test_a_step_is_verified_and_timed(file, capsys):
    for command in "verify", "bench":
        assert main([command, str(file), "--size", "count=3", "--size", "sequences=2"]) == 0
    assert capsys.readouterr().out.startswith("ok")


@pytest.mark.slow
def test_the_c_program_generates_the_same_tokens(file, model, here):
    assert main(["compile", str(file), "-o", "model.o"]) == 0
    strict = "-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic"
    shell("cc", *strict, "-I.", EXAMPLE, "model.o", "-lm", "-o", "main")
    shell("c++", "-Wall", "-Werror", "-fsyntax-only", "-xc++", "model.h")
    session, expected = model.session(), [5, 6, 7]
    for _ in range(6):
        expected.append(session.feed(expected[session.length :]).argmax())
    assert list(map(int, shell("./main", 6, 5, 6, 7).split())) == expected[3:]


@pytest.mark.slow
def test_a_gpu_runs_a_model(file):
    options = {"target": "sm_80", "simulate": True}, {"precision": "exact"}
    sessions = [llm.load(file, context=32, **own).session() for own in options]
    for ids in list(range(5, 25)), [8], [9, 10]:
        actual, expected = (session.feed(ids) for session in sessions)
        assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)
