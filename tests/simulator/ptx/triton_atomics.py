"""Kernels whose blocks or launches depend on each other, for Triton to compile.

    python triton_atomics.py FOLDER

It writes each one's PTX to NAME.ptx.
"""

import sys
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language.extra import cuda


@triton.jit
def histogram(x, bins, sums):
    """Counts and sums 128 values for each block in 8 bins, and keeps the largest in a ninth."""
    values = tl.load(x + tl.program_id(0) * 128 + tl.arange(0, 128))
    tl.atomic_add(bins + values % 8, 1, sem="relaxed")
    tl.atomic_add(sums + values % 8, values.to(tl.float32))
    tl.atomic_max(bins + 8, tl.max(values))


@triton.jit
def total(x, parts, counter):
    """Each block stores its row. The last to finish adds up all four, into the first of x."""
    columns = tl.arange(0, 128)
    tl.store(
        parts + tl.program_id(0) * 128 + columns, tl.load(x + tl.program_id(0) * 128 + columns)
    )
    tl.debug_barrier()
    if tl.atomic_add(counter, 1, sem="acq_rel") == 3:
        rows = tl.load(parts + tl.arange(0, 4)[:, None] * 128 + columns, cache_modifier=".cg")
        tl.store(x + columns, tl.sum(rows, 0))


@triton.jit
def scale(x, weights, y):
    """Loads its weights while the launch before it runs, and only then its input."""
    places = tl.program_id(0) * 128 + tl.arange(0, 128)
    factors = tl.load(weights + places)
    cuda.gdc_wait()
    cuda.gdc_launch_dependents()
    tl.store(y + places, tl.load(x + places) * factors)


if __name__ == "__main__":
    for kernel in histogram, total, scale:
        signature = {name: "*fp32" if name == "sums" else "*i32" for name in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, signature)
        compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32))
        Path(sys.argv[1], f"{kernel.__name__}.ptx").write_text(compiled.asm["ptx"])
