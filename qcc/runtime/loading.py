"""Makes an executable callable, on the kind of machine that it is for."""

from collections.abc import Callable
from typing import Any

from qcc import targets
from qcc.runtime.executable import Executable
from qcc.support.errors import InvalidValue, Unavailable
from qcc.targets import host


def lacking(executable: Executable) -> str | None:
    """Returns the reason why this machine cannot run the executable, or None if it can. It asks
    for any permission that the executable needs."""
    if executable.on_gpu:
        absent = host.missing(targets.find(executable.target))
    else:
        absent = host.missing_from_cpu(executable.triple, executable.features)
    if absent:
        return (
            f"this program is for {executable.target}, and this machine lacks {', '.join(absent)}"
        )
    denial = host.request_permission(executable.features)
    return denial and f"this program is for {executable.target}, and {denial}"


def callable_for(executable: Executable, threads: int, simulate: bool) -> Callable[[Any, Any], Any]:
    """Returns a function that runs the executable. It takes the inputs in order, and `out`."""
    if executable.on_gpu:
        from qcc.runtime.gpu import code, cuda

        if simulate:
            from qcc.runtime.gpu.simulated import Simulated

            return Simulated(code.Code(executable))
        device = targets.find(executable.target).device
        assert device is not None
        return cuda.Cuda(code.Code(executable), device.runs_on)
    if simulate:
        raise InvalidValue(f"simulate=True needs a GPU target, not {executable.target}")
    if not (problem := lacking(executable)):
        from qcc.runtime.cpu.native import Native

        return Native(executable, threads)

    def refuse(*_: object) -> None:
        raise Unavailable(f"{problem}; compile it for 'host', or export it")

    return refuse
