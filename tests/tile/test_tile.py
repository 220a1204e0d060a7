"""The tile language, against NumPy."""

import inspect
import itertools
import re

import numpy as np
import pytest

import qcc
from examples import tile_attention, tile_experts, tile_gemm, tile_matmul
from qcc import tile
from qcc.cli import main
from qcc.dialects import text
from tests.support.data import BF16, assert_same_bits, integers, product, softmax
from tests.support.gpu import assemble, opcodes
from tests.support.graphs import pick
from tests.support.machines import EVERYWHERE, fenced

L0A, L0B, L0C, BT, L1, UB = (tile.TensorLocation[n] for n in "L0A L0B L0C BT L1 UB".split())


def launch(function, blocks, *arrays, target="host", at_end=True):
    """Between guard pages. It returns the last array."""
    arrays = [fenced(array, at_end) for array in arrays]
    tile.jit(function, target=target, simulate=str(target).startswith("sm_"))[blocks](*arrays)
    return arrays[-1]


def gemm(a_gm, b_gm, bias_gm, c_gm):
    row = tile.block_idx() * 64
    a = tile.copy_in(a_gm, [row, 0], [64, 128], L0A)
    b = tile.copy_in(b_gm, [0, 0], [128, 256], L0B)
    tile.copy_out(tile.matmul(a, b, tile.copy_in(bias_gm, [0], [256], BT)), c_gm, [row, 0])


@pytest.mark.parametrize("dtype", ["f2", BF16, "f4", "f8", "i1"])
@pytest.mark.sweep("dtype")
def test_matmul_with_a_bias(anywhere, dtype, random):
    sums = {"f8": "f8", "i1": "i4"}.get(dtype, "f4")
    a, b = (random.integers(-8, 8, shape).astype(dtype) for shape in ((70, 128), (128, 256)))
    bias = random.integers(-8, 8, 256).astype(sums if dtype == "i1" else dtype)
    c = launch(gemm, 2, a, b, bias, np.zeros((70, 256), sums), target=anywhere)
    assert_same_bits(c, (a.astype("f8") @ b.astype("f8") + bias.astype("f8")).astype(sums), False)


def window(array, offsets, shape, pad):
    padded = np.pad(array, 200, constant_values=pad)
    return padded[tuple(slice(200 + o, 200 + o + s) for o, s in zip(offsets, shape, strict=True))]


@pytest.mark.seeds(12)
def test_tiles_overhang_on_every_side(seed, random):
    target, rank = EVERYWHERE[seed % len(EVERYWHERE)], 1 + seed % 2
    dtype, pad = pick(random, ["i1", "f2", "f4", "i8"]), int(random.integers(0, 3))
    source, out = (random.integers(3, 99, random.integers(1, 40, rank)).astype(dtype) for _ in "ab")
    shape, start, end = (random.integers(low, 30, rank).tolist() for low in (1, -9, -9))

    def kernel(x, y):
        for k in tile.range(3):
            at = [offset + 7 * k for offset in start]
            to = [offset + 30 * k for offset in end]
            tile.copy_out(tile.copy_in(x, at, shape, pad_value=pad) + 1, y, to)

    expected = np.pad(out, 200)
    for k in range(3):
        where = tuple(
            slice(200 + o + 30 * k, 200 + o + 30 * k + s) for o, s in zip(end, shape, strict=True)
        )
        expected[where] = window(source, [o + 7 * k for o in start], shape, pad) + 1
    actual = launch(kernel, 1, source, out, target=target, at_end=seed % 4 < 2)
    assert_same_bits(actual, expected[(slice(200, -200),) * rank])


