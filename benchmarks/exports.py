"""Published vision and speech models, exported to ONNX, against ONNX Runtime."""

import os
import warnings
from pathlib import Path

import numpy as np

import qcc
from benchmarks.tables import with_mean
from benchmarks.timing import race, session_of

FOLDER = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "qcc-benchmarks"
MODELS = {
    "microsoft/resnet-50": ("AutoModelForImageClassification", (1, 3, 224, 224)),
    "facebook/dinov2-small": ("AutoModel", (1, 3, 224, 224)),
    "openai/whisper-tiny": ("AutoModel", (1, 80, 3000)),
}


def example(name):
    return np.random.default_rng(0).standard_normal(MODELS[name][1], np.float32)


def exported(name):
    """Exports a model once, with a run-time batch. Of Whisper, it takes the encoder."""
    if not (path := FOLDER / f"{name.partition('/')[2]}.onnx").exists():
        import torch
        import transformers

        model = getattr(transformers, MODELS[name][0]).from_pretrained(name).eval()
        pair = torch.from_numpy(example(name).repeat(2, 0))
        FOLDER.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                model.encoder if "whisper" in name else model, (pair,), path, input_names=["x"],
                dynamic_shapes=({0: torch.export.Dim.AUTO},), verbose=False,
            )  # fmt: skip
    return str(path)


def quantized(name):
    """Quantizes statically, to QDQ. Weights have 7 bits, on which no CPU's products saturate."""
    if not (path := FOLDER / f"{name.partition('/')[2]}-int8.onnx").exists():
        from onnxruntime import quantization

        class Reader(quantization.CalibrationDataReader):
            inputs = iter([{"x": example(name)}])

            def get_next(self):
                return next(self.inputs, None)

        options = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True}
        quantization.quantize_static(exported(name), path, Reader(), reduce_range=True, **options)
    return str(path)


def _row(label, path, x, tolerance):
    row = {"case": label}
    for name, threads in ("one", 1), ("two", 2):
        program, session = qcc.compile(path, threads=threads), session_of(path, threads)
        calls = {"qcc": lambda f=program: f(x), "peer": lambda s=session: s.run(None, {"x": x})}
        ours, theirs = calls["qcc"](), calls["peer"]()[0]
        ours = ours[0] if isinstance(ours, tuple) else ours
        assert np.linalg.norm(ours - theirs) < tolerance * np.linalg.norm(theirs)
        ours, theirs = race(calls, rounds=8, rest=0.06 * (threads > 1)).values()
        row |= {f"{name}_ms": 1e3 * ours, f"{name}_speedup": theirs / ours}
    return row


def report():
    floats = [_row(name, exported(name), example(name), 1e-4) for name in MODELS]
    name = "microsoft/resnet-50"
    narrow = _row(f"{name}, static int8", quantized(name), example(name), 0.05)
    yield "models", [*with_mean(floats, "one_speedup", "two_speedup"), narrow]
