"""The passes' work grows in proportion to the graph. It is counted in calls, and not timed."""

import cProfile

import numpy as np
import pytest

import qcc
from qcc.passes import PASSES


class Counted(BaseException):
    """Ends the compilation once the pass of interest has run."""


def calls_in(name, function, monkeypatch):
    """Returns how many functions one pass calls while it compiles `function`."""
    profile, run = cProfile.Profile(), PASSES[name]

    def counted(program, settings):
        profile.runcall(run, program, settings)
        raise Counted

    with monkeypatch.context() as patch, pytest.raises(Counted):
        patch.setitem(PASSES, name, counted)
        qcc.compile(function, qcc.Spec((4, 8, 8), "float32"), target="avx2").ir(name)
    return sum(entry.callcount for entry in profile.getstats())


def repeated(step, count):
    def function(x):
        for _ in range(count):
            x = step(x)
        return x

    return function


def growth(name, step, count, monkeypatch):
    """Returns by what factor a pass's calls grow when the graph becomes four times as long."""
    short, long = (calls_in(name, repeated(step, n), monkeypatch) for n in (count, 4 * count))
    return long / short


def test_fusing_a_pointwise_chain_is_linear(monkeypatch):
    assert growth("fuse", lambda x: x * 1.5 + 1, 40, monkeypatch) < 4.1


def test_merging_siblings_is_linear(monkeypatch):
    def two_reductions(x):
        return x / x.sum(axis=0, keepdims=True) - x.max(axis=0, keepdims=True)

    assert growth("fuse", two_reductions, 20, monkeypatch) < 4.1


def test_chaining_small_products_is_linear(monkeypatch):
    w = np.eye(8, dtype=np.float32)
    assert growth("chain", lambda x: x @ w, 30, monkeypatch) < 4.1
