"""The `qcc` command, and the objects that it writes."""

import subprocess
import sys

import numpy as np
import pytest

import qcc
from qcc.cli import main
from tests.compiler.test_stages import GRAPH
from tests.support.data import BF16, assert_same_bits, product

MODEL = """
import numpy as np, qcc
print("loading")
w = (np.arange(40 * 20) % 251 - 125).astype(np.int8).reshape(40, 20)
def layer(x, int):
    return x @ w + int[:, None]
def double(x):
    return x + x
def broken(x):
    return missing
program = qcc.compile(layer, qcc.Spec(("m", 40), "int8"), qcc.Spec(("m",), "int32"))
"""
W = (np.arange(800) % 251 - 125).astype(np.int8).reshape(40, 20)
X, SHIFT = (np.arange(120) - 60).astype(np.int8).reshape(3, 40), np.arange(3, dtype=np.int32)
INPUTS = "--input", "int:int32[m]", "--input", "x:int8[m,40]"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "graph.mlir").write_text(GRAPH)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


@pytest.mark.slow
def test_text_formats_hold_the_weights(folder):
    assert main(["compile", "model.py:program", "-o", "a-b.ll", "--dump", "stages"]) == 0
    (tiled,) = (folder / "stages").glob("[0-9][0-9]-tile.mlir")
    assert main(["compile", str(tiled), "-o", "b.s", "--name", "named"]) == 0
    assert "@a_b_run(" in (folder / "a-b.ll").read_text()
    assert "external constant" not in (folder / "a-b.ll").read_text()
    assert ".constant0:" in (folder / "b.s").read_text()


def test_run():
    np.save("x.npy", X)
    np.savez("rest.npz", int=SHIFT)
    assert main(["run", "model.py:layer", "x=x.npy", "-o", "y.npz", "rest.npz"]) == 0
    with np.load("y.npz") as results:
        assert_same_bits(results["out"], product(X, W) + SHIFT[:, None])


def test_a_saved_program_is_a_source(folder):
    np.savez("in.npz", x=X, int=SHIFT)
    assert main(["compile", "model.py:layer", *INPUTS, "-o", "m.qcc"]) == 0
    assert main(["run", "m.qcc", "in.npz", "-o", "y.npy"]) == 0
    assert_same_bits(np.load("y.npy"), product(X, W) + SHIFT[:, None])
    assert main(["compile", "m.qcc", "--target", "neon,neon-dot", "--fortran", "-o", "m.a"]) == 0
    assert "neon-dot" in (folder / "m.h").read_text() and (folder / "m.f90").exists()


def test_run_reads_bfloat16_from_void():
    np.save("x.npy", np.arange(5).astype(BF16))
    assert (
        main(["run", "model.py:double", "x=x.npy", "--input", "x:bfloat16[n]", "-o", "y.npy"]) == 0
    )
    assert np.load("y.npy").view(BF16).tolist() == [0, 2, 4, 6, 8]


def test_ir_and_opt_agree(capsys):
    assert main(["ir", "model.py:program", "-o", "graph.mlir"]) == 0
    assert main(["ir", "model.py:program", "--after", "fuse"]) == 0
    fused = capsys.readouterr().out
    assert main(["opt", "graph.mlir", "-p", "decompose,fuse"]) == 0
    assert capsys.readouterr().out.count("qcc.map") == fused.count("qcc.map") == 1
    assert fused.startswith("builtin.module")


def test_targets(capsys):
    assert main(["targets"]) == 0
    assert capsys.readouterr().out.count(" host ") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ir gone.py:f", "gone.py: no such file"),
        ("ir gone.onnx", "gone.onnx: no such file"),
        (
            "opt graph.mlir -p cleanup",
            "`cleanup` runs after `vectorize`, and this IR is at `input`",
        ),
        ("ir model.py", "name what to use"),
        ("ir model.py:nothing", "defines no 'nothing'"),
        ("ir model.py:w", "must be a function"),
        ("ir model.py:double", "--input"),
        ("ir model.py:double --input x:int8", "expected a form such as"),
        ("ir model.py:double --input y:int8[2]", "takes (x), got (y)"),
        ("ir model.py:broken --input x:int8[2]", "model.py:10: NameError"),
        ("ir model.py:program --after fuze", "unknown pass 'fuze'"),
        ("compile model.py:program -o a.exe", "must end in one of"),
        ("compile model.py:program -o a.o --name a;b", "C identifier"),
        ("compile model.py:program -o model.py/a.o", "model.py/a.o"),
        ("run model.py:program x=model.py -o y.npz", "not a readable .npy"),
        ("run model.py:program -o y.npz", "missing 'x', 'int'"),
    ],
)
def test_a_refusal_is_one_message(arguments, message, capsys):
    assert main(arguments.split()) == 1
    captured = capsys.readouterr()
    assert message in captured.err.splitlines()[-1]
    assert not captured.out


def test_a_wrong_call_has_status_two():
    done = subprocess.run([sys.executable, "-m", "qcc", "compile"], capture_output=True)
    assert done.returncode == 2


def test_text_in_the_ir_stays_text_in_the_header(folder):
    graph = qcc.compile(lambda x: x[1], qcc.Spec(("m",), "int8")).ir()
    hostile = 'qcc.require [m] "*/ #error \\0A"\n    func.return'
    edited = graph.replace("func.return", hostile).replace('["x"]', '["*/ a(); /*"]')
    (folder / "f.mlir").write_text(edited)
    assert main(["compile", "f.mlir", "-o", "f.o"]) == 0
    header = (folder / "f.h").read_text()
    assert "#error" not in header and "a()" not in header
