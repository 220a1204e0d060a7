"""Run-time sizes in traced functions: as values, as arguments, and in conditions."""

import ctypes
import pickle
from pathlib import Path

import numpy as np
import pytest

import qcc
from qcc.cli import main
from tests.support.data import assert_same_bits
from tests.support.machines import compiled, run

VECTOR = qcc.Spec(("n",), "float32")
TABLE = np.arange(40, dtype=np.float32)


def vector(n):
    return np.arange(1, n + 1, dtype=np.float32)


def values(xp, x):
    n = x.shape[0]
    return (
        x / (n + 1) * (1 - n),
        xp.arange(1 - n, n),
        xp.arange(n, -n, -3, dtype="int32"),
        xp.arange(n) * 0.5 + n**2 % 5,
        xp.zeros((n, 2), "int8") + xp.ones(2, "int8"),
        xp.full((2, n), -n // 2),
        xp.where(n > 3, x, -x),
    )


def slices(xp, x):
    n, table = x.shape[0], xp.asarray(TABLE)
    return x[: n - 1], x[-1:], x[::-1], x[n // 2 :: 2], table[n:], table[-n:], table[n::-2]


@pytest.mark.parametrize("function", [values, slices])
def test_sizes_are_integers(function, anywhere):
    program = compiled(lambda x: function(qcc, x), VECTOR, target=anywhere)
    for x in map(vector, (0, 1, 2, 7, 45)):
        for actual, expected in zip(run(program, x), function(np, x), strict=True):
            assert_same_bits(actual, expected)


def test_every_stage_of_a_dump_computes_the_same(tmp_path):
    qcc.compile(lambda x: values(qcc, x)[:3], VECTOR, target="generic").dump(tmp_path)
    for path in tmp_path.glob("*.mlir"):
        for actual, expected in zip(qcc.evaluate(path, vector(5)), values(np, vector(5))):  # noqa: B905
            assert_same_bits(actual, expected)


def joined(past, new, mask):
    return qcc.concat([past, new]) * mask


JOINED = [qcc.Spec((name,), "float32") for name in ("past", "new", "total")]


def test_a_failed_condition_names_the_inputs_and_writes_nothing():
    program, out = qcc.compile(joined, *JOINED), np.full(6, 7, np.float32)
    assert program(vector(2), vector(1), vector(3)).tolist() == [1, 4, 3]
    with pytest.raises(ValueError, match=r"test_traced.py:\d+: ") as caught:
        program(vector(2), vector(4), vector(5), out=out)
    for part in "past = 2 (axis 0 of 'past')", "new = 4", "total = 5 (axis 0 of 'mask')":
        assert part in str(caught.value)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x: x[0::2] * x[1::2], [0, 2, 10], [5]),
        (lambda x: x.reshape(-1, 2), [0, 6], [1, 7]),
        (lambda x: x[-1:].squeeze(0), [1, 4], [0]),
        (lambda x: x[x.shape[0] - 2], [1, 2, 5], [0]),
        (lambda x: x + 6 // x.shape[0], [1, 4], [0]),
        (lambda x: x + x.shape[0] // x.shape[0], [3], [0]),
    ],
)
def test_what_cannot_be_proved_is_checked_at_each_call(function, good, bad):
    program = qcc.compile(function, VECTOR, target="generic")
    for n in good:
        assert_same_bits(program(vector(n)), np.asarray(function(vector(n))))
    for n in bad:
        with pytest.raises(ValueError, match=rf"n = {n} \(axis 0 of 'x'\)"):
            program(vector(n))


def test_a_contradiction_is_refused_when_compiling():
    with pytest.raises(ValueError, match="broadcast"):
        qcc.compile(lambda x: qcc.concat([x, x, TABLE[:3]]) + qcc.concat([x, x]), VECTOR)


def test_a_run_time_size_of_one_points_to_sizes():
    specs = VECTOR, qcc.Spec(("m",), "float32")
    with pytest.raises(ValueError, match="sizes="):
        qcc.compile(lambda x, y: x + y, *specs)(vector(3), vector(1))
    fixed = qcc.compile(lambda x, y: x + y, *specs, sizes={"m": 1})
    assert fixed(vector(3), vector(1)).tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"m": 1}, "no size 'm'.*are n, past"),
        ({"n": -1}, "from 0 to"),
        ({"n": 1.0}, "must be an integer"),
        ({"past": 1}, "is an argument"),
        ([1], "must be a dict"),
    ],
)
def test_bad_fixed_sizes(sizes, message):
    with pytest.raises(qcc.Error, match=message):
        qcc.compile(step, qcc.Size("past"), VECTOR, sizes=sizes)


def step(past, x):
    return x + qcc.asarray(TABLE)[past : past + x.shape[0]] * past


