"""Indices in the tile language: as values, as conditions, and loaded from data."""

import operator
import textwrap

import numpy as np
import pytest

import qcc
from qcc import tile
from tests.support.data import assert_same_bits
from tests.support.graphs import pick
from tests.support.machines import ANYWHERE, fenced
from tests.tile.test_tile import launch

COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


def compiled(kernel, *inputs, target, blocks=1):
    simulate = str(target).startswith("sm_")
    return tile.jit(kernel).compile(*inputs, blocks=blocks, target=target, simulate=simulate)


def test_an_index_is_a_value(anywhere):
    def kernel(y):
        row = tile.block_idx() * 5
        rows = row + tile.arange(5) * np.int32(2) - np.int64(1) * row
        scaled = tile.full([5], row, "f4") / y.shape[0] + row * tile.zeros([5], "f4")
        kept = tile.where((tile.arange(row, row + 5) < 12) & (row != 5), rows.to("f4"), -1)
        tile.copy_out(kept + scaled + tile.maximum(tile.zeros([5], "f4"), row), y, [row])

    at = np.arange(16)
    row = (at // 5 * 5).astype("f4")
    expected = np.where((at < 12) & (row != 5), at % 5 * 2, -1).astype("f4") + row / 16 + row
    assert_same_bits(launch(kernel, 4, np.zeros(16, "f4"), target=anywhere), expected)


def numbered(y):
    at = [tile.block_idx(axis) for axis in (2, 1, 0)]
    number = at[2] + tile.block_num() * (at[1] + tile.block_num(axis=1) * at[0])
    tile.copy_out(tile.full([1], number + 1, "i4"), y, at)


@pytest.mark.parametrize("target", ["host", "sm_80"])
def test_grids(target):
    kernel = tile.jit(numbered, target=target, simulate=target != "host")
    for grid in (4, 3, 2), (2, 1, 3), (3, 0, 2), (3, 2), (4,):
        y, expected = np.zeros((2, 3, 3, 4), "i4")
        shape = (*grid, 1, 1)[2::-1]
        expected[tuple(map(slice, shape))] = np.arange(np.prod(grid)).reshape(shape) + 1
        kernel[grid](y)
        assert_same_bits(y, expected)
    for blocks in ("n", 3, lambda m: m), lambda m, n: (n, 3, m):
        program = compiled(numbered, qcc.Spec(("m", 3, "n"), "i4"), target=target, blocks=blocks)
        program(y := np.zeros((2, 3, 5), "i4"))
        assert y.ravel().tolist() == list(range(1, 31))


@pytest.mark.parametrize("grid", [(), (1, 1, 1, 1), (2, -1), (2**16, 2**16), (1, 1.5)])
def test_bad_grids_are_refused(grid):
    with pytest.raises(qcc.Error, match=r"grid|number of blocks"):
        tile.jit(numbered)[grid]


@pytest.mark.parametrize("dtypes", [("f4", "f4"), ("f4", "f2"), ("i1", "i1")])
@pytest.mark.sweep("dtypes")
def test_dot_takes_tiles_anywhere_and_leaves_them_alone(anywhere, dtypes, random):
    sums = "i4" if dtypes[0] == "i1" else "f4"

    def kernel(a, b, y):
        acc = first = tile.full([9, 20], 1, sums)
        for k in tile.range(0, a.shape[1], 16):
            with tile.when(k != 16):
                left = tile.copy_in(a, [0, k], [9, 16], tile.TensorLocation.L0B)
                acc = tile.dot(left, tile.copy_in(b, [0, k], [20, 16]).T, acc)
        tile.copy_out(acc - first, y, [0, 0])

    a, b = (random.integers(-8, 8, (n, 50)).astype(t) for n, t in zip((9, 20), dtypes, strict=True))
    y = launch(kernel, 1, a, b, np.zeros((9, 20), sums), target=anywhere)
    a[:, 16:32] = 0
    assert np.array_equal(y, a.astype("f8") @ b.T)


@pytest.mark.seeds(6)
def test_random_conditions(seed, random):
    """The same code runs as a kernel and, with `if` for `when`, in NumPy."""
    tests = [(pick(random, COMPARISONS), int(random.integers(5))) for _ in range(4)]
    join = pick(random, [operator.and_, operator.or_])

    def holds(number, value):
        return tests[number][0](value, tests[number][1])

    def kernel(counts, x, y):
        block = tile.block_idx()
        a, b = tile.copy_in(x, [block, 0], [7]), tile.zeros([7], "i4")
        for step in tile.range(tile.load_index(counts, [block])):
            with tile.when(join(holds(0, step), ~holds(1, block))):
                a, b = b + step, a * 2
                with tile.when(holds(2, step + block)):
                    b += tile.copy_in(x, [step, 0], [7])
            a = a + 1
        with tile.when(holds(3, block)):
            tile.copy_out(a - b, y, [block, 0])

    counts, x = random.integers(6, size=5), random.integers(99, size=(5, 7), dtype="i4")
    expected = np.full_like(x, -1)
    for block in filter(lambda block: holds(3, block), range(5)):
        a, b = x[block], 0
        for step in range(counts[block]):
            if join(holds(0, step), not holds(1, block)):
                a, b = b + step, a * 2 + x[step] * holds(2, step + block)
            a = a + 1
        expected[block] = a - b
    y = launch(kernel, 5, counts, x, np.full_like(x, -1), target=ANYWHERE[seed % 3])
    assert_same_bits(y, expected)


@pytest.mark.seeds(6)
def test_take(seed, random):
    row, ids = pick(random, [(), (5,), (3, 17)]), pick(random, [(1,), (6,), (2, 3)])
    kind, dtype = pick(random, ["i1", "u2", "i4", "i8", "u8"]), pick(random, ["i1", "f2", "f4"])

    def kernel(table, picks, y):
        rows = tile.take(table, tile.copy_in(picks, [0] * len(ids), ids))
        tile.copy_out(rows, y, [0] * y.ndim)

    picks, y = random.integers(9, size=ids).astype(kind), fenced(np.zeros(ids + row, dtype))
    table = fenced(random.integers(99, size=(9, *row)).astype(dtype), at_end=seed < 3)
    program = compiled(kernel, qcc.Spec(("n", *row), dtype), picks, y, target=ANYWHERE[seed % 3])
    for stray in 9, -1, np.iinfo(kind).max:
        strays = picks.copy()
        strays.flat[-1] = np.array(stray).astype(kind)
        with pytest.raises(IndexError, match=r"tile\.take is out of range"):
            program(table, strays, y)
    with pytest.raises(IndexError, match=r"tile\.take is out of range"):
        program(fenced(table[:0]), picks, y)
    program(table, picks, y)
    assert_same_bits(y, table[picks])


def paged_sums(pages, table, lengths, y):
    sequence, total = tile.block_idx(), tile.zeros([4, 3], "i4")
    length = tile.load_index(lengths, [sequence])
    for start in tile.range(0, length, 4):
        page = tile.load_index(table, [sequence, start // 4])
        rows = tile.copy_in(pages, [page * 4, 0], [4, 3])
        total = total + tile.where(tile.arange(4)[:, None] + start < length, rows, 0)
    tile.copy_out(total.sum(0).to("i4"), y, [sequence, 0])


def paged_inputs(random):
    pages, table = random.integers(99, size=(20, 3), dtype="i4"), random.integers(5, size=(3, 4))
    lengths = np.array([0, random.integers(17), 16])
    sums = [
        pages.reshape(5, 4, 3)[own].reshape(-1, 3)[:length].sum(0)
        for own, length in zip(table, lengths, strict=True)
    ]
    return [pages, table, lengths, np.ones((3, 3), "i4")], np.array(sums, "i4")


@pytest.mark.seeds(3)
def test_loaded_indices_are_checked(seed, random):
    arrays, expected = paged_inputs(random)
    arrays = [fenced(array, at_end=seed % 2) for array in arrays]
    program = compiled(paged_sums, *arrays, target=ANYWHERE[seed % 3], blocks=3)
    for array, first_stray in (arrays[1], 5), (arrays[2], 17):
        good = array.flat[-1]
        for array.flat[-1] in first_stray, -1, 2**31 - 1, 2**32, 2**60, -(2**63):
            with pytest.raises(IndexError, match="out of range"):
                program(*arrays)
        array.flat[-1] = good
    program(*arrays)
    assert_same_bits(arrays[-1], expected)


def test_a_branch_that_is_not_taken_fails_no_check(anywhere):
    def kernel(ids, x, y):
        block = tile.block_idx()
        with tile.when(block < ids.shape[0] - 1):
            tile.copy_out(tile.copy_in(x, [tile.load_index(ids, [block])], [1]), y, [block])

    y = launch(kernel, 4, np.array([2, 0, -1]), np.arange(5, 8), np.zeros(4, int), target=anywhere)
    assert y.tolist() == [7, 5, 0, 0]


def test_an_index_is_loaded_after_the_kernel_has_written_it(anywhere):
    def kernel(y):
        for step in tile.range(1, 6):
            tile.copy_out(tile.full([1], tile.load_index(y, [step - 1]) * 2, "i4"), y, [step])

    assert launch(kernel, 1, np.ones(6, "i4"), target=anywhere).tolist() == [1, 2, 4, 8, 16, 32]


def test_temporaries_may_be_used_again(anywhere):
    def kernel(x, y):
        for step in tile.range(4):
            with tile.when(step < 1):
                at = step * 2
                part = tile.copy_in(x, [at], [1])
                tile.copy_out(part, y, [step])
            with tile.when(step >= 1):
                at = step * 2 + 1
                part = tile.copy_in(x, [at], [1])
                tile.copy_out(-part, y, [step])
            part = tile.copy_in(y, [step], [1])
            tile.copy_out(part * 10, y, [step])

    y = launch(kernel, 1, np.arange(1, 9), np.zeros(4, int), target=anywhere)
    assert y.tolist() == [10, -40, -60, -80]


def test_a_loop_that_would_leave_its_tensor_makes_no_trip(anywhere):
    def kernel(count, x, y):
        total = tile.zeros([1], "i8")
        for row in tile.range(tile.load_index(count, [0])):
            for column in tile.range(x.shape[1]):
                total = total + tile.copy_in(x, [row, column], [1])
        tile.copy_out(total, y, [0])

    x, y = fenced(np.ones((3, 1000), int)), np.ones(1, int)
    program = compiled(kernel, y, x, y, target=anywhere)
    with pytest.raises(IndexError, match="axis of size 3"):
        program(np.array([2**31 - 1]), x, y)
    program(np.array([0]), x, y)
    assert y[0] == 0


def taken_and_summed(pages, table, lengths, y):
    paged_sums(pages, table, lengths, y)
    with tile.when(tile.block_idx() == 0):
        tile.copy_out(tile.take(pages, tile.arange(3, 4)), y, [0, 0])


@pytest.mark.parametrize("target", ["host", "sm_80"])
@pytest.mark.parametrize("stage", ["input", "fuse", "tile", "outline"])
@pytest.mark.sweep("stage")
def test_dumps_evaluate_and_compile_again(target, stage, random, tmp_path):
    arrays, expected = paged_inputs(random)
    expected[0], path = arrays[0][3], tmp_path / "kernel.mlir"
    path.write_text(compiled(taken_and_summed, *arrays, target=target, blocks=3).ir(stage))
    again = qcc.compile(path, target=target, simulate=target != "host")
    for call in again, lambda *given: qcc.evaluate(path, *given):
        arrays[-1][...] = 1
        call(*arrays)
        assert_same_bits(arrays[-1], expected)
        with pytest.raises(IndexError, match="out of range"):
            call(arrays[0], arrays[1] + 5, *arrays[2:])


def made_inside(x):
    with tile.when(tile.block_idx() > 0):
        a = tile.zeros([2], "i4")
    tile.copy_out(a, x, [0])


def reshaped_inside(x):
    a = tile.zeros([2], "i4")
    with tile.when(tile.block_idx() > 0):
        a = tile.zeros([3], "i4")
    tile.copy_out(a, x, [0])


def number_set_inside(x):
    at = 0
    with tile.when(tile.block_idx() > 0):
        at = 1
    tile.copy_out(tile.zeros([2], "i4"), x, [at])


def chosen_inside(x):
    a, b = tile.zeros([2], "i4"), tile.full([2], 1, "i4")
    with tile.when(tile.block_idx() > 0):
        a = b
    tile.copy_out(a, x, [0])


def loaded_inside(x):
    with tile.when(tile.block_idx() > 0):
        at = tile.load_index(x, [0])
    tile.copy_out(tile.zeros([2], "i4"), x, [at])


def returns_early(x):
    with tile.when(tile.block_idx() > 0):
        return
    tile.copy_out(tile.zeros([2], "i4"), x, [0])


def overflows(x):
    acc, ones = tile.zeros([1, 1], "i4"), tile.full([1, 256], 1, "i1")
    for k in tile.range(1000):
        with tile.when((k > 0) & (k < 999)):
            acc = tile.dot(ones, ones.T, acc)
    tile.copy_out(acc[0], x, [0])


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (made_inside, "no value here"),
        (reshaped_inside, "no value here"),
        (number_set_inside, "`at` is set inside this tile.when"),
        (chosen_inside, "`a` is set inside this tile.when"),
        (loaded_inside, "tile.when or a tile.range loop that has ended"),
        (returns_early, "cannot be left by `return`"),
        (overflows, "overflow int32"),
        (lambda x: 1 if tile.block_idx() < 2 else 0, "use `with tile.when"),
        (lambda x: 1 if tile.when(True) else 0, "goes in a `with`"),
        (lambda x: tile.when(tile.arange(1) < 2), "comparison of indices"),
        (lambda x: tile.take(x, tile.zeros([2], "f4")), "must be integers"),
        (lambda x: tile.load_index(np.ones(2), [0]), "must be integers"),
        (lambda x: tile.copy_in(x, [tile.load_index(x, [0]) * 2**40], [1]), "could overflow"),
        (lambda x: tile.block_idx(3), "0, 1 or 2"),
    ],
)
def test_what_is_refused(kernel, message):
    with pytest.raises(qcc.Error, match=rf"test_indices.py:\d+.*{message}"):
        tile.jit(kernel)[2](np.zeros(8, "i4"))


@pytest.mark.parametrize(
    ("body", "jumps"),
    [
        ("with when: return\nwrite()", True),
        ("with when: return 3", True),
        ("with when: return\nnothing = None\nwrite()", True),
        ("for _ in range(2):\n with when: break", True),
        ("for _ in range(2):\n with when: continue\n write()", True),
        ("with when, when: return\nwrite()", True),
        ("for _ in range(2):\n with when: write()", False),
        ("with when:\n for _ in range(2): break\n write()", False),
        ("with when, when: write()", False),
        ("if x.ndim:\n with when: write()\nelse: write()", False),
    ],
)
def test_a_jump_out_of_when_is_found_in_code_that_has_no_file(body, jumps):
    body = body.replace("when", "tile.when(tile.block_idx() > 0)")
    body = body.replace("write()", "tile.copy_out(tile.full([1], 7, 'i4'), x, [tile.block_idx()])")
    names, x = {"tile": tile}, np.zeros(2, "i4")
    exec("def kernel(x):\n" + textwrap.indent(body, "    "), names)
    if jumps:
        with pytest.raises(qcc.Error, match="cannot be left by"):
            tile.jit(names["kernel"])[2](x)
    else:
        tile.jit(names["kernel"])[2](x)
        assert x.tolist() == [0, 7]


def test_a_division_by_a_loaded_zero_fails_the_call():
    @tile.jit
    def kernel(x):
        tile.copy_out(tile.arange(1).to("i4") + 7 // tile.load_index(x, [0]), x, [1])

    kernel[1](x := np.array([2, 0], "i4"))
    assert x[1] == 3
    with pytest.raises(qcc.Error, match="divided by a loaded index that is 0"):
        kernel[1](np.zeros(2, "i4"))
