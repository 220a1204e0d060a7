"""A bfloat16 layer on the CPU's dot products for that type, if it has any short of AMX."""

import numpy as np

import qcc
from benchmarks.floats import SHAPES
from benchmarks.tables import label, with_mean
from benchmarks.timing import race
from qcc.targets import TARGETS, host

WITHOUT = {"avx512-bf16": "avx512-vnni", "neon-bf16": "neon-i8mm"}


def _row(target, m, k, n):
    import torch

    torch.set_num_threads(1)
    random = np.random.default_rng(0)
    x, w = (random.integers(-9, 9, shape).astype("bfloat16") for shape in ((m, k), (n, k)))
    tensors = [torch.from_numpy(side.astype("f4")).bfloat16() for side in (x, w)]

    def layer(name):
        spec = qcc.Spec(("m", k), x.dtype)
        program = qcc.compile(lambda x: (x @ w.T).astype(x.dtype), spec, threads=1, target=name)
        assert np.array_equal(program(x), (x.astype("f8") @ w.T.astype("f8")).astype(x.dtype))
        return lambda: program(x)

    calls = layer(target), layer(WITHOUT[target]), lambda: torch.nn.functional.linear(*tensors)
    own, widened, eager = race(dict(enumerate(calls))).values()
    return {
        "case": label(m, k, n),
        "target": target,
        "widened": widened / own,
        "eager": eager / own,
    }


def report():
    for target in (name for name in WITHOUT if not host.missing(TARGETS[name])):
        yield "layer", with_mean([_row(target, *shape) for shape in SHAPES], "widened", "eager")
