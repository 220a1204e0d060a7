"""Every CPU target: natively where it can run, else under QEMU or against a model."""

import ctypes
import platform
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import qcc
from qcc import targets
from qcc.compiler import self_check
from qcc.targets import host
from tests.support import graphs
from tests.support.data import BF16, assert_same_bits, integers, product
from tests.support.machines import RUNNABLE, call_fenced, imitating
from tests.support.tools import need, shell

pytestmark = pytest.mark.usefixtures("here")

K, N = 150, 45
W = integers(np.random.default_rng(1), (K, N))
W[:, :2] = 127, -128  # with a row of 255 or 127, these saturate 16-bit sums
SPECS = qcc.Spec(("m", K), "int8"), qcc.Spec((K, N), "int8")


def operators(x, w):
    """Each kind of product. All are exact but the last."""
    nibbles, scales = (W >> 4).astype("int4"), np.full((5, N), 0.5, np.float32)
    ones = x[:, 0].astype("float32") * 0 + 1
    return (
        x @ W,
        x.view("uint8") @ w,
        x @ nibbles,
        qcc.ops.grouped_quant_matmul(x, nibbles, ones, scales, group_size=32),
        x.astype(BF16) @ W.astype(BF16),
        qcc.gelu(x.astype("float32") @ (W / 4096).astype("float32")).astype("float16"),
    )


def inputs(m):
    x = integers(np.random.default_rng(m), (m, K))
    x[:2] = np.array([[-1], [127]])[:m]
    return x, W


def check(results, x):
    exact = product(x, W), product(x.view("uint8"), W), product(x, W >> 4)
    exact += (exact[2] / 2).astype("float32"), exact[0].astype("float32")
    for result, expected in zip(results, exact, strict=False):
        assert_same_bits(result, expected)
    np.testing.assert_allclose(results[-1], qcc.gelu(exact[0] / 4096), rtol=1e-3, atol=1e-6)


MAIN = r"""
#include <stdio.h>
#include <stdlib.h>
#include "ops.h"
int main(int count, char **words) {
  enum { K = 150, N = 45 };
  int m = atoi(words[1]);
  int8_t *x = malloc((m + N) * K), *out = malloc(22 * m * N);
  size_t n = 4 * m * N, size = ops_workspace_size(m, NULL);
  if (!fread(x, (m + N) * K, 1, fopen("in", "rb"))) return 1;
  int status = ops_run(x, x + m * K, (void *)out, (void *)(out + n), (void *)(out + 2 * n),
                       (void *)(out + 3 * n), (void *)(out + 4 * n), (void *)(out + 5 * n), m,
                       malloc(size), size, NULL);
  printf("%d %s", status, status ? ops_missing_feature() : ops_target());
  return !fwrite(out, 22 * m * N, 1, fopen("out", "wb"));
}
"""


def build(architecture, names):
    compiler = f"{architecture}-linux-gnu-gcc"
    if "x86" in architecture and platform.machine() != architecture:
        pytest.skip("needs an x86 machine, whose `generic` and C library these are")
    need(compiler, f"qemu-{architecture}")
    qcc.compile(operators, *SPECS, target=names[0]).export("ops.a", targets=names[1:] and names)
    Path("main.c").write_text(MAIN)
    shell(compiler, "-static", "main.c", "ops.a")


def emulated(architecture, cpu, m):
    """What the program printed. If it ran, its results are checked."""
    x, w = inputs(m)
    Path("in").write_bytes(x.tobytes() + w.tobytes())
    printed = shell(f"qemu-{architecture}", "-cpu", cpu, "./a.out", m)
    if printed.startswith("0 "):
        data, types = Path("out").read_bytes(), ["i4", "i4", "i4", "f4", "f4", "f2"]
        parts = (np.frombuffer(data, t, m * N, 4 * m * N * n) for n, t in enumerate(types))
        check([part.reshape(m, N) for part in parts], x)
    return printed


@pytest.mark.parametrize(
    ("architecture", "names", "chosen"),
    [
        ("x86_64", ["generic", "avx2"], {"Nehalem": "0 generic", "Haswell": "0 avx2"}),
        ("x86_64", ["avx512"], {"Nehalem": "161003 avx", "Haswell": "161003 avx512f"}),
        (
            "aarch64",
            ["neon", "neon-i8mm", "neon-dot"],
            {"cortex-a72": "0 neon", "neoverse-n1": "0 neon-dot", "max": "0 neon-i8mm"},
        ),
        ("aarch64", ["neon-bf16"], {"neoverse-n1": "161003 i8mm", "max": "0 neon-bf16"}),
        ("aarch64", ["neon-dot"], {"cortex-a72": "161003 dotprod"}),
    ],
    ids=["x86", "x86-lacking", "arm", "arm-bf16", "arm-lacking"],
)
@pytest.mark.slow
def test_an_object_runs_the_best_target_or_names_what_is_missing(architecture, names, chosen):
    build(architecture, names)
    for cpu, printed in chosen.items():
        assert [emulated(architecture, cpu, m) for m in (1, 7, 75)] == [printed] * 3


