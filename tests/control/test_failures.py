"""What is refused while tracing, what fails a call, and what a loop runs only once."""

import sys
from collections import Counter
from copy import deepcopy

import numpy as np
import pytest

import qcc
from tests.control.programs import COUNT, ROWS, VECTOR, W, floats, ints
from tests.support.machines import compiled, fenced
from tests.support.tools import shell

BIG = qcc.Spec((), "int64")


@pytest.mark.parametrize("count", [-1, 2**60, 2**48 + 1, -(2**63)])
def test_a_size_from_data_is_checked(count, anywhere):
    program = compiled(lambda n: qcc.arange(qcc.as_size(n)), BIG, target=anywhere)
    with pytest.raises(ValueError, match=rf"test_failures.py:\d+: a size must be.*; got {count}$"):
        program(np.int64(count))
    assert program(np.int64(3)).tolist() == [0, 1, 2]


@pytest.mark.parametrize("count", [2**40, 2**23])
def test_a_tensor_that_cannot_be_allocated_fails_the_call(count):
    program = qcc.compile(lambda n: qcc.ones((qcc.as_size(n),) * 2), BIG)
    with pytest.raises(MemoryError, match=f"= {count}"):
        program(np.int64(count))
    assert program(np.int64(2)).tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize("counts", [[1, -1, 2], [2**62, 2**62, 2**62], [2**60, 0, 0]])
def test_bad_repeats_are_refused(counts):
    program = qcc.compile(np.repeat, floats(3), np.array(counts))
    with pytest.raises(ValueError, match="repeats"):
        program(floats(3), np.array(counts))


def test_a_subscript_by_a_size_from_data_is_checked(anywhere):
    program = compiled(lambda x, n: x[qcc.as_size(n)], VECTOR, COUNT, target=anywhere)
    with pytest.raises(ValueError, match="out of range"):
        program(fenced(floats(4)), np.int32(4))


def test_a_lookup_fails_in_the_trip_that_makes_it(anywhere):
    def chase(following, start):
        return qcc.while_loop(lambda at: at != 0, lambda at: following[at], start)

    program = compiled(chase, ints(0, 0, 0), COUNT, target=anywhere)
    assert program(ints(0, 2, 0), np.int32(1)) == 0
    with pytest.raises(IndexError, match="out of range for an axis of size 3"):
        program(ints(0, 2, 9), np.int32(1))  # clamped, it would go round for ever


def test_a_condition_on_the_callers_sizes_is_checked_before_any_write():
    def fill(x, count):
        def body(i, _):
            x[i] = 7

        qcc.fori_loop(0, count, body, None)

    program, x = qcc.compile(fill, VECTOR, qcc.Size("count")), np.zeros(3, np.float32)
    with pytest.raises(ValueError, match=r"out of range.*count = 4"):
        program(x, 4)
    program(x[:0], 0)
    assert not x.any()
    program(x, 2)
    assert x.tolist() == [7, 7, 0]


def test_a_side_that_always_fails_does_so_only_when_it_is_taken(anywhere):
    program = compiled(
        lambda x: qcc.cond(x[0] > 0, lambda: x[5], x.sum), floats(2), target=anywhere
    )
    assert program(np.float32([-1, 3])) == 2
    with pytest.raises(ValueError, match="index 5"):
        program(np.float32([1, 3]))


