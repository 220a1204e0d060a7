"""The share of tests that runs with the cache and the workers on notices if either is broken."""

import os

import numpy as np
import pytest

import qcc
from qcc.compiler import separate, workers
from qcc.runtime import cache

pytestmark = pytest.mark.user_defaults
X = np.arange(12, dtype=np.float32).reshape(3, 4)


def two_kernels(x):
    return (x @ x.T) @ x


def test_kernels_come_from_a_worker_and_go_to_a_temporary_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(separate, "lower", lambda *_: pytest.fail("compiled in this process"))
    assert np.array_equal(qcc.compile(two_kernels, X)(X), two_kernels(X))
    assert cache.folder().parent == tmp_path_factory.getbasetemp()
    assert cache.capacity() and cache.entries()
    assert os.environ["QCC_COMPILE_PROCESSES"] == "2"


def test_a_cache_that_is_never_hit_fails_the_test(monkeypatch):
    monkeypatch.setattr(cache, "keep", lambda *_, **__: None)
    with pytest.raises(pytest.fail.Exception, match="the cache missed"):
        qcc.compile(lambda x: x + 1, X)


def test_a_worker_that_does_not_start_fails_the_test(monkeypatch):
    monkeypatch.setattr(workers, "_START", "pass")
    with pytest.raises(pytest.fail.Exception, match="a worker failed"):
        qcc.compile(two_kernels, X)
