"""The GPU targets, with no GPU: the PTX is simulated, and assembled by ptxas."""

import re
from collections import Counter

import numpy as np
import pytest

import qcc
from tests.support import graphs
from tests.support.data import assert_same_bits, assert_within_bound, gelu_tanh, integers, product
from tests.support.gpu import GPUS, assemble, main_loop, opcodes, simulated
from tests.support.graphs import matmul, pick
from tests.support.lowering import dumped, final_ir


def gelu_layer(w, dtype="float32"):
    scale = np.linspace(1e-5, 3e-5, w.shape[1], dtype=np.float32)

    def layer(x, x_scale):
        y = matmul(x, w).astype("float32") * scale * x_scale[:, None] + np.float32(0.25)
        return gelu_tanh(y) if isinstance(y, np.ndarray) else qcc.gelu(y, "tanh").astype(dtype)

    return layer, qcc.Spec(("m", len(w)), "int8"), qcc.Spec(("m",), "float32")


@pytest.mark.parametrize("target", GPUS)
def test_the_layer_in_every_variant(target, random):
    layer, *specs = gelu_layer(integers(random, (200, 300)))
    limits = qcc.Schedule(
        {"kernel0": {"medium": {"max_rows": 100}, "wide": {"tile": (128, 256, 64)}}}
    )
    program = simulated(layer, *specs, target=target, schedule=limits)
    for m, variant in ((1, "small"), (19, "small"), (70, "medium"), (131, "wide")):
        x, x_scale = integers(random, (m, 200)), random.uniform(0.5, 1, m).astype(np.float32)
        assert_within_bound(program(x, x_scale), layer(x, x_scale))
        assert f"layer_kernel0_{variant}" in program._call.statistics
    assert program(x[:0], x_scale[:0]).shape == (0, 300)


def test_interior_and_edge_tiles_give_the_same_bits(random):
    w, row = np.tile(integers(random, (64, 1)), 75), integers(random, (1, 64))
    program = simulated(
        lambda x: qcc.gelu((x @ w).astype("float32") * 1e-5), qcc.Spec(("m", 64), "int8")
    )
    assert (
        len({value for m in (1, 70) for value in program(np.tile(row, (m, 1))).ravel().tolist()})
        == 1
    )


def random_options(random):
    warps, ways = [int(random.integers(1, 3)) for _ in "mn"], pick(random, [1, 2])
    tile = [
        16 * warps[0] * random.integers(1, 4),
        8 * warps[1] * ways * pick(random, [2, 4]),
        32 * random.integers(1, 4),
    ]
    block = [tile[0], tile[1] * random.integers(1, 3), tile[2] * random.integers(1, 3)]
    stage = pick(random, [["lhs", "rhs"], ["lhs", "rhs"], ["lhs"], ["rhs"], []])
    return {
        "tile": list(map(int, tile)), "block": list(map(int, block)), "warps": warps,
        "interleave": ways, "stage": stage, "stages": int(random.integers(1, 4)) if stage else 1,
        "group": pick(random, [1, 2, 3]),
    }  # fmt: skip


@pytest.mark.seeds(12)
def test_random_shapes_types_and_schedules(seed, random, tmp_path):
    sizes = {name: int(random.integers(1, pick(random, [5, 100]))) for name in "mn"}
    sizes["k"] = pick(random, [int(random.integers(1, 500)), 16 * int(random.integers(1, 30))])
    constant, flipped = random.random(2) < 0.5
    free = [name for name in ("m" if constant else "mkn") if random.random() < 0.5]
    operands = [
        (axes, pick(random, ["int8", "uint8"])) for axes in ("mk", "nk" if flipped else "kn")
    ]

    def draw():
        return [integers(random, [sizes[a] for a in axes], dtype) for axes, dtype in operands]

    def function(a, b):
        b = w if constant else b
        return matmul(a, b.T if flipped else b)

    w = draw()[1]
    specs = [
        qcc.Spec([a if a in free else sizes[a] for a in axes], dtype) for axes, dtype in operands
    ]
    variants = {"small": {"max_rows": 0}, "medium": {"max_rows": 0}, "wide": random_options(random)}
    schedule = qcc.Schedule({"kernel0": variants}) if seed % 4 else None
    program = simulated(function, *specs, target=GPUS[seed % 2], schedule=schedule)
    assemble(program, tmp_path)
    for _ in range(3):
        a, b = draw()
        assert_same_bits(program(a, b), function(a, b))
        sizes |= {name: int(random.integers(pick(random, [3, 70, 150]))) for name in free}


@pytest.mark.seeds(8)
def test_random_prologues_epilogues_and_views(seed, random, tmp_path):
    m, k, n = map(int, random.integers(1, 60, 3))
    w, x = integers(random, (k, n)), integers(random, (m, k))
    column, full = (random.normal(size=shape).astype(np.float32) for shape in ((m, 1), (m, n)))
    before, after = graphs.prologue(random, k), graphs.epilogue(random, n)
    view = graphs.views(random, full, seed % 3)

    def layer(x, column, full):
        return view(after(matmul(before(x), w), column, full))

    program = simulated(layer, x, column, full, target=GPUS[seed % 2])
    assemble(program, tmp_path)
    with np.errstate(all="ignore"):
        assert_same_bits(program(x, column, full), layer(x, column, full), signed_zeros=False)


