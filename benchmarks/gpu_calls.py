"""The Python in a GPU call, against a driver and tensors that do nothing: `--only gpu-calls`."""

import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np

import qcc
from benchmarks.timing import race
from qcc.runtime import pytorch
from qcc.runtime.gpu import driver
from tests.support.gpu import FakeBindings, fake_torch


def report():
    bindings, w = FakeBindings(), np.ones((256, 64), np.int8)
    torch, bindings.stack = fake_torch(bindings.memory), [100]
    x, scale, result = (torch.Tensor(*kind) for kind in KINDS)
    stream = SimpleNamespace(cuda_stream=0)
    torch.empty, torch.cuda.current_stream = lambda *_, **__: result, lambda _: stream
    bindings.cuLaunchKernel, bindings.cuCtxGetId = lambda *_: (0,), lambda _: (0, 100)
    wgmma, calls = qcc.Schedule({"*": {"wide": {"atom": "wgmma.n128.s8"}}}), {}
    specs = [qcc.Spec(shape, dtype.removeprefix("torch.")) for shape, dtype in KINDS[:2]]

    def layer(x, scale):
        return (x @ w).astype("float32") * scale

    with mock.patch.dict(sys.modules, {"cuda.bindings.driver": bindings, "torch": torch}):
        sys.modules.pop(pytorch.COMPILER, None)  # an earlier part may have imported it
        driver.driver.cache_clear()
        for name, schedule in ("One kernel", None), ("With a tensor map", wgmma):
            program = qcc.compile(layer, *specs, target="sm_90a", schedule=schedule)
            calls[name] = lambda program=program: program(x, scale)
            calls[f"{name}, and `out`"] = lambda program=program: program(x, scale, out=result)
        for call in calls.values():
            call()
        rows = [{"case": name, "qcc_us": 1e6 * seconds} for name, seconds in race(calls).items()]
        driver.driver.cache_clear()
    yield "python", rows


KINDS = [((64, 256), "torch.int8"), ((64, 1), "torch.float32"), ((64, 64), "torch.float32")]
