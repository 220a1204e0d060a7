"""Exact on ragged sizes and extreme values, with any legal schedule, and within its memory."""

import numpy as np
import pytest

import qcc
from qcc import targets
from tests.support import graphs
from tests.support.data import assert_same_bits, integers, product
from tests.support.graphs import pick
from tests.support.lowering import dumped
from tests.support.machines import CPUS, call_fenced


@pytest.mark.seeds(32)
def test_random_shapes_types_and_schedules(seed, random):
    target = CPUS[seed % len(CPUS)]
    atom = (targets.find(target) if isinstance(target, str) else target).atoms[0]
    sizes = {name: int(random.integers(1, pick(random, [5, 40, 140]))) for name in "mkn"}
    constant = random.random() < 0.5
    free = [name for name in ("m" if constant else "mkn") if random.random() < 0.6]
    types = [pick(random, ["int8", "int8", "uint8"]) for _ in "ab"]
    axes = [pick(random, [order, order[::-1]]) for order in ("mk", "kn")]

    def operands():
        return [
            integers(random, [sizes[a] for a in o], t) for o, t in zip(axes, types, strict=True)
        ]

    def oriented(a, b):
        return a if axes[0] == "mk" else a.T, b if axes[1] == "kn" else b.T

    w = operands()[1]
    specs = [
        qcc.Spec([a if a in free else sizes[a] for a in o], t)
        for o, t in zip(axes, types, strict=True)
    ]
    variants = {name: graphs.schedule_options(random, atom) for name in ("small", "wide")}
    variants["small"]["max_rows"] = int(random.integers(12))
    program = qcc.compile(
        lambda a, b: qcc.matmul(*oriented(a, w if constant else b)),
        *specs,
        target=target,
        threads=1 + seed % 3,
        schedule=qcc.Schedule({"kernel0": variants}) if seed % 8 < 6 else None,
    )
    for round_ in range(6):
        a, b = operands()
        actual = call_fenced(program, a, b, at_end=round_ % 3 > 0)
        assert_same_bits(actual, product(*oriented(a, w if constant else b)))
        sizes |= {name: int(random.integers(pick(random, [3, 20, 200]))) for name in free}


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 5, 20), (20, 33)),
        ((5, 20), (3, 20, 33)),
        ((5, 20), (3, 20, 32)),
        ((2, 1, 5, 20), (3, 20, 7)),
        ((20,), (20, 33)),
        ((9, 20), (20,)),
        ((20,), (20,)),
        ((4, 0), (0, 5)),
        ((4, 3), (3, 0)),
        ((1, 1), (1, 1)),
    ],
)
@pytest.mark.sweep("left", "right", quick=3)
def test_batches_vectors_and_empty_axes(left, right, random):
    a, b = integers(random, left), integers(random, right)
    assert_same_bits(call_fenced(qcc.compile(lambda x: x @ b + 1, a), a), product(a, b) + 1)
    assert_same_bits(call_fenced(qcc.compile(lambda x: a @ x + 1, b), b), product(a, b) + 1)
    assert_same_bits(call_fenced(qcc.compile(qcc.matmul, a, b), a, b), product(a, b))


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.sweep("threads")
def test_bits_do_not_depend_on_threads_rows_or_edges(threads, random):
    w, scale = np.tile(integers(random, (300, 1)), 1001), np.float32(1e-5)
    row = integers(random, (1, 300))

    def layer(x):
        return qcc.gelu((x @ w).astype("float32") * scale, approximate="tanh")

    program = qcc.compile(layer, qcc.Spec(("m", 300), "int8"), threads=threads)
    alone = qcc.compile(layer, row, threads=1)(row)[0, 0]
    for m in (1, 5, 24, 25, 211):
        assert_same_bits(program(np.tile(row, (m, 1))), np.full((m, 1001), alone))


@pytest.mark.parametrize("m", [1, 3])
def test_an_overlapped_epilogue_runs_when_every_tile_is_short(m, random):
    a, b = integers(random, (m, 16)), integers(random, (16, 32))
    options = {"tile": (4, 8, 2), "block": (4, 32, 16), "epilogue": (1, 8), "overlap": 8}
    schedule = qcc.Schedule(
        {"kernel0": {"wide": options | {"edges": "shrink", "stationary": "lhs"}}}
    )
    program = qcc.compile(lambda x: x @ b + 1, a, target="generic", schedule=schedule)
    assert_same_bits(call_fenced(program, a), product(a, b) + 1)


def test_blocks_of_k_and_rows_in_the_default_schedule(random):
    a, b = integers(random, (230, 9001)), integers(random, (9001, 70))
    program = qcc.compile(lambda x: x @ b, qcc.Spec(("m", 9001), "int8"))
    assert_same_bits(call_fenced(program, a), product(a, b))


def test_the_longest_exact_k_is_taken_and_the_next_refused():
    program = qcc.compile(qcc.matmul, qcc.Spec((1, "k"), "int8"), qcc.Spec(("k", 1), "int8"))
    a = np.full((1, 131072), -128, np.int8)
    assert program(a[:, 1:], a.T[1:]).item() == 131071 * 128 * 128
    with pytest.raises(qcc.Error, match=r"overflow int32.*131071.*k = 131072"):
        program(a, a.T)
    with pytest.raises(qcc.Error, match=r"test_matmul.py:\d+: .*overflow int32"):
        qcc.compile(lambda x: x @ a.T, a)


def test_small_constant_weights_allow_a_longer_k(cpu):
    a, w = np.full((2, 200_000), -128, np.int8), np.full((3, 200_000), -80, np.int8)
    result = qcc.compile(lambda x: x @ w.T, a, target=cpu)(a)
    assert result.tolist() == [[200_000 * 128 * 80] * 3] * 2


@pytest.mark.seeds(8)
def test_few_rows_read_transposed_weights_in_place(seed, random):
    target, kinds = CPUS[seed % len(CPUS)], [pick(random, ["int8", "uint8"]) for _ in "ab"]
    k = pick(random, [128, 1152, 8448])
    specs = (qcc.Spec((rows, k), kind) for rows, kind in zip("mn", kinds, strict=True))
    program = qcc.compile(lambda a, b: a @ b.T, *specs, target=target)
    assert "tile.fold" in program.ir("tile")
    for m, n in ((1, 70), (3, 2), (7, 9), (30, 5)):
        a, b = integers(random, (m, k), kinds[0]), integers(random, (n, k), kinds[1])
        assert_same_bits(call_fenced(program, a, b), product(a, b.T))


@pytest.mark.parametrize("tile", [(1, 1, 8), (3, 5, 16)])
def test_an_atom_along_k_by_schedule_at_every_level(tile, random, tmp_path):
    a, b = integers(random, (4, 37)), integers(random, (7, 37))
    options = {"atom": targets.find("generic").atoms[-1].name, "tile": tile}
    schedule = qcc.Schedule({"*": {"wide": options}})
    program = qcc.compile(lambda a, b: a @ b.T, a, b, target="generic", schedule=schedule)
    assert_same_bits(call_fenced(program, a, b), product(a, b.T))
    for dump in dumped(program, tmp_path, "tile", "outline").values():
        assert_same_bits(qcc.evaluate(dump, a, b), product(a, b.T))
    with pytest.raises(qcc.Error, match="no packed weights"):
        qcc.compile(lambda a: a @ b.T, a, target="generic", schedule=schedule)
