"""The benchmark's checks, on a real GPU where there is one."""

from importlib import import_module

import numpy as np
import pytest

from benchmarks import gpu
from qcc import targets
from qcc.targets import host

CHECKS = {name: part for name, part in gpu.PARTS.items() if not name.startswith("race")}


@pytest.mark.parametrize("name", CHECKS)
def test_a_real_gpu_passes(name):
    part = CHECKS[name]
    if lacking := host.missing(targets.find(part.target)):
        pytest.skip(f"it needs {lacking[0]}")
    module, _, function = part.function.partition(".")
    if module == "gpu_models" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("it needs PyTorch with CUDA")
    generate = getattr(import_module(f"benchmarks.{module}"), function)
    for label, check in generate({"target": "cuda", "simulate": False}, 4096):
        print(label)
        with np.errstate(all="ignore"):
            check()
