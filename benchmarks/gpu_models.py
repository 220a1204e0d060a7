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
from qcc.llm import driving
from qcc.llm.options import Options
from tests.support import checkpoints

MODELS = {
    "Llama 3.1 8B, with 8 of its layers": {
        "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336,
        "head_dim": 128, "num_hidden_layers": 8, "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "SmolLM2-135M": {
        "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536,
        "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64,
    },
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


def _random_q4_0(shape, random):
    """Quantizing random floats would take minutes. These blocks have about the same spread."""
    blocks = random.integers(0, 256, (shape[0], shape[1] // 32, 18), np.uint8)
    scales = random.choice([-1, 1], blocks.shape[:2]) * shape[1] ** -0.5 / 4.6
    blocks[..., :2] = scales.astype(np.float16)[..., None].view(np.uint8)
    return blocks.reshape(shape[0], -1)


def language_model(options):
    """Generates tokens, each from the last, by the clock on the wall. The weights are random."""
    gpu, random = Gpu(options), np.random.default_rng(0)
    bandwidth, (prompt, count) = gpu.bandwidth(), (128, 256) if gpu.is_real else (3, 3)
    for name, sizes in MODELS.items() if gpu.is_real else [("A toy", {})]:
        config = checkpoints.SMALL | checkpoints.ARCHITECTURES["llama3"] | sizes
        tensors = {
            key: _random_q4_0(shape, random) if shape[1:] else np.ones(shape)
            for key, shape in checkpoints.shapes(config).items()
        }
        read = sum(tensor.nbytes for key, tensor in tensors.items() if "embed" not in key)
        with tempfile.TemporaryDirectory() as folder:
            path = checkpoints.write_gguf(Path(folder, "model.gguf"), config, tensors, "Q4_0")
            model, reference = (llm.load(path, context=512, **own) for own in (options, {}))
            ids, session = list(range(prompt)), model.session()
            for limit in 2, count:  # the first run records the graph
                options = Options(model.config.vocabulary, max_tokens=limit, guess=False)
                answer = model.generation(ids, options, session)
                made, statistics = list(driving.alone(answer.tokens())), answer.statistics
            expected = reference.session().feed(ids + made)
            assert_near(session.feed(made[-1:]), expected, 0.1)
        rate = (count - 1) / statistics.seconds
        yield "step", {"case": name, "rate": rate, "share": rate * read / bandwidth}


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