def test_a_size_argument(anywhere):
    program = compiled(step, qcc.Size("past"), VECTOR, target=anywhere)
    assert program.signature.sizes == ("past", "n")
    for past in (0, 5, 5, np.int32(6), np.array(37)):
        assert_same_bits(program(past, vector(3)), vector(3) + TABLE[past : past + 3] * int(past))
    with pytest.raises(ValueError, match=r"past = 38 \(argument 'past'\)"):
        program(x=vector(3), past=38)
    for bad, message in (-1, "from 0 to"), (2.0, "integer"), (True, "integer"):
        with pytest.raises(qcc.Error, match=f"argument 'past' must be.*{message}"):
            program(bad, vector(3))


def test_a_size_argument_is_saved_and_dumped(tmp_path):
    program = qcc.compile(step, qcc.Size("past"), VECTOR)
    program.save(tmp_path / "step.qcc")
    program.dump(tmp_path)
    expected, first = [5, 8], tmp_path / "00-input.mlir"
    for again in qcc.load(tmp_path / "step.qcc"), pickle.loads(pickle.dumps(program)):
        assert again(2, vector(2)).tolist() == expected
    assert qcc.compile(first)(2, vector(2)).tolist() == expected
    assert qcc.evaluate(first, 2, vector(2)).tolist() == expected


def test_an_exported_object_checks_the_same_conditions(tmp_path):
    def squared(past, x):
        return x + qcc.asarray(TABLE)[past * past]

    program = qcc.compile(squared, qcc.Size("past"), VECTOR)
    program.export(tmp_path / "squared.so")
    library = ctypes.CDLL(str(tmp_path / "squared.so"))
    x, out, scratch = vector(2), np.zeros(2, np.float32), np.empty(2**16, np.uint8)

    def call(past):
        x_, out_, scratch_ = (ctypes.c_void_p(array.ctypes.data) for array in (x, out, scratch))
        sizes = map(ctypes.c_int64, (past, 2))
        return library.squared_run(x_, out_, *sizes, scratch_, ctypes.c_size_t(2**16), None)

    # The square of 2^32 wraps to 0, which would pass for an index.
    assert [call(past) for past in (7, -1, 2**32)] == [161002] * 3
    assert not out.any()
    assert (call(6), out.tolist()) == (0, [37, 38])


def test_the_command_takes_sizes(here, capsys):
    (here / "m.py").write_text("def f(x, past):\n    return x[past:] * x.shape[0]\n")
    np.save("x.npy", vector(4))
    source = "m.py:f", "--input", "x:float32[n]", "--input", "past:size"
    assert main(["compile", *source, "--size", "n=4", "-o", "f.qcc"]) == 0
    assert qcc.load("f.qcc").signature.sizes == ("past",)
    assert main(["run", "f.qcc", "x=x.npy", "past=1", "-o", "y.npy"]) == 0
    assert np.load("y.npy").tolist() == [8, 12, 16]
    assert main(["verify", *source, "--size", "past=3"]) == 0
    assert main(["compile", "f.qcc", "--size", "past=1", "-o", "g.qcc"]) == 1
    assert "sizes are fixed in a function or an ONNX model" in capsys.readouterr().err


def test_jit_falls_back_where_a_condition_fails():
    add = qcc.jit(lambda x, y: x + y)
    for n, m in (2, 2), (3, 3), (4, 1), (5, 1), (1, 6), (7, 7):
        assert_same_bits(add(vector(n), vector(m)), vector(n) + vector(m))


def test_a_size_must_be_an_input():
    with pytest.raises(qcc.Error, match="no input has the size stray"):
        qcc.compile(lambda x: x * qcc.Size("stray"), VECTOR)


def test_a_numpy_table_cannot_be_indexed_by_a_tensor():
    with pytest.raises(qcc.Error, match=r"qcc\.take"):
        qcc.compile(lambda ids: TABLE[ids], qcc.Spec(("n",), "int64"))


def test_a_huge_broadcast_view_is_not_copied():
    huge = np.broadcast_to(np.float32(2), (2**20, 2**20))
    assert qcc.compile(lambda x: x * qcc.asarray(huge)[0, :3], vector(3))(vector(3))[2] == 6
    with pytest.raises(qcc.Error, match=r"argument 'x'.*memory"):
        qcc.compile(lambda x: x[0, 0], qcc.Spec(("m", "n"), "float32"))(huge)


def test_released_ir_names_its_sizes_in_strings(here):
    Path("f.mlir").write_text("""
    func.func @f(%x: !qcc.tensor<i64[1]>) -> !qcc.tensor<i64[]> attributes {qcc.inputs = ["x"],
        qcc.sizes = ["1 past n"], qcc.elements = ["0 0 +1 k", "0 0 -1 j"]} {
      %y = qcc.dim [10*n + k - j] : !qcc.tensor<i64[]>
      func.return %y : !qcc.tensor<i64[]>
    }""")
    program = qcc.compile("f.mlir")
    assert [program(np.array([x]), past=2) for x in (3, -4)] == [23, 16]
    assert '{position = 1 : i64, name = "past", size = "n"}' in program.ir()
