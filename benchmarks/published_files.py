"""The files that people ship, unedited, against ONNX Runtime. They are fetched once."""

import subprocess
import sys
import time
import warnings

import numpy as np
from huggingface_hub import hf_hub_download

import qcc
from benchmarks.exports import FOLDER
from benchmarks.tables import with_mean
from benchmarks.timing import race, session_of

PACKAGES = "silero-vad", "magika", "rapidocr-onnxruntime"
_RANDOM = np.random.default_rng(0)


def _normal(*shape, scale=1):
    return scale * _RANDOM.standard_normal(shape, np.float32)


def _packaged(name):
    """Only the packages' files are read, so nothing that they need is installed."""
    if not (folder := FOLDER / "packages").exists():
        install = "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, *PACKAGES
        subprocess.run([sys.executable, *install], check=True)
    return next(folder.rglob(name))


def _exported(name, make, *examples):
    """The images' height and width are run-time sizes."""
    if not (path := FOLDER / f"{name}.onnx").exists():
        import torch

        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            axes = {"x": {2: "height", 3: "width"}}
            options = {"input_names": ["x"], "dynamic_axes": axes, "dynamo": False}
            torch.onnx.export(make().eval(), tuple(map(torch.tensor, examples)), path, **options)
    return path, *examples


def _detr():
    import torch
    import transformers

    class Detector(torch.nn.Module):
        """It has the post-processing: the best class, a threshold, and corners in pixels."""

        def __init__(self):
            super().__init__()
            backbone = transformers.ResNetConfig(out_features=["stage4"])
            config = transformers.DetrConfig(backbone_config=backbone, num_labels=91)
            self.model = transformers.DetrForObjectDetection(config)

        def forward(self, x, threshold):
            found = self.model(x)
            scores, labels = found.logits[0].softmax(-1)[:, :-1].max(-1)
            (centres, sizes), kept = found.pred_boxes[0].split(2, -1), scores > threshold
            pixels = torch.stack([torch.as_tensor(x.shape[n]) for n in (3, 2, 3, 2)])
            corners = torch.cat([centres - sizes / 2, centres + sizes / 2], -1) * pixels
            return scores[kept], labels[kept], corners[kept]

    return Detector()


def _unet():
    import torch
    from torch import nn

    def twice(given, width):
        convolutions = (nn.Conv2d(own, width, 3, padding=1) for own in (given, width))
        return nn.Sequential(*(part for own in convolutions for part in (own, nn.ReLU())))

    class Level(nn.Module):
        def __init__(self, given, width):
            super().__init__()
            self.down, self.joined = twice(given, width), twice(2 * width, width)
            inner = twice(width, 2 * width) if width == 128 else Level(width, 2 * width)
            self.below = nn.Sequential(
                nn.MaxPool2d(2), inner, nn.ConvTranspose2d(2 * width, width, 2, 2)
            )

        def forward(self, x):
            x = self.down(x)
            return self.joined(torch.cat([x, self.below(x)], 1))

    return nn.Sequential(Level(3, 32), nn.Conv2d(32, 2, 1))


def _piper():
    path = hf_hub_download(
        "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    )
    return path, _RANDOM.integers(1, 100, (1, 100)), np.int64([100]), np.float32([0, 1, 0])


def _kokoro():
    path = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    ids = np.pad(_RANDOM.integers(43, 69, (1, 38)), ((0, 0), (1, 1)))
    return path, ids, _normal(1, 256, scale=0.1), np.float32([1])


FILES = {
    "Piper, 100 phonemes": _piper,
    "Kokoro, 40 phonemes": _kokoro,
    "Silero VAD, one frame": lambda: (
        _packaged("silero_vad.onnx"), _normal(1, 576, scale=0.1), _normal(2, 1, 128),
        np.array(16000),
    ),
    "Magika, one file": lambda: (
        _packaged("model.onnx"), _RANDOM.integers(257, size=(1, 2048), dtype="i4")
    ),
    "RapidOCR's detector, 736 × 736": lambda: (_packaged("*_det_*.onnx"), _normal(1, 3, 736, 736)),
    "RapidOCR's classifier, 6 lines": lambda: (_packaged("*_cls_*.onnx"), _normal(6, 3, 48, 192)),
    "RapidOCR's recognizer, 6 lines": lambda: (_packaged("*_rec_*.onnx"), _normal(6, 3, 48, 320)),
    "DETR, 480 × 640": lambda: _exported(
        "detr", _detr, _normal(1, 3, 480, 640), np.array(1e-3, "f4")
    ),
    "A U-Net, 256 × 256": lambda: _exported("unet", _unet, _normal(1, 3, 256, 256)),
}  # fmt: skip
"""Each gives a path and the inputs."""


def _speedup(path, inputs, threads, programs):
    """Returns each program's error, and its speed over ONNX Runtime's."""
    session = session_of(path, threads)
    feed = {item.name: x for item, x in zip(session.get_inputs(), inputs, strict=True)}
    calls = [lambda: session.run(None, feed), *(lambda f=f: f(*inputs) for f in programs)]
    wanted, *results = (
        made if isinstance(made := call(), np.ndarray) else made[0] for call in calls
    )
    errors = [
        float(np.linalg.norm(x - wanted) / np.linalg.norm(wanted))
        if x.shape == wanted.shape
        else np.nan
        for x in results
    ]
    assert all(np.isfinite(x).all() for x in results)
    theirs, *ours = race(dict(enumerate(calls)), rounds=3, rest=0.06 * (threads > 1)).values()
    return errors, [theirs / seconds for seconds in ours], theirs


def _row(name):
    (path, *inputs), row, programs = FILES[name](), {"case": name}, []
    for precision in "exact", "high":
        started = time.perf_counter()
        programs.append(qcc.compile(path, precision=precision))
        row.setdefault("compile_s", time.perf_counter() - started)
    for word, threads in ("one", 1), ("two", 2):
        errors, speedups, seconds = _speedup(
            path, inputs, threads, [_with(p, threads) for p in programs]
        )
        row |= {f"exact_{word}": speedups[0], f"high_{word}": speedups[1]}
        row.setdefault("peer_ms", 1e3 * seconds)
    return row | {"exact_error": errors[0], "high_error": errors[1]}


def _with(program, threads):
    program.save(path := FOLDER / f"{id(program)}.qcc")
    loaded = qcc.load(path, threads=threads)
    path.unlink()
    return loaded


def report():
    FOLDER.mkdir(parents=True, exist_ok=True)
    fields = (f"{precision}_{word}" for precision in ("exact", "high") for word in ("one", "two"))
    yield "files", with_mean(list(map(_row, FILES)), *fields)
