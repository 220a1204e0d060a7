"""An option that has nothing to change says so."""

import numpy as np
import onnx
import pytest

import qcc
from qcc.cli import main
from tests.support.transformer import Builder

OPTIONS = {"activation_scales": "per_token", "precision": "fast"}


def floats():
    b = Builder(19)
    return b.model(b.MatMul(b.input("x", "f4", ["m", 4]), np.ones((4, 2), "f4")))


@pytest.fixture
def cached(here, monkeypatch):
    monkeypatch.setenv("QCC_CACHE_DIR", str(here / "cache"))
    monkeypatch.setenv("QCC_CACHE_MB", "10")


@pytest.mark.parametrize("name", OPTIONS)
def test_on_a_model_of_floats_and_again_from_the_cache(name, cached):
    onnx.save(floats(), "model.onnx")
    for source in floats(), "model.onnx", "model.onnx":
        with pytest.warns(RuntimeWarning, match=f"{name}=.* changes nothing"):
            program = qcc.compile(source, **{name: OPTIONS[name]})
        assert program(np.ones((1, 4), "f4")).tolist() == [[4, 4]]


def test_per_token_scales_for_a_quantizer_that_has_no_rows(cached):
    b = Builder(19)
    model = b.model(*b.DynamicQuantizeLinear(b.input("x", "f4", [4]), outputs=3))
    onnx.save(model, "model.onnx")
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="changes nothing"):
            qcc.compile("model.onnx", activation_scales="per_token")


def test_a_released_schedules_unmatched_entry_is_reported_from_the_cache(cached, here):
    (here / "old.json").write_text('{"version": 1, "kernels": {"kernel9": {"wide": {"group": 2}}}}')
    for fill in 1, 1, 2:  # a miss, a hit, and a hit of the code alone
        weights = np.full((4, 20), fill, "f4")
        with pytest.warns(RuntimeWarning, match="kernel9") as seen:
            qcc.compile(lambda x, w=weights: x @ w, np.ones((3, 4), "f4"), schedule="old.json")
        assert len(seen) == 1


@pytest.mark.parametrize("option", [["--activation-scales", "per_token"], ["--blocks", "2"]])
def test_the_command_refuses_one_for_a_saved_program(option, here, capsys):
    qcc.compile(floats()).save("model.qcc")
    np.save("x.npy", np.ones((1, 4), "f4"))
    assert main(["run", "model.qcc", "x=x.npy", "-o", "y.npy", *option]) == 1
    assert "goes only with" in capsys.readouterr().err
