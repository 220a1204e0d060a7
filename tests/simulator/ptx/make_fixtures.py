"""Remakes the PTX in this directory, which the simulator's tests run.

    python tests/simulator/ptx/make_fixtures.py

It needs Triton (the fixtures came from 3.9.0) but no GPU. The tests do not need Triton.
"""

import re
from pathlib import Path

import triton  # pyright: ignore[reportMissingImports]
import triton.language as tl  # pyright: ignore[reportMissingImports]
from triton.backends.compiler import GPUTarget  # pyright: ignore[reportMissingImports]

# name: (input type, result type, tile size along k)
FIXTURES = {
    "matmul_int8": ("i8", "i32", 64),
    "matmul_f16": ("fp16", "fp32", 32),
    "matmul_bf16": ("bf16", "fp32", 32),
    "matmul_tf32": ("fp32", "fp32", 16),
    "matmul_f64": ("fp64", "fp64", 16),
    "wgmma_int8": ("i8", "i32", 128),
    "wgmma_f16": ("fp16", "fp32", 32),
    "wgmma_bf16": ("bf16", "fp32", 16),
}


@triton.jit
def matmul(a, b, c, m, n, k, STEP: tl.constexpr, B_IS_NK: tl.constexpr, ROWS: tl.constexpr):
    """c[m, n] = a[m, k] @ b in tiles of 32 columns. Any m; n and k are whole tiles."""
    across = n // 32
    rows = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % across * 32 + tl.arange(0, 32)
    inside = rows[:, None] < m
    total = tl.zeros((ROWS, 32), c.dtype.element_ty)
    for start in range(0, k, STEP):
        depth = start + tl.arange(0, STEP)
        left = tl.load(a + rows[:, None] * k + depth[None, :], inside, 0)
        if B_IS_NK:
            right = tl.load(b + columns[None, :] * k + depth[:, None])
        else:
            right = tl.load(b + depth[:, None] * n + columns[None, :])
        total = tl.dot(left, right, total, out_dtype=c.dtype.element_ty)
    tl.store(c + rows[:, None] * n + columns[None, :], total, inside)


def compile_matmul(hopper, inputs, result, step):
    signature = {"a": f"*{inputs}", "b": f"*{inputs}", "c": f"*{result}"}
    signature |= dict.fromkeys("mnk", "i32") | dict.fromkeys(
        ["STEP", "B_IS_NK", "ROWS"], "constexpr"
    )
    # A 16-bit b is stored [k, n], which takes ldmatrix.trans.
    constants = {"STEP": step, "B_IS_NK": hopper or not inputs.endswith("16"), "ROWS": 32 << hopper}
    aligned = {(index,): [["tt.divisibility", 16]] for index in (0, 1, 2, 4, 5)}
    source = triton.compiler.ASTSource(matmul, signature, constants, aligned)
    options = {"num_warps": 4, "num_stages": 3}
    return triton.compile(source, target=GPUTarget("cuda", 80 + 10 * hopper, 32), options=options)


def strip(ptx):
    """Drops the debug sections, comments and blank lines."""
    ptx = re.split(r"^\s*\.(?:file|section)\b", ptx, maxsplit=1, flags=re.MULTILINE)[0]
    lines = (" ".join(line.split("//")[0].split()) for line in ptx.splitlines())
    debug = re.compile(r"\.loc\b|\$L__(tmp|func)")
    return "".join(f"{line}\n" for line in lines if line and not debug.match(line))


if __name__ == "__main__":
    for name, arguments in FIXTURES.items():
        kernel = compile_matmul(name.startswith("wgmma"), *arguments)
        header = f"// Made by make_fixtures.py. Shared bytes: {kernel.metadata.shared}\n"
        Path(__file__).with_name(f"{name}.ptx").write_text(header + strip(kernel.asm["ptx"]))
