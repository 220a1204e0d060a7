"""Masked scores become zeros without an underflow, which is slow on some CPUs."""

import ctypes
import ctypes.util
import platform

import numpy as np
import pytest

import qcc
from tests.support.machines import RUNNABLE

LIBM = ctypes.CDLL(ctypes.util.find_library("m"))
UNDERFLOW = 0x10 if platform.machine() == "x86_64" else 0x08


def underflows(program, x):
    LIBM.feclearexcept(UNDERFLOW)
    program(x)
    return bool(LIBM.fetestexcept(UNDERFLOW))


def masks(dtype):
    return np.array([-1e4, -1e9, -1e30, np.finfo(dtype).min, -np.inf], dtype)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_masked_scores_do_not_underflow(dtype, target, random):
    x = random.normal(size=(5, 37)).astype(dtype)
    program = qcc.compile(qcc.softmax, x, target=target, threads=1)
    x[:, 20:] += masks(dtype)[:, None]
    assert not underflows(program, x)
    assert not program(x)[:, 20:].any()
    x[:, -1] = np.log(np.finfo(dtype).tiny) - 5
    assert underflows(program, x)


def test_exp_from_tables_down_to_zero(tmp_path):
    """In the evaluator, so that a machine without such tables checks them too."""
    x = np.concatenate([np.linspace(-180, 88, 2000, dtype=np.float32), masks(np.float32)])
    lowered = qcc.compile(qcc.exp, x, target="avx512").ir("expand-math")
    assert "lookup" in lowered
    (path := tmp_path / "exp.mlir").write_text(lowered)
    exact = np.exp(x.astype(np.float64))
    assert np.all(abs(qcc.evaluate(path, x) - exact) <= 4 * np.spacing(exact.astype(np.float32)))
