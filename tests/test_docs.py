"""The manual is true. A page's Python blocks run as one program, after the README's."""

import re
import shlex
from pathlib import Path

import pytest

from benchmarks import chart
from qcc.cli import main
from qcc.passes import PASSES
from qcc.targets import TARGETS
from tests import op_reference
from tests.support.architectures import ARCHITECTURES
from tests.support.transformer import transformer

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[name], re.S)


def commands(name):
    lines = "".join(blocks(name, "sh")).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("qcc ")]


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(n for n in PAGES if blocks(n, "python") or commands(n)))
def test_the_examples_run(name, here, random):
    start = blocks("README.md", "python")
    Path("layer.py").write_text(start[0])
    Path("model.onnx").write_bytes(transformer(random, layers=1).SerializeToString())
    code = start * (name != "README.md") + blocks(name, "python")
    exec(compile("\n".join(code), name, "exec"), {"__name__": "__docs__"})
    assert [main(words) for words in commands(name)] == [0] * len(commands(name))


def test_what_is_generated_is_current():
    assert (ROOT / "docs/speed.svg").read_text() == chart.chart()
    assert PAGES["ops.md"] == op_reference.reference()
    assert PAGES["onnx.md"] == op_reference.with_operators(PAGES["onnx.md"])


@pytest.mark.parametrize(
    ("name", "listed"),
    [("architecture.md", PASSES), ("targets.md", TARGETS)],
)
def test_nothing_is_left_out(name, listed):
    assert [item for item in listed if f"`{item}`" not in PAGES[name]] == []


def test_the_tested_models_are_listed():
    assert [name for name in ARCHITECTURES if name.split(" with")[0] not in PAGES["onnx.md"]] == []


def test_links_lead_somewhere():
    for text in PAGES.values():
        for page, anchor in re.findall(r"\]\((?:docs/)?(\w+\.md)#?([\w-]*)\)", text):
            headings = re.findall(r"^#+ (.*)", PAGES[page], re.M)
            assert anchor in [
                "",
                *(re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings),
            ]
