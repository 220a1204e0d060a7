"""`qcc.jit` compiles on the first call, and turns a size that changes into a run-time size."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qcc import targets
from qcc.api import driver
from qcc.api.program import Program
from qcc.frontend.builders.blocks import linear
from qcc.frontend.graph import Graph
from qcc.frontend.trace.disguise import watching_inspections
from qcc.frontend.trace.state.reach import reach
from qcc.frontend.trace.state.snapshot import Snapshot
from qcc.frontend.trace.state.values import argument_key
from qcc.frontend.trace.tensor import Tensor
from qcc.frontend.trace.tracer import describe, input_names, spec_of, trace
from qcc.runtime import pytorch
from qcc.runtime.signature import Spec
from qcc.support.errors import Error, InternalError, InvalidType

_OPTIONS = ("target", "threads", "schedule", "simulate", "precision", "weights")
_MAX_REMEMBERED = 4096


def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Decorate a function, as `@qcc.jit` or with the options of `qcc.compile`."""
    check_options(function, options)
    return functools.partial(jit, **options) if function is None else Jitted(function, options)


def check_options(function: Any, options: dict[str, Any]) -> None:
    for name in options.keys() - set(_OPTIONS):
        raise InvalidType(f"jit has no option {name!r}; options are {', '.join(_OPTIONS)}")
    if (target := options.get("target", "host")) != "cuda":  # which would start CUDA on import
        targets.find(target)
    driver.checked_precision(options.get("precision", "exact"), options.get("weights"))
    if function is not None and not callable(function):
        raise InvalidType(f"jit takes a function, got {type(function).__name__}")


@dataclass
class _Family:
    """The programs that differ only in their sizes, and the Python state that they were made in."""

    state: Snapshot
    programs: list[tuple[list[Spec], Program]] = field(default_factory=list[Any])


