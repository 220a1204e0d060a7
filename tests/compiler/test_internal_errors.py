"""A bug in qcc is reported as one, whatever the source. Nothing takes it for a refusal."""

import numpy as np
import pytest

import qcc
from qcc import evaluator
from qcc.backends.cpu import entry
from qcc.cli import main
from qcc.compiler import pass_manager
from qcc.dialects import module
from qcc.passes import PASSES
from qcc.support.errors import InternalError

X = np.ones((3, 4), np.float32)


def double(x):
    return x + x


def raising(error):
    def step(*arguments):
        raise error

    return step


@pytest.mark.provokes_internal_error
def test_a_bug_is_an_internal_error(monkeypatch, tmp_path, capsys):
    (path := tmp_path / "f.mlir").write_text(qcc.compile(double, X).ir("fuse"))
    bug = raising(cause := KeyError("planted"))
    for owner, name, step in [
        (pass_manager, "verify", "the verifier"),
        (entry.Entry, "translate", "the back end"),
        (evaluator, "evaluate", "the evaluator"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, bug)
            for source, inputs in ((double, [X]), (path, [])):
                with pytest.raises(InternalError, match=f"in {step}: KeyError") as caught:
                    qcc.compile(source, *inputs)
                    qcc.evaluate(source, X)
                assert caught.value.__cause__ is cause

    with monkeypatch.context() as patch:
        patch.setattr(entry.Entry, "translate", lambda *arguments: "not LLVM IR")
        with pytest.raises(InternalError, match="LLVM refuses"):
            qcc.compile(double, X)

    with monkeypatch.context() as patch:
        program = qcc.compile(double, X)
        patch.setitem(PASSES, "fuse", lambda ir, _: module.entry(ir).body.block.last_op.detach())
        with pytest.raises(InternalError, match="pass `fuse`: its output is invalid"):
            program.ir("fuse")

    # `jit` and the tuner try something else after a refusal, but not after a bug.
    def fails_once(*arguments):
        monkeypatch.undo()
        bug()

    jitted = qcc.jit(double)
    jitted(X)
    monkeypatch.setitem(PASSES, "tile", fails_once)
    with pytest.raises(InternalError):
        jitted(X[:2])

    def fails_on_a_schedule(program, settings, schedule=PASSES["schedule"]):
        (bug if settings.schedule.kernels else schedule)(program, settings)

    monkeypatch.setitem(PASSES, "schedule", fails_on_a_schedule)
    with pytest.raises(InternalError):
        qcc.tune(qcc.compile(lambda x: x @ x.T, X), budget=60)

    monkeypatch.setitem(PASSES, "chain", bug)
    assert main(["opt", str(path), "-p", "chain"]) == 1
    message = capsys.readouterr().err
    assert message.startswith("qcc: internal error in pass `chain`: KeyError: 'planted'")
    assert "report" in message and "Traceback" not in message


@pytest.mark.parametrize("kind", [KeyboardInterrupt, MemoryError])
def test_interrupts_and_lack_of_memory_are_not_bugs(kind, monkeypatch):
    monkeypatch.setitem(PASSES, "fuse", raising(kind()))
    with pytest.raises(kind):
        qcc.compile(double, X)


def test_an_exception_of_the_traced_function_is_the_users():
    with pytest.raises(ZeroDivisionError):
        qcc.compile(lambda x: 1 // 0, X)
