"""Products on a GPU, with a float16 result, against PyTorch and Triton."""

from functools import partial

import numpy as np
import torch
import triton
import triton.language as tl

import qcc
from benchmarks.gpu_checks import E4M3, with_atom
from benchmarks.gpu_timing import Gpu
from benchmarks.tables import label

SHAPES = [
    (4096, 4096, 4096), (1, 4096, 4096), (16, 4096, 4096), (1, 8192, 512), (128, 768, 3072),
    (512, 1024, 4096), (1024, 1024, 1024), (197, 771, 1001),
]  # fmt: skip
_TRITON_TILES = [(128, 256, 128, 8), (128, 128, 128, 4), (64, 64, 128, 4), (16, 32, 256, 4)]

_HOPPER_ATOMS = {"int8": ["n256.s8", "n128.s8"], E4M3: ["n128.e4m3"], "bfloat16": ["n256.bf16"]}


@triton.jit
def _triton_layer(
    x, w, x_scale, w_scale, bias, out, m, k: tl.constexpr, n: tl.constexpr,
    rows: tl.constexpr, columns: tl.constexpr, depth: tl.constexpr,
):  # fmt: skip
    i = tl.program_id(0) * rows + tl.arange(0, rows)[:, None]
    j = tl.program_id(1) * columns + tl.arange(0, columns)[None, :]
    sums = tl.zeros((rows, columns), tl.int32)
    for start in range(0, k, depth):
        d = start + tl.arange(0, depth)
        a = tl.load(x + i * k + d[None, :], (i < m) & (d[None, :] < k), other=0)
        b = tl.load(w + j * k + d[:, None], (j < n) & (d[:, None] < k), other=0)
        sums = tl.dot(a, b, sums, out_dtype=tl.int32)
    y = sums.to(tl.float32) * tl.load(w_scale + j, j < n) * tl.load(x_scale + i, i < m)
    y += tl.load(bias + j, j < n)
    y *= tl.sigmoid(1.5957691216 * (y + 0.044715 * y * y * y))
    tl.store(out + i * n + j, y.to(tl.float16), (i < m) & (j < n))


def _torch_layer(x, w, x_scale, w_scale, bias):
    if x.dtype == torch.int8:
        y = torch._int_mm(x, w.T).float()
    elif x.dtype == torch.bfloat16:
        y = torch.mm(x, w.T).float()
    else:
        one = torch.ones((), device=x.device)
        y = torch._scaled_mm(x, w.T, one, one, out_dtype=torch.float32)
    y = y * w_scale * x_scale[:, None] + bias
    return torch.nn.functional.gelu(y, approximate="tanh").half()


class _Layer:
    """A product with scales, a bias and GELU. Each contender is a list of calls."""

    def __init__(self, gpu, m, k, n, dtype="int8"):
        random, self.gpu, self.shape = np.random.default_rng(0), gpu, (m, k, n)
        x, self.w = (random.integers(-8, 9, s, "i1").astype(dtype) for s in ((m, k), (n, k)))
        scales = (random.uniform(0.5, 1, size) / (5 * k**0.25) for size in (m, n))
        x_scale, self.w_scale, self.bias = (
            a.astype("f4") for a in (*scales, random.normal(size=n))
        )
        self.inputs = x, x_scale
        self.x, *self.others = map(gpu.tensor, (x, x_scale, self.w_scale, self.bias))
        copies = gpu.cold_copies(k * n) if m <= 16 else 1
        self.weights = [gpu.tensor(self.w) for _ in range(copies)]
        self.rows = np.unique(np.linspace(0, m - 1, 24).astype(int))  # those that are checked
        self.expected = self._epilogue(
            x[self.rows].astype("f4") @ self.w.astype("f4").T, x_scale[self.rows]
        )

    def _epilogue(self, y, x_scale):
        y = y.astype("float32") * self.w_scale * x_scale[:, None] + self.bias
        return qcc.gelu(y, approximate="tanh").astype("float16")

    def ours(self, **options):
        def function(x, x_scale):
            return self._epilogue(x @ self.w.T, x_scale)

        programs = (
            qcc.compile(function, *self.inputs, **self.gpu.options | options) for _ in self.weights
        )
        return [partial(program, self.x, self.others[0]) for program in programs]

    def triton(self, tile):
        (m, k, n), (*sizes, warps) = self.shape, tile

        def call(w):
            out = torch.empty((m, n), dtype=torch.float16, device=self.gpu.device)
            launch = _triton_layer[triton.cdiv(m, sizes[0]), triton.cdiv(n, sizes[1])]
            launch(self.x, w, *self.others, out, m, k, n, *sizes, num_warps=warps, num_stages=3)
            return out

        return [partial(call, w) for w in self.weights]

    def pytorch(self):
        return [
            partial(self.gpu.compiled(_torch_layer), self.x, w, *self.others) for w in self.weights
        ]

    def seconds(self, contender):
        return self.gpu.checked_seconds(
            contender, self.expected, 5e-3 if self.w.itemsize == 2 else 2e-3, self.rows
        )


