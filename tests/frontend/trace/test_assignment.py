"""Assignment means what it does in NumPy, and to an argument it is done in place."""

import ctypes
import pickle

import numpy as np
import pytest

import qcc
from qcc.cli import main
from tests.support.data import assert_same_bits
from tests.support.lowering import dumped, launches
from tests.support.machines import compiled

WEIGHTS = np.random.default_rng(0).integers(-3, 4, (8, 8)).astype(np.float32)
TABLE = np.arange(40, dtype=np.float32).reshape(5, 8)


def check(function, program, *inputs):
    """The results, and what is left in the arguments."""
    ours, theirs = ([np.copy(a) if np.ndim(a) else a for a in inputs] for _ in range(2))
    actual, expected = program(*ours), function(*theirs)
    if not isinstance(expected, tuple):
        actual, expected = (actual,), (expected,)
    for a, b in zip((*actual, *ours), (*expected, *theirs), strict=True):
        assert (a is None and b is None) or np.array_equal(a, b)


def step(x, keys, past):
    end = past + x.shape[0]
    keys[:, past:end] = (x @ WEIGHTS).reshape(-1, 2, 4).transpose(1, 0, 2)
    return keys[:, :end].sum(1)


STEP = qcc.Spec(("n", 8), "float32"), qcc.Spec((2, "capacity", 4), "float32"), qcc.Size("past")


def test_a_cache_is_written_by_the_products_epilogue(anywhere):
    program, keys = compiled(step, *STEP, target=anywhere), np.full((2, 7, 4), np.nan, np.float32)
    expected = keys.copy()
    for past, n in (0, 3), (3, 1), (4, 0), (4, 3):
        assert_same_bits(program(TABLE[:n], keys, past), step(TABLE[:n], expected, past))
        assert_same_bits(keys, expected)
    assert program.signature.updated == (1,) and "_copy" not in program.explain()
    sizes = [program.workspace_size(n=2, past=1, capacity=c) for c in (8, 10**6)]
    assert sizes[0] == sizes[1]


def test_a_refused_call_changes_nothing():
    def looked_up(ids, keys, past):
        keys[0, past] = 1
        return step(qcc.take(TABLE, ids, 0), keys, past)

    program = qcc.compile(looked_up, qcc.Spec("n", "int64"), *STEP[1:], target="generic")
    keys = np.zeros((2, 3, 4), np.float32)
    assert "_copy" not in program.explain()
    for ids, past, message in ([1, 2], 2, "must fit.*capacity = 3"), ([1, 9], 0, "in 'ids' is out"):
        with pytest.raises(qcc.Error, match=message):
            program(ids, keys, past)
    for bad, message in (
        (keys.tolist(), "NumPy array"),
        (np.broadcast_to(keys, keys.shape), "read-o"),
    ):
        with pytest.raises(qcc.Error, match=f"'keys', which the kernel writes.*{message}"):
            program([1], bad, 0)
    assert not keys.any()
    check(looked_up, program, np.array([4, 0]), keys, 1)


def test_an_index_that_depends_on_the_state_is_checked_before_it_changes():
    def chased(ids):
        ids[0] += 1
        return qcc.take(TABLE, ids, 0)

    program = qcc.compile(chased, ids := np.array([3, 1]), target="generic")
    assert program(ids)[0, 0] == 32
    with pytest.raises(IndexError):
        program(ids)
    assert ids.tolist() == [4, 1]


def shift(x, y):
    x[1:] = x[:-1]


def swap(x, y):
    x[...], y[...] = y.copy(), x.copy()


def old_and_new(x, y):
    old, view = x.copy(), x[1:, ::-2]
    x += y
    view *= 2
    return old, view + 0, x.T


def temporaries(x, y):
    z = x * 2
    z.reshape(-1)[2::3] = 7
    z.T[1][None][..., -1:] -= y[0, :1]
    z[z > 20] = 0
    own = y.copy()
    own[0] = 5
    return z, own


def product_of_itself(x, y):
    x[...] = x @ WEIGHTS
    y[0] = y.sum(0)


