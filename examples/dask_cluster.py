"""Runs one compiled program on the workers of a Dask cluster. Give a scheduler's address to use a
real one; its workers need qcc installed, and CPUs that run the program's target."""

import sys

import numpy as np
from dask.distributed import Client
from quick_layer import layer

import qcc


def run(program, x):
    return program(x, np.full(len(x), 0.02, np.float32))


def main():
    specs = qcc.Spec(("m", 768), "int8"), qcc.Spec(("m",), "float32")
    program = qcc.compile(layer, *specs, threads=1)  # Dask already gives each core a task
    random = np.random.default_rng(0)
    batches = [random.integers(-128, 128, (m, 768), dtype=np.int8) for m in range(8, 72, 8)]
    local = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with Client(sys.argv[1]) if sys.argv[1:] else Client(**local) as client:
        shipped = client.scatter(program, broadcast=True)  # pickled once; no worker compiles
        results = client.gather([client.submit(run, shipped, x) for x in batches])
    assert all(np.array_equal(y, run(program, x)) for x, y in zip(batches, results, strict=True))
    print(f"{len(batches)} batches ran on the cluster, and agree with this process")


if __name__ == "__main__":
    main()
