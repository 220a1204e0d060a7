"""Draws one machine's speed-ups, as docs/speed.svg."""

import math
from html import escape

MINILM = "short_speedup", "long_speedup", "batch_speedup"
DECODING = "decoding_speedup", "deep_speedup"
SERIES = [
    # Its title, its table, its fields, and which rows it has.
    ("Language models, prefill / llama.cpp", "llm.rates", ["prefill_speedup"], {}),
    ("Language models, decoding / llama.cpp", "llm.rates", DECODING, {}),
    ("torch.compile in float32 / Inductor", "torch.float32", ["speedup"], {}),
    ("int8 layer / oneDNN, ONNX Runtime", "int8.layer", ["speedup"], {}),
    ("The same, exact at full range", "int8.layer", ["full_speedup"], {}),
    ("Grouped int4 / MatMulNBits", "quantized.grouped", ["speedup"], {}),
    ("Weight-only int4 / MatMulNBits", "floats.weight_only", ["speedup"], {}),
    ("float32 / OpenBLAS, MKL", "floats.blas", ["constant"], {}),
    ("The same, with run-time weights", "floats.blas", ["run_time"], {}),
    ("MiniLM int8 / ONNX Runtime", "models.minilm", MINILM, {"case": "model_quantized.onnx"}),
    ("MiniLM float32 / ONNX Runtime", "models.minilm", MINILM, {"case": "model.onnx"}),
]


def across(ratio):
    return round(400 + 230 * math.log2(ratio), 1)


def text(x, y, words, anchor):
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def chart(results):
    bottom, parts = 20 + 28 * len(SERIES), []
    for ratio in (0.75, 1, 1.5, 2, 2.5):
        colour = "#1f2933" if ratio == 1 else "#cbd2d9"
        parts.append(f'<path d="M{across(ratio)},10 V{bottom}" stroke="{colour}"/>')
        parts.append(text(across(ratio), bottom + 16, f"{ratio}×", "middle"))
    for number, (title, table, fields, where) in enumerate(SERIES):
        parts.append(text(280, 34 + 28 * number, title, "end"))
        for ratio in results.figures(table, *fields, **where):
            fill = "#2563eb" if ratio >= 1 else "#dc2626"
            at = f'cx="{across(ratio)}" cy="{30 + 28 * number}"'
            parts.append(f'<circle {at} r="5" fill="{fill}" opacity="0.6"/>')
    parts.append(text(500, bottom + 36, "qcc's speed over the peer's; a dot is a shape", "middle"))
    size = f'width="740" height="{bottom + 46}" font-family="sans-serif" font-size="13"'
    frame = f'<svg xmlns="http://www.w3.org/2000/svg" {size} fill="#1f2933">'
    return "\n".join([frame, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
