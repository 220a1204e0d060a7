"""What `torch.compile` costs besides its kernels: compiling, and each call, beside Dynamo's own."""

import sys
import time
import warnings

import torch
import transformers

from benchmarks.pytorch import BACKENDS, with_empty_caches
from benchmarks.timing import race

LENGTHS = 32, 48
_LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"
MODELS = {
    "SmolLM2-135M": (*_LLAMA, None),
    "SmolLM2-135M, dynamic": (*_LLAMA, True),
    "T5-small, dynamic": ("google-t5/t5-small", "AutoModelForSeq2SeqLM", True),
    "MiniLM, dynamic": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", True),
}
"""Each one's name on the hub, its class, and its `dynamic`."""
ELEMENTS = {"(x + y).relu() * 2 of 256 B": 64, "The same of 64 KiB": 16384}


@torch.no_grad()
def _seconds_at_each_length(name, backend):
    place, kind, dynamic = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(place, dtype=torch.float32).eval()
    run = torch.compile(model, backend=backend, dynamic=dynamic, options=BACKENDS.get(backend))
    torch.manual_seed(0)
    for length in LENGTHS if backend == "qcc" else LENGTHS[:1]:
        tokens = torch.randint(1000, 20000, (1, length))
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = tokens[:, : length // 2].clone()
        started = time.perf_counter()
        actual = run(**inputs)[0]
        yield time.perf_counter() - started
        expected = model(**inputs)[0]
        assert (actual - expected).norm() < 1e-4 * expected.norm(), name


def _compiling(name):
    first, second = with_empty_caches(__name__, name, "qcc")
    (dynamo,) = with_empty_caches(__name__, name, "eager")
    return {"case": name, "first_s": first, "dynamo_s": dynamo, "second_s": second}


def _pointwise(x, y):
    return (x + y).relu() * 2


@torch.no_grad()
def _calls(name):
    """Dynamo alone is its guards and wrappers, around a graph that returns a stored result."""
    x, y = torch.randn(ELEMENTS[name]), torch.randn(ELEMENTS[name])
    stored = (_pointwise(x, y),)
    backends = {"dynamo": lambda *_: lambda *_: stored, "traced": "eager", "qcc": "qcc"}
    times = {}
    for key, backend in backends.items():  # one at a time, or each would check the others' guards
        torch.compiler.reset()
        run = torch.compile(_pointwise, backend=backend)
        torch.testing.assert_close(run(x, y), stored[0])
        times |= race({key: lambda run=run: run(x, y), "eager": lambda: _pointwise(x, y)})
    return {"case": name} | {f"{key}_us": 1e6 * seconds for key, seconds in times.items()}


def report():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    yield "calls", list(map(_calls, ELEMENTS))
    yield "compiling", list(map(_compiling, MODELS))


if __name__ == "__main__":
    print(*_seconds_at_each_length(*sys.argv[1:]))
