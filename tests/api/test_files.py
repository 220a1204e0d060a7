"""Files that are replaced while in use, named in capitals, or open in great numbers."""

import errno
import os
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import qcc
from qcc.cli import main
from tests.support.transformer import Builder

pytestmark = pytest.mark.usefixtures("here")

X = np.ones(5000, np.float32)


def adding(number):
    addend = np.arange(X.size, dtype=np.float32) * number
    return qcc.compile(lambda x: x + addend, X)


@pytest.fixture
def far(monkeypatch, here):
    """A folder that no rename can enter or leave, as if it were on another file system."""
    (folder := here / "far").mkdir()
    rename = os.rename

    def refusing(source, target):
        if len({Path(os.path.realpath(p)).is_relative_to(folder) for p in (source, target)}) > 1:
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        rename(source, target)

    monkeypatch.setattr(os, "rename", refusing)
    monkeypatch.setattr(os, "replace", refusing)
    return folder


@pytest.mark.parametrize("name", ["far/p.qcc", "link.qcc", "chain.qcc", "folder/p.qcc", "hard.qcc"])
def test_a_save_leaves_a_loaded_program_alone(far, name):
    adding(1).save("far/p.qcc")
    os.chmod("far/p.qcc", 0o640)
    os.symlink("far/p.qcc", "link.qcc")
    os.symlink("link.qcc", "chain.qcc")
    os.symlink("far", "folder")
    os.link("far/p.qcc", "hard.qcc")
    loaded = qcc.load(name)
    adding(2).save(name)
    assert (loaded(X)[-1], qcc.load(name)(X)[-1]) == (5000, 9999)
    assert os.path.islink("link.qcc") and os.stat(name).st_mode & 0o777 == 0o640
    assert os.listdir(far) == ["p.qcc"]


def test_an_export_replaces_linked_files_whole(far):
    adding(1).export("far/p.o")
    for name in ("p.o", "p.h"):
        os.symlink(far / name, name)
    before = Path("p.o").read_bytes(), Path("p.h").read_bytes()
    with open("p.o", "rb") as code, open("p.h", "rb") as header:
        adding(2).export("p.o", "other")
        assert (code.read(), header.read()) == before
    assert "other_run" in (far / "p.h").read_text()


def test_a_file_that_cannot_be_renamed_over_is_left_as_it_was(monkeypatch):
    adding(1).save("mounted.qcc")

    def busy(*_):
        raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))

    monkeypatch.setattr(os, "rename", busy)
    monkeypatch.setattr(os, "replace", busy)
    with pytest.raises(qcc.Error, match=r"mounted\.qcc: .* busy"):
        adding(2).save("mounted.qcc")
    assert qcc.load("mounted.qcc")(X)[-1] == 5000


def test_a_pipe_is_written_into():
    os.mkfifo("pipe")
    os.symlink("pipe", "link")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        qcc.Schedule().save("link")
        assert pipe.read() == qcc.Schedule().text()


def write_model(name):
    b, w = Builder(), np.arange(X.size, dtype=np.float32)
    Path(name).write_bytes(b.model(b.Add(b.input("x", "float32", [X.size]), w)).SerializeToString())


@pytest.mark.filterwarnings("ignore:activation_scales")  # the model has no quantizer
def test_suffixes_in_any_case(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_model("MODEL.ONNX")
    Path("F.PY").write_text("def f(x): return x + 1")
    with zipfile.ZipFile("IN.NPZ", "w") as archive, archive.open("x.NPY", "w") as member:
        np.save(member, X)
    for command in (
        "compile MODEL.ONNX --activation-scales per_token -o P.Qcc",
        "ir P.Qcc -o G.MLIR",
        "run G.MLIR IN.NPZ -o A.NPY",
        "run P.Qcc x=IN.NPZ -o B.NPZ",
        "run F.PY:f x=A.NPY -o C.Npy",
        "bench P.Qcc --roofline R.SVG",
        *(f"compile P.Qcc -o K.{ending}" for ending in ("O", "A", "S", "LL")),
        "compile P.Qcc --target sm_80 -o G.PTX",
    ):
        assert main(command.split()) == 0, command
    with np.load("B.NPZ") as results:
        assert [array[-1] for array in (*results.values(), np.load("C.Npy"))] == [5000, 5001]
    assert Path("K.A").read_bytes().startswith(b"!<arch>") and Path("K.h").exists()
    assert "define" in Path("K.LL").read_text() and ".globl" in Path("K.S").read_text()


def test_live_programs_hold_no_descriptors(monkeypatch, here):
    monkeypatch.setenv("QCC_CACHE_MB", "10")
    monkeypatch.setenv("QCC_CACHE_DIR", str(here / "cache"))
    write_model("m.onnx")
    qcc.compile("m.onnx").save("m.qcc")
    before = len(os.listdir("/dev/fd"))
    programs = [open_(f"m.{e}") for open_, e in [(qcc.compile, "onnx"), (qcc.load, "qcc")] * 20]
    assert len(os.listdir("/dev/fd")) <= before
    os.remove("m.onnx")
    assert all(program(X)[-1] == 5000 for program in programs)
    assert "qcc.add" in programs[0].ir()


@pytest.mark.parametrize("moved", [False, True])
def test_a_model_that_shrinks_under_its_program_is_an_error(monkeypatch, here, moved):
    monkeypatch.setenv("QCC_CACHE_MB", "10")
    monkeypatch.setenv("QCC_CACHE_DIR", str(here / "cache"))
    write_model("m.onnx")
    program = [qcc.compile("m.onnx") for _ in range(2)][-1]
    os.truncate(Path("m.onnx").rename("moved" if moved else "m.onnx"), 10)
    with pytest.raises(qcc.Error, match="has changed since"):
        program.ir()
