"""`qcc.compile`, `qcc.load` and `qcc.evaluate`, which turn a user's source into a program."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from qcc.api import saving
from qcc.api.program import MAX_THREADS, Program
from qcc.api.saving import Saved
from qcc.compiler.recipe import Recipe
from qcc.frontend import model_file
from qcc.frontend.builders.blocks.linear import is_fast
from qcc.frontend.digest import GraphSource
from qcc.frontend.graph import Graph
from qcc.frontend.trace.tracer import specs_of, trace, with_fixed_sizes
from qcc.runtime import arguments, pytorch
from qcc.runtime.loading import lacking
from qcc.runtime.nesting import Tree, leaves, tree_of
from qcc.runtime.signature import checked_size_value
from qcc.support import files
from qcc.support.errors import InvalidType, InvalidValue, OutOfMemory, Unavailable, reporting_bugs
from qcc.support.extras import require
from qcc.symbolic.schedule import Schedule
from qcc.targets import UNSPECIFIED, host


def compile(
    source: Any,
    *inputs: Any,
    target: str = UNSPECIFIED,
    threads: int | None = None,
    schedule: Schedule | files.PathLike | None = None,
    simulate: bool = False,
    activation_scales: str | None = None,
    sizes: Mapping[str, int] | None = None,
    precision: str = "exact",
) -> Program:
    """Compile a Python function, an ONNX or PyTorch model, the `.mlir` file of any stage, or a
    `.qcc` file.

    A function needs one `qcc.Spec` or example array for each argument. The arrays that it closes
    over are copied, as constants. `threads=None` means the cores that this process may use.
    `simulate=True` runs a GPU target's PTX in the simulator, on NumPy arrays.
    `activation_scales="per_token"` gives a model's dynamic quantizers a scale for each row.
    `sizes={"batch": 1}` fixes named sizes of a model, or of a function's specs.
    `precision="fast"` lets a model's `MatMulNBits` round its activations, as `qcc.linear` may.
    """
    check_options(threads, simulate)
    made_from = recipe(source, inputs, target, schedule, activation_scales, sizes, precision)
    return build(made_from, threads, simulate)


def build(made_from: Recipe, threads: int | None = None, simulate: bool = False) -> Program:
    check_options(threads, simulate)
    made_from = made_from.permitted()
    return Program(Saved(made_from.executable(), made_from, threads and int(threads), simulate))


def load(path: files.PathLike, *, threads: int | None = None, simulate: bool = False) -> Program:
    """Load a program that `Program.save` wrote. It holds machine code, so trust it as you would a
    library.

    The options default to those that it was compiled with.
    """
    check_options(threads, simulate)
    saved = saving.read(files.as_path(path, "path"))
    saved = replace(
        saved, threads=int(threads or 0) or saved.threads, simulate=simulate or saved.simulate
    )
    if not saved.simulate and (problem := lacking(saved.executable)):
        raise Unavailable(
            f"{path}: {problem}; qcc.compile(path, target='host') compiles a .qcc again"
        )
    return Program(saved)


def evaluate(source: Any, *arrays: Any) -> Any:
    """Run any source that `compile` accepts in the NumPy evaluator, which is the slow reference."""
    from qcc import evaluator
    from qcc.dialects import module

    prepared = recipe(source, arrays if callable(source) else ()).pipeline
    signature = module.signature(prepared.source)
    given = arguments.in_order(signature, arrays, {})
    inputs, given = arguments.checked_arguments(signature, given), signature.split(given)[0]
    updates = arguments.checked_updates(signature, given)
    # At the graph level, `decompose` is what refuses a sum that could overflow.
    checked = prepared.source if prepared.is_lowered else prepared.after("decompose")
    module.signature(checked).sizes_of(inputs)
    arguments.mark_written(signature, given, None)
    try:
        with reporting_bugs("the evaluator"):
            results = evaluator.evaluate(prepared.reference(), prepared.target, inputs)
        arguments.write_back(updates, signature.split(inputs)[0])
    except MemoryError as error:
        raise OutOfMemory(f"no memory to evaluate this: {error}") from None
    flat = arguments.returned(results)
    return signature.nesting.nested_results(flat) if signature.nesting else flat


def recipe(
    source: Any,
    inputs: Sequence[Any],
    target: str = UNSPECIFIED,
    schedule: Any = None,
    scales: Any = None,
    sizes: Any = None,
    precision: Any = "exact",
) -> Recipe:
    host.check_system()
    fixed = dict(sorted(_checked_sizes(sizes).items()))
    options = model_file.Options(model_file.wants_per_token(scales), is_fast(precision), fixed)
    is_file = isinstance(source, str | os.PathLike) and files.suffix(source) == ".onnx"
    if scales is not None and not (is_file or model_file.is_model(source)):
        raise InvalidValue("activation_scales goes only with an ONNX model")
    if pytorch.is_model(source):
        graph = _from_pytorch(source, inputs, options)
        options.warn_if_unused(graph)
        return Recipe.of(GraphSource(graph), target, as_schedule(schedule))
    if options.fast and not (is_file or model_file.is_model(source)):
        raise InvalidValue(
            "precision goes only with an ONNX or PyTorch model; a function gives it to qcc.linear"
        )
    if model_file.is_model(source):
        if inputs:
            raise InvalidValue("a model declares its own inputs, so none may be given")
        return Recipe.of(
            GraphSource(model_file.translate(source, options)),
            target,
            as_schedule(schedule),
        )
    if isinstance(source, Program):
        raise InvalidType(
            "source is already a compiled Program; pass its function, a dump or its saved file"
        )
    if isinstance(source, Graph) or callable(source):
        graph = source if isinstance(source, Graph) else traced(source, inputs, fixed)
        return Recipe.of(GraphSource(graph), target, as_schedule(schedule))
    if not isinstance(source, str | os.PathLike):
        raise InvalidType(
            f"source must be a function, a path or an ONNX model, got {type(source).__name__}"
        )
    if "\n" in str(source):
        raise InvalidValue("source is the path of a .mlir file, not its text")
    path = files.as_path(source, "source")
    with files.accessing(path):
        path.stat()
    if (suffix := files.suffix(path)) not in (".onnx", ".mlir", ".qcc"):
        raise InvalidValue(f"{path}: expected a .onnx, .pt2, .mlir or .qcc file")
    if inputs:
        raise InvalidValue(f"{path} declares its own inputs, so none may be given")
    if suffix == ".onnx":
        return Recipe.of(model_file.ModelFile(path, options), target, as_schedule(schedule))
    if fixed:
        raise InvalidValue(f"{path}: sizes are fixed in a function or an ONNX model, not in its IR")
    if suffix == ".qcc":
        return overridden(saving.read(path).recipe, target, schedule)
    from qcc.dialects import text

    return Recipe(text.load(path).clone, target, as_schedule(schedule))


def _from_pytorch(source: Any, inputs: Sequence[Any], options: model_file.Options) -> Graph:
    require("torch", "PyTorch's models", "torch")
    from qcc.frontend.aten import exported

    if isinstance(source, str | os.PathLike):
        source = exported.load(files.as_path(source, "source"))
    try:
        return exported.translate(source, inputs, options.fixed, options.fast)
    except InvalidType as refusal:
        with suppress(Exception):  # its `forward` may be written in qcc's own functions
            return traced(source, inputs, options.fixed)
        raise refusal


def traced(function: Any, inputs: Sequence[Any], fixed: Mapping[str, int]) -> Graph:
    trees = list(map(_tree_of_inputs, inputs))
    flat = [
        leaf for tree, value in zip(trees, inputs, strict=True) for leaf in leaves(tree, value, "")
    ]
    specs = with_fixed_sizes(specs_of(flat), fixed)
    with pytorch.advising_export(function):
        return trace(function, specs, trees)


def _tree_of_inputs(value: Any) -> Tree:
    """A shape or a list of numbers is no tree, so that it is refused as a whole."""
    tree = tree_of(value)
    plain = any(type(leaf) in (bool, int, float, str) for leaf in leaves(tree, value, ""))
    return None if plain else tree


def overridden(made: Recipe, target: str, schedule: Any) -> Recipe:
    """Returns the recipe with its target and schedule replaced by whichever of them are given."""
    given = as_schedule(schedule) if schedule else None
    return made.changed(None if target is UNSPECIFIED else target, given)


def as_schedule(schedule: Any) -> Schedule:
    if isinstance(schedule, Schedule | None):
        return schedule or Schedule()
    if not isinstance(schedule, str | os.PathLike):
        kind = type(schedule).__name__
        raise InvalidType(f"schedule must be a qcc.Schedule or a path, got {kind}")
    return Schedule.load(schedule)


def _checked_sizes(sizes: Any) -> dict[str, int]:
    if not isinstance(sizes, Mapping | None):
        raise InvalidType(f"sizes must be a dict such as {{'batch': 1}}, got {sizes!r:.60}")
    given: dict[str, Any] = dict(sizes or {})  # pyright: ignore[reportUnknownArgumentType]
    return {name: checked_size_value(f"size {name}", value) for name, value in given.items()}


def check_options(threads: Any, simulate: Any) -> None:
    if not isinstance(simulate, bool):
        raise InvalidType(f"simulate must be True or False, got {simulate!r}")
    if isinstance(threads, bool) or not isinstance(threads, int | np.integer | None):
        raise InvalidType(f"threads must be an integer or None, got {threads!r}")
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise InvalidValue(f"threads must be from 1 to {MAX_THREADS}, got {threads}")