@pytest.mark.seeds(3)
@pytest.mark.parametrize("name", ["avx512-bf16", "neon-bf16"])
def test_bfloat16_dot_products(name, seed, random):
    """They run on a CPU that has them, and are otherwise spelled out."""
    k, n = map(int, random.integers(1, 150, 2))
    w, x = (random.integers(-99, 99, shape).astype(BF16) for shape in ((k, n), (23, k)))
    target, spec = (
        imitating(name) if host.missing(targets.find(name)) else name,
        qcc.Spec(("m", k), BF16),
    )

    def layer(x, v):
        return x @ (v if seed % 2 else w)

    assert {"avx512-bf16": "vdpbf16ps", "neon-bf16": "bfmmla"}[name] in qcc.compile(
        layer, spec, w, target=name
    ).assembly
    program = qcc.compile(layer, spec, w, target=target)
    for m in 1, 23:
        assert np.array_equal(call_fenced(program, x[:m], w), x[:m].astype(float) @ w.astype(float))


LINEAR = r"""
#include <stdio.h>
#include <stdlib.h>
#include "f.h"
int main(void) {
  static float x[9 * 256], y[5][9 * 20];
  size_t size = f_workspace_size(NULL);
  if (!fread(x, sizeof x, 1, fopen("in", "rb"))) return 1;
  if (f_run(x, y[0], y[1], y[2], y[3], y[4], malloc(size), size, NULL)) return 1;
  return !fwrite(y, sizeof y, 1, fopen("out", "wb"));
}
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["neon", "neon-dot", "neon-i8mm"])
def test_block_formats_on_arm(name, random):
    need("aarch64-linux-gnu-gcc", "qemu-aarch64")
    kinds, x = ("Q4_0", "Q5_K", "Q6_K", "Q8_0", "IQ4_NL"), random.standard_normal((9, 256), "f4")
    weights = [qcc.formats.quantize(random.standard_normal((20, 256)), kind) for kind in kinds]

    def layers(x):
        return tuple(qcc.linear(x, w, precision="fast") for w in weights)

    qcc.compile(layers, x, target=name).export("f.a")
    Path("main.c").write_text(LINEAR)
    x.tofile("in")
    shell("aarch64-linux-gnu-gcc", "-static", "main.c", "f.a")
    shell("qemu-aarch64", "-cpu", "max", "./a.out")
    for y, w in zip(np.fromfile("out", "f4").reshape(5, 9, 20), weights, strict=True):
        assert np.linalg.norm(y - x @ w.dequantize().T) < 0.01 * np.linalg.norm(y)


@pytest.fixture
def amx(monkeypatch, here):
    """The target, or else one whose tile instructions a model runs."""
    if "avx2" not in RUNNABLE:
        pytest.skip("the model of AMX needs AVX2 for the other instructions")
    if "amx" in RUNNABLE:
        yield targets.find("amx")
        return
    shell(
        "cc", "-O2", "-shared", "-fPIC", Path(__file__).parents[1] / "support/amx.c", "-o", "amx.so"
    )
    model, found = ctypes.CDLL(str(here / "amx.so")), host.features()
    monkeypatch.setattr(host, "features", lambda: found | {"amx-tile", "amx-int8", "amx-bf16"})
    model.install()
    yield targets.find("amx") if "avx512-vnni" in RUNNABLE else imitating("amx")
    model.uninstall()
    assert ctypes.c_long.in_dll(model, "products").value


def test_amx_on_groups_of_floats(amx, random):
    x, w = (random.normal(size=s).astype("float8_e4m3fn") for s in ((37, 200), (200, 50)))
    left, right = random.uniform(1, 2, (37, 3)).astype("f4"), np.float32([[1], [2], [4]])

    def layer(x, left):
        return qcc.ops.block_quant_matmul(x, w, left, right, block=(1, 128, 80))

    exact = x.astype(float) * (left * right.T).repeat(80, 1)[:, :200] @ w.astype(float)
    np.testing.assert_allclose(qcc.compile(layer, x, left, target=amx)(x, left), exact, atol=1e-3)


@pytest.mark.sweep("name")
@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "Q5_0", "Q8_0", "MXFP4"])
def test_block_formats_use_the_tiles_and_have_the_bits_of_one_row(name, amx, random):
    w = qcc.formats.quantize(random.standard_normal((50, 512)), name)
    x, spec = random.standard_normal((70, 512), "f4"), qcc.Spec(("m", 512), "f4")
    program = qcc.compile(lambda x: qcc.linear(x, w, precision="fast"), spec, target=amx)
    y, exact = call_fenced(program, x), x @ w.dequantize().T
    assert np.linalg.norm(y - exact) < 0.01 * np.linalg.norm(exact)
    for m in 1, 8, 33:
        assert_same_bits(call_fenced(program, x[:m]), y[:m])


def test_amx_takes_float32_as_three_products(amx, random):
    x, w = random.standard_normal((37, 200), "f4"), random.standard_normal((200, 70), "f4")
    program = qcc.compile(lambda x: x @ w, qcc.Spec(("m", 200), "f4"), target=amx, precision="high")
    assert "three bfloat16 products" in program.explain()
    y = call_fenced(program, x)
    assert np.linalg.norm(y - x.astype("f8") @ w) < 1e-4 * np.linalg.norm(y)
    assert_same_bits(program(x[:1]), y[:1])


def test_amx(amx):
    program = qcc.compile(operators, *SPECS, target=amx, threads=2)
    for m in (1, 4, 5, 16, 17, 33, 140):
        check(call_fenced(program, *inputs(m)), inputs(m)[0])
    assert self_check._agrees(amx)


@pytest.mark.seeds(4)
def test_amx_on_random_shapes(amx, seed, random):
    k, n = int(random.integers(32, 9000 >> 2 * (seed % 4))), int(random.integers(8, 200))
    w, x = integers(random, (n, k)), integers(random, (70, k), ["int8", "uint8"][seed % 2])
    spec = qcc.Spec(("m", k), x.dtype)
    program = qcc.compile(lambda x, v: x @ (v if seed % 3 else w).T, spec, w, target=amx)
    for m in (2, 9, 70):
        assert_same_bits(call_fenced(program, x[:m], w), product(x[:m], w.T))


@pytest.mark.seeds(12)
def test_amx_on_random_schedules(amx, seed, random):
    dtype = [np.dtype("int8"), BF16][seed % 3 == 2]
    atom = amx.atom("tdpbssd" if dtype == "int8" else "tdpbf16ps")
    k, n = int(random.integers(32, 500)), int(random.integers(8, 150))
    w, x = (random.integers(-128, 128, shape).astype(dtype) for shape in ((k, n), (110, k)))
    options = graphs.schedule_options(random, atom) | {"atom": atom.name}
    schedule = qcc.Schedule({"kernel0": {"small": options | {"max_rows": 0}, "wide": options}})
    program = qcc.compile(
        lambda x, v: x @ (v if seed % 4 == 3 else w) + 1,
        qcc.Spec(("m", k), dtype), w, target=amx, schedule=schedule, threads=2,
    )  # fmt: skip
    for m in (1, 17, 64, 110):
        expected = x[:m].astype("f8") @ w.astype("f8") + 1
        assert np.array_equal(call_fenced(program, x[:m], w), expected)


@pytest.mark.seeds(6)
def test_groups_on_amx_have_the_bits_of_vector_code(amx, seed, random):
    size, n = [64, 128, 96, 256, 70, 128][seed % 6], int(random.integers(8, 100))
    k = size * int(random.integers(1, 12)) + [0, 0, 65][seed % 3]
    w, x = random.integers(-8, 8, (k, n), np.int8), integers(random, (70, k))
    scales = random.uniform(0.5, 1, (-(-k // size), n)).astype("f4")
    zeros = random.integers(-8, 8, scales.shape, np.int8) * np.int8(seed % 2)

    def grouped(x, scale):
        codes = w.astype("int4" if seed % 4 < 3 else "int8")
        return qcc.ops.grouped_quant_matmul(
            x, codes, scale, scales, group_size=size, x2_zero_point=zeros
        )

    specs = qcc.Spec(("m", k), "int8"), qcc.Spec("m", "f4")
    plain = replace(amx, name="vectors", atoms=tuple(a for a in amx.atoms if not a.registers))
    tiles, vectors = (qcc.compile(grouped, *specs, target=t) for t in (amx, plain))
    assert "tdpb" in tiles.llvm_ir
    exact = x @ ((w - zeros.repeat(size, 0)[:k].astype("f8")) * scales.repeat(size, 0)[:k])
    for m in (1, 5, 16, 33, 70):
        result = call_fenced(tiles, x[:m], np.ones(m, "f4"))
        assert_same_bits(result, vectors(x[:m], np.ones(m, "f4")))
        np.testing.assert_allclose(result, exact[:m], atol=1e-6 * np.abs(exact).max())


@pytest.mark.slow
def test_host_drops_a_target_that_fails_its_self_check(monkeypatch):
    good = replace(targets.find("generic"), name="untried", proven=False)
    broken = replace(good, name="broken")
    run, results = self_check._run, {}

    def run_or_fail(graph, target, x):
        if target.name not in results:
            results[target.name] = run(graph, target, x + (target is broken))
        return results[target.name]

    monkeypatch.setattr(self_check, "_run", run_or_fail)
    monkeypatch.setattr(targets, "_runnable", lambda: [good, broken])
    monkeypatch.setattr(targets, "DISTRUSTED", set())
    with pytest.warns(RuntimeWarning, match="broken is wrong on this CPU"):
        assert qcc.compile(lambda x: x, W).target == "untried"
