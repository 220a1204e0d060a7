"""`explain`, `verify`, `bench` and the page of passes."""

import json
import os
import re
import shlex
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import qcc
from qcc import passes
from qcc.cli import main
from qcc.cli.parser import _COMMANDS, build_parser
from qcc.dialects import module
from qcc.dialects.fields import Literal, Scalar
from qcc.dialects.pointwise import LiteralOp
from qcc.inspection.highlight import coloured
from tests.support.tools import shell
from tests.support.transformer import Builder, transformer

MODEL = """import numpy as np, qcc
w = (np.arange(40 * 48) % 251 - 125).astype(np.int8).reshape(40, 48)
def layer(x):
    q, scale = qcc.quantize_rows(x)
    y = (q @ w).astype("float32") * scale[:, None] + 0.75
    return qcc.gelu(y) @ np.ones((48, 3), np.float32)
"""
SOURCE = "model.py:layer", "--input", "x:float32[m,40]"


@pytest.fixture(autouse=True)
def model(here, monkeypatch):
    Path("model.py").write_text(MODEL)
    monkeypatch.setattr(sys, "path", list(sys.path))


def printed(capsys, *words):
    assert main(list(words)) == 0
    return capsys.readouterr().out


def test_explain_says_what_was_fused_and_why_not_more(capsys):
    text = printed(capsys, "explain", *SOURCE, "--target", "avx512-vnni", "--size", "m=100")
    product = next(p for p in text.split("\n\n") if "kernel1: 100 x 48, K = 40" in p)
    assert product.startswith("layer(w) | kernel1")
    for wanted in ("gelu", "model.py:5", "model.py:6", "an operand of another contraction",
                   "instruction vpdpbusd.512", "tile 8x48x8", "constant, packed",
                   "arena, 18.75 KiB", "scratch", "384 Kops in contractions"):  # fmt: skip
        assert wanted in product
    assert "float64" not in text


def test_explain_points_out_float64_and_needs_no_sizes():
    program = qcc.compile(lambda x: x * np.ones(3, "f4"), qcc.Spec(("m", 3), "int32"))
    assert "computes in float64" in program.explain() and "24*m B" in program.explain()
    assert "48 B" in program.explain(m=2)


@pytest.mark.slow
def test_explain_names_a_models_nodes_and_its_shared_code(random):
    program = qcc.compile(transformer(random, quantized=False))
    program.save("m.qcc")
    text = qcc.load("m.qcc").explain()
    assert re.search(r"from +'v\d+', 'v", text) and "on other tensors" in text and "stages" in text


def plant(monkeypatch, name, number):
    """After one pass, a number in the program is wrong."""
    original = passes.PASSES[name]

    def faulty(program, settings):
        original(program, settings)
        for op in module.entry(program).walk():
            if isinstance(op, LiteralOp) and op.value.data == Scalar.of(number, np.dtype("f4")):
                op.properties["value"] = Literal(Scalar.of(99, np.dtype("f4")))

    monkeypatch.setitem(passes.PASSES, name, faulty)


@pytest.mark.parametrize(
    ("name", "number", "message"),
    [
        ("vectorize", 0.75, r"model.py:\d: kernel1 diverges first"),
        ("vectorize", 127, "kernel0 diverges first"),
        ("collapse", 0.75, "the pass `collapse` diverges"),
    ],
)
@pytest.mark.sweep("name", "number", "message")
def test_verify_names_a_planted_fault(name, number, message, monkeypatch, capsys):
    assert printed(capsys, "verify", *SOURCE).startswith("ok")
    plant(monkeypatch, name, number)
    assert main(["verify", *SOURCE]) == 1
    assert re.search(message, capsys.readouterr().err)


def test_verify_takes_arrays_and_a_simulated_gpu(capsys, random):
    np.save("x.npy", random.normal(size=(3, 40)).astype(">f4"))
    assert printed(capsys, "verify", *SOURCE, "x=x.npy", "--target", "sm_80", "--simulate")


def test_bench(capsys):
    assert "Of the limit" in printed(capsys, "bench", *SOURCE, "--roofline", "r.svg")
    report = json.loads(printed(capsys, "bench", *SOURCE, "--size", "m=100", "--json"))
    rows = {row["kernel"]: row for row in report["kernels"]}
    assert rows.get("kernel1_wide", rows.get("kernel1"))["operations"] == 2 * 100 * 40 * 48
    assert all(row["launches"] == 1 and row["seconds"] > 0 for row in rows.values())
    assert len(ElementTree.parse("r.svg").findall(".//{*}circle")) == len(rows)


def test_the_page_shows_each_stage_and_keeps_names_as_text(here):
    b, name = Builder(), "</script><img src=x onerror=alert(1)>{{DATA}}"
    x = b.input(name, "float32", ["m", 3])
    Path("m.onnx").write_bytes(b.model(b.Relu(b.Erf(x), name=name)).SerializeToString())
    assert main(["ir", "m.onnx", "--html", "p.html"]) == 0
    assert "<img" not in Path("p.html").read_text()

    def shown(place):
        flags = """--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom
            --disable-background-networking --disable-component-update --user-data-dir=profile"""
        root = ["--no-sandbox"] * (os.geteuid() == 0)
        page = shell("chromium", *flags.split(), *root, f"{(here / 'p.html').as_uri()}{place}")
        return page[: page.index("<script")]

    first, changes = shown(""), shown("?diff#fuse")
    assert "&lt;/script&gt;&lt;img" in first and '<span class="op">qcc.erf</span>' in first
    assert all(f'href="#{stage}"' in first for stage in [*passes.PASSES, "assembly", "kernels"])
    assert (
        "Fuses kernels" in changes and 'class="added"' in changes and 'class="removed"' in changes
    )


def test_colour_and_the_notebook_summary():
    program = qcc.compile(lambda x: x < 1, np.ones(2))
    assert (
        re.sub(r"\x1b\[\d+m", "", coloured(program.ir())) == program.ir() != coloured(program.ir())
    )
    assert "&lt;qcc.Program" in program._repr_html_() and "kernel0" in program._repr_html_()


def test_every_example_in_the_help_parses():
    for name, (_, examples) in _COMMANDS.items():
        for example in examples:
            assert build_parser().parse_args([name, *shlex.split(example)]).command == name
