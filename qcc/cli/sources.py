"""Resolves the command's SOURCE and `--input` options to a recipe or a program."""

import argparse
import inspect
import os
import re
import runpy
import sys
import traceback
from collections.abc import Generator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, cast

from qcc.api import driver
from qcc.api.just_in_time import Jitted
from qcc.api.program import Program
from qcc.compiler.recipe import Recipe
from qcc.frontend.import_options import ImportOptions
from qcc.frontend.trace.scalars import Size
from qcc.frontend.trace.tracer import input_names, specs_of, with_fixed_sizes
from qcc.runtime import pytorch
from qcc.runtime.signature import Spec
from qcc.support import files
from qcc.support.errors import Error, InvalidType, InvalidValue
from qcc.symbolic.precision import DEFAULT_LEVEL, EVERY_WEIGHT, EXACT, Precision
from qcc.targets import UNSPECIFIED
from qcc.tile import Kernel

_INPUT = re.compile(r"\s*(\w+)\s*:\s*(?:size|(\w+)\s*\[([^\[\]]*)\])\s*")


def program(options: argparse.Namespace, examples: Mapping[str, Any] | None = None) -> Program:
    """Returns the program to run. A saved one is not recompiled unless the options change it."""
    changes = options.target, options.schedule, options.input, options.weights, _fixed(options)
    changes += options.activation_scales, options.precision, options.blocks != 1
    if files.suffix(options.source) == ".qcc" and not any(changes):
        return driver.load(options.source, threads=options.threads, simulate=options.simulate)
    return driver.build(load(options, examples), options.threads, options.simulate)


def load(options: argparse.Namespace, examples: Mapping[str, Any] | None = None) -> Recipe:
    """Returns the recipe for SOURCE. If there is no `--input`, `examples` give the specs."""
    file, _, name = options.source.rpartition(":")
    specs, target = _specs(options.input), options.target or UNSPECIFIED
    if files.suffix(file) != ".py":
        _refuse_blocks(options)
    if files.suffix(file) != ".py" and _is_checkpoint(options.source):
        return _step(options, target)
    if files.suffix(file) != ".py":
        if files.suffix(options.source) == ".py":
            raise InvalidValue(f"{options.source}: name what to use, as in {options.source}:layer")
        return _model(options.source, list(specs.values()), target, options)
    if options.activation_scales:
        raise InvalidValue("--activation-scales goes only with an ONNX model")
    with _users_code(Path(file)):
        found = _find(Path(file), name)
        if not isinstance(found, Kernel):
            _refuse_blocks(options)
        if pytorch.is_model(found):
            inputs = (
                _in_order(
                    cast(Any, found).forward, specs or examples or {}, "--input 'x:float32[m,768]'"
                )
                if callable(found)
                else list(specs.values())
            )
            return _model(found, inputs, target, options)
        allowed = precision(options)
        if isinstance(found, Program):
            if option := "--input" if specs else "--size" * bool(_fixed(options)):
                raise InvalidValue(f"{options.source} is already compiled, so it takes no {option}")
            own = found._recipe  # pyright: ignore[reportPrivateUsage]
            return driver.with_given_options(own, target, options.schedule).allowing(allowed)
        schedule = options.schedule
        if isinstance(found, Jitted | Kernel):
            target = options.target or found.options.get("target", "host")
            schedule = schedule or found.options.get("schedule")
            own = found.options.get("precision", EXACT), found.options.get("weights")
            allowed = driver.checked_precision(*own).overridden_by(allowed)
        form = "--input 'x:int8[m,768]'" if specs or examples is None else "x=FILE"
        function = inspect.unwrap(found) if isinstance(found, Jitted | Kernel) else found
        with pytorch.advising_export(function):
            inputs = _in_order(function, specs or examples or {}, form)
        inputs = with_fixed_sizes(specs_of(inputs), _fixed(options))
        if isinstance(found, Kernel):
            function, inputs = found.graph(inputs, options.blocks), []
        return driver.recipe(
            function, inputs, target, schedule, ImportOptions.of(None, allowed, {})
        )


def precision(options: argparse.Namespace) -> Precision:
    """Each `--weights` is a format for every weight, or `PATTERN=FORMAT`, or `PATTERN=none`."""
    pairs = (text.rpartition("=") for text in options.weights)
    rules = {
        key or EVERY_WEIGHT: None if name.lower() == "none" else name for key, _, name in pairs
    }
    return driver.checked_precision(options.precision or DEFAULT_LEVEL, rules)


