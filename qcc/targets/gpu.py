"""The NVIDIA targets."""

from dataclasses import replace
from itertools import product

from qcc.symbolic.dtypes import BF16, E4M3, E5M2, F16, F32, F64, I8, I32, U8, DType
from qcc.symbolic.layout import Digit, Layout
from qcc.targets.atom import Atom
from qcc.targets.target import Device, Target

# Four neighbouring lanes share a row of the left operand, or a column of the right one.
_M16N8K32 = (
    Layout((Digit(1, 4), Digit(0, 2, 8), Digit(1, 2, 16)), lane=(Digit(1, 4, 4), Digit(0, 8))),
    Layout((Digit(0, 4), Digit(0, 2, 16)), lane=(Digit(0, 4, 4), Digit(1, 8))),
    Layout((Digit(1, 2), Digit(0, 2, 8)), lane=(Digit(1, 4, 2), Digit(0, 8))),
)
_ACC = _M16N8K32[2]
_M16N8K16 = (
    Layout((Digit(1, 2), Digit(0, 2, 8), Digit(1, 2, 8)), lane=(Digit(1, 4, 2), Digit(0, 8))),
    Layout((Digit(0, 2), Digit(0, 2, 8)), lane=(Digit(0, 4, 2), Digit(1, 8))),
    _ACC,
)
# With no tensor core, each lane holds the whole rows and columns that its accumulators need.
_FMA_LAYOUTS = (
    Layout((Digit(1, 4), Digit(0, 2, 8)), lane=(Digit(None, 4), Digit(0, 8))),
    Layout((Digit(0, 4), Digit(1, 2)), lane=(Digit(1, 4, 2), Digit(None, 8))),
    _ACC,
)
_M16N8K8 = (
    Layout((Digit(0, 2, 8), Digit(1, 2, 4)), lane=(Digit(1, 4), Digit(0, 8))),
    Layout((Digit(0, 2, 4),), lane=(Digit(0, 4), Digit(1, 8))),
    _ACC,
)
_M8N8K4 = (
    Layout(lane=(Digit(1, 4), Digit(0, 8))),
    Layout(lane=(Digit(0, 4), Digit(1, 8))),
    Layout((Digit(1, 2),), lane=(Digit(1, 4, 2), Digit(0, 8))),
)
# One accumulator for each lane, which pads a small matrix the least.
_SMALL_FMA_LAYOUTS = (
    Layout(lane=(Digit(None, 4), Digit(0, 8))),
    Layout(lane=(Digit(1, 4), Digit(None, 8))),
    Layout(lane=(Digit(1, 4), Digit(0, 8))),
)
# Cycles are for one of an A100's four schedulers, from its published rates.
_FLOAT_ATOMS = (
    Atom(
        "mma.m16n8k16.f16", (16, 8, 16), (F16, F16, F32), _M16N8K16,
        "llvm.nvvm.mma.m16n8k16.row.col.f32.f32", "words", "<2 x half>", cycles=8,
    ),
    Atom(
        "mma.m16n8k16.bf16", (16, 8, 16), (BF16, BF16, F32), _M16N8K16,
        "llvm.nvvm.mma.m16n8k16.row.col.bf16", "words", cycles=8,
    ),
    Atom(
        "mma.m16n8k8.tf32", (16, 8, 8), (F32, F32, F32), _M16N8K8,
        "llvm.nvvm.mma.m16n8k8.row.col.tf32", "words", cycles=8, hf32=True,
    ),
    Atom(
        "mma.m8n8k4.f64", (8, 8, 4), (F64, F64, F64), _M8N8K4,
        "llvm.nvvm.mma.m8n8k4.row.col.f64", "words", "double", cycles=16,
    ),
    Atom("fma.f32", (16, 8, 4), (F32, F32, F32), _FMA_LAYOUTS, form="fused", cycles=32),
    Atom("fma.f64", (16, 8, 4), (F64, F64, F64), _FMA_LAYOUTS, form="fused", cycles=64),
    # It loads more for each product, so it counts as a little slower.
    Atom("fma.f32.small", (8, 4, 1), (F32, F32, F32), _SMALL_FMA_LAYOUTS, form="fused", cycles=2.4),
    Atom("fma.f64.small", (8, 4, 1), (F64, F64, F64), _SMALL_FMA_LAYOUTS, form="fused", cycles=4.4),
)  # fmt: skip
_ATOMS = tuple(
    Atom(
        f"mma.m16n8k32.{types}", (16, 8, 32), (lhs, rhs, I32), _M16N8K32,
        f"llvm.nvvm.mma.m16n8k32.row.col.{types}", "words",
    )
    for types, lhs, rhs in (("s8", I8, I8), ("u8", U8, U8), ("u8.s8", U8, I8), ("s8.u8", I8, U8))
) + _FLOAT_ATOMS  # fmt: skip

