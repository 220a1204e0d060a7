"""`precision="high"` and `weights="int8"` on published float32 models, over ONNX Runtime's float32.

An error is that of the last hidden state or the logits, in the 2-norm. The tasks need `espeak-ng`.
"""

import io
import operator
import shutil
import subprocess
import wave
from dataclasses import replace
from functools import cache

import numpy as np

import qcc
from benchmarks import exports, models
from benchmarks.tables import with_mean
from benchmarks.timing import race, session_of
from examples import minilm_search
from qcc import targets
from qcc.targets import host

HIGH, INT8 = {"precision": "high"}, {"precision": "fast", "weights": "int8"}
WHISPER, RESNET = "openai/whisper-tiny", "microsoft/resnet-50"
QUERIES = [
    "What will the weather be like?", "How do boats cross the sea?", "Why does dough grow?",
    "Who plays an instrument?", "How can a network be made smaller?", "When did it start?",
    "Is it going to be sunny in the south?", "What happened in the morning?",
]  # fmt: skip


def _cases():
    yield "all-MiniLM-L6-v2", minilm_search.model_path("model"), models.inputs(1, 128)
    for name in sorted(exports.MODELS, key=RESNET.__eq__):
        given = _features(minilm_search.SENTENCES[3]) if name == WHISPER else _image()
        yield name.partition("/")[2], exports.exported(name), {"x": given}


def _image():
    """Smooth noise, since white noise is unlike any picture."""
    import torch

    coarse = torch.from_numpy(np.random.default_rng(0).standard_normal((1, 3, 14, 14), "f4"))
    return torch.nn.functional.interpolate(coarse, 224, mode="bicubic").numpy()


@cache
def _features(text):
    import transformers

    if not shutil.which("espeak-ng"):
        return exports.example(WHISPER)
    spoken = subprocess.check_output(["espeak-ng", "-s", "140", "--stdout", text])
    with wave.open(io.BytesIO(spoken)) as sound:
        samples, rate = np.frombuffer(spoken[44:], np.int16) / 2**15, sound.getframerate()
    samples = np.interp(np.arange(0, len(samples), rate / 16000), range(len(samples)), samples)
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(WHISPER)
    return extractor(samples, sampling_rate=16000, return_tensors="np").input_features


def _first(results):
    return results[0] if isinstance(results, tuple | list) else results


def _qcc(path, given, **options):
    program = qcc.compile(path, **options)
    return lambda: _first(program(**given))


def _onnx_runtime(path, given, threads):
    session = session_of(path, threads)
    return lambda: session.run(None, given)[0]


def _openvino(path, given, threads):
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "bf16", "INFERENCE_NUM_THREADS": threads}
    model = openvino.Core().compile_model(path, "CPU", settings)
    return lambda: model(given)[0]


def _dynamically_quantized(name, path):
    import onnx
    from onnxruntime import quantization

    if not (quantized := exports.FOLDER / f"{name}-dynamic.onnx").exists():
        options = {"op_types_to_quantize": ["MatMul"], "per_channel": True}
        model = onnx.load(path)
        del model.graph.value_info[:]  # some exported shapes fail the quantizer's inference
        quantization.quantize_dynamic(model, quantized, **options)
    return str(quantized)


def _in_tf32():
    """This CPU, with an instruction that makes `"high"` round as a GPU's does."""
    own = targets.find("host")
    fma = next(atom for atom in own.atoms if atom.name.endswith(".f32"))
    return replace(own, name="tf32", atoms=(*own.atoms, replace(fma, name="tf32", hf32=True)))


def _error(call, exact):
    return float(np.linalg.norm(call() - exact) / np.linalg.norm(exact))


def _rows(name, path, given):
    """Returns a model's row in the table of each option."""
    high, int8 = {"case": name}, {"case": name}
    for count, threads in ("one", 1), ("two", 2):
        calls = {
            "float32": _onnx_runtime(path, given, threads),
            "exact": _qcc(path, given, threads=threads),
            "high": _qcc(path, given, threads=threads, **HIGH),
            "openvino": _openvino(path, given, threads),
            "int8": _qcc(path, given, threads=threads, **INT8),
            "dynamic": _onnx_runtime(_dynamically_quantized(name, path), given, threads),
        }
        errors = {key: _error(call, calls["float32"]()) for key, call in calls.items()}
        seconds = race(calls, rounds=6, rest=0.06 * (threads > 1))
        for row, keys in (high, ["exact", "high", "openvino"]), (int8, ["int8", "dynamic"]):
            row |= {f"{key}_{count}": seconds["float32"] / seconds[key] for key in keys}
            row |= {f"{key}_error": errors[key] for key in keys if key != "exact"}
    exact = calls["float32"]()
    return high | {"tf32_error": _error(_qcc(path, given, target=_in_tf32(), **HIGH), exact)}, int8


def _on_avx2(name, path, given):
    """ONNX Runtime cannot be held to AVX2, so these are over qcc's own float32 there."""
    options = {"exact": {}, "high": HIGH, "int8": INT8}
    calls = {k: _qcc(path, given, threads=1, target="avx2", **own) for k, own in options.items()}
    exact, high, int8 = race(calls, rounds=4).values()
    return {"case": name, "high": exact / high, "int8": exact / int8}


def _rankings(options):
    program = qcc.compile(minilm_search.model_path("model"), **options)
    sentences, queries = (
        minilm_search.embed(program, t) for t in (minilm_search.SENTENCES, QUERIES)
    )
    return np.argsort(-queries @ sentences.T).tolist()


def _transcripts(options):
    """qcc encodes the sound, and PyTorch decodes greedily in float32."""
    import torch
    import transformers

    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER).eval()
    features = np.concatenate([_features(text) for text in (*minilm_search.SENTENCES, *QUERIES)])
    states = torch.from_numpy(_first(qcc.compile(exports.exported(WHISPER), **options)(features)))
    encoded = transformers.modeling_outputs.BaseModelOutput(states)
    tokens = model.generate(encoder_outputs=encoded, language="en", max_new_tokens=40)
    tokenizer = transformers.WhisperTokenizer.from_pretrained(WHISPER)
    return tokenizer.batch_decode(tokens, skip_special_tokens=True)


def _tasks():
    tasks = {"MiniLM's rankings of five sentences": _rankings}
    if shutil.which("espeak-ng"):
        tasks["Whisper's texts of synthesized speech"] = _transcripts
    for name, results in tasks.items():
        exact = results({})
        same = (sum(map(operator.eq, results(own), exact)) for own in (HIGH, INT8))
        yield {"case": name, "count": len(exact)} | dict(zip(("high", "int8"), same, strict=True))


def report():
    cases = list(_cases())
    high, int8 = zip(*(_rows(*case) for case in cases), strict=True)
    speeds = [f"{key}_{count}" for key in ("exact", "high", "openvino") for count in ("one", "two")]
    yield "high", with_mean(high, *speeds)
    speeds = [f"{key}_{count}" for key in ("int8", "dynamic") for count in ("one", "two")]
    resnet = {key: value for key, value in int8[-1].items() if not key.startswith("dynamic")}
    yield "int8", [*with_mean(int8[:-1], *speeds), resnet]
    if not host.missing(targets.find("avx2")):
        yield "avx2", with_mean([_on_avx2(*case) for case in cases], "high", "int8")
    yield "tasks", list(_tasks())
