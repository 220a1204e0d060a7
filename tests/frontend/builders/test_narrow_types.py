"""The types narrower than 16 bits, against `ml_dtypes`; and scales for blocks."""

import ml_dtypes
import numpy as np
import pytest

import qcc
from qcc.symbolic.dtypes import E4M3, E8M0, NARROW, NARROW_FLOATS
from tests.support.data import assert_same_bits, awkward
from tests.support.lowering import kernel_count
from tests.support.machines import compiled, run


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_code_and_every_tie(dtype, anywhere):
    codes = np.arange(2 ** NARROW[dtype].bits, dtype=np.uint8).view(dtype)
    with np.errstate(all="ignore"):
        values = np.unique(wide := codes.astype("f4"))
        ties = values[1:] / 2 + values[:-1] / 2
        x = np.concatenate(
            [values, ties, *(np.nextafter(ties, np.float32(e)) for e in (-np.inf, np.inf))]
        )
        x = np.concatenate([x, awkward("f4")]) if dtype in NARROW_FLOATS else x
        expected = x.astype(dtype)
    program = compiled(lambda c, x: (c.astype("f4"), x.astype(dtype)), codes, x, target=anywhere)
    decoded, encoded = run(program, codes, x)
    assert_same_bits(decoded, wide)
    assert_same_bits(encoded, expected)


def test_a_cast_overflows_where_quantize_saturates():
    x = np.float32([470, -np.inf, 1])
    cast, codes = qcc.compile(lambda x: (x.astype(E4M3), qcc.quantize(x, 1.0, dtype=E4M3)), x)(x)
    assert np.isnan(cast[:2]).all() and codes.tolist() == [448, -448, 1]


def test_narrow_constants_survive_a_dump_and_a_save(here, random):
    small, w = (
        np.float32([0.5, -6]).astype("float4_e2m1fn"),
        random.normal(size=(40, 2)).astype("float8_e5m2"),
    )
    x = random.normal(size=(3, 40)).astype(E4M3)
    program = qcc.compile(lambda x: x @ w * qcc.asarray(small).astype("f4"), x)
    program.dump("ir"), program.save("p.qcc")
    np.testing.assert_allclose(program(x), x.astype(float) @ w.astype(float) * [0.5, -6], 1e-6)
    for other in qcc.load("p.qcc"), qcc.compile("ir/00-input.mlir"):
        assert_same_bits(other(x), program(x))


def blocks_of(shape, block):
    for corner in np.ndindex(*(-(-size // step) for size, step in zip(shape, block, strict=True))):
        yield (
            corner,
            tuple(slice(n * step, (n + 1) * step) for n, step in zip(corner, block, strict=True)),
        )


@pytest.mark.parametrize(
    ("block", "dtype", "scale_dtype"),
    [((1, 32), "int8", "float32"), ((4, 16), E4M3, "float32"), ((1, 32), "float4_e2m1fn", E8M0)],
)
def test_blocks_are_quantized_and_back(block, dtype, scale_dtype, anywhere, random):
    def both(x):
        q, scale = qcc.quantize_blocks(x, block, dtype=dtype, scale_dtype=scale_dtype)
        return scale, qcc.dequantize(q, scale, block=block)

    x, top = (
        random.standard_normal((6, 70), np.float32),
        127 if dtype == "int8" else float(ml_dtypes.finfo(dtype).max),
    )
    x[:4, :32] = 0
    scale, back = run(compiled(both, qcc.Spec(("m", 70), "float32"), target=anywhere), x)
    for corner, part in blocks_of(x.shape, block):
        if not (largest := abs(x[part]).max()):
            assert not back[part].any()
            continue
        step = (
            2 ** (np.floor(np.log2(largest)) - 2)
            if scale_dtype == E8M0
            else largest / np.float32(top)
        )
        units = (
            np.rint(x[part] / step)
            if dtype == "int8"
            else (x[part] / step).clip(-top, top).astype(dtype)
        )
        assert scale[corner] == step
        np.testing.assert_array_equal(back[part], units.astype("f4") * step)


@pytest.mark.parametrize(
    ("dtype", "block"),
    [("int8", (2, 16, 32)), (E4M3, (1, 128, 128)), ("float4_e2m1fn", (1, 1, 32))],
)
def test_a_product_of_blocks(dtype, block, anywhere, random):
    (rows, columns, size), m, k, n = block, 5, 256, 140
    x, w = (random.normal(0, 3, shape).astype(dtype) for shape in ((m, k), (k, n)))
    left, right = (
        random.uniform(1, 2, s).astype("f4")
        for s in ((-(-m // rows), k // size), (k // size, -(-n // columns)))
    )
    program = compiled(
        lambda x, left: qcc.ops.block_quant_matmul(x, w, left, right, block=block),
        x,
        left,
        target=anywhere,
    )
    a = x.astype(float) * left.repeat(rows, 0).repeat(size, 1)[:m]
    b = w.astype(float) * right.repeat(size, 0).repeat(columns, 1)[:, :n]
    np.testing.assert_allclose(run(program, x, left), a @ b, atol=1e-6 * abs(a @ b).max())
    assert f"[{k // size}, {m}, {n}]" not in program.ir("fuse")


@pytest.mark.parametrize("target", ["host", "sm_80", "sm_90a"])
def test_a_product_of_blocks_that_fill_no_atom(target, random):
    x, w = (random.normal(size=shape).astype("float8_e5m2") for shape in ((9, 50), (50, 21)))
    left, right = (2.0 ** random.integers(-3, 3, shape) for shape in ((9, 3), (3, 21)))
    given = x, w, left.astype(E8M0), right.astype(E8M0)
    program = compiled(
        lambda *a: qcc.ops.block_quant_matmul(*a, block=(1, 1, 20)), *given, target=target
    )
    a, b = x.astype(float) * left.repeat(20, 1)[:, :50], w.astype(float) * right.repeat(20, 0)[:50]
    np.testing.assert_allclose(run(program, *given), a @ b, atol=1e-4)


def test_blocks_are_quantized_in_the_kernel_of_their_norm():
    spec = qcc.Spec(("m", 256), "float32")
    assert (
        kernel_count(qcc.compile(lambda x: qcc.quantize_blocks(qcc.rms_norm(x), (32,)), spec)) == 1
    )


def test_scales_of_the_wrong_shape_are_refused():
    x, scale = np.ones((4, 64), "i1"), np.ones((4, 3), "f4")
    with pytest.raises(qcc.Error, match=r"expected shape \(4, 2\) for blocks of \(1, 32\)"):
        qcc.dequantize(x, scale, block=(32,))
    with pytest.raises(qcc.Error, match=r"x1_scale: the shape must be \(4, 2\)"):
        qcc.ops.block_quant_matmul(x, x.T, scale, scale.T, block=(1, 1, 32))
