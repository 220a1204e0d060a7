"""Each `.mlir` file holds cases split by `// -----`: IR, and FileCheck lines for the output
of the pass that the file is named after."""

from pathlib import Path

import pytest
from filecheck.matcher import Matcher
from filecheck.options import parse_argv_options

from qcc.cli import main
from qcc.dialects.text import DIALECTS
from qcc.passes import PASSES

FOLDER = Path(__file__).parent


@pytest.mark.parametrize("name", PASSES)
def test_pass(name, tmp_path):
    case, output = tmp_path / "case.mlir", tmp_path / "output.mlir"
    for text in next(FOLDER.glob(f"*/{name}.mlir")).read_text().split("// -----"):
        case.write_text(text)
        on_graphs = name in ("canonicalize", "outline-layers", "decompose")
        first = "" if on_graphs or "qcc.stage" in text else "decompose,"
        assert main(["opt", str(case), "-p", first + name, "-o", str(output)]) == 0
        options = parse_argv_options(["filecheck", str(case), "--input-file", str(output)])
        assert Matcher.from_opts(options).run() == 0, output.read_text()


def test_no_op_has_a_default_which_its_creation_would_skip():
    definitions = [op.get_irdl_definition() for dialect in DIALECTS for op in dialect.operations]
    fields = [f for d in definitions for f in (*d.properties.values(), *d.attributes.values())]
    assert fields and all(field.default_value is None for field in fields)