def one_format(options: argparse.Namespace) -> str | None:
    """Returns the `--weights` of a language model."""
    if any("=" in text for text in options.weights):
        raise InvalidValue("a language model's --weights is one format, with no pattern")
    return options.weights[-1] if options.weights else None


def _model(source: Any, inputs: list[Any], target: str, options: argparse.Namespace) -> Recipe:
    given = options.activation_scales, precision(options), _fixed(options)
    return driver.recipe(source, inputs, target, options.schedule, ImportOptions.of(*given))


def _refuse_blocks(options: argparse.Namespace) -> None:
    if options.blocks != 1:
        raise InvalidValue("--blocks goes only with a tile kernel")


def _is_checkpoint(source: str) -> bool:
    """Whether it is a GGUF file, a folder, or a name on the hub, which has a known ending only by
    chance."""
    if (suffix := files.suffix(source)) == ".gguf" or os.path.isdir(source):
        return True
    is_ours = suffix in (".onnx", ".mlir", ".qcc", ".py", ".pt2") or os.path.lexists(source)
    owner, _, name = source.partition("/")
    return not is_ours and bool(name) and not os.path.lexists(owner or "/")


def _step(options: argparse.Namespace, target: str) -> Recipe:
    from qcc.llm.loading import step_recipe
    from qcc.llm.step_source import StepOptions

    others = {"--input": options.input, "--size": _fixed(options)}
    for option, value in (others | {"--activation-scales": options.activation_scales}).items():
        if value:
            raise InvalidValue(f"a language model takes no {option} here")
    level, schedule = options.precision or "fast", driver.as_schedule(options.schedule)
    return step_recipe(options.source, StepOptions(one_format(options), level, target), schedule)


def _fixed(options: argparse.Namespace) -> dict[str, int]:
    """Returns the sizes that `--size` fixes. Commands that measure use it for run-time values."""
    return dict(getattr(options, "fixed", ()))


@contextmanager
def _users_code(path: Path) -> Generator[None]:
    """Guards the user's Python file: its prints go to stderr, so that they do not mix with the IR,
    and its exceptions become `qcc.Error`s."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except Error:
        raise
    except SyntaxError as error:
        raise InvalidValue(f"{error.filename}:{error.lineno}: SyntaxError: {error.msg}") from None
    except (Exception, SystemExit) as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        if not lines:
            raise
        raise InvalidValue(f"{path}:{lines[-1]}: {type(error).__name__}: {error}") from None


def _find(path: Path, name: str) -> Any:
    files.read_text(path)
    sys.path.insert(0, str(path.parent.absolute()))
    names = runpy.run_path(str(path), run_name=path.stem)
    if name not in names:
        raise InvalidValue(f"{path} defines no {name!r}")
    if not (callable(names[name]) or pytorch.is_model(names[name])):
        kind = type(names[name]).__name__
        raise InvalidType(f"{path}:{name} must be a function or a qcc.Program, got {kind}")
    return names[name]


def _specs(texts: list[str]) -> dict[str, Spec | Size]:
    specs: dict[str, Spec | Size] = {}
    for text in texts:
        if not (match := _INPUT.fullmatch(text)):
            raise InvalidValue(f"--input {text!r}: expected a form such as 'x:int8[m,768]'")
        name, dtype, shape = match.groups()
        if name in specs:
            raise InvalidValue(f"--input names {name!r} twice")
        try:
            specs[name] = Spec(_shape(shape), dtype) if dtype else Size(name)
        except Error as error:
            raise InvalidValue(f"--input {text!r}: {error}") from None
    return specs


def _shape(text: str) -> list[int | str]:
    sizes = [size.strip() for size in text.rstrip(", ").split(",") if text.strip()]
    return [int(size) if re.fullmatch("-?[0-9]+", size) else size for size in sizes]


def _in_order(function: Any, given: Mapping[str, Any], form: str) -> list[Any]:
    try:
        names = input_names(function, len(given))
    except Error as error:
        raise InvalidValue(f"{error}; give each as in {form}") from None
    if set(names) != given.keys():
        raise InvalidValue(f"the function takes ({', '.join(names)}), got ({', '.join(given)})")
    return [given[name] for name in names]