@pytest.mark.seeds(10)
def test_a_gemm_of_random_tiles(seed, random):
    target, dtype = EVERYWHERE[seed % len(EVERYWHERE)], pick(random, ["i1", "f2", "f4"])
    (m, k, n), (rows, depth, columns) = (
        random.integers(1, 70, 3),
        random.integers(1, 40, 3).tolist(),
    )
    a, b = (integers(random, s).astype(dtype) for s in ((m, k), (n, k)))
    sums, staged = "i4" if dtype == "i1" else "f4", random.random() < 0.5

    def kernel(x, w, y):
        row = tile.block_idx() * rows
        for column in tile.range(0, w.shape[0], columns):
            acc = tile.zeros_acc([rows, columns], sums)
            for step in tile.range(0, x.shape[1], depth):
                left = tile.copy_in(x, [row, step], [rows, depth], L1 if staged else L0A)
                right = tile.copy_in(w, [column, step], [columns, depth], L0B).T
                tile.matmul_acc(acc, tile.copy(left, location=L0A) if staged else left, right)
            tile.copy_out(acc, y, [row, column])

    specs = qcc.Spec(("m", "k"), dtype), qcc.Spec(("n", "k"), dtype), qcc.Spec(("m", "n"), sums)
    options = {"target": target, "simulate": str(target).startswith("sm_")}
    program = tile.jit(kernel).compile(*specs, blocks=lambda m: tile.ceildiv(m, rows), **options)
    c = fenced(np.zeros((m, n), sums))
    assert program(fenced(a), fenced(b), c) is None
    assert_same_bits(c, product(a, b.T).astype(sums), signed_zeros=False)


def attention(q_gm, k_gm, v_gm, out):
    q = tile.copy_in(q_gm, [0, 0], [8, 16], L0A)
    top, total, acc = tile.full([8, 1], -np.inf, "f4"), 0.0, tile.zeros_acc([8, 16], "f4")
    for step in tile.range(0, k_gm.shape[0], 16):
        scores = tile.copy(q @ tile.copy_in(k_gm, [step, 0], [16, 16], L0B).T, location=UB)
        higher = tile.maximum(top, scores.max(axis=1, keepdims=True))
        weights, fading = tile.exp(scores - higher), tile.exp(top - higher)
        left = tile.copy(tile.copy(weights, location=L1), location=L0A)
        acc = acc * fading + left @ tile.copy_in(v_gm, [step, 0], [16, 16], L0B)
        top, total = higher, total * fading + weights.sum(axis=1, keepdims=True)
    tile.copy_out(acc / total, out, [0, 0])


def attention_case(random):
    q, k, v = (random.normal(size=(rows, 16)).astype("f4") for rows in (8, 48, 48))
    weights = np.exp(q.astype("f8") @ k.T)
    return (q, k, v, np.zeros((8, 16), "f4")), weights @ v / weights.sum(1, keepdims=True)


def test_several_carried_tiles_and_reductions(anywhere, random):
    arrays, expected = attention_case(random)
    assert abs(launch(attention, 1, *arrays, target=anywhere) - expected).max() < 1e-5


@pytest.mark.slow
def test_every_stage_of_a_kernel_evaluates_and_compiles(tmp_path, random):
    arrays, expected = attention_case(random)
    tile.jit(attention).compile(*(a[:, :15] if a is arrays[-1] else a for a in arrays)).dump(
        tmp_path
    )
    for number, path in enumerate(sorted(tmp_path.glob("*.mlir"))):
        assert text.show(text.load(path)) == path.read_text()
        out = np.zeros((8, 15), "f4")
        qcc.compile(path)(*arrays[:3], out) if number % 5 == 0 else qcc.evaluate(
            path, *arrays[:3], out
        )
        assert abs(out - expected[:, :15]).max() < 1e-5, path


def test_a_kernel_sees_its_own_stores_in_order(anywhere):
    def kernel(x):
        first = tile.copy_in(x, [0], [100])
        for _ in tile.range(3):
            tile.copy_out(tile.copy_in(x, [0], [100])[::-1] + 1, x, [0])
        tile.copy_out(first, x, [100])

    x = np.arange(200, dtype="i4")
    assert launch(kernel, 1, x, target=anywhere).tolist() == [*range(102, 2, -1), *range(100)]


def test_carried_tiles_that_read_each_other(anywhere, random):
    def kernel(x, y):
        a, state = tile.copy_in(x, [0, 0], [9, 9]), {"b": tile.zeros([9, 9], "i4")}
        for k in tile.range(8, 0, -2):
            a, state["b"] = a.T + state["b"], a - tile.copy(a, [k, 0], [1, 9])
        tile.copy_out(a * 2 + state["b"], y, [0, 0])

    a, b = (x := integers(random, (9, 9)).astype("i4")), 0
    for k in range(8, 0, -2):
        a, b = a.T + b, a - a[k]
    assert_same_bits(launch(kernel, 1, x, np.zeros_like(x), target=anywhere), a * 2 + b)


