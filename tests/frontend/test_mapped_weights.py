"""Large weights stay in their file until they are packed."""

import os
import tracemalloc
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import onnx
import pytest

import qcc
from qcc.compiler.recipe import Recipe
from qcc.frontend import model_file
from qcc.frontend.onnx.wire import without_weights
from tests.support.data import assert_same_bits, integers, product
from tests.support.transformer import Builder

pytestmark = pytest.mark.usefixtures("here")

SHAPE = 2048, 1024
SIZE = SHAPE[0] * SHAPE[1]


@contextmanager
def no_copies():
    """Packed weights of this size lie in pages of their own, which are not traced."""
    qcc.compile(lambda x: x @ np.ones((4, 4), np.int8), np.ones((4, 4), np.int8))
    tracemalloc.start()
    try:
        yield
        blocks = tracemalloc.take_snapshot().traces
    finally:
        tracemalloc.stop()
    assert max(block.size for block in blocks) < SIZE // 2


def test_a_mapped_array_is_not_copied_and_its_file_may_then_change(random):
    w, x = integers(random, SHAPE), integers(random, (2, SHAPE[0]))
    np.save("w.npy", w)
    mapped = np.load("w.npy", mmap_mode="r")
    with no_copies():
        program = qcc.compile(lambda x, i: (x @ mapped, qcc.take(mapped, i, 0)), x, np.int64(0))
    program.save("before.qcc")
    for change in (lambda: np.save("w.npy", -w), lambda: os.truncate("w.npy", 0)):
        change()
        for run in program, qcc.load("before.qcc"):
            list(map(assert_same_bits, run(x, 5), (product(x, w), w[5])))
        for use in lambda: program.save("a.qcc"), lambda: program.export("a.o"), program.explain:
            with pytest.raises(qcc.Error, match="has changed since they were compiled"):
                use()


def test_a_folded_view_of_a_mapped_array_does_not_follow_its_file(random):
    np.save("w.npy", w := integers(random, SHAPE))
    mapped = np.load("w.npy", mmap_mode="r")
    program = qcc.compile(lambda i: qcc.take(qcc.asarray(mapped)[8:], i, 0), np.int64(0))
    np.save("w.npy", ~w)
    assert_same_bits(program(3), w[11])


def test_a_writable_mapping_is_copied(random):
    np.save("w.npy", w := integers(random, SHAPE))
    mapped = np.load("w.npy", mmap_mode="r+")
    program = qcc.compile(lambda i: qcc.take(mapped, i, 0), np.int64(0))
    mapped[...] = 0
    program.save("a.qcc")
    assert_same_bits(qcc.evaluate("a.qcc", np.int64(3)), w[3])


def model(w):
    b = Builder(18)
    return b.model(b.Add(b.MatMulInteger(b.input("x", "int8", ["m", len(w)]), w), np.int32(1)))


@pytest.mark.parametrize("external", [False, True])
def test_a_models_weights_are_not_copied(external, random, monkeypatch):
    monkeypatch.setattr(model_file, "_SMALLEST_MAPPED_MODEL", SIZE)
    w, x = integers(random, SHAPE), integers(random, (2, SHAPE[0]))
    onnx.save(model(w), "m.onnx", save_as_external_data=external, location="m.data")
    with no_copies():
        program = qcc.compile("m.onnx")
    assert_same_bits(program(x), product(x, w) + 1)
    os.remove("m.data" if external else "m.onnx")
    program.save("a.qcc")
    assert_same_bits(qcc.evaluate("a.qcc", x), product(x, w) + 1)


def four_bit_model(kind, random):
    """Its weights have an odd number of rows, and a short last group."""
    b, k, n = Builder(21), 39, 5
    x, scales = b.input("x", "float32", ["m", k]), random.standard_normal((3, n), np.float32)
    if isinstance(kind, str):
        w = random.integers(16, size=(k, n)).astype(getattr(ml_dtypes, kind))
        return b.model(b.MatMul(x, b.DequantizeLinear(w, scales, axis=0, block_size=16)))
    words = integers(random, (n, 3, 2 * kind)).view(np.uint8)
    zero = integers(random, (n, 2 + kind // 8)).view(np.uint8)
    options = {"K": k, "N": n, "bits": kind, "block_size": 16, "domain": "com.microsoft"}
    return b.model(b.MatMulNBits(x, words, scales.ravel(), zero, **options))


@pytest.mark.parametrize("kind", [4, "uint4", 8, "int4"])
@pytest.mark.sweep("kind", quick=2)
def test_large_codes_are_unpacked_only_as_they_are_packed(kind, random, monkeypatch):
    options = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
    onnx.save(four_bit_model(kind, random), "m.onnx", **options)
    x = random.standard_normal((2, 39), np.float32)
    copied = qcc.compile("m.onnx", target="generic")
    for owner in "model", "operators.blocks":
        monkeypatch.setattr(f"qcc.frontend.onnx.{owner}.SMALLEST_MAPPED", 90)
    mapped = qcc.compile("m.onnx", target="generic")
    assert_same_bits(mapped(x), copied(x))
    assert mapped.ir() != copied.ir()
    packed = [sorted(a.nbytes for a in p._content.executable.constants) for p in (mapped, copied)]
    assert packed[0] == packed[1]


def test_the_rest_of_a_model_is_kept(random):
    whole = model(w := integers(random, SHAPE))
    rest, (large, small) = without_weights(memoryview(whole.SerializeToString()))
    whole.graph.initializer[0].raw_data = b""
    assert (onnx.ModelProto.FromString(rest), large, small) == (whole, w.tobytes(), None)


def test_a_damaged_mapped_model_is_named(random, monkeypatch):
    monkeypatch.setattr(model_file, "_SMALLEST_MAPPED_MODEL", 1)
    onnx.save(model(integers(random, SHAPE)), "m.onnx")
    os.truncate("m.onnx", SIZE // 2)
    with pytest.raises(qcc.Error, match=r"m\.onnx: not a readable ONNX model"):
        qcc.compile("m.onnx")


@pytest.mark.parametrize("megabytes", ["0", "100"])
def test_a_file_that_changes_during_a_compile_is_refused(megabytes, random, here, monkeypatch):
    monkeypatch.setenv("QCC_CACHE_MB", megabytes)
    monkeypatch.setenv("QCC_CACHE_DIR", str(here / "cache"))
    w, x = integers(random, SHAPE), integers(random, (2, SHAPE[0]))
    np.save("w.npy", w)
    mapped, compile_ = np.load("w.npy", mmap_mode="r"), Recipe._compile
    with monkeypatch.context() as patch, pytest.raises(qcc.Error, match="has changed"):
        patch.setattr(Recipe, "_compile", lambda self: np.save("w.npy", ~w) or compile_(self))
        qcc.compile(lambda x: x @ mapped, x)
    np.save("w.npy", w)
    assert_same_bits(qcc.compile(lambda x: x @ mapped, x)(x), product(x, w))