def int8_layer(options):
    gpu = Gpu(options)
    bandwidth = gpu.bandwidth()
    yield "copy", {"gb_per_s": bandwidth / 1e9}
    for m, k, n in SHAPES if gpu.is_real else [(1, 256, 32), (24, 128, 32)]:
        layer, tiles = _Layer(gpu, m, k, n), _TRITON_TILES[-1:] if m <= 16 else _TRITON_TILES[:-1]
        suits = m > 16 and k % 8 == n % 8 == 0  # what torch._int_mm takes
        ours = layer.seconds(layer.ours)
        tiled = np.fmin.reduce([layer.seconds(partial(layer.triton, tile)) for tile in tiles])
        pytorch = layer.seconds(layer.pytorch) if suits else np.nan
        yield "layer", {
            "case": label(m, k, n), "qcc_us": 1e6 * ours, "triton_us": 1e6 * tiled,
            "pytorch_us": 1e6 * pytorch, "tops": 2e-12 * m * k * n / ours,
            "share": (m * k + k * n + 2 * m * n) / ours / bandwidth,
        }  # fmt: skip


def hopper(options):
    gpu = Gpu(options | {"target": "sm_90a"})
    for size in (8192,) if gpu.is_real else (32,):
        for dtype, atoms in _HOPPER_ATOMS.items():
            layer = _Layer(gpu, size, size, size, dtype)
            ours = {f"wgmma.{a}": partial(layer.ours, **with_atom(f"wgmma.{a}")) for a in atoms}
            for name, contender in (
                ours | {"mma.sync": layer.ours, "PyTorch": layer.pytorch}
            ).items():
                speed = 2e-12 * size**3 / layer.seconds(contender)
                yield "products", {"case": name, "size": size, "dtype": dtype, "tops": speed}


def _int4pack(gpu, weights, x):
    """PyTorch's kernel on the same weights, each of which is `(code - 8) * scale + 0` to it."""
    (blocks,), (n, k) = weights.tensors, weights.shape
    blocks = np.asarray(blocks).reshape(n, -1, 18)
    codes = np.concatenate([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], -1).reshape(n, k)
    scales = blocks[..., :2].copy().view(np.float16)[..., 0].T
    scales = gpu.tensor(np.stack([scales, 0 * scales], -1)).bfloat16()
    if not gpu.is_real:
        packed = torch._convert_weight_to_int4pack_for_cpu(gpu.tensor(codes.astype("i4")), 1)
        return [partial(torch._weight_int4pack_mm_for_cpu, x, packed, 32, scales)]
    packed = torch._convert_weight_to_int4pack(gpu.tensor(codes[:, ::2] << 4 | codes[:, 1::2]), 8)
    copies = (packed.clone() for _ in range(gpu.cold_copies(blocks.nbytes)))
    return [partial(torch._weight_int4pack_mm, x, copy, 32, scales) for copy in copies]


def int4(options):
    """One row of bfloat16 by Q4_0's weights, counting the file's bytes."""
    gpu, random = Gpu(options), np.random.default_rng(0)
    bandwidth = gpu.bandwidth()
    for k, n in ((4096, 14336), (4096, 4096)) if gpu.is_real else [(256, 32)]:
        x, size = gpu.tensor(random.standard_normal((1, k), "f4")).bfloat16(), k * n * 18 // 32
        weights = qcc.formats.quantize(random.standard_normal((n, k), "f4"), "Q4_0")
        expected = gpu.array(x) @ weights.dequantize().T

        def ours(precision, weights=weights, x=x, size=size):
            def linear(x):
                return qcc.linear(x, weights, precision=precision)

            return [gpu.ours(linear, [x])[0] for _ in range(gpu.cold_copies(size))]

        contenders = {f"qcc, {name}": partial(ours, name) for name in ("fast", "exact")}
        for name, contender in (
            contenders | {"PyTorch": partial(_int4pack, gpu, weights, x)}
        ).items():
            seconds = gpu.checked_seconds(contender, expected, 1e-2)
            figures = {"us": 1e6 * seconds, "share": size / seconds / bandwidth}
            yield "one_row", {"case": label(k, n), "contender": name} | figures
