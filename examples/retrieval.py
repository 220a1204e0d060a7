"""Finds the nearest of a million int8 embeddings: a quantizer, an integer product and `top_k`."""

import sys
import time

import numpy as np

import qcc

count, width = int(sys.argv[1]) if sys.argv[1:] else 1_000_000, 128
random = np.random.default_rng(0)
codes = random.integers(-127, 128, (count, width), np.int8)
scales = 1 / np.sqrt(np.einsum("nk,nk->n", codes, codes, dtype=np.float32))


def search(queries):
    own, scale = qcc.quantize_rows(queries)
    best, rows = qcc.top_k((own @ codes.T).astype("float32") * scales, 5)
    return {"rows": rows, "cosines": best * scale[:, None]}


program = qcc.compile(search, qcc.Spec(("queries", width), "float32"))
wanted = random.integers(count, size=4)
queries = (codes[wanted] + random.normal(0, 30, (4, width))).astype(np.float32)
queries /= np.linalg.norm(queries, axis=1, keepdims=True)
program(queries)
start = time.perf_counter()
found = program(queries)
print(f"4 queries over {count:,} embeddings took {1e3 * (time.perf_counter() - start):.1f} ms")
for row, rows, cosines in zip(wanted, found["rows"], found["cosines"], strict=True):
    print(f"near row {row}: {rows}, with cosines {cosines.round(2)}")
assert (found["rows"][:, 0] == wanted).all()
