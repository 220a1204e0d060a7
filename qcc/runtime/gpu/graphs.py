"""A call that is captured once as a CUDA graph, and replayed."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from qcc.runtime.gpu.freeing import OWN_CAPTURES, freed_with
from qcc.runtime.gpu.loaded import Loaded


class Graph:
    """What `Program.capture` returns. It keeps the call's tensors and the program alive."""

    def __init__(
        self,
        loaded: Loaded,
        enqueue: Callable[[int], None],
        stream: Callable[[], int],
        written: Callable[[], None],
        results: Any,
    ):
        self._loaded, self._enqueue, self._stream, self._written = loaded, enqueue, stream, written
        self.results = results
        """The tensors that each replay writes."""
        cuda, modes = loaded.cuda, loaded.cuda.bindings.CUstreamCaptureMode
        with ExitStack() as cleanup:
            # The caller's stream may be the default one, which cannot capture.
            own = cuda.call("cuStreamCreate", 1)  # CU_STREAM_NON_BLOCKING
            cleanup.callback(cuda.call, "cuStreamDestroy", own)
            OWN_CAPTURES.add(int(own))
            cleanup.callback(OWN_CAPTURES.discard, int(own))
            cuda.call("cuStreamBeginCapture", own, modes.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            try:
                enqueue(int(own))
            finally:
                graph = cuda.call("cuStreamEndCapture", own)
                cleanup.callback(cuda.call, "cuGraphDestroy", graph)
            self._graph = cuda.call("cuGraphInstantiate", graph, 0)
        freed_with(self, cuda, loaded.context).callback(
            cuda.call, "cuGraphExecDestroy", self._graph
        )

    def replay(self) -> Any:
        """Enqueues the call on the current stream, with what its tensors now hold, and returns the
        results. It does not wait."""
        self._written()
        with self._loaded.cuda.pushed(self._loaded.context):
            self._loaded.cuda.call("cuGraphLaunch", self._graph, self._stream())
        return self.results