class Jitted:
    """A function that compiles when it is called. Array arguments are the program's inputs, and any
    other argument is a constant of the program. So is the state that the function can reach, and
    a program is dropped once that has changed."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: dict[str, Any],
        tracer: Callable[[Callable[..., Any], Sequence[Spec]], Graph] = trace,
    ):
        functools.update_wrapper(self, function)
        self._function, self.options = function, options
        self._trace = linear.allowing(options.get("precision", "exact"))(tracer)
        self._signature, self._on_gpu = inspect.signature(function), options.get("target") == "cuda"
        self._families: dict[Any, _Family] = {}
        self._recent: dict[Any, tuple[Program, Snapshot]] = {}
        self._lock = threading.RLock()

    @property
    def programs(self) -> list[Program]:
        """The programs that have been compiled, but for those that were dropped."""
        return [program for family in self._families.values() for _, program in family.programs]

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    @pytorch.untraced
    def __call__(self, /, *given: Any, out: Any = None, **named: Any) -> Any:
        if any(isinstance(value, Tensor) for value in (*given, *named.values())):
            return self._function(*given, **named)  # inside another trace
        return self.run(given, named, out)

    def run(self, given: Sequence[Any], named: dict[str, Any], out: Any = None) -> Any:
        values = (*given, *named.values())
        key = tuple(named), self._on_gpu and self._target(values), *map(_summary, values)
        program, state = self._recent.get(key, (None, None))
        if program is None or state is None or not state.holds():
            with self._lock:
                if len(self._recent) >= _MAX_REMEMBERED:
                    self._recent.clear()
                program, _ = self._recent[key] = self._guarded_program(values, list(named))
        return program(*filter(_is_array, values), out=out)

    def _guarded_program(self, values: Sequence[Any], names: list[str]) -> tuple[Program, Snapshot]:
        try:
            hash(tuple(value for value in values if not _is_array(value)))
        except TypeError:
            kinds = ", ".join(type(value).__name__ for value in values)
            problem = f"{describe(self._function)}: an argument is an array or is hashable"
            raise InvalidType(f"{problem}; got ({kinds})") from None
        key = tuple(names), self._target(values), *map(_kind, values)
        family = self._families.get(key)
        if family is None or not family.state.holds():
            self._drop_stale_families()
            # The state is taken before tracing, so a function that changes it is traced again.
            family = _Family(self._state(values))
        try:
            with family.state.running():
                program = self._program(family, values, names)
        finally:
            if not family.programs:
                family.state.release()
        if family.state.reached.has_cache and family.state.holds():
            family.state = self._state(values)  # with what tracing has put in the cache
        self._families[key] = family
        return program, family.state

    def _target(self, values: Sequence[Any]) -> Any:
        return driver.target_for(self.options.get("target", targets.UNSPECIFIED), values)

    def _state(self, values: Sequence[Any]) -> Snapshot:
        constants = (value for value in values if not _is_array(value))
        return Snapshot(reach([self._function, *constants]), freeze=True)

    def _drop_stale_families(self) -> None:
        families, self._families = self._families, {}
        for key, family in families.items():
            if family.state.holds():
                self._families[key] = family
            else:
                self._recent.clear()
                family.state.release()

    def _program(self, family: _Family, values: Sequence[Any], names: list[str]) -> Program:
        arrays = [value for value in values if _is_array(value)]
        exact = [spec_of(value, f"argument {n}") for n, value in enumerate(arrays)]
        function = self._bind_constants(values, names)
        options = self.options | {"target": self._target(values)}
        for _, program in family.programs:
            if _accepts(program, exact):
                return program
        # A size of 1 may have been broadcast, or the function may need a size's value. So try the
        # most general form first, and end with the exact shapes, whose error is the user's.
        earlier = [specs for specs, _ in family.programs]
        attempts = [
            _generalized([*earlier, exact]),
            *(_generalized([e, exact]) for e in earlier[-2:]),
        ]
        for specs in dict.fromkeys(map(tuple, attempts)):
            # Nothing can make `type(size)` say `int`.
            if list(specs) != exact and not family.state.reached.calls_type:
                program = self._general_program(function, specs, options)
                if program and _accepts(program, exact):
                    family.programs.append((list(specs), program))
                    return program
                family.state.restore()
        program = driver.compile(self._trace(function, exact), **options)
        family.programs.append((exact, program))
        return program

    def _general_program(
        self, function: Callable[..., Any], specs: Sequence[Spec], options: dict[str, Any]
    ) -> Program | None:
        """Returns None if the function cannot do with run-time sizes as it does with integers."""
        try:
            with watching_inspections() as inspections:
                graph = self._trace(function, specs)
            return None if inspections else driver.compile(graph, **options)
        except InternalError:
            raise
        except Exception:
            return None

    def _bind_constants(self, values: Sequence[Any], names: list[str]) -> Callable[..., Any]:
        """Returns a function that takes only the arrays, with the other arguments bound."""
        positional = len(values) - len(names)
        try:
            self._signature.bind(*values[:positional], **dict.fromkeys(names))
        except TypeError as error:
            raise InvalidType(f"{describe(self._function)}: {error}") from None

        @functools.wraps(self._function)
        def function(*tensors: Tensor) -> Any:
            traced = iter(tensors)
            filled = [_as_given(next(traced), v) if _is_array(v) else v for v in values]
            keywords = dict(zip(names, filled[positional:], strict=True))
            return self._function(*filled[:positional], **keywords)

        if names or not all(map(_is_array, values)):  # its parameters are no longer the inputs
            labels = [*input_names(self._function, positional, partial=True), *names]
            kept = [label for label, value in zip(labels, values, strict=True) if _is_array(value)]
            parameters = [
                inspect.Parameter(label, inspect.Parameter.POSITIONAL_ONLY) for label in kept
            ]
            function.__dict__["__signature__"] = inspect.Signature(parameters)
        return function


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__array_interface__") or hasattr(type(value), "__dlpack__")


def _as_given(tensor: Any, value: Any) -> Any:
    """A NumPy scalar is immutable, unlike the array of rank 0 that a spec declares."""
    return tensor[()] if isinstance(value, np.generic) and isinstance(tensor, Tensor) else tensor


def _summary(value: Any) -> Any:
    """Returns what decides an argument's program."""
    if _is_array(value):
        array = value if hasattr(value, "dtype") else spec_of(value, "an argument")
        return type(value), array.dtype, array.shape
    if isinstance(value, tuple) and _holds_array(value):
        raise InvalidType("jit takes each array as an argument of its own, not inside a tuple")
    return argument_key(value)


def _holds_array(value: Any) -> bool:
    return any(map(_holds_array, value)) if isinstance(value, tuple) else _is_array(value)


def _kind(value: Any) -> Any:
    """Returns what decides an argument's family of programs."""
    if not _is_array(value):
        return argument_key(value)
    spec = spec_of(value, "an argument")
    return spec.dtype, len(spec.shape), isinstance(value, np.generic)


def _accepts(program: Program, exact: Sequence[Spec]) -> bool:
    try:
        program.signature.sizes_of(exact)
    except Error:
        return False
    return True


def _generalized(calls: Sequence[Sequence[Spec]]) -> list[Spec]:
    """Returns specs that accept all of these calls. Sizes that were always equal share a name."""
    names: dict[tuple[int | str, ...], str] = {}

    def size(history: tuple[int | str, ...]) -> int | str:
        if len(set(history)) == 1 and isinstance(history[0], int):
            return history[0]
        return names.setdefault(history, f"n{len(names)}")

    return [
        Spec(
            [size(history) for history in zip(*(s.shape for s in specs), strict=True)],
            specs[0].dtype,
        )
        for specs in zip(*calls, strict=True)
    ]