def test_the_workspace_is_sound_where_an_untaken_side_has_negative_sizes():
    def function(x):
        n = x.shape[0]
        wide = lambda: np.sort(qcc.ones(((n - 40) // 2, 8), "float32") @ W + x[0], 0).sum()  # noqa: E731
        return qcc.cond(n >= 40, wide, lambda: np.sort(x * 2)[::-1].cumsum().sum())

    program = qcc.compile(function, VECTOR)
    for x in floats(3), floats(50):
        np.testing.assert_allclose(program(x), function(x), 1e-4)


INTERRUPTED = """
import os, signal, threading
import numpy as np, qcc

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts by ignoring it
program = qcc.compile(lambda x: qcc.while_loop(lambda y: y != 0, lambda y: y * x, x), np.float32(0))
for _ in range(2):
    try:
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        program(np.float32(1))
    except KeyboardInterrupt:
        print("stopped", program(np.float32(0.25)))
"""


def test_ctrl_c_stops_an_endless_loop_and_the_program_still_works():
    """In a process of its own, so that a failure is a timeout and not a hang."""
    assert shell(sys.executable, "-c", INTERRUPTED) == "stopped 0.0\n" * 2


def test_a_result_that_the_program_allocates_takes_no_out():
    program = qcc.compile(lambda x: x[x > 0], VECTOR)
    with pytest.raises(ValueError, match="takes no out="):
        program(floats(3), out=floats(3))


def rebinds(x):
    def double():
        nonlocal x
        x = x * 2

    qcc.cond(x[0] > 0, double, lambda: None)
    return x


def leaks_its_index(x):
    indices = []
    qcc.fori_loop(0, 3, lambda i, s: indices.append(i), None)
    return x * indices[0]


def leaks(x):
    rows = []
    qcc.fori_loop(0, 3, lambda i, s: rows.append(s + x[i]) or s, x[0])
    return rows[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: qcc.cond(x > 0, x.sum, x.max), r"one boolean, of shape \(\); got bool\(4,\)"),
        (lambda x: qcc.cond(x[0] > 0, x.sum, x.argmax), r"float32\(\) and int64\(\)"),
        (lambda x: qcc.cond(x[0] > 0, lambda: x, lambda: x[1:]), "one dtype and shape"),
        (lambda x: qcc.cond(x[0] > 0, lambda: (x, x), lambda: x), "a tuple of 2, got one tensor"),
        (lambda x: qcc.cond(x[0] > 0, x, x), "takes functions"),
        (lambda x: qcc.fori_loop(0, 3, lambda i, s: s[1:], x), r"turns float32\(4,\) into"),
        (lambda x: qcc.fori_loop(0, x[0], lambda i, s: s, x), "must be one integer"),
        (lambda x: qcc.while_loop(np.any, lambda s: {"a": s}, x), "the state's structure"),
        (lambda x: qcc.while_loop(np.any, lambda s: s, "text"), "tensors and numbers, got str"),
        (lambda x: qcc.scan(lambda s, a: s, x, x), "must return a pair"),
        (lambda x: qcc.scan(lambda s, a: (s, s), x, (x, x[1:])), "must agree"),
        (lambda x: qcc.scan(lambda s, a: (s, s), x), "needs xs, or a length"),
        (lambda x: qcc.scan(lambda s, a: (s, x[x > a]), x, x), "must have one shape"),
        (lambda x: qcc.zeros(qcc.as_size(x[0])), "must be one integer"),
        (leaks, "after it has ended"),
        (rebinds, "after it has ended"),
        (leaks_its_index, "after it has ended"),
    ],
)
def test_misuse_is_refused(function, message):
    with pytest.raises(qcc.Error, match=message):
        qcc.compile(function, floats(4))


def launch_counts(program, *inputs):
    """How often each launch of a CPU program runs in one call."""
    from qcc.runtime import loading

    executable, counters = program._recipe.code.timed()
    loading.callable_for(executable, 1, simulate=False)(inputs, None)
    return Counter(int(launches) for _, launches in counters if launches)


def test_what_no_trip_changes_runs_once():
    def function(x, a):
        return qcc.fori_loop(0, 7, lambda i, x: x * np.exp(a).sum(0) + 1, x)

    program, x, a = qcc.compile(function, floats(8), ROWS), floats(8), floats(5, 8)
    np.testing.assert_allclose(program(x, a), function(x, a), 1e-4)
    assert launch_counts(program, x, a)[7] == 1


def test_state_is_updated_in_place():
    def function(table):
        def body(i, table):
            table[i] = table[i - 1] * 2
            return table

        return qcc.fori_loop(1, 9, body, table)

    text = qcc.compile(function, floats(9, 4096)).ir("reuse-buffers").partition("private")[2]
    assert (
        "qcc.reuse" in text and "copy_back" not in text and "alloc : !tile.buffer<f32[9" not in text
    )


@pytest.mark.parametrize(("dtype", "rows"), [("float32", 1), ("float32", 37), ("int8", 9)])
def test_a_matrix_that_a_loop_only_reads_is_packed_once(dtype, rows, cpu, random):
    def function(x, w):
        return qcc.fori_loop(0, 3, lambda i, x: (qcc.matmul(x, w.T) % 5).astype(dtype), x)

    x, w = (random.integers(-4, 5, shape).astype(dtype) for shape in ((rows, 70), (70, 70)))
    program, expected = compiled(function, x, w, target=cpu), x.astype(int)
    for _ in range(3):
        expected = expected @ w.T.astype(int) % 5
    assert (program(fenced(x), fenced(w)) == expected).all()
    assert rows == 1 or "plan.when [-_done0]" in program.ir("bufferize")


def test_each_side_gets_containers_of_its_own():
    def bump(parts):
        parts["x"] = parts["x"] + 1
        return parts

    def function(x):
        parts = {"x": x}
        return qcc.cond(x[0] > 0, bump, lambda parts: parts, parts)["x"], parts["x"]

    for call in function, qcc.compile(function, floats(1)):
        assert np.ravel([call(np.float32([x])) for x in (-5, 5)]).tolist() == [-5, -5, 6, 5]


def test_layers_that_look_up_and_write_share_their_code_and_check_first(anywhere):
    @qcc.layer
    def step(x, cache, slots, w):
        cache[slots + 1] = x @ w
        return x + cache[slots]

    def function(ids, caches, slots):
        x = qcc.take(W, ids, axis=0)
        for number, cache in enumerate(caches):
            x = step(x, cache, slots[number], W * number)
        return x

    ids, slots, caches = ints(7, 0), ints([0, 2], [1, 3], [4, 1]), [floats(6, 8) for _ in range(3)]
    program, expected = compiled(function, ids, caches, slots, target=anywhere), deepcopy(caches)
    np.testing.assert_allclose(
        program(ids, caches, slots), function(ids, expected, slots), 1e-5, 1e-6
    )
    np.testing.assert_allclose(caches, expected, 1e-5, 1e-6)
    before = deepcopy(caches)
    for bad in (ints(8, 0), slots), (ids[::-1], slots + ints([0], [0], [1])):
        with pytest.raises(IndexError, match="out of range"):
            program(bad[0], caches, bad[1])
        assert np.array_equal(caches, before)
    text = program.ir("reuse-buffers")
    assert "copy_back" not in text and text.count("qcc.call") == 3 * (anywhere != "sm_80")


def writes_an_array(v):
    plain = np.zeros(2, "f4")
    qcc.cond(v[0] > 9, lambda: plain.fill(1), lambda: None)
    return v + plain


def writes_a_large_array(v):
    plain = np.zeros(2**15, "f4")
    qcc.cond(v[0] > 9, lambda: plain.put(12345, 1), lambda: None)
    return v + plain.sum()


def picks_another_tensor(v):
    best, other = v, v * 2

    def pick():
        nonlocal best
        best = other

    qcc.cond(v[0] > 9, pick, lambda: None)
    return best


def counts_in_a_variable(v):
    count = 0

    def body(_, state):
        nonlocal count
        count += 1
        return state

    return qcc.fori_loop(0, 3, body, v) * count


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (writes_an_array, "changes a variable"),
        (writes_a_large_array, "changes a variable"),
        (picks_another_tensor, "changes a variable"),
        (counts_in_a_variable, "changes a variable"),
        (lambda v: qcc.cond(v[0] > 0, lambda: -1, lambda: v[0] > 0), "one dtype and shape"),
        (lambda v: qcc.fori_loop(0, (v > 9).sum(), lambda i, s: v[i] > 0, 5), "must keep"),
        (lambda v: qcc.fori_loop(0, 2, lambda i, s: v.astype("f2") + s / 1e3, 1e6), "must keep"),
        (lambda v: qcc.fori_loop(0, 1, lambda i, s: v + np.sum(s), 1.0), "more with it than"),
        (lambda v: qcc.fori_loop(0, 1, lambda i, s: s + v[7], v), "out of range"),
    ],
)
def test_what_a_program_could_not_do_as_python_does_is_refused(function, message):
    with pytest.raises(qcc.Error, match=message):
        qcc.compile(function, np.ones(2, "f4"))


