"""Files that are replaced while in use, named in capitals, or open in great numbers."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest

import qcc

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
