"""Each `.mlir` file holds cases split by `// -----`: IR, and FileCheck lines for the output
of the pass that the file is named after."""

from pathlib import Path

import pytest
from filecheck.matcher import Matcher
from filecheck.options import parse_argv_options

import qcc
from qcc.cli import main
from qcc.dialects.text import DIALECTS
from qcc.passes import PASSES
from tests.support.lowering import Lowering

FOLDER = Path(__file__).parent


@pytest.mark.parametrize("name", PASSES)
def test_pass(name, tmp_path):
    case, output = tmp_path / "case.mlir", tmp_path / "output.mlir"
    for text in next(FOLDER.glob(f"*/{name}.mlir")).read_text().split("// -----"):
        case.write_text(text)
        on_graphs = list(PASSES).index(name) <= list(PASSES).index("decompose")
        first = "" if on_graphs or "qcc.stage" in text else "decompose,"
        first += "bufferize," * (name == "tile" and "fold-constants" in text)
        assert main(["opt", str(case), "-p", first + name, "-o", str(output)]) == 0
        options = parse_argv_options(["filecheck", str(case), "--input-file", str(output)])
        assert Matcher.from_opts(options).run() == 0, output.read_text()


def test_no_op_has_a_default_which_its_creation_would_skip():
    definitions = [op.get_irdl_definition() for dialect in DIALECTS for op in dialect.operations]
    fields = [f for d in definitions for f in (*d.properties.values(), *d.attributes.values())]
    assert fields and all(field.default_value is None for field in fields)


@pytest.mark.parametrize(
    ("stage", "name", "message"),
    [
        ("chain", "collapse", "needs `reuse-buffers` before `collapse`"),
        ("fold-constants", "tile", "`tile` runs after `bufferize`"),
        ("tile", "pipeline", "needs `stage-operands` before `pipeline`"),
    ],
)
def test_opt_runs_only_the_passes_that_it_is_given(stage, name, message, tmp_path, capsys):
    def shift(x, w):
        x[1:] = x[:-1] @ w

    square = qcc.Spec((64, 64), "float32")
    (path := tmp_path / "f.mlir").write_text(Lowering(shift, square, square).ir(stage))
    assert main(["opt", str(path), "-p", name]) == 1
    assert message in capsys.readouterr().err
