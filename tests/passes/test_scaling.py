"""The passes' work grows in proportion to the graph. It is counted in calls, and not timed."""

import cProfile

import qcc
from qcc.passes import PASSES


def calls_in(name, function, monkeypatch):
    """Returns how many functions one pass calls while it compiles `function`."""
    profile, run = cProfile.Profile(), PASSES[name]
    with monkeypatch.context() as patch:
        patch.setitem(PASSES, name, lambda *arguments: profile.runcall(run, *arguments))
        qcc.compile(function, qcc.Spec((8, 8), "float32"), target="avx2").ir(name)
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
