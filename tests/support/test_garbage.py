"""Compiling quiets Python's collector, and leaves it as the program wants it."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from qcc.support.garbage import seldom_collected


@pytest.fixture(autouse=True)
def settings_are_put_back():
    thresholds, interval = gc.get_threshold(), sys.getswitchinterval()
    yield
    gc.set_threshold(*thresholds)
    sys.setswitchinterval(interval)


@pytest.mark.parametrize(("usual", "meanwhile"), [(700, 100_001), (0, 0), (10**6, 10**6)])
def test_the_threshold_only_rises_and_then_returns(usual, meanwhile):
    gc.set_threshold(usual, 11, 12)
    with seldom_collected():
        with seldom_collected():
            pass
        assert gc.get_threshold() == (meanwhile, 11, 12)
    assert gc.get_threshold() == (usual, 11, 12)


@pytest.mark.parametrize("later_compiles", [0, 1])
def test_a_threshold_that_is_set_meanwhile_stays(later_compiles):
    with seldom_collected():
        gc.set_threshold(5000, 20, 20)
        for _ in range(later_compiles):
            with seldom_collected():
                pass
    assert gc.get_threshold() == (5000, 20, 20)


def test_threads_that_overlap_restore_the_threshold():
    def enter_often(_):
        for _ in range(5000):
            with seldom_collected():
                assert gc.get_threshold()[0] > 700

    gc.set_threshold(700)
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(enter_often, range(4)))
    assert gc.get_threshold()[0] == 700
