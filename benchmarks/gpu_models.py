"""Calls on PyTorch's GPU tensors, a language model's step, and `torch.compile`."""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

import qcc
from benchmarks.gpu_checks import assert_near
from benchmarks.gpu_timing import Gpu
from qcc import llm
from tests.support import checkpoints

SMOLLM2_135M = {
    "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
    "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64,
}  # fmt: skip


def call_checks(options, _):
    gpu, w = Gpu(options), np.arange(-120, 120, dtype=np.int8).reshape(48, 5)
    table = np.arange(30, dtype=np.float32)
    product = qcc.compile(lambda x: x @ w, qcc.Spec(("m", 48), "int8"), **options)
    lookup = qcc.compile(lambda ids: qcc.take(table, ids, axis=0), qcc.Spec(3, "int32"), **options)

    def views():
        x = torch.randint(-128, 128, (1 + 40 * 48,), dtype=torch.int8, device=gpu.device)[1:]
        out = torch.zeros((5, 40), dtype=torch.int32, device=gpu.device).T
        for _ in range(2):
            product(x.view(40, 48), out=out)
        assert np.array_equal(gpu.array(out), gpu.array(x.view(40, 48)) @ w)

    def side_stream():
        with torch.cuda.stream(torch.cuda.Stream()):
            views()

    def graph():
        ids = gpu.tensor(np.array([1, 2, 3], np.int32))
        captured = lookup.capture(ids)
        assert captured.replay().tolist() == [1, 2, 3]
        lookup.check_indices()
        ids[1] = 30
        captured.replay()
        np.testing.assert_raises(IndexError, lookup.check_indices)

    def cost():
        x, count = gpu.tensor(np.ones((16, 48), np.int8)), 500
        first, started = product(x), time.perf_counter()
        for _ in range(count):
            last = product(x)
        print(f"A call takes {1e6 * (time.perf_counter() - started) / count:.1f} µs on the host.")
        assert torch.equal(first, last)

    yield "a misaligned view, and a strided out", views
    if gpu.is_real:  # tests/runtime/gpu runs the same against a stand-in for the driver
        yield from {"a side stream": side_stream, "a graph": graph, "many calls": cost}.items()


def language_model(options):
    """It has SmolLM2-135M's shapes, with random weights. The cache stays on the GPU."""
    gpu, config = Gpu(options), checkpoints.SMALL | checkpoints.ARCHITECTURES["llama3"]
    config, past = (config | SMOLLM2_135M, 128) if gpu.is_real else (config, 3)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        checkpoints.write_gguf(path, config, checkpoints.random_tensors(config), "Q4_0")
        model, reference = (llm.load(path, context=256, **own) for own in (options, {}))
        program, ids = model.program, np.arange(past + 1, dtype=np.int32)
        shape = 2, model.config.kv_heads, model.context, model.config.head_dim
        cache = [gpu.tensor(np.zeros(shape, np.float16)) for _ in range(model.config.layers)]
        program.call_flat((gpu.tensor(ids[:past]), *cache, 0, 1))
        step = gpu.tensor(ids[past:]), *cache, past, 1
        assert_near(gpu.array(program.call_flat(step))[0], reference.session().feed(ids), 0.05)
    seconds = gpu.elapsed(program.capture(*step).replay) if gpu.is_real else np.nan
    yield "step", {"past": past, "rate": 1 / seconds}


@torch.no_grad()
def torch_compile(options):
    gpu, nn = Gpu(options), torch.nn
    rows, width = (2048, 1024) if gpu.is_real else (8, 32)
    layers = (
        nn.LayerNorm(width),
        nn.Linear(width, 4 * width),
        nn.GELU(),
        nn.Linear(4 * width, width),
    )
    model = nn.Sequential(*layers).to(gpu.device, torch.float16).eval()
    x = torch.randn(rows, width).to(gpu.device, torch.float16)
    own = {"freeze": True, "fallback": False} | ({} if gpu.is_real else options)
    runs = {"qcc": torch.compile(model, backend="qcc", options=own), "Eager": model}
    for name, run in (runs | {"Inductor": gpu.compiled(nn.Sequential(*layers))}).items():
        assert_near(gpu.array(run(x)), gpu.array(model(x)), 5e-3)
        yield "feed_forward", {"case": name, "us": 1e6 * gpu.seconds([partial(run, x)])}
