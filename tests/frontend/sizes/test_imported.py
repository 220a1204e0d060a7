"""Run-time sizes in ONNX models, spelled as exporters spell them."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import qcc
from tests.support.data import assert_same_bits
from tests.support.transformer import Builder


def i64(*values):
    return np.array(values, np.int64)


def scalar(value):
    return np.int64(value)


def length(b, x, axis=0):
    return b.Gather(b.Shape(x), scalar(axis))


def as_list(b, size):
    return b.Unsqueeze(size, i64(0))


def in_floats(b, n, function):
    return b.Cast(function(b.Cast(n, to=onnx.TensorProto.FLOAT)), to=onnx.TensorProto.INT64)


def halved_in_floats(b, n):
    return in_floats(b, n, lambda size: b.Div(size, 2.0))


TABLE, END = np.arange(9, dtype=np.float32), i64(2**63 - 1)
ONE_INPUT = {
    "a negative size": lambda b, x, n: b.Neg(b.Shape(x)),
    "a range around 0": lambda b, x, n: b.Range(b.Sub(scalar(1), n), n, scalar(1)),
    "a descending range": lambda b, x, n: b.Range(n, b.Neg(n), scalar(-2)),
    "an index from a size": lambda b, x, n: b.Gather(x, b.Sub(b.Shape(x), i64(2))),
    "a truncated quotient": lambda b, x, n: b.Div(b.Sub(scalar(1), n), scalar(2)),
    "half, in floats": lambda b, x, n: b.Slice(x, i64(0), as_list(b, halved_in_floats(b, n))),
    "all but the last": lambda b, x, n: b.Slice(x, i64(0), b.Sub(b.Shape(x), i64(1))),
    "the last, squeezed": lambda b, x, n: b.Squeeze(b.Slice(x, i64(-1), END), i64(0)),
    "a table's tail": lambda b, x, n: b.Slice(TABLE, b.Shape(x), END),
    "a table's last": lambda b, x, n: b.Slice(TABLE, b.Neg(b.Shape(x)), END),
}


def check(model, program, **inputs):
    (expected,) = ReferenceEvaluator(model).run(None, inputs)
    assert_same_bits(program(**inputs), np.asarray(expected))


def floats(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


@pytest.mark.parametrize("name", ONE_INPUT)
def test_arithmetic_on_one_size(name):
    b = Builder(18)
    x = b.input("x", "float32", ["n"])
    model = b.model(ONE_INPUT[name](b, x, length(b, x)))
    program = qcc.compile(model, target="generic")
    for n in (1, 2, 3, 4, 12):
        check(model, program, x=floats(n))


def float_lengths(b, n):
    functions = (
        lambda f: b.Round(b.Div(f, 2.0)),
        lambda f: b.Max(b.Div(f, 2.0), 1.5),
        lambda f: b.Min(f, 3.0),
        lambda f: b.Abs(b.Sub(f, 3.5)),
        lambda f: b.Relu(b.Sub(f, 3.0)),
        lambda f: b.Clip(b.Mul(f, 1.5), 2.0, 5.0),
        lambda f: b.Div(12.0, f),
    )
    return [in_floats(b, n, function) for function in functions]


def integer_lengths(b, n):
    between = b.Xor(b.Less(n, scalar(2)), b.Less(n, scalar(4)))
    return [
        b.Pow(n, scalar(2)),
        b.Clip(n, scalar(2), scalar(3)),
        b.Where(between, n, scalar(1)),
        b.ReduceProd(b.Concat(as_list(b, n), i64(2), axis=0), keepdims=0),
        b.ReduceProd(i64(1, 2, 3), keepdims=0),
    ]


@pytest.mark.parametrize("lengths", [float_lengths, integer_lengths])
def test_these_numbers_can_be_lengths(lengths):
    b = Builder(18)
    n = length(b, b.input("x", "float32", ["n"]))
    ranges = [b.Range(scalar(0), count, scalar(1)) for count in lengths(b, n)]
    model = b.model(b.Concat(*ranges, axis=0))
    program = qcc.compile(model, target="generic")
    for n in (1, 2, 3, 5, 13):
        check(model, program, x=floats(n))


def test_an_int32_size_wraps_or_is_checked():
    def model(finish):
        b = Builder(18)
        n = b.Cast(b.Shape(b.input("x", "float32", ["n"])), to=onnx.TensorProto.INT32)
        return b.model(finish(b, b.Mul(n, np.int32(2**30))))

    wrapped, divided = model(lambda b, n: n), model(lambda b, n: b.Div(n, np.int32(7)))
    check(wrapped, qcc.compile(wrapped, target="generic"), x=floats(3))
    check(divided, program := qcc.compile(divided, target="generic"), x=floats(1))
    with pytest.raises(ValueError, match=r"must fit in int32; got n = 2"):
        program(floats(2))


def test_a_total_is_defined_by_its_parts():
    b = Builder(18)
    past, new = (b.input(n, "float32", ["batch", 12, n, 4]) for n in ("past", "new"))
    mask = b.input("mask", "float32", ["total", 1])
    total = as_list(b, b.Add(length(b, past, 2), length(b, new, 2)))
    joined = b.Mul(b.Concat(past, new, axis=2), mask)
    model = b.model(b.Reshape(joined, b.Concat(i64(-1), total, i64(4), axis=0)))
    program = qcc.compile(model, target="generic")
    for old in (0, 3):
        inputs = {"past": floats(2, 12, old, 4), "new": floats(2, 12, 2, 4)}
        check(model, program, **inputs, mask=floats(old + 2, 1))
    with pytest.raises(ValueError, match=r"Mul.*total = 4 \(axis 0 of 'mask'\)"):
        program(**inputs, mask=floats(4, 1))


def test_halves_of_a_split_match_where_the_size_is_even():
    b = Builder(18)
    model = b.model(b.Mul(*b.Split(b.input("x", "float32", ["n"]), outputs=2, num_outputs=2)))
    program = qcc.compile(model, target="generic")
    check(model, program, x=floats(6))
    with pytest.raises(ValueError, match=r"n = 5 \(axis 0 of 'x'\)"):
        program(floats(5))


def test_a_factor_cancels():
    b = Builder(18)
    x = b.input("x", "float32", ["batch", "seq"])
    seq = b.Add(length(b, x, 1), b.Div(scalar(0), length(b, x)))
    counted = b.Cast(b.Range(scalar(0), seq, scalar(1)), to=onnx.TensorProto.FLOAT)
    model = b.model(b.Add(x, counted))
    program = qcc.compile(model, target="generic")
    assert program.signature.requirements == ()
    check(model, program, x=floats(3, 5))


def test_fixed_sizes_broadcast_and_are_cached_apart(here, monkeypatch):
    monkeypatch.setenv("QCC_CACHE_MB", "10")
    monkeypatch.setenv("QCC_CACHE_DIR", str(here / "cache"))
    b = Builder(18)
    model = b.model(b.Add(b.input("x", "float32", ["n"]), b.input("y", "float32", ["my batch"])))
    onnx.save(model, "m.onnx")
    check(model, qcc.compile("m.onnx"), x=floats(3), y=floats(1))
    check(model, qcc.compile("m.onnx", sizes={"my batch": 1}), x=floats(3), y=floats(1))
    check(model, qcc.compile("m.onnx", sizes={"my_batch": 3}), x=floats(3), y=floats(3))
    with pytest.raises(ValueError, match="no size 'm'; its run-time sizes are n, my_batch"):
        qcc.compile("m.onnx", sizes={"m": 1})


COMPUTED_ZEROS = {
    "another input's size": ([4], lambda b, x, m: m),
    "another's, for a run-time size": (["n"], lambda b, x, m: m),
    "a difference": (["n"], lambda b, x, m: b.Sub(b.Shape(x), i64(4))),
    "a remainder": (["n"], lambda b, x, m: b.Mod(b.Shape(x), i64(4))),
    "a quotient": (["n"], lambda b, x, m: b.Div(b.Shape(x), i64(5))),
    "beside -1": (["n", 6], lambda b, x, m: b.Concat(m, i64(-1, 2), axis=0)),
    "twice": (["n", 6], lambda b, x, m: b.Concat(m, m, i64(1), axis=0)),
}


@pytest.mark.parametrize("name", COMPUTED_ZEROS)
def test_a_computed_zero_in_a_reshape_copies_the_inputs_size(name):
    b, (shape, target) = Builder(19), COMPUTED_ZEROS[name]
    x, other = b.input("x", "f4", shape), b.input("other", "f4", ["m"])
    model = b.model(b.Neg(b.Reshape(x, target(b, x, b.Shape(other)))))
    program = qcc.compile(model)
    check(model, program, x=floats(4, *shape[1:]), other=floats(0))
    if name == "beside -1":
        check(model, program, x=floats(4, 6), other=floats(3))


def test_a_computed_minus_one_in_a_reshape_stands_for_the_rest():
    b = Builder(19)
    x, other = b.input("x", "f4", ["n", 6]), b.input("other", "f4", ["m"])
    model = b.model(b.Neg(b.Reshape(x, b.Concat(b.Sub(b.Shape(other), i64(2)), i64(2), axis=0))))
    program = qcc.compile(model)
    for m in 1, 8:
        check(model, program, x=floats(2, 6), other=floats(m))
    with pytest.raises(qcc.Error, match="cannot reshape"):
        program(floats(2, 6), floats(5))


def test_a_zero_that_would_reshape_an_empty_input_otherwise_is_refused():
    b = Builder(19)
    x = b.input("x", "f4", ["n", "k"])
    model = b.model(b.Reshape(x, b.Concat(as_list(b, length(b, x, 1)), i64(-1), axis=0)))
    check(model, program := qcc.compile(model), x=floats(3, 2))
    with pytest.raises(qcc.Error, match="would stand for the input's n"):
        program(floats(3, 0))
