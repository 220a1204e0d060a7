"""Before `host` relies on a target that has never been seen on silicon, it must match `generic`."""

import warnings
from functools import cache as once
from typing import Any

import numpy as np

from qcc import targets
from qcc.frontend.graph import Graph
from qcc.frontend.trace.tracer import specs_of, trace
from qcc.runtime import cache
from qcc.runtime.container import Container
from qcc.symbolic.dtypes import BF16
from qcc.symbolic.schedule import Schedule
from qcc.targets import Target, host


def settle_host() -> None:
    while not (target := targets.find("host")).proven and not _passes_self_check(target):
        targets.DISTRUSTED.add(target.name)
        fallback = targets.find("host").name
        problem = f"qcc's code for {target.name} is wrong on this CPU, so `host` is {fallback}"
        warnings.warn(problem, RuntimeWarning, stacklevel=2)


@once
def _passes_self_check(target: Target) -> bool:
    key = cache.key("self-check", target.identity, sorted(host.features()))
    if cache.find(key):
        return True
    if passed := _agrees(target):
        cache.keep(key, Container({}, []))
    return passed


def _agrees(target: Target) -> bool:
    """Whether the target matches `generic` on ragged sizes and full-range bytes. The floats hold
    integers, so their sums are exact."""
    random = np.random.default_rng(0)
    w = random.integers(-128, 128, (70, 35), np.int8)
    x = random.integers(-128, 128, (50, 70), np.int8)

    def sample(x: Any) -> tuple[Any, ...]:
        unsigned = x.view("uint8")
        floats = x.astype(BF16) @ w.astype(BF16)
        return x @ w, x[:1] @ w, x @ x[:9].T, unsigned @ unsigned[:9].T, floats

    graph = trace(sample, specs_of([x]))
    ours, plain = (_run(graph, t, x) for t in (target, targets.find("generic")))
    return all(map(np.array_equal, ours, plain))


def _run(graph: Graph, target: Target, x: Any) -> Any:
    from qcc.compiler.machine_code import MachineCode
    from qcc.compiler.pass_manager import Pipeline
    from qcc.frontend.emit import emit
    from qcc.runtime.cpu.native import Native

    code = MachineCode(Pipeline.of(emit(graph), target, Schedule()))
    return Native(code.executable(), threads=1)([x], None)
