"""`If`, `Loop` and `Scan`, against ONNX Runtime."""

import numpy as np
import pytest
from onnx.parser import parse_model

import qcc
from tests.support.machines import compiled
from tests.support.peer import assert_agrees

ENDLESS = 2**63 - 1


def model(text):
    return parse_model('<ir_version: 10, opset_import: ["" : 20]>' + text)


def check(text, calls, target="host"):
    proto = model(text)
    program = compiled(proto, target=target)
    for values in calls:
        names = (item.name for item in proto.graph.input)
        assert_agrees(program, proto, dict(zip(names, map(np.asarray, values), strict=True)))
    return program


def floats(*values):
    return np.array(values, np.float32)


DOUBLING = """
g (int64 count, bool go, float[2] x) => (float[2] last, float[?, 2] all) {
  last, all = Loop(count, go, x) <body = b (int64 i, bool on, float[2] y) =>
      (bool more, float[2] next, float[2] row) {
    step = Cast<to = 1>(i)
    next = Add(y, step)
    row = Identity(y)
    top = ReduceMax<keepdims = 0>(next)
    limit = Constant<value_float = 900.0>()
    more = Less(top, limit)
  }>
}"""


def test_a_loop_stops_by_its_count_or_its_condition_and_may_have_no_trips(anywhere):
    cases = (3, True), (0, True), (-4, True), (5, False), (17, True), (ENDLESS, True)
    program = check(DOUBLING, [(count, go, floats(1, 2)) for count, go in cases], anywhere)
    last, rows = program(np.int64(0), np.True_, floats(1, 2))
    assert last.tolist() == [1, 2] and rows.shape == (0, 2)


def test_a_loop_over_an_axis_needs_no_allocator():
    text = """
    g (float[n, 3] x) => (float[3] total, float[n, 3] sums) {
      shape = Shape<end = 1>(x)
      count = Squeeze(shape)
      go = Constant<value = bool {1}>()
      zero = Constant<value = float[3] {0, 0, 0}>()
      total, sums = Loop(count, go, zero) <body = b (int64 i, bool on, float[3] s) =>
          (bool more, float[3] next, float[3] out) {
        more = Identity(on)
        row = Gather(x, i)
        next = Add(s, row)
        out = Identity(next)
      }>
    }"""
    program = check(text, [[np.arange(3 * n, dtype="f").reshape(n, 3)] for n in (4, 1)])
    assert not program.signature.late_results and "allocates" not in program.ir("decompose")


def test_a_scan_output_may_be_a_slice_at_the_index():
    text = """
    g (int64 count, bool go, float[5] x) => (float[?, 1] rows) {
      rows = Loop(count, go) <body = b (int64 i, bool on) => (bool more, float[1] row) {
        more = Identity(on)
        one = Constant<value = int64[1] {1}>()
        start = Reshape(i, one)
        stop = Add(start, one)
        row = Slice(x, start, stop)
      }>
    }"""
    x = floats(1, 2, 3, 4, 5)
    program = check(text, [(5, True, x), (2, True, x)])
    with pytest.raises(qcc.Error, match="each trip must give a scan output the same shape"):
        program(np.int64(6), np.True_, x)


def test_what_a_loop_carries_may_grow(anywhere):
    text = """
    g (int64 count, float[n] x) => (float[?] y) {
      y = Loop(count, , x) <body = b (int64 i, bool on, float[?] s) => (bool more, float[?] next) {
        more = Identity(on)
        total = ReduceSum(s)
        next = Concat<axis = 0>(s, total)
      }>
    }"""
    check(text, [(5, floats(1, 2)), (0, floats(1, 2, 3))], anywhere)


def test_only_the_taken_branch_runs_and_gives_the_shape(anywhere):
    text = """
    g (bool pick, float[n] x, int64[2] ids, float[m] other) => (float[?] y) {
      y = If(pick) <
        then_branch = t () => (float[?] a) { a = Gather(x, ids) },
        else_branch = e () => (float[?] b) { b = Add(x, other) }>
    }"""
    x = floats(1, 2, 3)
    program = check(text, [(True, x, [2, 0], floats(1, 2)), (False, x, [9, 9], x)], anywhere)
    with pytest.raises(IndexError, match="out of range"):
        program(np.True_, x, np.array([9, 9]), x)
    with pytest.raises(ValueError, match="do not broadcast"):
        program(np.False_, x, np.array([0, 0]), floats(1, 2))


def test_a_branch_that_can_never_work_fails_only_when_it_is_taken():
    text = """
    g (bool pick, float[3] x) => (float[1] y) {
      y = If(pick) <
        then_branch = t () => (float[1] a) { a = ReduceSum(x) },
        else_branch = e () => (float[1] b) {
          far = Constant<value = int64[1] {7}>()
          b = Gather(x, far)
        }>
    }"""
    program = check(text, [(True, floats(1, 2, 3))])
    with pytest.raises(qcc.Error, match="index 7"):
        program(np.False_, floats(1, 2, 3))


def test_scan_takes_axes_and_directions(random, anywhere):
    text = """
    g (float[2] h, float[2, n] x, float[n, 2] z) => (float[2] last, float[2, n] a, float[n] b) {
      last, a, b = Scan(h, x, z) <num_scan_inputs = 2, scan_input_axes = [-1, 0],
          scan_input_directions = [1, 0], scan_output_axes = [1, 0],
          scan_output_directions = [0, 1],
          body = s (float[2] s, float[2] u, float[2] v) => (float[2] next, float[2] p, float q) {
        scaled = Mul(s, u)
        next = Add(scaled, v)
        p = Neg(next)
        q = ReduceSum<keepdims = 0>(scaled)
      }>
    }"""
    shapes = [(2, (2, n), (n, 2)) for n in (5, 1)]
    check(text, [[random.normal(size=s).astype("f") for s in call] for call in shapes], anywhere)