def test_a_loop_that_does_not_run_and_a_changing_number_of_blocks():
    @tile.jit
    def column_sums(x, y):
        for column in tile.range(tile.block_idx() * 4, x.shape[1], tile.block_num() * 4):
            total = tile.full([4], 1, "f4")
            for row in tile.range(x.shape[0]):
                total += tile.copy_in(x, [row, column], [4])
            tile.copy_out(total, y, [column])

    for rows, blocks in ((3, 2), (5, 3), (0, 1), (4, 9)):
        x, y = np.arange(rows * 21, dtype="f4").reshape(rows, 21), np.zeros(42, "f4")
        column_sums[blocks](x, y[::2])
        assert_same_bits(y[::2], x.sum(0) + 1)
    assert len(column_sums.programs) == 2


def counter(x):
    count, a = 0, tile.copy_in(x, [0], [4])
    for _ in tile.range(3):
        count += 1
    tile.copy_out(a * count, x, [0])


def offset(x):
    at = tile.block_idx()
    for _ in tile.range(3):
        tile.copy_out(tile.zeros([2], "f4"), x, [at])
        at += 2


def swap(x):
    a, b = tile.copy_in(x, [0], [4]), tile.zeros([4], "f4")
    for _ in tile.range(3):
        a, b = b, a
    tile.copy_out(a, x, [0])


def previous(x):
    a = tile.copy_in(x, [0], [4])
    for _ in tile.range(3):
        before, a = a, a + 1
    tile.copy_out(before, x, [0])


def first_time(x):
    a, scale = tile.copy_in(x, [0], [4]), 2
    for _ in tile.range(3):
        a, scale = a * scale, 3
    tile.copy_out(a, x, [0])


def leaked(x):
    for k in tile.range(3):  # noqa: B007
        pass
    tile.copy_out(tile.zeros([2], "f4"), x, [k])


def broken(x):
    for k in tile.range(3):
        tile.copy_out(tile.zeros([2], "f4"), x, [k])
        break


def maybe_never(x):
    scale = 1
    for _ in tile.range(tile.block_idx()):
        scale = 2
    tile.copy_out(tile.full([2], scale, "f4"), x, [0])


def collected(x):
    tiles = []
    for k in tile.range(3):
        tiles.append(tile.copy_in(x, [k], [1]))
    tile.copy_out(tiles[0], x, [0])


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (counter, "`count` changes"),
        (offset, "iterations of this tile.range loop differ"),
        (swap, "`a` changes"),
        (previous, "no value here"),
        (first_time, "iterations of this tile.range loop differ"),
        (leaked, "loop that has ended"),
        (broken, "`break`"),
        (maybe_never, "`scale` is set inside"),
        (collected, "tiles.* changes"),
    ],
)
def test_what_a_loop_cannot_carry_is_refused(kernel, message):
    with pytest.raises(qcc.Error, match=rf"test_tile.py:\d+.*{message}"):
        tile.jit(kernel)[2](np.zeros(8, "f4"))


def tiles(x, *forms):
    return [tile.copy_in(x, [0, 0], shape, where).to(dtype) for shape, where, dtype in forms]