# Ada's and Hopper's tensor cores keep about 14 bits of a sum of FP8 products.
_FP8 = {"e4m3": E4M3, "e5m2": E5M2}
_FP8_ATOMS = tuple(
    Atom(
        f"mma.m16n8k32.{a if a == b else f'{a}.{b}'}", (16, 8, 32), (_FP8[a], _FP8[b], F32),
        _M16N8K32, f"llvm.nvvm.mma.m16n8k32.row.col.f32.{a}.{b}.f32", "words", cycles=8,
        promoted=True, feature="ptx84",
    )
    for a, b in product(_FP8, repeat=2)
)  # fmt: skip


def _wgmma(columns: int, dtype: DType, types: str, left: Layout) -> Atom:
    """Returns one warp's share of four consecutive wgmmas, which together cover 128 bytes of K."""
    step = 32 // dtype.itemsize
    layouts = (
        replace(left, element=(*left.element, Digit(1, 4, step))),
        Layout((Digit(0, 4 * step), Digit(1, columns)), lane=(Digit(None, 32),)),
        replace(_ACC, element=(*_ACC.element, Digit(1, columns // 8, 8))),
    )
    return Atom(
        f"wgmma.n{columns}.{types.rpartition('.')[2]}", (16, columns, 4 * step),
        (dtype, dtype, I32 if dtype == I8 else F32), layouts,
        f"wgmma.mma_async.sync.aligned.m64n{columns}k{step}.{types}", "warpgroup", default=False,
        promoted=dtype in _FP8.values(),
    )  # fmt: skip


# They are not the default until they have been seen to run on hardware.
_WGMMA = tuple(
    _wgmma(columns, *row)
    for columns in (64, 128, 256)
    for row in (
        (I8, "s32.s8.s8", _M16N8K32[0]),
        (F16, "f32.f16.f16", _M16N8K16[0]),
        (BF16, "f32.bf16.bf16", _M16N8K16[0]),
    )
    if columns > 64 or row[0] != I8  # 64 is for attention's heads
) + tuple(  # 256 columns would leave no registers to promote into
    _wgmma(128, dtype, f"f32.{name}.{name}", _M16N8K32[0]) for name, dtype in _FP8.items()
)

_FAST = ("fast_exp2", "fast_reciprocal", "fast_maximum", "fast_minimum")
_NATIVE = frozenset({"fma", "round", "f16", "bf16", "half_pairs", "load_matrices", *_FAST})


def _gpu(name: str, description: str, ptx: str, atoms: tuple[Atom, ...], device: Device) -> Target:
    native = _NATIVE | {"dependent_launch"} if device.capability >= (9, 0) else _NATIVE
    return Target(
        name, description, "nvptx64-nvidia-cuda", name, (ptx,), 16, 255, atoms, native,
        device=device, async_copies=True,
    )  # fmt: skip


GPU_TARGETS = (
    # Its shared memory is that of the smallest later GPU, so that the code runs on all of them.
    _gpu(
        "sm_80", "NVIDIA Ampere, and every later GPU", "ptx75", _ATOMS,
        Device(shared_bytes=99 * 1024, processors=108, capability=(8, 0)),
    ),
    _gpu(
        "sm_89", "NVIDIA Ada, and every later GPU", "ptx78", _ATOMS + _FP8_ATOMS,
        Device(shared_bytes=99 * 1024, processors=128, capability=(8, 9)),
    ),
    _gpu(
        "sm_90a", "NVIDIA Hopper only", "ptx80", _ATOMS + _WGMMA,
        Device(shared_bytes=227 * 1024, processors=132, capability=(9, 0), exact=True),
    ),
)  # fmt: skip
