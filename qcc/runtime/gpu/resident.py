"""Calls on NumPy arrays, which are copied to the GPU: one call, or many that are timed."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import pairwise

from qcc.runtime.gpu.code import Binding
from qcc.runtime.gpu.graphs import Graph
from qcc.runtime.gpu.launches import SizedLaunch
from qcc.runtime.gpu.loaded import Allocations, Loaded

_BURST = 8
"""Timing makes this many calls between two waits, so that a wait's cost counts for little."""


class Session(Allocations):
    """Runs calls on NumPy arrays. The default stream orders the copies and launches."""

    def __init__(self, loaded: Loaded, cleanup: ExitStack):
        super().__init__(loaded.cuda, cleanup)
        self.loaded = loaded

    def constants(self) -> Sequence[int]:
        return self.loaded.constants

    def launch(self, step: SizedLaunch, bases: Sequence[int]) -> None:
        self.loaded.launch(step, bases, 0)

    def active(self) -> AbstractContextManager[None]:
        return self.cuda.pushed(self.loaded.context)

    def clear(self, address: int, size: int) -> None:
        self.cuda.call("cuMemsetD8Async", address, 0, size, 0)

    def copy(self, target: int, source: int, size: int) -> None:
        self.cuda.call("cuMemcpyDtoDAsync", target, source, size, 0)

    def prepared(
        self, steps: Sequence[SizedLaunch], bases: Sequence[int], as_graph: bool
    ) -> Callable[[], object]:
        enqueue = partial(self.loaded.launcher(steps), self.loaded.without_constants(bases))
        if not as_graph:
            return partial(enqueue, 0)
        return Graph(
            self.loaded, enqueue, stream=lambda: 0, written=lambda: None, results=None
        ).replay


class Resident:
    """A call whose inputs stay on the GPU, for timing."""

    def __init__(self, session: Session, binding: Binding, bases: Sequence[int]):
        self.session, self.cuda, loaded = session, session.cuda, session.loaded
        self.launches, self.bases = (
            list(loaded.code.launches(binding)),
            loaded.without_constants(bases),
        )
        self._launchers = [loaded.launcher([step]) for step in self.launches]

    def __call__(self) -> None:
        for launcher in self._launchers * _BURST:
            launcher(self.bases, 0)
        self.cuda.call("cuCtxSynchronize")

    def seconds(self) -> list[float]:
        """Returns each step's time within one call."""
        return self._between_events([partial(each, self.bases, 0) for each in self._launchers])

    def bandwidth(self, size: int) -> float:
        """Returns the bytes that a copy of this size reads and writes in a second."""
        ends = self.session.allocate(size), self.session.allocate(size)
        copy = partial(self.cuda.call, "cuMemcpyDtoDAsync", *ends, size, 0)
        return 2 * size / min(self._between_events([copy] * _BURST))

    def _between_events(self, actions: Sequence[Callable[[], object]]) -> list[float]:
        call = self.cuda.call
        with ExitStack() as cleanup:
            events = [call("cuEventCreate", 0) for _ in range(len(actions) + 1)]
            for event in events:
                cleanup.callback(call, "cuEventDestroy", event)
            for event, action in zip(
                events, [*actions, partial(call, "cuCtxSynchronize")], strict=True
            ):
                call("cuEventRecord", event, 0)
                action()
            return [1e-3 * call("cuEventElapsedTime", *pair) for pair in pairwise(events)]