A, B = ([4, 8], L0A, "f2"), ([8, 4], L0B, "f2")


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda x: tile.matmul(x, *tiles(x, B)), TypeError, "input must be a LocalTensor"),
        (lambda x: tiles(x, A)[0] @ np.ones((8, 4)), TypeError, "other must be a LocalTensor"),
        (lambda x: tile.matmul(*tiles(x, A, B), 1.0), TypeError, "bias must be a LocalTensor"),
        (lambda x: tile.matmul(*tiles(x, ([8], L0A, "f2"), B)), RuntimeError, "2-D"),
        (lambda x: tile.matmul(*tiles(x, B, A)), RuntimeError, "must be in L0A"),
        (lambda x: tile.matmul(*tiles(x, A, ([4, 4], L0B, "f2"))), RuntimeError, "8 and 4 differ"),
        (lambda x: tile.matmul(*tiles(x, A, ([8, 4], L0B, "f4"))), RuntimeError, "one dtype"),
        (lambda x: tile.matmul(*tiles(x, A, B), hf32=True), RuntimeError, "hf32"),
        (lambda x: tile.matmul(*tiles(x, A, B, ([4], UB, "f4"))), RuntimeError, "must be in BT"),
        (lambda x: tile.matmul(*tiles(x, A, B, ([5], BT, "f4"))), RuntimeError, "as long as"),
        (lambda x: tile.matmul(*tiles(x, A, B, ([4], BT, "i4"))), RuntimeError, "bias of float32"),
        (lambda x: tile.matmul_acc(*tiles(x, ([4, 4], UB, "f4"), A, B)), RuntimeError, "in L0C"),
        (lambda x: tile.copy_in(x, [0, 0], [4, 4], L0C), RuntimeError, "global memory to L0C"),
        (lambda x: tile.copy(*tiles(x, ([4], UB, "f4")), location=L0A), RuntimeError, "UB to L0A"),
        (lambda x: tile.copy_out(*tiles(x, A), x, [0, 0]), RuntimeError, "L0A to global"),
        (lambda x: tile.copy_out(tile.zeros([4], "f2"), x, [0, 0]), RuntimeError, r"\.to\("),
        (lambda x: tile.copy_in(x, [0], [4, 4]), RuntimeError, "needs 2 offsets"),
        (lambda x: tile.copy_in(x, [0, 0], [tile.block_idx(), 4]), RuntimeError, "static"),
        (lambda x: tile.copy_in(x, [0.5, 0], [4, 4]), TypeError, "offset must be an integer"),
        (lambda x: (tile.block_idx() - 1) // 2, ValueError, "surely not negative"),
        (lambda x: 1 if tile.block_idx() else 0, TypeError, "only known at run time"),
        (lambda x: x + 1, TypeError, "tile.copy_in"),
    ],
)
def test_refusals_name_the_line(body, error, message):
    line = inspect.getsourcelines(body)[1]
    with pytest.raises(error, match=f"test_tile.py:{line}: .*{message}") as caught:
        tile.jit(body)[2](np.zeros((8, 8), "f4"))
    assert isinstance(caught.value, qcc.Error)


@pytest.mark.parametrize(("target", "side"), [("sm_80", 256), ("host", 8192)])
def test_tiles_that_do_not_fit_are_listed(target, side):
    def kernel(x):
        acc = tile.zeros_acc([side, side], "f4")
        for k in tile.range(4):
            acc = acc + tile.copy_in(x, [k, 0], [side, side])
        tile.copy_out(acc, x, [0, 0])

    listed = rf"test_tile.py:\d+: float32\({side}, {side}\) in UB, {4 * side * side} bytes"
    with pytest.raises(qcc.Error, match=listed):
        tile.jit(kernel).compile(qcc.Spec(("m", "n"), "f4"), target=target)


def test_an_accumulator_cannot_overflow():
    arrays = tile_gemm.inputs(1, 2**17 + 256, 1)
    with pytest.raises(ValueError, match="overflow int32"):
        tile_gemm.gemm[1](*arrays, np.zeros((1, 1), "f4"))


def test_what_is_written_must_be_writable_and_apart():
    @tile.jit
    def move(x, y):
        tile.copy_out(tile.copy_in(x, [0], [4]), y, [0])

    x = np.zeros(4, "f4")
    with pytest.raises(ValueError, match=r"'y', which the kernel writes, overlaps argument 'x'"):
        move(x, x)
    with pytest.raises(ValueError, match="read-only"):
        move(x, np.broadcast_to(x.copy(), 4))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("L0A>", "UB>", "must be in L0A"),
        ("BT>", "L0C>", "cannot move"),
        ('s = ["c_gm"]', "s = []", "updates"),
    ],
)
def test_the_verifier_keeps_the_rules(old, new, message, tmp_path):
    arrays = [np.zeros(shape, "f4") for shape in ((64, 128), (128, 256), 256, (64, 256))]
    (tmp_path / "k.mlir").write_text(tile.jit(gemm).compile(*arrays).ir().replace(old, new))
    with pytest.raises(qcc.Error, match=message):
        qcc.compile(tmp_path / "k.mlir")


def test_hf32_uses_tensor_cores(tmp_path):
    arrays = [np.zeros(shape, "f4") for shape in ((64, 128), (128, 256), (64, 256))]
    for kernel, wanted in ((tile_matmul.with_hf32, "HMMA"), (tile_matmul.with_operator, "FFMA")):
        (code,) = assemble(kernel.compile(*arrays, target="sm_80"), tmp_path).values()
        assert {op[:4] for op in opcodes(code.sass)} & {"HMMA", "FFMA"} == {wanted}


