"""Every thread of a call computes in its caller's floating-point mode."""

import ctypes
import ctypes.util
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import qcc
from qcc.runtime import cache
from qcc.targets.cpu import ARM, HOST_TRIPLE
from tests.support.data import assert_same_bits
from tests.support.tools import shell

# The word of `fenv_t` that holds FPCR or MXCSR, and each mode's bits in it.
WORD, MODES = (
    (0, {"flush": 1 << 24, "up": 1 << 22, "down": 2 << 22, "zero": 3 << 22})
    if HOST_TRIPLE == ARM
    else (7, {"flush": 0x8040, "up": 0x4000, "down": 0x2000, "zero": 0x6000})
)
X = np.resize(np.array([1e-39, *np.linspace(-1, 1, 30)], np.float32), 2**21)

pytestmark = pytest.mark.skipif("linux" not in HOST_TRIPLE, reason="needs Linux's fenv_t")


@contextmanager
def float_mode(name):
    system = ctypes.CDLL(ctypes.util.find_library("m") or "libm.so.6")
    system.fegetenv(usual := (ctypes.c_uint32 * 8)())
    changed = (ctypes.c_uint32 * 8)(*usual)
    changed[WORD] |= MODES[name]
    system.fesetenv(changed)
    try:
        yield
    finally:
        system.fesetenv(usual)


def triple(x):
    return x + x + x


@pytest.mark.parametrize("mode", MODES)
def test_helpers_follow_the_caller_into_a_mode_and_out_of_it(mode):
    program = qcc.compile(triple, X, threads=4)
    for _ in range(3):
        with float_mode(mode), np.errstate(all="ignore"):
            inside, expected = program(X), triple(X)
        assert_same_bits(inside, expected)
        assert_same_bits(program(X), triple(X))
    assert inside.tobytes() != triple(X).tobytes()


def test_constants_that_fold_in_one_mode_are_not_cached_for_another():
    keys = {cache.key()}
    for mode in MODES:
        with float_mode(mode):
            keys.add(cache.key())
    assert len(keys) == 1 + len(MODES)


MAIN = r"""
#include <fenv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "triple.h"
enum { N = 1 << 21 };
static float x[N], alone[N], together[N];
int main(void) {
  int modes[] = {FE_UPWARD, FE_TONEAREST, FE_DOWNWARD};
  qcc_pool pool = qcc_openmp_pool(2);
  size_t size = triple_workspace_size(&pool);
  void *workspace = malloc(size);
  for (int i = 0; i < N; i++) x[i] = 1.0f / (i + 1);
  for (int i = 0; i < 3; i++) {
    fesetround(modes[i]);
    triple_run(x, together, workspace, size, &pool);
    triple_run(x, alone, workspace, size, NULL);
    printf("%d", !memcmp(alone, together, sizeof alone));
  }
}
"""


@pytest.mark.parametrize(
    ("target", "compiler", "emulator"),
    [("generic", "cc", []), ("neon", "aarch64-linux-gnu-gcc", ["qemu-aarch64"])],
)
def test_the_headers_openmp_pool_follows_the_caller(here, target, compiler, emulator):
    qcc.compile(triple, X, target=target).export("triple.o")
    Path("main.c").write_text(MAIN)
    shell(compiler, "-O2", "-std=c99", "-static", "-fopenmp", "main.c", "triple.o", "-lm")
    assert shell(*emulator, "./a.out") == "111"
