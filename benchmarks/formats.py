"""`qcc.linear(precision="fast")` on GGUF's types, against the reading limit and plain int8."""

import timeit

import numpy as np

import qcc
from benchmarks.tables import label
from benchmarks.timing import race
from qcc.inspection import limits

SHAPES = [(4096, 4096), (1536, 576)]
TYPES = ["Q4_0", "Q4_K", "Q6_K", "Q8_0"]
MEMORY = 2**28
"""Reading this much evicts the weights from the caches."""


def _plain(codes):
    def layer(x):
        own, scale = qcc.quantize_rows(x)
        return (own @ codes).astype("float32") * scale[:, None]

    return layer


def _cold(call, evict):
    """Returns the best time of a call whose weights come from memory."""
    return min(timeit.repeat(call, setup=evict, number=1, repeat=10))


def _row(name, w, x, plain, evict):
    weight, spec = qcc.formats.quantize(w, name), qcc.Spec(("m", w.shape[1]), "float32")
    program = qcc.compile(lambda x: qcc.linear(x, weight, precision="fast"), spec, threads=1)
    exact = x @ weight.dequantize().T
    assert np.linalg.norm(program(x) - exact) < 0.01 * np.linalg.norm(exact)
    one, four = (_cold(lambda m=m: program(x[:m]), evict) for m in (1, 4))
    limit = _cold(limits.reader(weight.nbytes), evict)
    many, peer = race({"blocks": lambda: program(x), "plain": lambda: plain(x)}, rounds=6).values()
    held = sum(array.nbytes for array in program._recipe.executable().constants)
    return {
        "case": label(name, w.shape[1], len(w)), "bytes": held / weight.nbytes,
        "one_row_us": 1e6 * one, "share": limit / one, "four_rows": four / one,
        "of_int8": peer / many,
    }  # fmt: skip


def report():
    random, evict, rows = np.random.default_rng(0), limits.reader(MEMORY), []
    for k, n in SHAPES:
        w, x = (random.standard_normal((size, k), np.float32) for size in (n, 256))
        codes = random.integers(-127, 128, (k, n), np.int8)
        plain = qcc.compile(_plain(codes), qcc.Spec(("m", k), "float32"), threads=1)
        rows += [_row(name, w, x, plain, evict) for name in TYPES]
    yield "linear", rows
