"""The manual is true. A page's Python blocks run as one program, after the README's."""

import ast
import re
import shlex
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from benchmarks import publish, results
from qcc.cli import main
from qcc.passes import PASSES
from qcc.runtime.gpu import driver
from qcc.targets import TARGETS, host
from tests import op_reference
from tests.support import checkpoints, floors
from tests.support.architectures import ARCHITECTURES
from tests.support.gpu import FakeBindings, fake_torch
from tests.support.transformer import transformer

ROOT = Path(__file__).parent.parent
PAGES = {
    page.name: page.read_text()
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md"))
}
LANGUAGES = {"python", "sh", "c", "json", "mlir", "text"}
FENCE = re.compile(r"^[ >]*(```+|~~~+)(.*?)\n(.*?)^[ >]*\1", re.M | re.S)


def fences(text):
    return [(language.strip(), dedent(code)) for _, language, code in FENCE.findall(text)]


def blocks(name, language):
    return [code for own, code in fences(PAGES[name]) if own == language]


def commands(name):
    lines = "".join(blocks(name, "sh")).splitlines()
    return [
        shlex.split(line, comments=True)[1:] for line in lines if re.match(r"(\S*/)?qcc ", line)
    ]


def escapes(language, code):
    """Whether a fence may hold Python that the tests would not run."""
    if language != "text":
        return language not in LANGUAGES
    try:
        ast.parse(code)
    except SyntaxError:
        return False
    return True


def test_no_example_escapes_the_tests():
    found = [(name, *fence) for name in PAGES for fence in fences(PAGES[name]) if escapes(*fence)]
    assert found == []


@pytest.mark.parametrize("opening", ["```py", "```", "```text", "```Python", "~~~py", "  ```pycon"])
def test_python_under_another_name_is_noticed(opening):
    (fence,) = fences(f"Words.\n\n{opening}\nprint(1)\n{opening.strip()[:3]}\n")
    assert escapes(*fence)


@pytest.fixture
def onnx_model(here, random):
    Path("model.onnx").write_bytes(transformer(random, layers=1).SerializeToString())


@pytest.fixture
def language_model(here):
    """A small random model, also in a folder whose path is the published one's name on the hub."""
    config = checkpoints.SMALL | checkpoints.ARCHITECTURES["llama"] | {"num_hidden_layers": 1}
    tensors, folder = dict(checkpoints.random_tensors(config)), Path("HuggingFaceTB")
    folder.mkdir()
    folder = checkpoints.write_folder(folder / "SmolLM2-135M-Instruct", config, tensors)
    checkpoints.write_tokenizer(folder)
    checkpoints.write_gguf(here / "model.gguf", config, tensors, "Q4_0", (folder, "gpt-2"))


@pytest.fixture
def gpu(monkeypatch):
    """A driver and a PyTorch whose GPU is the simulator."""
    bindings = FakeBindings()
    torch = fake_torch(bindings.memory)
    torch.empty = lambda shape, dtype, device: torch.Tensor(shape, dtype)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", bindings)
    monkeypatch.setitem(sys.modules, "torch", torch)
    for cached in driver.driver, host.gpu_capability:
        cached.cache_clear()
    yield
    for cached in driver.driver, host.gpu_capability:
        cached.cache_clear()


NEEDS = {"model.onnx": "onnx_model", "model.gguf": "language_model", 'device="cuda"': "gpu"}
"""The fixture for a page whose examples have these words."""


@pytest.mark.slow
@pytest.mark.user_defaults
@pytest.mark.parametrize("name", sorted(n for n in PAGES if blocks(n, "python") or commands(n)))
def test_the_examples_run(name, here, request):
    start = blocks("README.md", "python")
    Path("layer.py").write_text(start[0])
    code = "\n".join(start * (name != "README.md") + blocks(name, "python"))
    for words, fixture in NEEDS.items():
        if words in code + "".join(blocks(name, "sh")):
            request.getfixturevalue(fixture)
    exec(compile(code, name, "exec"), {"__name__": "__docs__"})
    assert [main(words) for words in commands(name)] == [0] * len(commands(name))


def test_what_is_generated_is_current():
    assert PAGES["ops.md"] == op_reference.reference()
    assert PAGES["onnx.md"] == op_reference.with_operators(PAGES["onnx.md"])


def test_the_figures_are_those_of_the_results():
    """`python -m benchmarks.publish` mends this."""
    for path, text in publish.generated(results.published()).items():
        assert path.read_text() == text


def test_no_table_of_figures_is_typed_into_the_benchmarks_page():
    prose = re.sub(r"<!-- .*?<!-- end -->", "", PAGES["benchmarks.md"], flags=re.S)
    assert "---:" not in prose


@pytest.mark.parametrize("suite", [floors.ONNX_NODES, floors.OPINFO], ids=["onnx", "opinfo"])
def test_the_stated_counts_are_the_floors(suite):
    """`python -m tests.recount` mends this."""
    assert suite.page.read_text() == suite.page_with_totals()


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
