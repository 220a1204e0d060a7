"""`canonicalize` on what the frontends emit. Its FileCheck cases are in canonicalize.mlir."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import qcc
from qcc.api import driver
from qcc.cli import main
from qcc.dialects import text
from qcc.frontend.digest import digest
from qcc.frontend.trace.tracer import trace
from tests.support.data import assert_same_bits
from tests.support.transformer import Builder


def canonical(source, *specs):
    return text.show(driver.recipe(source, specs).pipeline.after("canonicalize", verifying=True))


def imported(build, dtype, shape):
    b = Builder()
    return canonical(b.model(build(b, b.input("x", dtype, shape), np.dtype(dtype).type)))


def test_only_a_marked_graph_has_its_operators_recognized():
    graph = trace(lambda x: 0.5 * x * (1 + qcc.erf(x / 2**0.5)), [qcc.Spec((4,), "float32")])
    marked = replace(graph, recognize_operators=True)
    assert "qcc.gelu" not in canonical(graph)
    assert "qcc.gelu" in canonical(marked)
    assert digest(graph) != digest(marked)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("rank", [0, 1, 3])
def test_a_gelu_whose_cube_is_a_power(dtype, rank):
    def build(b, x, number):
        cubic = b.Add(x, b.Mul(b.Pow(x, np.full([1] * rank, 3, dtype)), number(0.044715)))
        gate = b.Tanh(b.Mul(cubic, b.Sqrt(number(2 / np.pi))))
        return b.Mul(b.Mul(number(0.5), x), b.Add(gate, number(1)))

    assert "qcc.gelu_tanh %x" in imported(build, dtype, ["m", 8])


@pytest.mark.parametrize(
    ("shape", "axes"), [(["m", 8], [1]), (["m", "n"], [1]), ([3, "m", 4], [0, 2]), ([20000], [0])]
)
def test_a_layer_norm_over_any_axes(shape, axes):
    def build(b, x, _):
        top, again = (b.Sub(x, b.ReduceMean(x, axes=axes)) for _ in range(2))
        variance = b.ReduceMean(b.Pow(again, np.float32([2])), axes=axes)
        return b.Div(top, b.Sqrt(b.Add(variance, 1e-5)))

    assert "func.return %mul" in imported(build, "float32", shape)


def test_the_scores_of_a_quantized_matmul():
    def build(b, x, code):
        q, k = b.DequantizeLinear(x, 0.5, code(3)), b.DequantizeLinear(b.Transpose(x), 0.5, code(7))
        return b.Softmax(b.Div(b.MatMul(q, k), 16.0))

    assert "qcc.constant [0.0625]" in imported(build, "uint8", ["m", 8])


@pytest.mark.parametrize(
    ("dtype", "v", "moves"),
    [
        ("float16", qcc.Spec((5, 3), "float32"), True),
        ("float64", qcc.Spec((5, 3), "float32"), True),
        ("float32", qcc.Spec((5, 3), "float64"), False),
        ("float32", qcc.Spec((5,), "float32"), False),
    ],
)
def test_when_the_scale_of_a_softmax_follows_the_matmul(dtype, v, moves):
    ir = canonical(lambda x, v: qcc.softmax(x) @ v, qcc.Spec(("m", 5), dtype), v)
    assert ("qcc.mul %matmul" in ir) == moves


@pytest.mark.parametrize("axis", [0, (0, 2), None, ()])
def test_a_softmax_means_what_it_expands_to(axis, random, tmp_path):
    x, path = random.normal(size=(3, 4, 5)).astype(np.float16), tmp_path / "expanded.mlir"
    path.write_text(canonical(lambda x: qcc.softmax(x, axis), x))
    assert_same_bits(qcc.evaluate(path, x), qcc.softmax(x, axis))


@pytest.mark.parametrize(
    ("op", "dtype", "message"),
    [
        ("qcc.softmax %x axes [2]", "f32", "no axis 2"),
        ("qcc.softmax %x axes [1, 1]", "f32", "increasing order"),
        ("qcc.softmax %x axes [1]", "i32", "takes floats"),
        ("vec.index [0] : index\n%z = qcc.neg %x", "f32", "not a graph op"),
    ],
)
def test_canonical_ir_is_verified_as_a_graph(op, dtype, message, tmp_path):
    tensor = f"!qcc.tensor<{dtype}[2, 4]>"
    (tmp_path / "f.mlir").write_text(
        'builtin.module attributes {qcc.stage = "canonicalize"} {\n'
        f"func.func @f(%x: {tensor}) -> {tensor} {{\n"
        f"%y = {op} : {tensor}\nfunc.return %x : {tensor}\n}}}}"
    )
    with pytest.raises(qcc.Error, match=message):
        qcc.compile(tmp_path / "f.mlir")


def test_a_recognized_operator_is_verified_and_evaluated_whole(random, here):
    b, half = Builder(), np.float16
    x = b.input("x", "float16", [999])
    gate = b.Add(half(1), b.Erf(b.Div(x, half(2**0.5))))
    onnx.save(b.model(b.Mul(b.Mul(half(0.5), x), gate)), "m.onnx")
    np.save("x.npy", given := random.normal(size=999).astype(half))
    assert main(["verify", "m.onnx", "x=x.npy"]) == 0
    assert_same_bits(qcc.evaluate("m.onnx", given), qcc.gelu(given))
