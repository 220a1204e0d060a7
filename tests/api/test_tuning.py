"""The tuner, with a clock that the tests control."""

import numpy as np
import pytest

import qcc
from qcc.api import driver
from qcc.api.tuning import search
from qcc.cli import main
from qcc.runtime.gpu import cuda
from qcc.runtime.gpu.driver import Driver
from tests.support.data import assert_same_bits, integers, product
from tests.support.gpu import FakeBindings

W, SPEC = integers(np.random.default_rng(0), (64, 96)), qcc.Spec(("m", 64), "int8")


def layer(x):
    return x @ W


def only(monkeypatch, *changes):
    monkeypatch.setattr(search, "moves", lambda options, target: changes)


def test_a_faster_schedule_wins_and_can_be_used(monkeypatch, here, random):
    def cost(program):
        return 1 if "group = 2" in program.ir("schedule") else 2

    only(monkeypatch, {"group": 2}, {"group": 3}, {"tile": (1, 1, 1)}, {"stages": 0})
    monkeypatch.setattr(search, "_gain", lambda old, new, *_: cost(old) / cost(new))
    schedule = qcc.tune(layer, SPEC, sizes={"m": 100}, budget=600)
    assert schedule.kernels == {"matmul(i8[?, 64], const i8[64, 96])": {"wide": {"group": 2}}}
    schedule.save("tuned.json")
    x = integers(random, (100, 64))
    assert_same_bits(qcc.compile(layer, SPEC, schedule="tuned.json")(x), product(x, W))


def test_a_candidate_that_writes_nothing_never_wins(monkeypatch):
    build = driver.build

    def broken(recipe, threads):
        program = build(recipe, threads)
        if recipe.schedule.kernels:
            program._call = lambda inputs, out: out
        return program

    only(monkeypatch, {"group": 2})
    monkeypatch.setattr(driver, "build", broken)
    monkeypatch.setattr(search, "_gain", lambda *_: 1000)
    outcome = search.search(driver.recipe(layer, [SPEC]), {}, 600, 1)
    assert not outcome.schedule.kernels and len(outcome.wrong) == 1


@pytest.mark.slow
def test_the_command_writes_a_schedule(here):
    qcc.compile(layer, SPEC).save("layer.qcc")
    assert main(["tune", "layer.qcc", "--size", "m=3", "--budget", "2", "-o", "s.json"]) == 0
    assert main(["verify", "layer.qcc", "--schedule", "s.json"]) == 0


def test_on_a_gpu_only_the_launches_are_timed(monkeypatch):
    bindings = FakeBindings()
    monkeypatch.setattr(cuda, "driver", lambda made=Driver(bindings): made)  # noqa: B008
    monkeypatch.setattr(
        search, "race", lambda calls, *_, **__: {n: c() or 1 for n, c in calls.items()}
    )
    only(monkeypatch, {"stages": 1})
    outcome = search.search(driver.recipe(layer, [SPEC], "sm_80"), {"m": 3}, 600, None)
    assert outcome.tried == 1 and not outcome.wrong and len(bindings.launches) >= 4 + 16


@pytest.mark.parametrize("options", [{"budget": 0}, {"budget": "1"}, {"sizes": {"n": 1}}])
def test_bad_options_are_refused(options):
    with pytest.raises(qcc.Error, match=r"budget|sizes"):
        qcc.tune(layer, SPEC, **options)


def test_a_program_can_be_tuned_and_the_command_takes_arrays(here):
    table = np.ones((10, 16), np.float32)
    program = qcc.compile(lambda ids: qcc.take(table, ids, 0) @ table.T, qcc.Spec("m", "int64"))
    assert isinstance(qcc.tune(program, sizes={"m": 4}, budget=0.1), qcc.Schedule)
    program.save("p.qcc")
    np.save("ids.npy", [9, 3])
    assert main(["tune", "p.qcc", "ids=ids.npy", "--budget", "0.1", "-o", "s.json"]) == 0
    assert qcc.compile("p.qcc", schedule="s.json")([9]).tolist() == [[16] * 10]
