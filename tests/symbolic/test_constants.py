"""A constant's file must be flat, or have the shape that the IR declares."""

import numpy as np
import pytest

import qcc

W = np.arange(24 * 16, dtype=np.float32).reshape(24, 16)


def dump_with(array, folder):
    """The path of a graph that adds a [24, 16] constant, whose file now holds this array."""
    (folder / "constants").mkdir()
    text = qcc.compile(lambda x: x + W, W).ir()
    np.save(folder / "constants" / text.split('qcc.constant "')[1].split('"')[0], array)
    (folder / "graph.mlir").write_text(text)
    return folder / "graph.mlir"


@pytest.mark.parametrize("shape", [(16, 24), (1, 384), (24, 4, 4), (1, 24, 16)])
def test_another_shape_is_refused(shape, here):
    path = dump_with(W.reshape(shape), here)
    for use in (lambda: qcc.compile(path), lambda: qcc.evaluate(path, W)):
        with pytest.raises(qcc.Error, match=rf"\.npy: its shape is \({shape[0]}, "):
            use()


def test_a_flat_file_opens(here):
    assert np.array_equal(qcc.compile(dump_with(W.reshape(-1), here))(W), 2 * W)


@pytest.mark.parametrize("order", "CF")
def test_a_file_of_the_declared_shape_opens(order, here):
    assert np.array_equal(qcc.compile(dump_with(W.copy(order), here))(W), 2 * W)
