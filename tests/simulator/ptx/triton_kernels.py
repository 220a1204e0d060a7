"""Matmuls for Triton to compile for Hopper, which it can without a GPU.

    python triton_kernels.py FOLDER

It writes each one's PTX to NAME.ptx, and its threads and shared bytes to NAME.json.
"""

import json
import sys
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

# name: (input type, result type, tile size along k, whether warps are specialized)
KERNELS = {
    "f16": ("fp16", "fp32", 64, False),
    "e4m3": ("fp8e4nv", "fp32", 128, False),
    "int8": ("i8", "i32", 64, False),
    "transposed": ("fp16", "fp32", 64, False),
    "specialized": ("fp16", "fp32", 64, True),
}


@triton.jit
def matmul(a, b, c, m, n, k, STEP: tl.constexpr, SPECIALIZED: tl.constexpr, WIDE: tl.constexpr):
    """c = a @ b.T in tiles of 64 x 64, through tensor maps, or with WIDE, a @ b in tiles of
    64 x 128. The blocks take turns at the tiles."""
    WIDTH: tl.constexpr = 128 if WIDE else 64
    across = tl.cdiv(n, WIDTH)
    tiles = tl.cdiv(m, 64) * across
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), warp_specialize=SPECIALIZED):
        row, column = tile // across * 64, tile % across * WIDTH
        total = tl.zeros((64, WIDTH), c.dtype)
        for start in range(0, k, STEP):
            right = b.load([start, column]) if WIDE else b.load([column, start]).T
            total = tl.dot(a.load([row, start]), right, total, out_dtype=c.dtype)
        c.store([row, column], total)


def compiled(inputs, result, step, specialized, wide):
    boxes = {"a": (inputs, 64, step), "b": (inputs, 64, step), "c": (result, 64, 64)}
    boxes |= {"b": (inputs, step, 128), "c": (result, 64, 128)} if wide else {}
    signature = {name: "tensordesc<{}[{}, {}]>".format(*box) for name, box in boxes.items()}
    constants = {"STEP": step, "SPECIALIZED": specialized, "WIDE": wide}
    signature |= dict.fromkeys("mnk", "i32") | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(matmul, signature, constants)
    options = {"num_warps": 4, "num_stages": 3}
    return triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)


if __name__ == "__main__":
    for name, arguments in KERNELS.items():
        kernel, path = compiled(*arguments, name == "transposed"), Path(sys.argv[1], name)
        facts = kernel.metadata
        launch = {"threads": 32 * facts.num_warps, "shared": facts.shared}
        path.with_suffix(".ptx").write_text(kernel.asm["ptx"])
        path.with_suffix(".json").write_text(json.dumps(launch | {"maps": facts.tensordesc_meta}))
