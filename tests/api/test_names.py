"""Every name that the manual gives exists."""

import pkgutil
import re
from importlib.util import find_spec
from pathlib import Path

import qcc
from qcc.dialects.module import RECOGNIZE_OPERATORS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ABOUT_THE_IR = {"architecture.md", "extending.md", "ir.md", "ops.md"}
"""In these, `qcc.` is the prefix of a dialect."""


def exists(name):
    try:
        pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return False
    return True


def test_qualified_names():
    texts = (page.read_text() for page in PAGES if page.name not in ABOUT_THE_IR)
    names = {name for text in texts for name in re.findall(r"(?<=`)qcc(?:\.\w+)+", text)}
    names -= {RECOGNIZE_OPERATORS}  # an attribute of the IR
    if find_spec("torch") is None:  # `make test` does not install it, and CI does
        names = {name for name in names if not name.startswith("qcc.torch")}
    assert len(names) > 50
    assert [name for name in sorted(names) if not exists(name)] == []


def test_the_graph_languages_functions():
    """Its tables qualify only the first name of a list."""
    rows = ("Functions", "Reductions", "Layers", "Windows", "Scans and sorts", "New arrays")
    text, names = (ROOT / "docs/python.md").read_text(), set()
    for row in rows:
        listed = re.search(rf"^\| {row} \| (.*?)(\. |, with |: see | \|$)", text, re.M)[1]
        names |= set(re.findall(r"(?:^|, | and )`(?:qcc\.)?(\w+)", listed))
    assert {"cumprod", "where", "rms_norm", "resize"} <= names
    assert sorted(names - set(qcc.__all__)) == []
