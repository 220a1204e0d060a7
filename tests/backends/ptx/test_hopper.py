"""wgmma, fed by bulk copies and mbarriers: in the simulator, and through ptxas."""

import numpy as np
import pytest

import qcc
from qcc import simulator
from tests.support.data import assert_same_bits, integers, product
from tests.support.gpu import assemble, opcodes, simulated
from tests.support.graphs import pick
from tests.support.lowering import dumped


def using(atom, **options):
    return qcc.Schedule({"kernel0": {"wide": {"atom": atom, **options}}})


@pytest.mark.seeds(6)
def test_random_products(seed, random):
    """The floats are small integers, so that their sums are exact."""
    dtype, kind = [("int8", "s8"), ("float16", "f16"), ("bfloat16", "bf16")][seed % 3]
    m, k, n = (int(random.integers(1, most)) for most in (150, 900, 300))
    x, w = (integers(random, shape) >> 3 * (dtype != "int8") for shape in ((m, k), (n, k)))
    a, b = x.astype(dtype), w.astype(dtype)
    schedule = using(f"wgmma.n{pick(random, [128, 256])}.{kind}", stages=pick(random, [1, 2, 4]))
    program = simulated(lambda a, v: a @ (b if seed % 6 < 4 else v).T, a, b, schedule=schedule)
    assert ("cp.async.bulk" in program.assembly) == (seed % 6 < 4) and "wgmma" in program.assembly
    actual = program(a, b)
    assert_same_bits(actual, product(x, w.T).astype(actual.dtype))


W = integers(np.random.default_rng(0), (700, 130))


def layer(x):
    return x @ W + 1


def test_few_rows_keep_mma_sync_on_the_same_weights(random, tmp_path):
    schedule = qcc.Schedule({"*": {"medium": {"max_rows": 70}, "wide": {"atom": "wgmma.n128.s8"}}})
    program = simulated(layer, qcc.Spec(("m", 700), "int8"), schedule=schedule)
    for m in (3, 80):
        x = integers(random, (m, 700))
        assert_same_bits(program(x), product(x, W) + 1)
        ran = [
            name for counted in program._call.statistics.values() for name in counted.instructions
        ]
        assert any("wgmma" in name for name in ran) == (m == 80)
    for dump in dumped(program, tmp_path, "tile", "outline").values():
        assert_same_bits(qcc.evaluate(dump, x), product(x, W) + 1)
    assert "wgmma" not in simulated(layer, x).assembly


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (
            "mbarrier.try_wait.parity.shared::cta.b64",
            "setp.eq.u32 %p0, 0, 0; //",
            "in flight|uninit",
        ),
        ("mbarrier.arrive.expect_tx", "// ", "deadlock"),
        ("wgmma.wait_group.sync.aligned 0;", "", "a wgmma may still read"),
        ("wgmma.fence.sync.aligned;", "", "wgmma.fence must come"),
    ],
)
def test_the_simulator_finds_planted_faults(old, new, cause, random):
    x = integers(random, (64, 700))
    program = simulated(layer, x, schedule=using("wgmma.n128.s8"))
    program._call._module = simulator.Module(program.assembly.replace(old, new))
    with pytest.raises(qcc.Error, match=cause):
        program(x)


@pytest.mark.slow
def test_the_sass_of_a_large_layer(tmp_path):
    w, scale = np.ones((4096, 4096), np.int8), np.ones(4096, np.float32)

    def large(x):
        return qcc.gelu((x @ w).astype("float32") * scale, approximate="tanh").astype("float16")

    spec, schedule = qcc.Spec((4096, 4096), "int8"), using("wgmma.n256.s8")
    (report,) = assemble(
        qcc.compile(large, spec, target="sm_90a", schedule=schedule), tmp_path
    ).values()
    names = [name.split(".")[0] for name in opcodes(report.sass)]
    assert report.spills == 0 and {"IGMMA", "UBLKCP", "SYNCS"} <= set(names)
    # ptxas waits after each wgmma that it cannot prove safe.
    assert opcodes(report.sass).count("WARPGROUP.DEPBAR.LE") * 4 == names.count("IGMMA")


@pytest.mark.parametrize(
    "options", [{"warps": (2, 1)}, {"stage": ["lhs"]}, {"tile": (128, 128, 256), "stages": 1}]
)
def test_what_wgmma_cannot_do_is_refused(options):
    with pytest.raises(qcc.Error, match=r"wgmma.n128.s8 needs"):
        simulated(layer, qcc.Spec((200, 700), "int8"), schedule=using("wgmma.n128.s8", **options))
