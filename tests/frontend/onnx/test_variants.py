"""Calls that need a second program: a size of 1 that broadcasts, and a cache in place."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import qcc
from qcc.compiler.recipe import Recipe
from tests.frontend.onnx.test_data_sizes import agrees, normal
from tests.support.peer import assert_agrees, results_of
from tests.support.transformer import Builder


@pytest.fixture
def compiles(monkeypatch):
    seen, build = [], Recipe.executable
    monkeypatch.setattr(Recipe, "executable", lambda *given: seen.append(1) or build(*given))
    return seen


@pytest.mark.parametrize("names", [("n", "m"), ("n", "n"), ("n", 3)])
def test_a_size_of_one_broadcasts(names, random, tmp_path, compiles):
    b = Builder(17)
    x, y = (b.input(key, "f4", [name, "k"]) for key, name in zip("xy", names, strict=True))
    model = b.model(b.MatMul(b.Add(x, y), b.Transpose(y)))
    (path := tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    program = qcc.compile(path if names[1] == "m" else model)
    for rows, k in (3, 2), (1, 4), (3, 1), (1, 5):
        assert_agrees(program, model, {"x": normal(random, rows, k), "y": normal(random, 3, k)})
    with pytest.raises(qcc.Error):
        program(normal(random, 2, 1), normal(random, 3, 1))
    assert len(compiles) == 2


def test_a_derived_size_and_one_from_data_broadcast(random):
    def build(b, x, y, flags):
        halved = b.Slice(x, *np.int64([[0], [99], [0], [2]]))
        return b.Add(halved, y), b.Mul(b.Compress(y, flags), y)

    cases = (
        (6, 3, [1, 1, 1]),
        (2, 3, [1, 1, 1]),
        (6, 3, [0, 1, 0]),
        (8, 1, [1]),
        (2, 4, [0, 0, 1, 0]),
    )
    program = agrees(
        build, *((normal(random, n), normal(random, m), np.bool(f)) for n, m, f in cases)
    )
    with pytest.raises(qcc.Error, match="broadcast"):
        program(normal(random, 6), normal(random, 3), np.bool([1, 1, 0]))


def test_an_exported_program_checks_a_size_from_data(tmp_path):
    b = Builder(17)
    x = b.input("x", "f4", ["n"])
    qcc.compile(b.model(b.Mul(b.Compress(x, b.Greater(x, 0.0)), x))).save(tmp_path / "p.qcc")
    with pytest.raises(qcc.Error, match="do not broadcast"):
        qcc.load(tmp_path / "p.qcc")(np.float32([1, -2, 3]))


def test_no_call_spoils_an_earlier_one():
    first, second = (
        (np.float32([1, 2, 3]), np.float32([3])),
        (np.float32([1, 0, 0]), np.float32([3, 4])),
    )
    agrees(lambda b, x, y: b.Add(b.Compress(x, b.Greater(x, 0.0)), y), first, second, first, second)


def test_axes_of_one_name_may_differ(random):
    b = Builder(17)
    x, y = (b.input(name, "f4", ["n", 2, 2]) for name in "xy")
    joined, product = (
        b.model(b.Concat(x, y, axis=0)),
        b.model(b.Einsum(x, y, equation="...ij,...jk")),
    )
    for model, rows in (joined, 2), (product, 1):
        feed = {"x": normal(random, rows, 2, 2), "y": normal(random, 4, 2, 2)}
        assert_agrees(qcc.compile(model), model, feed)


def test_a_second_program_has_the_first_ones_weights(here):
    def save(value):
        b = Builder(17)
        x, y = b.input("x", "f4", ["n", 64]), b.input("y", "f4", ["m", 64])
        Path("data").unlink(missing_ok=True)
        model = b.model(b.MatMul(b.Add(x, y), np.full((64, 64), value, "f4")))
        onnx.save(model, "m.onnx", save_as_external_data=True, location="data")

    save(1)
    programs, x = [qcc.compile("m.onnx") for _ in range(2)], np.ones((3, 64), "f4")
    assert (programs[0](x, x[:1]) == 128).all()
    save(5)
    with pytest.raises(qcc.Error, match="have changed"):
        programs[1](x, x[:1])


@pytest.mark.parametrize("size", ["n", 40])
def test_any_result_may_be_written_over_an_input(size, random):
    b, x = Builder(17), normal(random, 40, 40)
    given, expected = b.input("x", "f4", [size, size]), np.maximum(x.T, 0) + x
    assert qcc.compile(b.model(b.Add(b.Relu(b.Transpose(given)), given)))(x, out=x) is x
    np.testing.assert_array_equal(x, expected)


def test_a_squeeze_with_no_axes_follows_each_call(random):
    agrees(
        lambda b, x: b.Squeeze(x), *([normal(random, *s)] for s in ((2, 3), (1, 3), (4, 1), (3, 3)))
    )


def test_a_cache_is_updated_in_place(random):
    b, options = Builder(17), {"num_heads": 4, "kv_num_heads": 2, "domain": "com.microsoft"}
    given = [
        b.input(name, "f4", [2, "n", width])
        for name, width in zip("qkv", (32, 16, 16), strict=True)
    ]
    given += [b.input(name, "f4", [2, 2, "past", 8]) for name in ("keys", "values")]
    given += b.input("ends", "i4", [2]), b.input("total", "i4", [])
    model = b.model(*b.GroupQueryAttention(*given, outputs=3, **options))
    program, caches = qcc.compile(model), list(np.full((2, 2, 2, 12, 8), np.nan, "f4"))
    for count, ends in (5, [5, 3]), (1, [6, 4]), (1, [7, 5]):
        feed = {
            name: normal(random, 2, count, w) for name, w in zip("qkv", (32, 16, 16), strict=True)
        }
        feed |= {"keys": caches[0], "values": caches[1], "ends": np.int32(ends) - 1}
        feed["total"] = np.array(ends[0], "i4")
        _, expected = results_of(
            model, {name: np.asarray(np.nan_to_num(x)) for name, x in feed.items()}
        )
        y, keys, _ = program(**feed, out=(np.empty((2, count, 32), "f4"), *caches))
        assert keys is caches[0] and np.isnan(keys[:, :, 8:]).all()
        for row, end in enumerate(ends):
            np.testing.assert_allclose(y[row, :end], expected[0][row, :end], atol=1e-5)
            np.testing.assert_array_equal(keys[row, :, :end], expected[1][row, :, :end])
    with pytest.raises(qcc.Error, match="must hold the total"):
        program(**feed | {"total": np.array(13, "i4")}, out=(y, *caches))
