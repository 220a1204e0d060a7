"""One core's limits: its multiplying instructions, each in a bare loop."""

import numpy as np

import qcc
from benchmarks.int8_layer import Layer
from benchmarks.timing import atom_of, race
from qcc.inspection import limits


def _rate(program):
    loop, operations = limits.multiplier(atom_of(program))
    return 1e-9 * operations / race({"loop": loop})["loop"]


def report():
    w = np.ones((256, 256), np.float32)
    floats, integers = qcc.compile(lambda x: x @ w, w), Layer(256, 256, 256).compile(1)
    yield "core", [{"float32_gflops": _rate(floats), "int8_gops": _rate(integers)}]
