"""`qcc.compile`, `qcc.load` and `qcc.evaluate`, which turn a user's source into a program."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qcc.api import saving
from qcc.api.program import MAX_THREADS, Program
from qcc.api.saving import Saved
from qcc.compiler.recipe import Recipe
from qcc.formats import named
from qcc.frontend import model_file
from qcc.frontend.builders.blocks import linear
from qcc.frontend.digest import GraphSource
from qcc.frontend.graph import Graph
from qcc.frontend.import_options import ImportOptions
from qcc.frontend.trace.tracer import specs_of, trace, with_fixed_sizes
from qcc.runtime import arguments, pytorch
from qcc.runtime.gpu.frameworks import ordinal_of
from qcc.runtime.loading import lacking
from qcc.runtime.nesting import Tree, leaves, tree_of
from qcc.support import files
from qcc.support.errors import (
    InternalError,
    InvalidType,
    InvalidValue,
    OutOfMemory,
    Unavailable,
    reporting_bugs,
)
from qcc.support.extras import require
from qcc.symbolic.precision import DEFAULT_LEVEL, Precision, checked_level
from qcc.symbolic.schedule import Schedule
from qcc.targets import UNSPECIFIED, host

_DEFAULT_OPTIONS = ImportOptions(per_token=False, precision=Precision(), fixed={})


def compile(
    source: Any,
    *inputs: Any,
    target: str = UNSPECIFIED,
    threads: int | None = None,
    schedule: Schedule | files.PathLike | None = None,
    simulate: bool = False,
    activation_scales: str | None = None,
    sizes: Mapping[str, int] | None = None,
    precision: str = DEFAULT_LEVEL,
    weights: str | Mapping[str, str | None] | None = None,
) -> Program:
    """Compile a Python function, an ONNX or PyTorch model, the `.mlir` file of any stage, or a
    `.qcc` file.

    A function needs one `qcc.Spec` or example array for each argument. The arrays that it closes
    over are copied, as constants. `threads=None` means the cores that this process may use.
    `simulate=True` runs a GPU target's PTX in the simulator, on NumPy arrays.
    `activation_scales="per_token"` gives a model's dynamic quantizers a scale for each row.
    `sizes={"batch": 1}` fixes named sizes of a model, or of a function's specs.
    `precision="high"` allows faster methods for float32 products, with TF32's accuracy.
    `weights="int8"` rounds the constant weights of products, or with a dict those that its patterns
    name. `precision="fast"` also lets the activations of quantized weights be rounded.
    """
    check_options(threads, simulate)
    options = ImportOptions.of(activation_scales, checked_precision(precision, weights), sizes)
    made_from = recipe(source, inputs, target_for(target, inputs), schedule, options)
    return build(made_from, threads, simulate)


def checked_precision(precision: Any, weights: Any) -> Precision:
    return Precision(checked_level(precision), named.checked_rules(weights))


def target_for(target: Any, arguments: Sequence[Any]) -> Any:
    """`cuda` means the GPU that the tensors are on."""
    ordinal = ordinal_of(arguments) if target == "cuda" else None
    return f"cuda:{ordinal}" if ordinal else target


def build(made_from: Recipe, threads: int | None = None, simulate: bool = False) -> Program:
    check_options(threads, simulate)
    made_from = made_from.with_permitted_target()
    executable = made_from.executable()
    return Program(Saved(executable, made_from, threads and int(threads), simulate))


def load(path: files.PathLike, *, threads: int | None = None, simulate: bool = False) -> Program:
    """Load a program that `Program.save` wrote. It holds machine code, so trust it as you would a
    library.

    The options default to those that it was compiled with.
    """
    check_options(threads, simulate)
    saved = saving.read(files.as_path(path, "path"))
    threads = int(threads) if threads else saved.threads
    saved = replace(saved, threads=threads, simulate=simulate or saved.simulate)
    problem = None if saved.simulate else lacking(saved.executable)
    if problem:
        raise Unavailable(
            f"{path}: {problem}; qcc.compile(path, target='host') compiles a .qcc again"
        )
    return Program(saved)


def evaluate(source: Any, *arrays: Any) -> Any:
    """Run any source that `compile` accepts in the NumPy evaluator, which is the slow reference."""
    from qcc import evaluator
    from qcc.dialects import module

    pipeline = recipe(source, arrays if callable(source) else ()).pipeline
    signature = module.signature(pipeline.source)
    given = arguments.in_order(signature, arrays, {})
    inputs = arguments.checked_arguments(signature, given)
    given_arrays, _ = signature.split(given)
    updates = arguments.checked_updates(signature, given_arrays)
    # `decompose` adds conditions on the sizes, such as that no sum can overflow.
    with_conditions = pipeline.source if pipeline.is_lowered else pipeline.after("decompose")
    module.signature(with_conditions).sizes_of(inputs)
    arguments.mark_written(signature, given_arrays, None)
    try:
        with reporting_bugs("the evaluator"):
            results = evaluator.evaluate(pipeline.reference(), pipeline.target, inputs)
        input_arrays, _ = signature.split(inputs)
        arguments.write_back(updates, input_arrays)
    except MemoryError as error:
        raise OutOfMemory(f"no memory to evaluate this: {error}") from None
    flat = arguments.returned(results)
    return signature.nesting.nested_results(flat) if signature.nesting else flat


def recipe(
    source: Any,
    inputs: Sequence[Any],
    target: str = UNSPECIFIED,
    schedule: Any = None,
    options: ImportOptions = _DEFAULT_OPTIONS,
) -> Recipe:
    """Returns the recipe for any source that `compile` takes."""
    host.check_system()
    _check_options_apply(source, options)
    if pytorch.is_model(source):
        graph = _from_pytorch(source, inputs, options)
    elif model_file.is_model(source):
        if inputs:
            raise InvalidValue("a model declares its own inputs, so none may be given")
        return Recipe.of(model_file.of_object(source, options), target, as_schedule(schedule))
    elif isinstance(source, str | os.PathLike):
        return _from_file(_checked_path(source, inputs), target, schedule, options)
    else:
        graph = _from_function(source, inputs, options)
    graph = replace(graph, precision=options.precision) if options.precision else graph
    return Recipe.of(GraphSource(graph), target, as_schedule(schedule))


def _check_options_apply(source: Any, options: ImportOptions) -> None:
    is_path = isinstance(source, str | os.PathLike)
    is_onnx = files.suffix(source) == ".onnx" if is_path else model_file.is_model(source)
    if options.per_token and not is_onnx:
        raise InvalidValue("activation_scales goes only with an ONNX model")


def _checked_path(source: Any, inputs: Sequence[Any]) -> Path:
    if "\n" in str(source):
        raise InvalidValue("source is the path of a .mlir file, not its text")
    path = files.as_path(source, "source")
    with files.accessing(path):
        path.stat()
    if files.suffix(path) not in (".onnx", ".mlir", ".qcc"):
        raise InvalidValue(f"{path}: expected a .onnx, .pt2, .mlir or .qcc file")
    if inputs:
        raise InvalidValue(f"{path} declares its own inputs, so none may be given")
    return path


def _from_file(path: Path, target: str, schedule: Any, options: ImportOptions) -> Recipe:
    suffix = files.suffix(path)
    if suffix == ".onnx":
        return Recipe.of(model_file.ModelFile(path, options), target, as_schedule(schedule))
    if options.fixed:
        raise InvalidValue(f"{path}: sizes are fixed in a function or an ONNX model, not in its IR")
    if suffix == ".qcc":
        made_from = with_given_options(saving.read(path).recipe, target, schedule)
        return made_from.allowing(options.precision)
    from qcc.dialects import text

    return Recipe(text.load(path).clone, target, as_schedule(schedule)).allowing(options.precision)


def _from_function(source: Any, inputs: Sequence[Any], options: ImportOptions) -> Graph:
    if isinstance(source, Graph):  # it has been traced already
        return source
    if isinstance(source, Program):
        raise InvalidType(
            "source is already a compiled Program; pass its function, a dump or its saved file"
        )
    if not callable(source):
        raise InvalidType(
            f"source must be a function, a path or an ONNX model, got {type(source).__name__}"
        )
    with linear.allowing(options.precision.level):
        return traced(source, inputs, options.fixed)


def _from_pytorch(source: Any, inputs: Sequence[Any], options: ImportOptions) -> Graph:
    require("torch", "PyTorch's models", "torch")
    from qcc.frontend.aten import exported

    if isinstance(source, str | os.PathLike):
        source = exported.load(files.as_path(source, "source"))
    try:
        return exported.translate(source, inputs, options.fixed, options.fast)
    except InvalidType as refusal:
        try:  # its `forward` may be written in qcc's own functions
            return traced(source, inputs, options.fixed)
        except InternalError:
            raise
        except Exception:
            raise refusal from None


def traced(function: Any, inputs: Sequence[Any], fixed: Mapping[str, int]) -> Graph:
    """Traces a function on specs or example arrays, which may be nested."""
    trees = [_tree_of_inputs(value) for value in inputs]
    flat: list[Any] = []
    for tree, value in zip(trees, inputs, strict=True):
        flat += leaves(tree, value, "")
    specs = with_fixed_sizes(specs_of(flat), fixed)
    with pytorch.advising_export(function):
        return trace(function, specs, trees)


def _tree_of_inputs(value: Any) -> Tree:
    """A shape or a list of numbers is no tree, so that it is refused as a whole."""
    tree = tree_of(value)
    plain = any(type(leaf) in (bool, int, float, str) for leaf in leaves(tree, value, ""))
    return None if plain else tree


def with_given_options(made_from: Recipe, target: str, schedule: Any) -> Recipe:
    """Returns the recipe with its target and schedule replaced by whichever of them are given."""
    new_target = None if target is UNSPECIFIED else target
    return made_from.with_options(new_target, as_schedule(schedule) if schedule else None)


def as_schedule(schedule: Any) -> Schedule:
    if isinstance(schedule, Schedule | None):
        return schedule or Schedule()
    if not isinstance(schedule, str | os.PathLike):
        kind = type(schedule).__name__
        raise InvalidType(f"schedule must be a qcc.Schedule or a path, got {kind}")
    return Schedule.load(schedule)


def check_options(threads: Any, simulate: Any) -> None:
    if not isinstance(simulate, bool):
        raise InvalidType(f"simulate must be True or False, got {simulate!r}")
    if isinstance(threads, bool) or not isinstance(threads, int | np.integer | None):
        raise InvalidType(f"threads must be an integer or None, got {threads!r}")
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise InvalidValue(f"threads must be from 1 to {MAX_THREADS}, got {threads}")
