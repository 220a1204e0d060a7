"""`qcc.compile` and `qcc.evaluate`: from what the user has to a module, and on."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from qcc import evaluator
from qcc.core import files
from qcc.core.errors import InvalidType, InvalidValue, OutOfMemory
from qcc.core.schedule import Schedule
from qcc.dialects import module, text
from qcc.frontend.emit import emit
from qcc.frontend.graph import Graph
from qcc.frontend.tracer import specs_of, trace
from qcc.pipeline import UNSPECIFIED, Pipeline
from qcc.program import Program
from qcc.runtime import arguments
from qcc.targets import host

MAX_THREADS = 1024


def compile(
    source: Any,
    *inputs: Any,
    target: str = UNSPECIFIED,
    threads: int | None = None,
    schedule: Schedule | files.PathLike | None = None,
    simulate: bool = False,
) -> Program:
    """Compile a Python function, or the `.mlir` file of any stage.

    A function needs one `qcc.Spec` or example array for each argument. The arrays that it closes
    over are copied, as constants. `threads=None` means the cores that this process may use.
    `simulate=True` runs a GPU target's PTX in the simulator, on NumPy arrays.
    """
    count = thread_count(threads)
    if not isinstance(simulate, bool):
        raise InvalidType(f"simulate must be True or False, got {simulate!r}")
    return Program(pipeline(source, inputs, target, schedule), count, simulate)


def evaluate(source: Any, *arrays: Any) -> Any:
    """Run a function, or the `.mlir` file of any stage, in NumPy. It is slow, and the reference."""
    prepared = pipeline(source, arrays if callable(source) else ())
    signature = module.signature(prepared.source)
    given = arguments.in_order(signature, arrays, {})
    inputs = list(map(arguments.checked_input, signature.inputs, given))
    updates = arguments.checked_updates(signature, given)
    # At the graph level, `decompose` is what refuses a sum that could overflow.
    checked = prepared.source if prepared.is_lowered else prepared.after("decompose")
    module.signature(checked).bind([array.shape for array in inputs])
    try:
        with prepared.blaming_edits("evaluator"):
            results = evaluator.evaluate(prepared.source, prepared.target, inputs)
            arguments.write_back(updates, inputs)
    except MemoryError as error:
        raise OutOfMemory(f"no memory to evaluate this: {error}") from None
    return arguments.returned(results)


def pipeline(
    source: Any, inputs: Sequence[Any], target: str = UNSPECIFIED, schedule: Any = None
) -> Pipeline:
    return Pipeline.of(_module(source, inputs), target, as_schedule(schedule))


def as_schedule(schedule: Any) -> Schedule:
    if isinstance(schedule, Schedule | None):
        return schedule or Schedule()
    if not isinstance(schedule, str | os.PathLike):
        kind = type(schedule).__name__
        raise InvalidType(f"schedule must be a qcc.Schedule or a path, got {kind}")
    return Schedule.load(schedule)


def _module(source: Any, inputs: Sequence[Any]) -> ModuleOp:
    if isinstance(source, Program):
        raise InvalidType(
            "source is already a compiled Program; pass its function or one of its dumps"
        )
    if isinstance(source, Graph):
        return emit(source)
    if callable(source):
        return emit(trace(source, specs_of(inputs)))
    if not isinstance(source, str | os.PathLike):
        raise InvalidType(f"source must be a function or a path, got {type(source).__name__}")
    if "\n" in str(source):
        raise InvalidValue("source is the path of a .mlir file, not its text")
    path = files.as_path(source, "source")
    with files.accessing(path):
        path.stat()
    if path.suffix != ".mlir":
        raise InvalidValue(f"{path}: expected a .mlir file")
    if inputs:
        raise InvalidValue(f"{path} declares its own inputs, so none may be given")
    return text.load(path)


def thread_count(threads: Any) -> int:
    if threads is None:
        return min(host.usable_cores(), MAX_THREADS)
    if isinstance(threads, bool) or not isinstance(threads, int | np.integer):
        raise InvalidType(f"threads must be an integer or None, got {threads!r}")
    if not 1 <= threads <= MAX_THREADS:
        raise InvalidValue(f"threads must be from 1 to {MAX_THREADS}, got {threads}")
    return int(threads)
