"""`torch.compile` with qcc and `freeze`, against eager PyTorch and Inductor with freezing."""

import copy
import os
import subprocess
import sys
import tempfile
import time
import warnings

import torch
import transformers

from benchmarks.tables import with_mean
from benchmarks.timing import race

THREADS, TOKENS = 2, 128
MODELS = {
    "DistilBERT": ("distilbert/distilbert-base-uncased", "AutoModel", (1, TOKENS)),
    "DINOv2-small": ("facebook/dinov2-small", "AutoModel", (1, 3, 224, 224)),
    "ResNet-50": ("microsoft/resnet-50", "AutoModelForImageClassification", (1, 3, 224, 224)),
    "GPT-2": ("openai-community/gpt2", "AutoModelForCausalLM", (1, TOKENS)),
}
BACKENDS = {"qcc": {"freeze": True, "fallback": False}, "inductor": {"freezing": True}}


def load(name, int8):
    place, kind, shape = MODELS[name]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = getattr(transformers, kind).from_pretrained(place).eval()
    if int8:
        from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

        _use_linear_layers(model)
        quantize_(model, Int8DynamicActivationInt8WeightConfig())
    torch.manual_seed(0)
    return model, torch.randn(shape) if shape[2:] else torch.randint(1000, 20000, shape)


def _use_linear_layers(model):
    """torchao quantizes only `nn.Linear`, and GPT-2 has the same layer under another name."""
    for parent in list(model.modules()):
        for name, old in parent.named_children():
            if isinstance(old, transformers.pytorch_utils.Conv1D):
                new = torch.nn.Linear(*old.weight.shape)
                new.load_state_dict({"weight": old.weight.t(), "bias": old.bias})
                setattr(parent, name, new)


def compiled(model, backend):
    """Inductor freezes only if its global setting says so too."""
    torch._inductor.config.freezing = backend == "inductor"
    return torch.compile(model, backend=backend, options=BACKENDS[backend])


@torch.no_grad()
def _times(name, int8):
    torch.compiler.reset()
    model, x = load(name, int8)
    runs, expected = {"eager": model}, load(name, False)[0](x)[0]

    def error(run):
        return (run(x)[0] - expected).norm() / expected.norm()

    # Chained quantizers magnify last bits, so an int8 result is held to eager int8's own error.
    limit = 1.25 * error(model) if int8 else 1e-4
    for backend in BACKENDS:
        runs[backend] = compiled(copy.deepcopy(model), backend)
        assert error(runs[backend]) < limit, (name, backend, error(runs[backend]), limit)
    return race({n: lambda run=run: run(x) for n, run in runs.items()}, rounds=8, rest=0.06)


def with_empty_caches(module, *arguments):
    """Runs a module in a new process, and returns the numbers that it prints."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {"QCC_CACHE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": folder, "TMPDIR": folder}
        command = [sys.executable, "-m", module, *arguments]
        done = subprocess.run(command, env=os.environ | caches, capture_output=True, check=True)
    return list(map(float, done.stdout.split()))


def _first_call(name, backend):
    return with_empty_caches(__name__, name, backend)[0]


def _row(name, int8):
    times = _times(name, int8)
    speedup = min(times["eager"], times["inductor"]) / times["qcc"]
    return {"case": name, "speedup": speedup} | {f"{n}_ms": 1e3 * t for n, t in times.items()}


def report():
    warnings.simplefilter("ignore")
    torch.set_num_threads(THREADS)
    yield "float32", with_mean([_row(name, int8=False) for name in MODELS], "speedup")
    yield "int8", with_mean([_row(name, int8=True) for name in MODELS], "speedup")
    rows = [{"case": name} | {f"{b}_s": _first_call(name, b) for b in BACKENDS} for name in MODELS]
    yield "first_call", rows


if __name__ == "__main__":
    module, example = load(sys.argv[1], int8=False)
    started = time.perf_counter()
    with torch.no_grad():
        compiled(module, sys.argv[2])(example)
    print(time.perf_counter() - started)
