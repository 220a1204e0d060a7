"""Attention and reductions on a GPU, against PyTorch."""

from functools import partial

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import qcc
from benchmarks.gpu_checks import with_atom
from benchmarks.gpu_timing import Gpu
from qcc.ops import sem

_BACK_ENDS = {"FlashAttention": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}


def _causal(q, k, v):
    return qcc.attention(q, k, v, causal=True)


def _sdpa(back_end, q, k, v):
    """PyTorch aligns the first query with the first key, so a single query takes no mask."""
    with sdpa_kernel(back_end):
        is_causal = q.shape[-2] > 1
        return functional.scaled_dot_product_attention(
            q, k, v, is_causal=is_causal, enable_gqa=True
        )


def attention(options, atom=None):
    """Causal, in bfloat16, with Llama 3.1 8B's heads. Only the products that are seen count."""
    gpu, random = Gpu(options | (with_atom(atom) if atom else {})), np.random.default_rng(0)
    heads, depth, length = (32, 128, 4096) if gpu.is_real else (4, 64, 24)
    for queries in (length,) if atom else (length, 1):
        shapes = (1, heads, queries, depth), *[(1, heads // 4, length, depth)] * 2
        arrays = [random.standard_normal(s, "f4").astype(ml_dtypes.bfloat16) for s in shapes]
        tensors = list(map(gpu.tensor, arrays))
        expected = gpu.array(_sdpa(SDPBackend.MATH, *(tensor.float() for tensor in tensors)))
        contenders = {atom or "qcc": partial(gpu.ours, _causal, tensors)}
        for name, back_end in _BACK_ENDS.items() if gpu.is_real else [("Math", SDPBackend.MATH)]:
            contenders[name] = lambda b=back_end, t=tensors: [partial(_sdpa, b, *t)]
        flops = 2 * heads * depth * queries * (2 * length - queries)
        for name, contender in contenders.items():
            seconds = gpu.checked_seconds(contender, expected, 1e-2)
            figures = {"us": 1e6 * seconds, "tflops": 1e-12 * flops / seconds}
            yield "causal", {"case": name, "queries": queries} | figures


def attention_by_wgmma(options):
    return attention(options | {"target": "sm_90a"}, "wgmma.n128.bf16")


def _cdtp(x, dr, ds, dt, dxt, dyt, dzt, w3):
    return (
        torch.einsum("il,ekjl->ekji", dxt.T, x * w3 * dr)
        + torch.einsum("jl,ekli->ekji", dyt.T, x * w3 * ds)
        + torch.einsum("kl,elji->ekji", dzt.T, x * w3 * dt)
    )


def reductions(options):
    """Each moves 128 MiB or more. The share counts every input and result once."""
    gpu, random = Gpu(options), np.random.default_rng(0)
    rows, width = (8192, 4096) if gpu.is_real else (4, 256)
    matrix, fields = [(rows, width)], [(rows * 2, 8, 8, 8)] * 4 + [(8, 8)] * 3 + [(8, 8, 8)]
    cases = {
        "sum": (matrix, "f4", lambda x: x.sum(), torch.sum),
        "sum of columns": (matrix, "f4", lambda x: x.sum(0), partial(torch.sum, dim=0)),
        "softmax": (matrix, "f4", qcc.softmax, partial(torch.softmax, dim=-1)),
        "rms_norm": (
            [*matrix, (width,)], "f4", partial(qcc.rms_norm, eps=1e-6),
            lambda x, w: functional.rms_norm(x, (width,), w, 1e-6),
        ),
        "cdtp": (fields, "f8", sem.cdtp, _cdtp),
    }  # fmt: skip
    bandwidth = gpu.bandwidth()
    for name, (shapes, dtype, ours, theirs) in cases.items():
        tensors = [gpu.tensor(random.random(shape, dtype)) for shape in shapes]
        result = theirs(*tensors)
        contenders = {
            "qcc": partial(gpu.ours, lambda *arrays, f=ours: f(*arrays), tensors),
            "eager": lambda f=theirs, t=tensors: [partial(f, *t)],
            "inductor": lambda f=theirs, t=tensors: [partial(gpu.compiled(f), *t)],
        }
        floor = sum(tensor.nbytes for tensor in (*tensors, result)) / bandwidth
        times = {k: gpu.checked_seconds(c, gpu.array(result), 1e-4) for k, c in contenders.items()}
        yield "streams", {"case": name} | {key: floor / seconds for key, seconds in times.items()}