def test_buffers_share_space_by_liveness():
    def kernel(x):
        a = tile.copy_in(x, [0, 0], [32, 32])
        for _ in range(8):
            left, right = (tile.copy(tile.copy(a, location=L1), location=to) for to in (L0A, L0B))
            a = tile.copy(left @ right, location=UB)
        tile.copy_out(a, x, [0, 0])

    placed = tile.jit(kernel).compile(np.zeros((32, 32), "f4"), target="sm_80").ir("place-buffers")
    assert len(set(re.findall(r"vec.place \[(\d+)", placed))) < 5 < placed.count("vec.place")


@pytest.mark.slow
def test_the_examples_and_the_command(tmp_path, monkeypatch):
    tile_matmul.main()
    tile_gemm.main()
    tile_attention.main()
    tile_experts.main()
    monkeypatch.chdir(tmp_path)
    a, b = np.ones((64, 128), "f4"), np.ones((128, 256), "f4")
    np.savez("in.npz", a_gm=a, b_gm=b, c_gm=np.zeros((64, 256), "f4"))
    assert main(["run", f"{tile_matmul.__file__}:with_operator", "in.npz", "-o", "c.npy"]) == 0
    assert_same_bits(np.load("c.npy"), a @ b)


def test_the_example_of_attention(anywhere):
    q, k, v = tile_attention.inputs(heads=2, kv_heads=1, queries=35, keys=100, head_dim=8)
    kernel, grid = tile_attention.attention.__wrapped__, tile_attention.grid(2, 35)
    out = launch(kernel, grid, q, k, v, np.zeros_like(q), target=anywhere)
    scores = np.where(np.tri(35, 100, 65, bool), q.astype("f8") @ k.mT / 8**0.5, -np.inf)
    np.testing.assert_allclose(out, softmax(scores) @ v, atol=1e-5)


def test_the_example_of_experts(anywhere):
    options = {"target": anywhere, "simulate": anywhere == "sm_80"}
    kernel = tile.jit(tile_experts.experts.__wrapped__, **options)
    arrays = tile_experts.inputs(tokens=30, count=3, top=2, hidden_size=8, intermediate_size=70)
    actual = tile_experts.mixture(kernel, *arrays)
    np.testing.assert_allclose(actual, tile_experts.reference(*arrays), atol=1e-5)


def _through_a_generator(count):
    yield from tile.range(count)


def _repeat(count, body):
    for _ in tile.range(count):
        body()


@pytest.mark.parametrize(
    "steps",
    [
        lambda: list(tile.range(8)),
        lambda: zip(tile.range(4), [1, 1, 2, 2], strict=False),
        lambda: itertools.product(tile.range(2), tile.range(4)),
        lambda: _through_a_generator(8),
    ],
)
def test_only_a_for_may_drive_a_loop(steps):
    def kernel(y):
        for _ in steps():
            tile.copy_out(tile.zeros([1], "int32"), y, [0])

    with pytest.raises(qcc.Error, match="directly in a `for`"):
        tile.jit(kernel)(np.zeros(1, np.int32))


def test_a_number_that_changes_in_a_callers_frame_or_in_slots_is_refused():
    class Counter:
        __slots__ = ("value",)

    def kernel(y):
        counter = Counter()
        counter.value = 0
        _repeat(8, lambda: setattr(counter, "value", counter.value + 1))
        tile.copy_out(tile.full([1], counter.value, "int32"), y, [0])

    with pytest.raises(qcc.Error, match=r"counter\.value` changes"):
        tile.jit(kernel)(np.zeros(1, np.int32))


@pytest.mark.parametrize("target", ["host", "sm_80"])
def test_a_kernel_may_overwrite_its_own_output(target):
    @tile.jit(target=target, simulate=target != "host")
    def kernel(x, y):
        values = tile.copy_in(x, [0], [64])
        tile.copy_out(values, y, [0])
        tile.copy_out(values + 1, y, [4])

    kernel(np.arange(64, dtype="f4"), y := np.zeros(68, "f4"))
    assert y.tolist() == [*range(4), *range(1, 65)]
