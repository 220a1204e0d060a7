"""Code is cached apart from its weights, and each kernel apart from the others."""

import os
import subprocess
import sys
import threading

import ml_dtypes
import numpy as np
import onnx
import pytest

import qcc
from qcc.compiler import separate, workers
from qcc.compiler.recipe import Recipe
from qcc.passes.kernel import native_folds
from qcc.runtime import cache
from qcc.runtime.cpu.fold import NativeFold
from tests.support import deep
from tests.support.data import BF16, assert_same_bits, integers, product
from tests.support.machines import RUNNABLE, compiled
from tests.support.transformer import transformer


def counting(monkeypatch, owner, name):
    seen, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a: seen.append(a[0]) or method(*a))
    return seen


@pytest.fixture
def misses(monkeypatch, here):
    """Turns the cache on, and lists the compiles that it does not save."""
    monkeypatch.setenv("QCC_CACHE_DIR", str(here / "cache"))
    monkeypatch.delenv("QCC_CACHE_MB")
    return counting(monkeypatch, Recipe, "_compile")


def python(code):
    command = [sys.executable, "-c", f"import sys, numpy as np, qcc\n{code}"]
    settings = os.environ | {"PYTHONPATH": os.path.dirname(os.path.dirname(qcc.__file__))}
    return subprocess.run(command, env=settings, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("target", ["host", "sm_80"])
def test_new_weights_need_no_compile(misses, target, random):
    x = random.standard_normal((3, deep.WIDTH), np.float32)
    for name in ("base", "tuned"):
        function = deep.alternating(deep.weights(random, 6))
        function.__name__ = name
        for _ in range(2):
            program = compiled(function, deep.ROWS, target=target)
            np.testing.assert_allclose(program(x), function(x), atol=1e-5)
            assert program.name == name
    assert len(misses) == 1
    program.save("tuned.qcc")
    assert_same_bits(qcc.load("tuned.qcc")(x), program(x))
    np.testing.assert_allclose(qcc.evaluate("tuned.qcc", x), function(x), atol=1e-5)


def test_a_fine_tuned_model_has_other_scales_too(misses):
    inputs = np.array([[3, 1, 4]]), np.ones((1, 3), np.int64)
    for seed in (0, 1):
        onnx.save(transformer(np.random.default_rng(seed), layers=1), path := f"model{seed}.onnx")
        actual, expected = qcc.compile(path, target="generic")(*inputs), qcc.evaluate(path, *inputs)
        assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)
    assert len(misses) == 1


def test_code_that_relies_on_small_weights_is_not_given_large_ones(misses, random):
    x = np.full((5, 64), 255, np.uint8)
    for count, limit in (1, 63), (2, 127), (2, 40), (2, 100):
        w = random.integers(limit - 9, limit + 1, (64, 16), np.int8)
        program = qcc.compile(lambda x, w=w: x @ w, x, target="avx2")
        assert len(misses) == count
        if "avx2" in RUNNABLE:
            assert_same_bits(program(x), product(x, w))


@pytest.mark.skipif("avx2" not in RUNNABLE, reason="it needs AVX2")
def test_packed_weights_are_not_given_the_code_that_replaced_theirs(misses):
    x = np.full((5, 64), 255, np.uint8)

    def check(value):
        w = np.full((64, 16), value, np.int8)
        assert_same_bits(qcc.compile(lambda x: x @ w, x, target="avx2")(x), product(x, w))

    check(127)
    for code in cache.folder().glob(f"*.{cache.CODE}"):
        code.unlink()
    misses.clear()
    for value in 3, 127, 3, 127:
        check(value)
    assert len(misses) == 2


def test_code_that_relies_on_a_sum_fitting_is_not_given_larger_weights(misses):
    x = np.full((1, 140_000), -128, np.int8)

    def with_weights(value):
        return qcc.compile(lambda x: x @ np.full((140_000, 2), value, np.int8), x, target="generic")

    assert [with_weights(n)(x)[0, 0] for n in (1, 2)] == [-17_920_000, -35_840_000]
    assert len(misses) == 1
    with pytest.raises(qcc.Error, match="could overflow int32"):
        with_weights(-128)


def test_constant_indices_are_checked_again(misses):
    x = np.arange(5.0)

    def taking(*indices):
        return qcc.compile(lambda x: qcc.take(x, np.array(indices)), x)(x).tolist()

    assert (taking(0, 2, 4), taking(4, 1, 0), len(misses)) == ([0, 2, 4], [4, 1, 0], 1)
    with pytest.raises(qcc.Error, match="index 5"):
        taking(0, 1, 5)


