"""Runs a program's PTX in the simulator."""

import math
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from qcc import simulator
from qcc.runtime.gpu import staged
from qcc.runtime.gpu.code import Code
from qcc.runtime.gpu.launches import SizedLaunch
from qcc.runtime.gpu.stateful import Stateful
from qcc.support.errors import SimulatedFault
from qcc.symbolic.dtypes import Array, DType


class Simulated:
    def __init__(self, code: Code):
        self._code = code
        with _faults():
            self._module = simulator.Module(code.ptx)
        self.statistics: dict[str, simulator.Statistics] = {}
        """The statistics of each kernel that the last call ran."""

    def __call__(self, given: Sequence[Any], out: Any) -> Any:
        session = _Session(self._code, self._module)
        self.statistics = session.statistics
        with _faults():
            return staged.call(self._code, session, given, out)

    def with_state(self, shapes: Mapping[int, tuple[int, ...]]) -> Stateful:
        return Stateful(self._code, self._lasting, shapes)

    @cached_property
    def _lasting(self) -> "_Session":
        return _Session(self._code, self._module)


@contextmanager
def _faults() -> Generator[None]:
    try:
        yield
    except simulator.Fault as fault:
        raise SimulatedFault(f"the simulator found a fault: {fault}") from None


class _Session:
    def __init__(self, code: Code, module: simulator.Module):
        self._code, self._module, self._memory = code, module, simulator.Memory()
        self._constants: list[int] = []
        self._lock = threading.RLock()
        self.statistics: dict[str, simulator.Statistics] = {}

    def constants(self) -> Sequence[int]:
        self._constants = self._constants or [staged.upload(self, a) for a in self._code.constants]
        return self._constants

    @contextmanager
    def active(self) -> Generator[None]:
        with self._lock, _faults():
            yield

    def clear(self, address: int, size: int) -> None:
        self.write(address, np.zeros(size, np.uint8))

    def copy(self, target: int, source: int, size: int) -> None:
        self.write(target, self._memory.read(source, size))

    def prepared(
        self, steps: Sequence[SizedLaunch], bases: Sequence[int], as_graph: bool
    ) -> Callable[[], object]:
        return lambda: [self.launch(step, bases) for step in steps]

    def allocate(self, size: int) -> int:
        return self._memory.allocate(size)

    def allocate_array(
        self, shape: tuple[int, ...], dtype: DType, result: int | None = None
    ) -> int:
        return self.allocate(math.prod(shape) * dtype.itemsize)

    def write(self, address: int, data: Array) -> None:
        if data.size:
            self._memory.write(address, data)

    def read(self, address: int, data: Array) -> None:
        if data.size:
            data[:] = self._memory.read(address, data.size)

    def launch(self, step: SizedLaunch, bases: Sequence[int]) -> None:
        launch = step.launch
        shape = step.blocks, launch.threads, step.shared_bytes
        maps = (
            simulator.TensorMap(
                step.address(m.buffer, bases), m.item, m.sizes, m.strides, m.box, 128
            )
            for m in step.maps
        )
        arguments = [*step.arguments(bases), *(view.encoded() for view in maps)]
        for base, offset, size in step.cleared:
            self.clear(bases[base] + offset, size)
        self.statistics[launch.kernel] = self._module.launch(
            launch.kernel, *shape, arguments, self._memory, dependent=step.overlaps
        )
