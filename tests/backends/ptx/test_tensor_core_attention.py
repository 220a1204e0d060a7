"""Attention and tile kernels whose tiles stay in registers."""

import numpy as np
import pytest

import qcc
from qcc import tile
from qcc.cli import main
from tests.frontend.builders.test_attention import reference
from tests.support.data import BF16, assert_same_bits, integers, product
from tests.support.gpu import assemble, opcodes, simulated
from tests.support.graphs import pick
from tests.support.lowering import dumped

WGMMA = qcc.Schedule({"attention": {"wide": {"atom": "wgmma.n128.bf16"}}})


def ran(program):
    return " ".join(
        name for each in program._call.statistics.values() for name in each.instructions
    )


def assert_attends(program, q, k, v, *masks, **options):
    actual, expected = program(q, k, v, *masks), reference(q.astype(float), k, v, *masks, **options)
    np.testing.assert_allclose(
        actual.astype(float), expected, atol=2e-2 if q.dtype == BF16 else 3e-3
    )


@pytest.mark.seeds(16)
def test_random_attention(seed, random):
    dtype, depth, width = pick(random, ["f2", BF16]), *(pick(random, [8, 20, 64, 80]) for _ in "kv")
    kv_heads, group = int(random.integers(1, 3)), pick(random, [1, 3, 4])
    options = pick(random, [{}, {"causal": True}, {"window": 37}, {"softcap": 2.0, "causal": True}])
    options = (
        options | {"sinks": random.normal(size=kv_heads * group).astype("f4")}
        if seed % 3
        else options
    )
    kinds = [[], ["bool"], ["float32"]][seed // 2 % 3]
    shapes = (kv_heads * group, "n", depth), (kv_heads, "m", depth), (kv_heads, "m", width)
    specs = [*(qcc.Spec(s, dtype) for s in shapes), *(qcc.Spec(("n", "m"), k) for k in kinds)]

    def attend(q, k, v, *masks):
        return qcc.attention(q, k, v, mask=next(iter(masks), None), **options)

    program = simulated(attend, *specs, target=["sm_80", "sm_90a"][seed % 2])
    for n, m in (1, 290), (7, 3), (45, 70), (2, 0):
        sizes = {"n": n, "m": m}
        arrays = [random.normal(size=[sizes.get(s, s) for s in shape]) for shape in shapes]
        masks = [random.integers(2, size=(n, m)).astype(kind) for kind in kinds]
        assert_attends(program, *(array.astype(dtype) for array in arrays), *masks, **options)
        assert len(program.launches(**sizes)) == 1 and ("mma.sync" in ran(program) or not m)


@pytest.mark.sweep("depth")
@pytest.mark.parametrize("depth", [64, 96, 128, 256])
def test_by_wgmma(depth, random, tmp_path):
    q, k, v = (random.normal(size=(1, n, depth)).astype(BF16) for n in (130, 200, 200))
    program = simulated(lambda *x: qcc.attention(*x, causal=True), q, k, v, schedule=WGMMA)
    assert_attends(program, q, k, v, causal=True)
    assert "wgmma" in ran(program) and "mma.sync" not in ran(program)
    for dump in dumped(program, tmp_path, "tile", "outline").values():
        assert_attends(lambda *x, dump=dump: qcc.evaluate(dump, *x), q, k, v, causal=True)


def test_wgmma_is_refused_for_other_operands():
    x = qcc.Spec((1, 32, 64), "float16")
    with pytest.raises(qcc.Error, match=r"its atom is one of wgmma\.n64\.f16"):
        simulated(qcc.attention, x, x, x, schedule=WGMMA)


def test_views_that_no_copy_can_move(random):
    q, k, v = (
        random.normal(size=shape).astype("f2") for shape in ((2, 20, 35), *[(2, 32, 50)] * 2)
    )

    def views(q, k, v):
        return q[..., 3:], k.swapaxes(1, 2), v.swapaxes(1, 2)[:, ::-1]

    program = simulated(lambda *x: qcc.attention(*views(*x)).swapaxes(0, 1), q, k, v)
    np.testing.assert_allclose(
        program(q, k, v).swapaxes(0, 1), reference(*views(q, k, v)), atol=3e-3
    )


@pytest.mark.parametrize(("dtype", "value"), [("f2", 6e4), (BF16, 3e38)])
def test_extreme_scores_and_values(dtype, value, random):
    q, k = (random.normal(size=(1, n, 16)).astype(dtype) * 60 for n in (12, 200))
    q[0, 0], v = 0, np.full((1, 200, 16), value, dtype)
    mask = np.where(np.arange(200) < 90, np.finfo("f4").min, 0).astype("f4")
    for rows in q[:, :1], q:
        program = simulated(lambda q, k, v: qcc.attention(q, k, v, mask=mask), rows, k, v)
        np.testing.assert_allclose(program(rows, k, v).astype(float), value, rtol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("schedule", [None, WGMMA])
def test_the_sass_of_a_long_sequence(schedule, tmp_path):
    x = qcc.Spec((8, 4096, 128), BF16)
    program = simulated(lambda *x: qcc.attention(*x, causal=True), x, x, x, schedule=schedule)
    (report,) = assemble(program, tmp_path).values()
    names = {name.partition(".")[0] for name in opcodes(report.sass)}
    assert {"HGMMA" if schedule else "HMMA", "LDGSTS", "SHFL", "MUFU"} <= names
    assert "STS" not in names and not report.spills and "serialized" not in report.log


@tile.jit
def gemm(x, w, out):
    row, acc = tile.block_idx() * 64, tile.zeros([64, 64], out.dtype)
    for k in tile.range(0, x.shape[1], 64):
        a, b = tile.copy_in(x, [row, k], [64, 64]), tile.copy_in(w, [0, k], [64, 64])
        acc = tile.dot(a, b.T, acc)
    tile.copy_out(acc, out, [row, 0])


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
def test_a_tile_kernel_is_pipelined(dtype, random):
    x, w = (integers(random, (n, 208)) // 16 for n in (70, 50))
    out = np.empty((70, 50), "int32" if dtype == "int8" else "float32")
    arrays = x.astype(dtype), w.astype(dtype), out
    program = gemm.compile(*arrays, blocks=2, target="sm_80", simulate=True)
    program(*arrays)
    assert_same_bits(out, product(x, w.T).astype(out.dtype))
    assert "cp.async.wait_group 1" in program.assembly.replace("\t", "") and "st.shared" not in ran(
        program
    )


def test_a_schedule_for_a_stage_is_followed():
    specs = *[qcc.Spec((64, 256), "float16")] * 2, qcc.Spec((64, 64), "float32")
    schedule = qcc.Schedule({"*": {"wide": {"tile": (32, 32, 16)}}})
    program = gemm.compile(*specs, target="sm_80", schedule=schedule)
    assert "tile.tile<32x32xf32" in program.ir("tile")


@tile.jit
def flash(q, k, v, out):
    queries = tile.copy_in(q, [0, 0], [32, 32])
    top, total = tile.full([32, 1], -1e30, "float32"), tile.zeros([32, 1], "float32")
    acc = tile.zeros([32, 32], "float32")
    for key in tile.range(0, k.shape[0], 48):
        scores = tile.dot(queries, tile.copy_in(k, [key, 0], [48, 32]).T) * 32**-0.5
        with tile.when(key + 48 > k.shape[0]):
            scores = tile.where(key + tile.arange(48) < k.shape[0], scores, -np.inf)
        new = tile.maximum(top, scores.max(axis=1, keepdims=True))
        rescale, weights = tile.exp(top - new), tile.exp(scores - new)
        top, total = new, total * rescale + weights.sum(axis=1, keepdims=True)
        acc = tile.dot(weights.to(v.dtype), tile.copy_in(v, [key, 0], [48, 32]), acc * rescale)
    tile.copy_out(acc / total, out, [0, 0])


def test_a_users_attention_stays_in_registers(random):
    q, k, v = (random.normal(size=(n, 32)).astype("f2") for n in (30, 170, 170))
    out = np.empty((30, 32), "f4")
    program = flash.compile(q, k, v, out, target="sm_80", simulate=True)
    program(q, k, v, out)
    np.testing.assert_allclose(out, reference(q[None], k[None], v[None])[0], atol=2e-3)
    assert "cp.async" in ran(program) and "st.shared" not in ran(program)


@pytest.mark.parametrize(("window", "keys"), [(600, 667), (None, 4100)])
def test_a_few_queries_have_the_bits_of_each_alone(window, keys, random):
    specs = qcc.Spec((2, "n", 16), "f2"), *[qcc.Spec((1, "m", 16), "f2")] * 2
    program = simulated(lambda *qkv: qcc.attention(*qkv, causal=True, window=window), *specs)
    q, k, v = (random.normal(size=(n, m, 16)).astype("f2") for n, m in [(2, 8), *[(1, keys)] * 2])
    assert_attends(program, q, k, v, causal=True, window=window)
    alone = program(q[:, :1], k[:, : keys - 7], v[:, : keys - 7])
    assert_same_bits(program(q, k, v)[:, :1], alone)


@pytest.mark.parametrize("queries", [1, 64])
def test_verify_allows_for_the_rounded_weights(queries, tmp_path, capsys):
    source = tmp_path / "model.py"
    source.write_text("import qcc\ndef attend(q, k): return qcc.attention(q, k, k)\n")
    inputs = "--input", f"q:bfloat16[2,{queries},64]", "--input", "k:bfloat16[2,64,64]"
    assert not main(["verify", "--target", "sm_90a", "--simulate", f"{source}:attend", *inputs])
    assert "ok" in capsys.readouterr().out
