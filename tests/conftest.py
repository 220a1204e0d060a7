import os

import numpy as np
import pytest

from qcc.compiler.pass_manager import Pipeline
from tests.support.machines import CPUS, EVERYWHERE, name_of


def pytest_generate_tests(metafunc):
    """A test that takes `seed` runs on a few seeds, of which the first third are quick tests.
    QCC_TEST_SEEDS=100 makes that a long search."""
    if "seed" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("seeds")
        count = int(os.environ.get("QCC_TEST_SEEDS") or (marker.args[0] if marker else 8))
        marks = ([pytest.mark.slow] * (3 * seed >= count) for seed in range(count))
        metafunc.parametrize("seed", [pytest.param(n, marks=m) for n, m in enumerate(marks)])


def pytest_configure(config):
    os.environ["QCC_CACHE_MB"] = "0"  # so that every test compiles, and none touches the user's
    config.addinivalue_line("markers", "slow: left to `make test-slow`")
    config.addinivalue_line("markers", "seeds(count): how many seeds a property test runs on")


@pytest.fixture
def random(request):
    seeded = "seed" in request.fixturenames
    return np.random.default_rng(request.getfixturevalue("seed") if seeded else 0)


@pytest.fixture(params=CPUS, ids=name_of)
def cpu(request):
    return request.param


@pytest.fixture(params=EVERYWHERE[-3:], ids=name_of)
def anywhere(request):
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
