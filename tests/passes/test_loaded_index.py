"""An index that is loaded from data works at every stage, and never leads outside an array."""

import numpy as np
import pytest

import qcc
from tests.support.lowering import dumped
from tests.support.machines import ANYWHERE, compiled, fenced, name_of

TYPES = {"int32": "i32", "int64": "i64", "uint8": "ui8", "int8": "i8", "uint64": "ui64"}

# Each block adds as many rows as its element of `ids` says, from the row that the next one names.
TASK = """
builtin.module attributes {qcc.format = 1 : i64, qcc.stage = "input", qcc.target = "host"} {
  func.func @k(%x: !tile.buffer<f32[5, 16]>, %ids: !tile.buffer<ID[n]>, %out: !tile.buffer<f32[n, 16]>)
      attributes {qcc.inputs = ["x", "ids", "out"], qcc.updates = ["out"]} {
    tile.parallel "k" (%block in n) {
      %count = vec.load_index %ids[%block] count [4] : index
      %own = tile.copy_in %ids[%block + 1] fill 0 : !qcc.tensor<ID[1], UB>
      %row = vec.load_index %own[0] count [5] : index
      %also = vec.load_index %ids[%block + 1] count [5] : index
      %start = tile.copy_in %x[%also, 0] fill 0.0 : !qcc.tensor<f32[1, 16], UB>
      %c0 = vec.index [0] : index
      %c1 = vec.index [1] : index
      %sum = scf.for %i = %c0 to %count step %c1 iter_args(%acc = %start) -> (!qcc.tensor<f32[1, 16], UB>) {
        %next = tile.copy_in %x[%row + %i, 0] fill 0.0 : !qcc.tensor<f32[1, 16], UB>
        %add = qcc.add %acc, %next : !qcc.tensor<f32[1, 16], UB>
        scf.yield %add : !qcc.tensor<f32[1, 16], UB>
      }
      tile.copy_out %sum to %out[%block, 0]
    }
    func.return
  }
}
"""  # noqa: E501


def wild(random, dtype, count):
    limits = np.iinfo(dtype)
    choices = [limits.min, limits.max, 0, 1, 2, 3, 4, 5, max(-1, limits.min)]
    return random.permutation(np.resize(np.array(choices, dtype), count))


def added_rows(x, ids):
    numbers = [int(number) for number in ids]
    rows = [min(max(number, 0), 4) for number in [*numbers[1:], 0]]
    counts = [min(max(number, 0), 3) for number in numbers]
    return [x[row] + x[row : row + count].sum(0) for row, count in zip(rows, counts, strict=True)]


def task(folder, dtype):
    random, path = np.random.default_rng(0), folder / "task.mlir"
    path.write_text(TASK.replace("ID[", TYPES[dtype] + "["))
    return path, random.integers(-9, 9, (5, 16)).astype("f4"), wild(random, dtype, 12)


@pytest.mark.parametrize("target", ANYWHERE[:2], ids=name_of)
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.sweep("dtype", quick=2)
def test_a_task_takes_offsets_and_loop_bounds_from_any_data(tmp_path, target, dtype):
    path, x, ids = task(tmp_path, dtype)
    program = compiled(path, target=target)
    for at_end in (False, True):
        out = fenced(np.zeros((len(ids), 16), "f4"), at_end)
        program(fenced(x, at_end), fenced(ids, at_end), out)
        np.testing.assert_array_equal(out, added_rows(x, ids))


def test_dumps_evaluate_and_compile_again(tmp_path):
    path, x, ids = task(tmp_path, "int32")
    dumps = dumped(qcc.compile(path), tmp_path, "fuse", "tile", "outline")
    for dump in (path, *dumps.values()):
        evaluated, native = np.zeros((2, len(ids), 16), "f4")
        qcc.evaluate(dump, x, ids, evaluated)
        qcc.compile(dump)(x, ids, native)
        np.testing.assert_array_equal([evaluated, native], [added_rows(x, ids)] * 2)


def test_a_count_that_may_be_zero_is_refused(tmp_path):
    path, _, _ = task(tmp_path, "int32")
    path.write_text(path.read_text().replace("count [4]", "count [n]"))
    with pytest.raises(qcc.Error, match="at least 1"):
        qcc.compile(path)
