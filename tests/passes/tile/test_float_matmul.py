import re

import numpy as np
import pytest

import qcc
from qcc import targets
from tests.support.data import BF16, FLOATS, assert_same_bits, integers, product
from tests.support.gpu import assemble, opcodes
from tests.support.graphs import pick
from tests.support.machines import EVERYWHERE, RUNNABLE, compiled, imitating, run


@pytest.mark.seeds(16)
def test_random_shapes_and_types(seed, random):
    dtype, target = FLOATS[seed // 4 % 4], EVERYWHERE[seed % len(EVERYWHERE)]
    m, k, n = (int(random.integers(1, pick(random, [6, 100]))) for _ in range(3))
    flipped, constant = random.random(2) < 0.5
    a = random.normal(size=(2,) * (seed % 3 == 0) + (m, k)).astype(dtype)
    b = random.normal(size=(n, k) if flipped else (k, n)).astype(dtype)

    def function(x, w):
        w = b if constant else w
        return x @ (w.T if flipped else w)

    spec = qcc.Spec((*a.shape[:-2], pick(random, [m, "m"]), k), dtype)
    wide_a, wide_b = (
        a.astype(np.longdouble if dtype == "f8" else "f8"),
        (b.T if flipped else b).astype("f8"),
    )
    for actual in (
        run(compiled(function, spec, b, target=target), a, b),
        qcc.evaluate(function, a, b),
    ):
        assert actual.dtype == ("float64" if dtype == "f8" else "float32")
        bound = k * np.finfo(actual.dtype).eps * (abs(wide_a) @ abs(wide_b))
        assert np.all(abs(actual - wide_a @ wide_b) <= bound)


def test_a_rows_bits_and_its_infinities_are_its_own(anywhere, random):
    x, w = random.normal(size=(70, 37)).astype("f4"), random.normal(size=(37, 21)).astype("f4")
    x[8, 0] = x[6, -1] = np.inf
    program = compiled(lambda x: x @ w, qcc.Spec(("m", 37), "float32"), target=anywhere)
    result = run(program, x)
    assert np.isfinite(result).all(axis=1).tolist() == [row not in (6, 8) for row in range(70)]
    assert_same_bits(run(program, x[7:8]), result[7:8])


def test_halves_are_accumulated_in_float32_and_mixed_types_promoted(anywhere):
    x, ones = np.full((2, 32), 3000, np.float16), np.ones((32, 3), np.float16)
    program = compiled(lambda x: (x @ ones, x @ ones.astype(BF16)), x, target=anywhere)
    for result in program(x):
        assert_same_bits(result, np.full((2, 3), 96000, np.float32))


def test_hf32_rounds_to_even(anywhere):
    x = np.uint32([[0x3F801000], [0x3F803000], [0x7FFFFFFF]]).view(np.float32)
    program = compiled(
        lambda x: qcc.matmul(x, np.ones((1, 1), "f4"), hf32=True), x, target=anywhere
    )
    assert_same_bits(program(x), np.uint32([[0x3F800000], [0x3F804000], [0x7FC00000]]).view("f4"))


def test_weights_are_dequantized_and_activations_never_quantized(anywhere):
    w, x = np.int8([[0]] + [[1]] * 31).astype("int4"), np.float32([[1] + [0.003] * 31])
    program = compiled(lambda x, w: x @ qcc.dequantize(w, 1.0), x, w, target=anywhere)
    assert program(x, w).item() == pytest.approx(0.093, rel=1e-5)


def test_integer_and_float_products_meet(anywhere, random):
    q, w = integers(random, (5, 16)), integers(random, (16, 9))
    program = compiled(
        lambda q: (q @ w).astype("f4") + q.astype("f2") @ w.astype("f2"), q, target=anywhere
    )
    assert_same_bits(run(program, q), 2 * product(q, w).astype("f4"))


@pytest.mark.parametrize(
    ("dtype", "opcode"), [("f2", "HMMA"), (BF16, "HMMA"), ("f4", "FFMA"), ("f8", "DMMA")]
)
@pytest.mark.sweep("dtype", "opcode")
def test_the_gpus_instructions(dtype, opcode, tmp_path):
    w = np.ones((1024, 2048), dtype)
    program = qcc.compile(lambda x: x @ w, qcc.Spec((2048, 1024), dtype), target="sm_80")
    (kernel,) = assemble(program, tmp_path).values()
    assert not kernel.spills
    assert {op[:4] for op in opcodes(kernel.sass)} & {"HMMA", "FFMA", "DMMA"} == {opcode}


def test_an_atom_of_the_wrong_type_is_refused():
    schedule = qcc.Schedule({"*": {"wide": {"atom": targets.find("host").atoms[0].name}}})
    with pytest.raises(qcc.Error, match="cannot multiply float32 by float32"):
        qcc.compile(lambda x: x @ x, np.ones((4, 4), "f4"), schedule=schedule)


@pytest.mark.seeds(16)
def test_weights_stay_narrow(seed, random):
    target, constant = EVERYWHERE[seed % len(EVERYWHERE)], seed % 3 > 0
    dtype, stored = pick(random, ["f4", "f4", "f2", BF16]), pick(random, ["int4", "int8", "uint8"])
    m, k, n = (int(random.integers(low, high)) for low, high in ((1, 40), (64, 200), (40, 90)))
    group, flipped = pick(random, [16, 32, 48, k]), random.random() < 0.5
    w, zero = (random.integers(0, 8, s).astype(stored) for s in ((k, n), (-(-k // group), n)))
    zero = zero if random.random() < 0.5 else zero.view("i1") * 0
    scale, x = (
        2.0 ** random.integers(-2, 1, zero.shape),
        random.integers(-4, 5, (m, k)).astype(dtype),
    )
    given = np.ascontiguousarray(w.T) if flipped else w

    def function(x, codes):
        codes = given if constant else codes
        return x @ qcc.dequantize(
            codes.T if flipped else codes, scale.astype(dtype), zero, axis=0, group_size=group
        )

    program = compiled(function, qcc.Spec(("m", k), dtype), given, target=target)
    weights = (w.astype("f8") - zero.astype("f8").repeat(group, 0)[:k]) * scale.repeat(group, 0)[:k]
    assert np.array_equal(run(program, x, given), x.astype("f8") @ weights)
    for sizes in re.findall(r"(?:constant|alloc).*<b?f\d+\[([\d, ]+)\]>", program.ir("tile")):
        assert np.prod([int(size) for size in sizes.split(",")]) < k * n / 2


def test_half_weights_stay_half_beside_float32(anywhere, random):
    x, w = (random.integers(-9, 9, s).astype(t) for s, t in (((5, 40), "f4"), ((40, 33), "f2")))
    program = compiled(lambda x: x @ w, x, target=anywhere)
    assert re.findall(r"qcc.constant.*<(\w+)", program.ir("tile")) == ["f16"]
    assert_same_bits(run(program, x), x @ w, signed_zeros=False)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("k", [3, 8])
@pytest.mark.sweep("k")
def test_operands_too_small_for_a_block_to_share(dtype, k, random):
    small, long = (random.integers(-9, 9, (k, n)).astype(dtype) for n in (k, 70))
    specs = small, qcc.Spec((k, "m"), dtype)
    program = compiled(lambda a, b: (a @ b, b.T @ a), *specs, target="sm_80")
    for actual, expected in zip(program(small, long), (small @ long, long.T @ small), strict=True):
        assert np.array_equal(actual, expected)


@pytest.mark.parametrize("n", [5, 12, 37])
def test_narrow_atoms_give_the_same_bits(n, random):
    x, w = random.normal(size=(9, 20)), random.normal(size=(20, n))
    target = "avx512" if "avx512" in RUNNABLE else imitating("avx512")
    schedules = (qcc.Schedule({"*": {"wide": {"atom": a}}}) for a in ("fma.f64", "fma.f64.256"))
    wide, narrow = (qcc.compile(qcc.matmul, x, w, target=target, schedule=s) for s in schedules)
    assert_same_bits(run(narrow, x, w), run(wide, x, w))
    np.testing.assert_allclose(narrow(x, w), x @ w, atol=1e-13)
