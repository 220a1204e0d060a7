"""What qcc finds out about its machine, and what it leaves alone in its process."""

import ctypes
import os
import pickle
import platform
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import qcc
from qcc import targets
from qcc.backends.cpu import features, kernels
from qcc.backends.llvm import codegen
from qcc.runtime.cpu import loader
from qcc.targets import host
from qcc.targets.cpu import ARM
from tests.support.tools import shell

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


PRELUDE = f"""
import sys; sys.path.insert(0, {str(Path(qcc.__file__).parents[1])!r})
import ctypes, os, numpy as np, qcc
system, x = ctypes.CDLL(None), np.ones((32, 64), np.int8)
def layer(x): return x @ np.ones((64, 32), np.int8)
def asked():
    system.syscall(158, 0x1022, ctypes.byref(permitted := ctypes.c_uint64()))
    return bool(permitted.value >> 18 & 1)
def use_small_signal_stack():
    global stack
    stack = ctypes.create_string_buffer(8192)
    assert system.sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, 8192), None) == 0
def text(function):
    function.restype = ctypes.c_char_p
    return function().decode()
"""
needs_amx = pytest.mark.skipif(bool(host.missing(targets.find("amx"))), reason="needs AMX")


def in_new_process(code):
    return shell(sys.executable, "-c", PRELUDE + code).splitlines()


def export_for_amx():
    program = qcc.compile(lambda x: x @ np.ones((64, 32), np.int8), qcc.Spec((32, 64), "int8"))
    program.export("only.so", targets=["amx"])
    program.export("both.so", targets=["amx", "avx2"])
    program.export("plain.so", targets=["avx2", "generic"])


@needs_amx
def test_only_code_that_runs_on_amx_asks_for_it():
    export_for_amx()
    code = """
program = qcc.compile(layer, x, target="avx2"); program(x); program.explain()
program.save("p.qcc"); qcc.load("p.qcc")(x); qcc.jit(layer); qcc.evaluate(layer, x)
program.export("p.o", targets=["amx"])
program.dump("dump"); qcc.compile("dump/" + min(os.listdir("dump")))(x)
both = ctypes.CDLL("./both.so")
print(text(ctypes.CDLL("./plain.so").plain_target), asked())
print(text(both.both_target), asked())
"""
    assert in_new_process(code) == ["avx2 False", "amx True"]
    assert in_new_process("print(qcc.compile(layer, x)(x).min(), asked())") == ["64 True"]


@needs_amx
def test_a_denial_is_named_and_host_does_without():
    export_for_amx()
    qcc.compile(lambda x: x, X, target="amx").save("amx.qcc")
    code = """
use_small_signal_stack()
program = qcc.compile(layer, x)
print(program.target, program(x).min(), text(ctypes.CDLL("./both.so").both_target))
print(text(ctypes.CDLL("./only.so").only_missing_feature))
for use in (lambda: qcc.load("amx.qcc"), lambda: qcc.compile(layer, x, target="amx")(x)):
    try: use()
    except qcc.Error as error: print(error)
"""
    chosen, exported, loaded, called = in_new_process(code)
    assert chosen == "avx512-vnni 64 avx2" and "denied" in exported
    assert all("denied" in text and "signal stack" in text for text in (loaded, called))


@pytest.mark.skipif(sys.platform != "linux" or host.usable_cores() < 2, reason="needs two cores")
def test_threads_that_openmp_has_bound_still_use_the_processs_cores(monkeypatch):
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    Path("omp.c").write_text("int omp_get_num_places(void); int f() {return omp_get_num_places();}")
    shell("cc", "-fopenmp", "-shared", "-fPIC", "omp.c", "-o", "omp.so")
    code = """
ctypes.CDLL("./omp.so")
x, before = np.ones(2**22, np.float32), set(os.listdir("/proc/self/task"))
(program := qcc.compile(lambda x: x + x, x))(x)
helper = int(min(set(os.listdir("/proc/self/task")) - before))
print(len(os.sched_getaffinity(0)), program.threads, sorted(os.sched_getaffinity(helper)))
os.sched_setaffinity(0, [max(os.sched_getaffinity(helper))])
print(qcc.compile(lambda x: x, x).threads)
"""
    cores = sorted(os.sched_getaffinity(0))
    assert in_new_process(code) == [f"1 {host.usable_cores()} {cores}", "1"]


def best_on_arm(monkeypatch, system, library):
    """The name of `host` on an Arm machine with this C library."""
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: library)
    monkeypatch.setattr(host, "HOST_TRIPLE", ARM)
    monkeypatch.setattr(host, "features", host.features.__wrapped__)
    monkeypatch.setattr(targets, "_runnable", targets._runnable.__wrapped__)
    return targets.find("host").name


@pytest.mark.parametrize(
    ("hwcap", "hwcap2", "expected"),
    [
        (0x8FF, 0, "neon"),
        (0x10119FFF, 0, "neon-dot"),
        (0xDFFFFFFF, 0x1F201, "neon-i8mm"),
        (0x8FF, 0x2000, "neon"),
    ],
)
def test_arm_features_from_hwcaps(monkeypatch, hwcap, hwcap2, expected):
    library = SimpleNamespace(getauxval=lambda entry: {16: hwcap, 26: hwcap2}[entry.value])
    assert best_on_arm(monkeypatch, "linux", library) == expected


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ({}, "neon"),
        ({b"hw.optional.arm.FEAT_DotProd": 1, b"hw.optional.arm.FEAT_I8MM": 0}, "neon-dot"),
        ({b"hw.optional.arm.FEAT_DotProd": 1, b"hw.optional.arm.FEAT_I8MM": 1}, "neon-i8mm"),
    ],
)
def test_arm_features_from_sysctl_in_python_and_in_an_object(monkeypatch, answers, expected):
    pointers = ctypes.POINTER(ctypes.c_int32), ctypes.POINTER(ctypes.c_size_t), ctypes.c_void_p

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *pointers, ctypes.c_size_t)
    def sysctlbyname(key, answer, size, new, new_size):
        if key not in answers or size[0] != 4 or new or new_size:
            return -1
        answer[0] = answers[key]
        return 0

    module = kernels.new_module(generic := targets.find("generic"))
    features.define(module, "found", "aarch64-apple-darwin", ["neon", "dotprod", "i8mm"])
    image = codegen.object_file(str(module).replace("internal ", ""), generic)
    imports = {"sysctlbyname": ctypes.cast(sysctlbyname, ctypes.c_void_p).value}
    library = loader.link(image, imports, ["found"])
    bits = ctypes.CFUNCTYPE(ctypes.c_int64)(library["found"])()
    assert bits == {"neon": 1, "neon-dot": 3, "neon-i8mm": 7}[expected]
    stand_in = SimpleNamespace(sysctlbyname=sysctlbyname)
    assert best_on_arm(monkeypatch, "darwin", stand_in) == expected