def test_a_body_may_fill_a_memo_and_start_from_a_number():
    memo, traces = {}, []

    def function(v):
        def body(state, x):
            traces.append(1)
            return state * 0.5 + x * memo.setdefault("scale", np.float32(3)), None

        return qcc.scan(body, 1.0, v)

    v = np.arange(6, dtype="f4").reshape(3, 2)
    np.testing.assert_equal(qcc.compile(function, v)(v), function(v))


@pytest.mark.parametrize(
    "function",
    [
        lambda n, x: qcc.fori_loop(0, n, lambda i, s: s + x[7], x[0]),
        lambda n, x: qcc.while_loop(lambda s: s < n, lambda s: s + x[7], x[0]),
        lambda n, x: qcc.cond(n > 0, lambda: x.reshape(2, 2).sum(), lambda: x[0]),
    ],
)
def test_a_body_that_cannot_work_fails_only_the_calls_that_run_it(function):
    program = qcc.compile(function, BIG, x := np.ones(5, "f4"))
    assert program(np.int64(0), x) == 1
    with pytest.raises(qcc.Error, match=r"out of range|cannot reshape"):
        program(np.int64(2), x)


def test_a_loop_of_no_trips_takes_no_memory_for_what_it_would_do_once():
    def function(trips, k):
        n = qcc.as_size(k)
        return qcc.fori_loop(0, trips, lambda i, s: s + np.cumsum(qcc.arange(n))[i], k)

    program = qcc.compile(function, BIG, BIG)
    assert program(np.int64(0), np.int64(2**45)) == 2**45
    assert program(np.int64(4), np.int64(5)) == 5 + 0 + 1 + 3 + 6
