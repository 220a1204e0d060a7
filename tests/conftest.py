"""Which tests are quick. `make test` runs a sample of each sweep over seeds or targets, and
`make test-slow` runs the rest."""

import gc
import os
import zlib
from collections import defaultdict

# Before NumPy and PyTorch load. Their idle threads would spin on the other workers' cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import numpy as np
import pytest

from qcc.compiler.pass_manager import Pipeline
from tests.support import sample
from tests.support.machines import ANYWHERE, CPUS, name_of

TARGET_PARAMETERS = {"target", "cpu", "anywhere"}


def pytest_configure():
    os.environ[sample.VARIABLE] = sample.key()  # pytest's workers must all choose alike


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"The sample of models: {sample.VARIABLE}={sample.key()}")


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
    quick run as a whole meets every target. With `rotating`, it also changes with the commit."""
    tests = defaultdict(lambda: defaultdict(list))
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        marker = item.get_closest_marker("sweep")
        swept = TARGET_PARAMETERS.union(marker.args if marker else ())
        if swept & parameters.keys() and not item.get_closest_marker("slow"):
            others = repr([value for name, value in parameters.items() if name not in swept])
            tests[item.function][others].append(item)
    for function, sweeps in tests.items():
        for number, sweep in enumerate(sweeps.values()):
            marker = sweep[0].get_closest_marker("sweep")
            options = marker.kwargs if marker else {}
            name = function.__name__ + (sample.key() if options.get("rotating") else "")
            turn = zlib.crc32(name.encode()) + number
            quick = sample.spread(len(sweep), options.get("quick", 1), turn)
            for position, item in enumerate(sweep):
                if position not in quick:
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
