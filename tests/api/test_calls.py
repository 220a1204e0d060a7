"""Calling a program: arguments, `out=`, threads and `jit`."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import qcc
from qcc.runtime import dlpack
from qcc.targets import TARGETS, host
from tests.support.data import assert_same_bits, integers, product

RANDOM = np.random.default_rng(0)
W, X, S = integers(RANDOM, (8, 8)), integers(RANDOM, (5, 8)), np.arange(5, dtype=np.int32)
EXPECTED = product(X, W) + S[:, None]


@pytest.fixture(scope="module")
def program():
    specs = qcc.Spec(("m", 8), "int8"), qcc.Spec(("m",), "int32")
    return qcc.compile(lambda x, shift: x @ W + shift[:, None], *specs)


class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1)


def test_any_layout_of_argument(program):
    assert_same_bits(program(shift=S, x=X), EXPECTED)
    assert_same_bits(program(np.asfortranarray(X), S.astype(">i4")), EXPECTED)
    assert_same_bits(program(Foreign(X), misaligned(S)), EXPECTED)
    assert_same_bits(program(X[::-1], np.broadcast_to(S[0], 5)), product(X[::-1], W))


def test_out_is_written_and_returned(program):
    for out in (np.zeros((5, 8), np.int32), np.zeros((8, 10), np.int32).T[::2]):
        assert program(X, S, out=out) is out
        assert_same_bits(out, EXPECTED)


def test_constants_are_copied():
    weights = W.copy()
    program = qcc.compile(lambda x: x @ weights, X)
    weights[:] = 0
    assert_same_bits(program(X), product(X, W))


def test_scalars():
    program = qcc.compile(lambda x, a: x * a, qcc.Spec((), "float32"), qcc.Spec((), "float32"))
    assert_same_bits(program(np.float32(3), 0.5), np.float32(1.5))


SHARED = np.zeros((5, 8), np.int32)


@pytest.mark.parametrize(
    ("arguments", "named", "kind", "message"),
    [
        ((X,), {}, TypeError, "missing 'shift'"),
        ((X, S, S), {}, TypeError, "got 3 arguments"),
        ((X, S), {"x": X}, TypeError, "'x' was given twice"),
        ((X,), {"shfit": S}, TypeError, "'shfit' is not one"),
        ((X.astype("int16"), S), {}, TypeError, "'x': expected dtype int8, got int16"),
        (("text", S), {}, TypeError, "'x'.*got str"),
        (([[0.5]], S), {}, TypeError, "'x'.*got float"),
        (([[300]], S), {}, ValueError, "'x'.*300 does not fit"),
        (([[1], [1, 2]], S), {}, ValueError, "'x'.*rows of one length"),
        ((np.ma.array(X), S), {}, TypeError, "'x'.*mask"),
        ((X[:, :7], S), {}, ValueError, r"'x': expected shape \(m, 8\), got \(5, 7\)"),
        ((X[0], S), {}, ValueError, "'x'.*rank 1, not 2"),
        ((X, S[:4]), {}, ValueError, "'shift'.*m is 5, from axis 0 of 'x'"),
        ((X, S), {"out": SHARED[:4]}, ValueError, r"out: expected shape \(5, 8\)"),
        ((X, S), {"out": SHARED.view("f4")}, TypeError, "out: expected dtype int32"),
        ((X, S), {"out": (SHARED, SHARED)}, ValueError, "1 results, got 2"),
        ((X, S), {"out": np.broadcast_to(SHARED, (5, 8))}, ValueError, "read-only"),
        ((X, S), {"out": as_strided(SHARED, (5, 8), (4, 4))}, ValueError, "overlaps itself"),
        ((X, SHARED[:, 0]), {"out": SHARED}, ValueError, "out overlaps argument 'shift'"),
    ],
)
def test_bad_calls(program, arguments, named, kind, message):
    with pytest.raises(qcc.Error, match=message) as caught:
        program(*arguments, **named)
    assert isinstance(caught.value, kind)
    assert not SHARED.any()


def test_a_result_too_large_for_memory_is_refused():
    program = qcc.compile(lambda a: a @ a.T, qcc.Spec(("m", 0), "int8"))
    with pytest.raises(qcc.Error, match="more than 2\\^48 elements"):
        program(np.zeros((2**40, 0), np.int8))


def test_workspace_size_checks_its_sizes(program):
    assert program.workspace_size(m=0) <= program.workspace_size(m=1000)
    for sizes in ({}, {"m": -1}, {"m": 1.5}, {"m": 1, "n": 2}):
        with pytest.raises(qcc.Error, match="m"):
            program.workspace_size(**sizes)


def test_a_program_for_another_cpu_says_what_is_missing():
    name = next(
        name for name, target in TARGETS.items() if host.missing(target) and not target.device
    )
    with pytest.raises(qcc.Error, match=f"for {name}, and this machine lacks"):
        qcc.compile(lambda x: x + 1, X, target=name)(X)


def test_callers_share_a_program_and_the_pool(random):
    w, inputs = integers(random, (256, 512)), [integers(random, (m, 256)) for m in range(1, 200, 9)]
    program = qcc.compile(lambda x: x @ w, qcc.Spec(("m", 256), "int8"), threads=3)
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(program, inputs * 5))
    for x, result in zip(inputs, results[-len(inputs) :], strict=True):
        assert_same_bits(result, product(x, w))


FORKING = """
import os, time, numpy as np, qcc
w, x = np.ones((512, 512), np.int8), np.ones((256, 512), np.int8)
program = qcc.compile(lambda x: x @ w, x, threads=2)
threads = lambda: len(os.listdir("/proc/self/task"))
assert (program(x) == 512).all()
child = os.fork()
before = threads()
for pause in (0, 0.02, 0):
    time.sleep(pause)
    assert (program(x) == 512).all()