@pytest.mark.slow
def test_a_hit_with_new_weights_imports_no_compiler(misses):
    code = """
from qcc.passes.kernel import native_folds; native_folds.NATIVE_BYTES = 1
""", """
w = np.random.default_rng({}).integers(-128, 128, (70, 40), np.int8)
x = np.ones((9, 70), np.int8)
assert (qcc.compile(lambda x: x @ w, x)(x) == w.sum(0)).all()
print("xdsl" in sys.modules)"""  # fmt: skip
    assert python(code[0] + code[1].format(0)) == "True\n"
    assert python(code[1].format(1)) == "False\n"


def test_editing_one_layer_compiles_only_that(misses, monkeypatch, random):
    lowered, layers = counting(monkeypatch, separate.Job, "__call__"), deep.weights(random, 3)
    x = random.standard_normal((3, deep.WIDTH), np.float32)

    def check(*activations):
        def model(x):
            for activation, layer in zip(activations, layers, strict=True):
                x = activation(x @ layer[0])
            return x

        lowered.clear()
        actual = qcc.compile(model, deep.ROWS, target="generic")(x)
        np.testing.assert_allclose(actual, model(x), atol=1e-5)
        return len(lowered)

    assert check(qcc.relu, qcc.tanh, qcc.abs) == 3
    assert check(qcc.relu, qcc.sigmoid, qcc.abs) == 1
    assert check(qcc.abs, qcc.relu, qcc.tanh) == 0


def test_weights_do_not_evict_code(misses, monkeypatch):
    monkeypatch.setenv("QCC_CACHE_MB", "1")
    for size, value in (99, 1), (1_030_000, 1), (1_030_000, 2), (3_000_000, 1), (99, 2):
        program = qcc.compile(
            lambda x, n=size, v=value: x + np.arange(n).astype("i1") * v, np.int8(1)
        )
        assert program(1)[3] == 1 + 3 * value
    assert len(misses) == 3 and sum(size for _, size in cache.entries()) <= 2**20


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_cached_weights_are_mapped_and_outlive_their_entry(misses, random):
    w, x = integers(random, (1024, 1100)), integers(random, (2, 1024))
    _, program = (qcc.compile(lambda x: x @ w, x) for _ in range(2))
    with open("/proc/self/maps") as maps:
        assert f"{cache.folder()}" in maps.read()
    cache.trim(0)
    assert_same_bits(program(x), product(x, w))


@pytest.mark.parametrize("dtype", [np.int8, np.float32, BF16, ml_dtypes.int4])
@pytest.mark.sweep("dtype", quick=2)
def test_native_packing_gives_numpys_bytes(dtype, anywhere, monkeypatch, random):
    order, narrow = "F" if dtype == np.float32 else "C", dtype == ml_dtypes.int4
    k_size = 160 if narrow else 136
    w = np.asarray(integers(random, (k_size, 96 if narrow else 75)).astype(dtype), order=order)

    def packed():
        program = compiled(
            lambda x: x @ w, qcc.Spec(("m", k_size), "int8" if narrow else dtype), target=anywhere
        )
        return [array.tobytes() for array in program._content.executable.constants]

    expected, native = packed(), counting(monkeypatch, NativeFold, "__call__")
    monkeypatch.setattr(native_folds, "NATIVE_BYTES", 1)
    assert packed() == expected and native


class Process:
    """A job that says which process ran it, and waits until another has run one."""

    def __init__(self, folder, fails=False):
        self.folder, self.fails, self.parent = folder, fails, os.getpid()

    def __call__(self):
        (self.folder / str(os.getpid())).touch()
        for _ in range(3000):
            if len(list(self.folder.iterdir())) > 1:
                break
            threading.Event().wait(0.02)
        assert not self.fails or os.getpid() == self.parent
        return os.getpid()


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.sweep("fails")
def test_a_worker_takes_jobs_and_its_failures_are_made_good(fails, tmp_path):
    with workers.Workers(1, "qcc.compiler.separate") as helpers:
        (process,) = helpers._processes
        ran = helpers.run([Process(tmp_path, fails)] * 2)
    assert set(ran) == ({os.getpid()} if fails else {os.getpid(), process.pid})
    assert process.poll() is not None


@pytest.mark.slow
def test_workers_compile_the_same_program_in_a_thread_and_after_a_fork(monkeypatch):
    monkeypatch.setenv("QCC_COMPILE_PROCESSES", "3")
    code = """
import os, threading
from tests.support import deep
function = deep.pre_norm(deep.weights(np.random.default_rng(0), 4))
x = np.ones((3, deep.WIDTH), np.float32)
def check():
    print(np.allclose(qcc.compile(function, deep.ROWS)(x), function(x), atol=1e-4), flush=True)
(thread := threading.Thread(target=check)).start()
thread.join()
os.wait() if os.fork() else check()"""
    assert python(code) == "True\nTrue\n"


def test_a_bad_count_of_processes_is_named(monkeypatch):
    monkeypatch.setenv("QCC_COMPILE_PROCESSES", "0")
    with pytest.raises(qcc.Error, match="QCC_COMPILE_PROCESSES must be a number from 1"):
        qcc.compile(lambda x: x, np.ones(1))
