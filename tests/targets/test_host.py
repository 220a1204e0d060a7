"""What qcc finds out about its machine, and what it leaves alone in its process."""

import pickle
import platform
import sys

import numpy as np
import pytest

import qcc

pytestmark = pytest.mark.usefixtures("here")

X = np.ones(4, np.float32)


@pytest.mark.parametrize(
    ("system", "machine", "message"),
    [("win32", "AMD64", "not on Windows.*WSL"), ("linux", "riscv64", "not on riscv64")],
)
def test_an_unsupported_system_is_named(monkeypatch, system, machine, message):
    (program := qcc.compile(lambda x: x, X)).save("p.qcc")
    pickled = pickle.dumps(program)
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    for use in (
        lambda: qcc.compile(lambda x: x, X, target="avx2"),
        lambda: qcc.jit(lambda x: x),
        lambda: qcc.load("p.qcc"),
        lambda: pickle.loads(pickled),
    ):
        with pytest.raises(qcc.Error, match=message):
            use()
