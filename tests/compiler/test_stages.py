"""The IR is no decoration: every dump parses, means the same, and is what gets compiled."""

import re

import numpy as np
import pytest

import qcc
from qcc.compiler.pass_manager import STAGES
from qcc.dialects import text
from tests.support.data import assert_same_bits, assert_within_bound, gelu_tanh, integers, product

RANDOM = np.random.default_rng(0)
W, SCALE = integers(RANDOM, (21, 37)), RANDOM.uniform(1e-5, 1e-4, 37).astype(np.float32)
X = integers(RANDOM, (27, 21))


def layer(x):
    return qcc.gelu((x @ W).astype("float32") * SCALE + 0.375, approximate="tanh")


def expected(offset=0.375):
    return gelu_tanh(product(X, W).astype(np.float32) * SCALE + np.float32(offset))


@pytest.fixture(scope="module")
def program():
    return qcc.compile(layer, qcc.Spec(("m", 21), "int8"))


@pytest.fixture(scope="module")
def dumps(program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dump")
    program.dump(folder)
    return sorted(folder.glob("*.mlir"))


@pytest.fixture(params=range(len(STAGES)), ids=STAGES)
def dump(request, dumps):
    return dumps[request.param]


def test_a_dump_has_every_stage(program, dumps):
    names = [f"{n:02}-{name}.mlir" for n, name in enumerate(["input", *program.passes])]
    assert [path.name for path in dumps] == names
    assert dumps[0].read_text() == program.ir()
    assert dumps[9].read_text() == program.ir(program.passes[8])
    assert next(dumps[0].parent.glob("*.ll")).read_text() == program.llvm_ir
    assert next(dumps[0].parent.glob("*.s")).read_text() == program.assembly


@pytest.mark.sweep("dump", quick=4)
def test_every_dump_prints_as_it_was_read_and_in_its_own_syntax(dump):
    assert text.show(text.load(dump)) == dump.read_text()
    assert not re.search(r'"(qcc|tile|vec)\.\w+"\(', dump.read_text())


@pytest.mark.slow
def test_every_dump_compiles_to_the_same_bits(program, dumps):
    # A pass that changed nothing leaves the same IR, under another stage's name.
    for path in {re.sub(r'qcc.stage = "\S+"', "", p.read_text()): p for p in dumps}.values():
        again = qcc.compile(path)
        assert_same_bits(again(X), program(X))
        assert_same_bits(again(X[:2]), program(X[:2]))


@pytest.mark.sweep("dump", quick=4)
def test_every_dump_evaluates(dump):
    assert_within_bound(qcc.evaluate(dump, X), expected())


@pytest.mark.parametrize(
    "stage", ["input", "canonicalize", "fuse", "fold-constants", "expand-math", "outline"]
)
@pytest.mark.sweep("stage", quick=2)
def test_an_edited_number_changes_the_result(dumps, stage):
    (dump,) = (path for path in dumps if path.stem[3:] == stage)
    edited = dump.with_name("edited.mlir")
    edited.write_text(dump.read_text().replace("0.375", "-1.25"))
    assert_within_bound(qcc.compile(edited)(X), expected(-1.25))


def test_an_edited_weight_file_changes_the_result(tmp_path):
    qcc.compile(lambda x: x @ W, X).dump(tmp_path)
    name = re.search(r'"(\w+\.npy)"', (tmp_path / "00-input.mlir").read_text())[1]
    np.save(tmp_path / "constants" / name, ~W)
    assert_same_bits(qcc.compile(tmp_path / "00-input.mlir")(X), product(X, ~W))


@pytest.mark.parametrize("target", ["avx2", "avx512-vnni", "neon", "neon-dot"])
@pytest.mark.slow
def test_any_target_compiles_here_and_its_last_stage_evaluates(target, tmp_path):
    foreign = qcc.compile(layer, X, target=target)
    foreign.dump(tmp_path)
    (last,) = tmp_path.glob("*-outline.mlir")
    assert f'qcc.target = "{target}"' in last.read_text()
    assert qcc.compile(last).target == target
    assert_within_bound(qcc.evaluate(last, X), expected())
    assert qcc.compile(tmp_path / "00-input.mlir").target == target
    assert_within_bound(qcc.compile(tmp_path / "00-input.mlir", target="host")(X), expected())
    with pytest.raises(qcc.Error, match=f"already lowered for {target}"):
        qcc.compile(last, target="generic")


def test_awkward_names_and_numbers_survive_printing(tmp_path):
    special = np.float32([np.nan, -np.inf, -0.0, 1e-45, 1e20, 0.1])

    def función(größe, *rest):
        return größe + special, rest[0] * np.float16(0.1), rest[0] > 2**-24

    specs = qcc.Spec(("min", "d0", 6), "float32"), qcc.Spec(("mod",), "float16")
    program = qcc.compile(función, *specs)
    program.dump(tmp_path)
    a, b = np.full((2, 3, 6), -0.0, np.float32), np.arange(5, dtype=np.float16)
    for stage in ("input", "fold-constants"):
        (path,) = tmp_path.glob(f"*-{stage}.mlir")
        for actual, wanted in zip(qcc.compile(path)(größe=a, rest0=b), función(a, b), strict=True):
            assert_same_bits(actual, wanted)


def test_compiling_twice_gives_the_same_text(program):
    assert qcc.compile(layer, qcc.Spec(("m", 21), "int8")).llvm_ir == program.llvm_ir


GRAPH = """\
func.func @f(%x: !qcc.tensor<f32[m, 4]>) -> !qcc.tensor<f32[m, 4]> {
  %c = qcc.constant [2.0] : !qcc.tensor<f32[]>
  %y = qcc.mul %x, %c : !qcc.tensor<f32[m, 4]>
  func.return %y : !qcc.tensor<f32[m, 4]>
}
"""


def test_hand_written_ir(tmp_path):
    (tmp_path / "f.mlir").write_text(GRAPH)
    assert qcc.compile(tmp_path / "f.mlir")(x=np.ones((1, 4), np.float32)).tolist() == [[2] * 4]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("qcc.mul", "qcc.mull", r"f.mlir:3:.*qcc.mull"),
        ("%x, %c", "%x, %y", r"f.mlir:3:.*%y is not defined"),
        ("%x, %c", "%x", r"f.mlir:3: qcc.mul: mul takes 2 operands"),
        ("[2.0]", "[2.0, 3.0]", r"f.mlir:2:.*1 elements, but 2"),
        ("[2.0]", "[two]", r"f.mlir:2:.*two is not a value"),
        ("[2.0]", '"../secret.npy"', r"f.mlir:2:.*plain .npy file name"),
        ("[2.0]", '"gone.npy"', r"gone.npy: no such file"),
        ("[2.0]", '"' + "x" * 200, r"f.mlir:2: a string does not end"),
        ("[2.0]", '"' + "x" * 200 + r'\q"', r"f.mlir:2:.*bad escape"),
        ("f32[]", "i32[]", r"f.mlir:2:.*2.0 is not a value of type int32"),
        ("f32[]", "f64[]", r"f.mlir:3:.*one dtype"),
        ("%c : !qcc.tensor<f32[m, 4]>", "%c : !qcc.tensor<f32[m, 5]>", r"f.mlir:4:"),
        ("[m, 4]", "[m + 1, 4]", r"f.mlir:1:.*a number or a name"),
        ("[m, 4]", "[m, -4]", r"f.mlir:1:.*negative"),
        (
            "  func.return",
            "  %i = vec.index [0] : index\n  func.return",
            r"f.mlir:4:.*not a graph op",
        ),
        ("}\n", "", r"f.mlir:\d"),
    ],
)
def test_malformed_ir_is_refused_with_its_place(old, new, message, tmp_path):
    (tmp_path / "f.mlir").write_text(GRAPH.replace(old, new))
    with pytest.raises(qcc.Error, match=message):
        qcc.compile(tmp_path / "f.mlir")