def test_batches_several_contractions_and_chains(random):
    gate, up, down = (
        integers(random, (160, 40)),
        integers(random, (2, 160, 40)),
        integers(random, (40, 8)),
    )

    def block(x):
        hidden = (matmul(x, gate) >> 9) * (matmul(x, gate[::-1]) >> 9) + matmul(x, up)
        return matmul(hidden.astype("int8"), down), matmul(x, x.mT)

    x = integers(random, (2, 21, 160))
    for actual, expected in zip(simulated(block, x)(x), block(x), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.slow
def test_every_dump_evaluates_and_compiles_to_the_same_ptx(tmp_path, random):
    w, x = integers(random, (600, 20)), integers(random, (9, 600))
    program = simulated(lambda x: x @ w - 3, x)
    program.dump(tmp_path)
    for path in tmp_path.glob("*.mlir"):
        assert_same_bits(qcc.evaluate(path, x), product(x, w) - 3)
        assert_same_bits(qcc.compile(path, simulate=True)(x), product(x, w) - 3)
    assert next(tmp_path.glob("*.ptx")).read_text() == program.assembly


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("vec.barrier", ""),
        (r"pending (\d)", r"pending 1\1"),
        (r"count 16 first \[.*\]", "count 16"),
    ],
)
@pytest.mark.sweep("old", "new")
def test_the_simulator_catches_a_fault_planted_in_the_ir(old, new, tmp_path, random):
    w, x = integers(random, (1024, 64)), integers(random, (40, 1024))
    last = dumped(simulated(lambda x: x @ w, x), tmp_path, "outline")["outline"]
    last.write_text(re.sub(old, new, last.read_text()))
    with pytest.raises(qcc.Error, match="simulator found a fault"):
        qcc.compile(last, simulate=True)(x)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
@pytest.mark.parametrize("target", GPUS)
@pytest.mark.slow
def test_memory_is_used_well(target, dtype, random):
    layer, *specs = gelu_layer(integers(random, (512, 256)), dtype)
    schedule = qcc.Schedule(
        {
            "kernel0": {
                "medium": {"max_rows": 96},
                "small": {"max_rows": 16},
                "wide": {"tile": (128, 256, 64)},
            }
        }
    )
    program = simulated(layer, *specs, target=target, schedule=schedule)
    for m in (16, 64, 128):
        program(integers(random, (m, 512)), np.ones(m, np.float32))
        (counted,) = program._call.statistics.values()
        assert counted.shared_wavefronts > 0 == counted.bank_conflicts
        assert 32 * counted.global_sectors <= 1.1 * counted.global_bytes


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.slow
def test_the_sass_of_a_large_layer(target, tmp_path):
    layer, *specs = gelu_layer(np.ones((4096, 4096), np.int8), "float16")
    program = qcc.compile(layer, *specs, target=target)
    kernels = assemble(program, tmp_path)
    assert len(kernels) == 3 and not any(kernel.spills for kernel in kernels.values())
    wide = kernels["layer_kernel0_wide"].sass
    loop = Counter(op.split(".")[0] for op in main_loop(wide))
    assert loop["IMMA"] == 4 * loop["LDSM"] >= 64 and loop["BAR"] == loop["BRA"] == 1
    assert loop.total() <= 2 * loop["IMMA"]  # an IMMA takes at least four issue slots
    moves = {op for op in opcodes(wide) if op.startswith(("STG", "LDGSTS"))}
    assert all(".128" in op for op in moves), moves
    assert "CALL" not in wide
    blocks = re.search(r'"kernel0_small".* tasks \[(\d+)\*', final_ir(program))
    assert int(blocks[1]) >= 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tile": (128, 256, 128), "stages": 4}, r"196608 bytes of shared memory.*101376"),
        ({"tile": (256, 256, 32), "warps": (2, 2)}, "registers a thread"),
        ({"tile": (128, 128, 32), "warps": (8, 8)}, "exceed 1024 threads"),
        ({"tile": (48, 64, 32), "warps": (2, 2)}, "a multiple of"),
        ({"epilogue": (16, 8)}, "not an option on a GPU"),
    ],
)
def test_a_schedule_beyond_the_gpu_is_refused(options, message):
    layer, *specs = gelu_layer(np.ones((512, 512), np.int8))
    with pytest.raises(qcc.Error, match=message):
        qcc.compile(layer, *specs, target="sm_80", schedule=qcc.Schedule({"*": {"wide": options}}))


def test_a_grid_beyond_cudas_limit_is_refused():
    program = simulated(lambda a: a @ a.T, qcc.Spec(("m", 0), "int8"))
    with pytest.raises(qcc.Error, match="blocks at these sizes, and CUDA allows 2147483647"):
        program(np.zeros((2**23, 0), np.int8))


def test_only_a_gpu_target_is_simulated():
    with pytest.raises(qcc.Error, match="needs a GPU target"):
        qcc.compile(lambda x: x, qcc.Spec(3, "int8"), simulate=True)


def test_neighbouring_byte_loads_are_not_widened_past_the_end(random):
    x = integers(random, 54)
    w = integers(random, (54, 2))
    assert_same_bits(simulated(lambda x: (x[::-1] + 1) @ w, x)(x), product(x[::-1] + 1, w))
