"""Which tests are quick. `make test` runs a sample of each sweep over seeds or targets, and
`make test-slow` runs the rest."""

import gc
import os
import zlib
from collections import defaultdict

# Before NumPy loads. Idle BLAS threads would spin on the other workers' cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
import pytest

from qcc.compiler.pass_manager import Pipeline
from tests.support.machines import ANYWHERE, CPUS, name_of

TARGET_PARAMETERS = {"target", "cpu", "anywhere"}


def pytest_configure(config):
    os.environ["QCC_CACHE_MB"] = "0"  # so that every test compiles, and none touches the user's
    os.environ["QCC_COMPILE_PROCESSES"] = "1"  # pytest's own workers fill the cores


def pytest_generate_tests(metafunc):
    """A test that takes `seed` runs on a few seeds, of which the first is a quick test.
    QCC_TEST_SEEDS=100 makes that a long search, all of it in `make test`."""
    if "seed" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("seeds")
        search = int(os.environ.get("QCC_TEST_SEEDS") or 0)
        count, quick = search or (marker.args[0] if marker else 8), search or 1
        seeds = [pytest.param(n, marks=[pytest.mark.slow] * (n >= quick)) for n in range(count)]
        metafunc.parametrize("seed", seeds)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """Of a test's cases that differ only in their target, or in parameters that a `sweep` marker
    names, one is quick. Which one rotates from case to case and from test to test, so that the
    quick run as a whole meets every target."""
    tests = defaultdict(lambda: defaultdict(list))
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        marker = item.get_closest_marker("sweep")
        swept = TARGET_PARAMETERS.union(marker.args if marker else ())
        if swept & parameters.keys() and not item.get_closest_marker("slow"):
            others = repr([value for name, value in parameters.items() if name not in swept])
            tests[item.function][others].append(item)
    for function, sweeps in tests.items():
        for turn, sweep in enumerate(sweeps.values(), zlib.crc32(function.__name__.encode())):
            marker = sweep[0].get_closest_marker("sweep")
            count = marker.kwargs.get("quick", 1) if marker else 1
            quick = {(turn + n * len(sweep) // count) % len(sweep) for n in range(count)}
            for number, item in enumerate(sweep):
                if number not in quick:
                    item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """IR is a great many small objects, which Python's collector would walk again and again."""
    gc.freeze()
    gc.set_threshold(200_000)


@pytest.fixture
def random(request):
    seeded = "seed" in request.fixturenames
    return np.random.default_rng(request.getfixturevalue("seed") if seeded else 0)


@pytest.fixture(params=CPUS, ids=name_of)
def cpu(request):
    """Every CPU target that can run. It is for checks of a target's own instructions."""
    return request.param


@pytest.fixture(params=ANYWHERE, ids=name_of)
def anywhere(request):
    """This CPU, a GPU and another CPU's shape: three targets on any machine."""
    return request.param


@pytest.fixture(autouse=True)
def verify_in_property_tests(request, monkeypatch):
    """A compile skips the verifier for speed. Random programs are where it finds the most."""
    if "seed" in request.fixturenames:
        stages = Pipeline.stages
        monkeypatch.setattr(
            Pipeline, "stages", lambda self, names, verifying: stages(self, names, True)
        )


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working folder."""
    monkeypatch.chdir(tmp_path)
    return tmp_path
