import ctypes

import numpy as np

import qcc
from qcc.runtime.cpu import pool


def test_idle_threads_are_told_of_the_next_weights(random):
    first, second = random.normal(size=(256, 256)), np.full((256, 512), 0.25)
    first, second = first.astype("f4"), second.astype("f4")
    x = random.normal(size=(1, 256)).astype("f4")
    program = qcc.compile(lambda x: qcc.softmax(x @ first) @ second, x, threads=2)
    np.testing.assert_allclose(program(x), 0.25, rtol=1e-5)
    start, share = (ctypes.c_int64 * 2).from_address(pool.pool(2).upcoming)
    assert share == second.nbytes // 2 and ctypes.c_float.from_address(start).value == 0.25