@pytest.mark.parametrize("function", [shift, swap, old_and_new, temporaries, product_of_itself])
def test_the_two_sides_may_overlap(function, anywhere):
    program = compiled(function, *[qcc.Spec(("n", 8), "float32")] * 2, target=anywhere)
    for n in (1, 5):
        check(function, program, TABLE[:n], TABLE[::-1][:n] + 1)


def test_adding_in_place_is_one_kernel():
    def add(x, y):
        x[1:] += y[1:]

    program = qcc.compile(add, qcc.Spec("n", "int32"), qcc.Spec("m", "int32"), target="generic")
    check(add, program, *np.arange(80, dtype=np.int32).reshape(2, -1))
    assert launches(qcc.compile(add, *[qcc.Spec("n", "int32")] * 2, target="generic")) == 1


def random_program(random):
    def key():
        parts = [slice(None), slice(None, None, -1), slice(1, None), slice(None, -1), 0, -1]
        return tuple(parts[n] for n in random.integers(len(parts), size=2))

    kinds, sides = random.integers(5, size=5), random.integers(3, size=(5, 2))
    steps = [(kind, *pair, key()) for kind, pair in zip(kinds, sides, strict=True)]

    def program(x, y):
        tensors, kept = [x, y, x - y], []
        for kind, first, second, at in steps:
            target, source = tensors[first], tensors[second]
            if kind == 0:
                target[at] = source[::-1][at] * 2
            elif kind == 1:
                target[at] += source[at]
            elif kind == 2:
                target.T[at] = source.T[at].sum()
            else:
                kept.append(source[at].copy() if kind == 3 else source[None][:, *at])
        return *kept, tensors[2]

    return program


@pytest.mark.seeds(8)
def test_random_assignments(seed, random):
    function = random_program(random)
    program = qcc.compile(function, *[qcc.Spec(("n", 5), "int64")] * 2, target="generic", threads=2)
    for n in (1, 2, 7):
        check(function, program, *random.integers(-9, 9, (2, n, 5)))


def test_state_is_saved_dumped_and_exported(here):
    program, inputs = (
        qcc.compile(step, *STEP, target="generic"),
        (TABLE[:2], np.ones((2, 4, 4), "f4"), 1),
    )
    stages = dumped(program, here, "canonicalize", "fuse", "reuse-buffers", "bufferize")
    check(step, pickle.loads(pickle.dumps(program)), *inputs)
    for path in stages.values():
        check(step, lambda *given, path=path: qcc.evaluate(path, *given), *inputs)
    assert main(["verify", "canonicalize.mlir", "--size", "past=3", "--size", "n=2"]) == 0
    program.export("step.so")
    assert "const float *x, float *keys" in (here / "step.h").read_text()

    def exported(x, keys, past):
        arrays = x, keys, (out := np.empty((2, 4), np.float32)), np.empty(2**16, np.uint8)
        *pointers, scratch = (ctypes.c_void_p(array.ctypes.data) for array in arrays)
        sizes = map(ctypes.c_int64, (2, 4, past))
        run = ctypes.CDLL(str(here / "step.so")).step_run
        assert run(*pointers, *sizes, scratch, ctypes.c_size_t(2**16), None) == 0
        return out

    check(step, exported, *inputs)


def setting(view, key, value=0):
    return lambda x: view(x).__setitem__(key, value)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (setting(lambda x: x, slice(2, 9)), "must fit: 9 is outside an axis of size 5"),
        (setting(lambda x: x.T.reshape(-1), 0), "NumPy might have copied"),
        (setting(lambda x: np.broadcast_to(x, (2, 5, 8)), 0), "read-only"),
        (setting(lambda x: np.einsum("ii->i", x[:, :5]), 0), "cannot be changed in place"),
        (setting(lambda x: x, 0, np.ones(3)), "do not broadcast"),
        (setting(lambda x: x, TABLE > 3, np.ones(35)), "broadcast"),
    ],
)
def test_what_is_refused(function, message):
    with pytest.raises(qcc.Error, match=rf"test_assignment.py:\d+: .*{message}"):
        qcc.compile(function, TABLE)