assert threads() == before + (child == 0)
assert child == 0 or os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="counts threads in /proc")
def test_the_pool_survives_sleep_fork_and_exit():
    assert subprocess.run([sys.executable, "-c", FORKING], timeout=120).returncode == 0


def test_importing_qcc_imports_no_compiler():
    code = "import sys, qcc; sys.exit('xdsl' in sys.modules or 'llvmlite.binding' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_jit_stops_compiling_once_a_size_has_changed(random):
    @qcc.jit(threads=1)
    def layer(x, shift):
        return x @ W + shift[:, None]

    for m in (1, 4, 9, 1, 100, 0):
        x, shift = integers(random, (m, 8)), np.arange(m, dtype=np.int32)
        assert_same_bits(layer(x, shift), product(x, W) + shift[:, None])
    assert len(layer.programs) == 2


def test_jit_keeps_broadcasts_values_and_sizes_right():
    @qcc.jit
    def function(a, b, factor=1):
        return (a + b) * factor / a.shape[-1]

    for shapes in [((3,), (1,)), ((3,), (3,)), ((4,), (1,)), ((2, 5), (5,)), ((7, 5), (5,))]:
        a, b = (np.ones(shape, np.float32) for shape in shapes)
        for factor in (2, -0.0, 0.0):
            assert_same_bits(function(a, b, factor=factor), function.__wrapped__(a, b, factor))
    with pytest.raises(qcc.Error, match="do not broadcast"):
        function(np.ones(3, np.float32), np.ones(2, np.float32))


def test_a_jitted_function_can_be_traced():
    double = qcc.jit(lambda x: x * 2)
    assert_same_bits(qcc.compile(lambda x: double(x) + 1, S)(S), S * 2 + 1)


def test_jit_takes_a_dtype_but_no_array_inside_a_tuple():
    cast = qcc.jit(lambda x, options: x.astype(options[0]))
    assert [cast(S, (dtype,)).dtype for dtype in (np.float16, np.int8)] == ["float16", "int8"]
    with pytest.raises(qcc.Error, match="not inside a tuple"):
        cast(S, (S,))


def test_a_repeated_call_is_checked_as_the_first_is():
    x, y = np.arange(12, dtype="f4").reshape(3, 4), np.ones(4, "f4")
    program = qcc.compile(lambda x, y: x + y, qcc.Spec(("m", 4), "f4"), y)
    frozen = np.empty_like(x)
    frozen.flags.writeable = False
    wrong = [
        ((x.view("i4"), y), None), ((x.reshape(4, 3), y), None), ((x[0], y), None),
        ((np.ma.array(x), y), None), ((x, y), x), ((x, y), frozen),
        ((x, y), np.empty((2, 4), "f4")), ((x, y), (x + 1, x + 2)), ((x + 1, x[2]), x),
    ]  # fmt: skip
    for arrays, out in wrong:
        program(x, y)
        with pytest.raises(qcc.Error):
            program(*arrays, out=out)
    for other in (x[::-1], x[:2], np.asfortranarray(x), x.astype(">f4"), x):
        program(x, y)
        assert np.array_equal(program(other, y), other + 1)
    out = np.empty_like(x)
    assert program(x, x[0], out=out) is out
    assert np.array_equal(out, x + x[0])


@pytest.mark.parametrize(
    ("group", "contents"),
    [
        ("0::/", {"cpu.max": "150000 100000"}),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}),
        ("3:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "1500", "cpu/a/cpu.cfs_period_us": "1000"}),
    ],
)
def test_a_cgroup_limits_the_threads(group, contents, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2, 4}, raising=False)
    assert host.usable_cores(tmp_path) == 3
    texts = {"proc/self/cgroup": group} | {f"sys/fs/cgroup/{n}": t for n, t in contents.items()}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host.usable_cores(tmp_path) == 1


def test_offsets_do_not_wrap_at_32_bits():
    column, row = np.arange(2**16 + 1).astype(np.int8)[:, None] + 3, np.arange(2**15).astype("i1")
    program = qcc.compile(lambda x: x + row, qcc.Spec(("m", 1), "int8"))
    assert_same_bits(program(column)[-2:], column[-2:] + row)


class BFloat16Tensor:
    """A DLPack producer of the one type that NumPy cannot read."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        capsule = self.array.view(np.uint16).__dlpack__(**options)
        dlpack.described(capsule).code = 4
        return capsule


def test_bfloat16_tensors_are_read_and_written_in_place():
    x, out = np.arange(5).astype("bfloat16"), np.zeros(5, "bfloat16")
    qcc.compile(lambda x: x + x, x)(BFloat16Tensor(x), out=BFloat16Tensor(out))
    assert out.tolist() == [0, 2, 4, 6, 8]


def test_lists_take_the_declared_types():
    program = qcc.compile(lambda x, s: x * s, qcc.Spec(("m", 2), "int8"), qcc.Spec(2, "float32"))
    assert program([[1, -2]], (3, 0.5)).tolist() == [[3, -1]]
