"""`qcc.jit` compiles on the first call, and turns a size that changes into a run-time size."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any

from qcc import targets
from qcc.api import driver
from qcc.api.program import Program
from qcc.frontend.graph import Graph
from qcc.frontend.trace.tensor import Tensor
from qcc.frontend.trace.tracer import describe, input_names, spec_of, trace
from qcc.runtime import pytorch
from qcc.runtime.signature import Spec
from qcc.support.errors import Error, InternalError, InvalidType

_OPTIONS = ("target", "threads", "schedule", "simulate")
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
    if function is not None and not callable(function):
        raise InvalidType(f"jit takes a function, got {type(function).__name__}")


class Jitted:
    """A function that compiles when it is called. Array arguments are the program's inputs, and any
    other argument is a constant of the program."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: dict[str, Any],
        tracer: Callable[[Callable[..., Any], Sequence[Spec]], Graph] = trace,
    ):
        functools.update_wrapper(self, function)
        self._function, self.options, self._trace = function, options, tracer
        self._signature = inspect.signature(function)
        self._compiled: dict[Any, list[tuple[list[Spec], Program]]] = {}
        self._recent: dict[Any, Program] = {}
        self._lock = threading.RLock()

    @property
    def programs(self) -> list[Program]:
        """The programs that have been compiled so far."""
        return [program for family in self._compiled.values() for _, program in family]

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    @pytorch.untraced
    def __call__(self, /, *given: Any, out: Any = None, **named: Any) -> Any:
        if any(isinstance(value, Tensor) for value in (*given, *named.values())):
            return self._function(*given, **named)  # inside another trace
        return self.run(given, named, out)

    def run(self, given: Sequence[Any], named: dict[str, Any], out: Any = None) -> Any:
        values = (*given, *named.values())
        key = tuple(named), *map(_summary, values)
        try:
            program = self._recent.get(key)
        except TypeError:
            kinds = ", ".join(type(value).__name__ for value in values)
            problem = f"{describe(self._function)}: an argument is an array or is hashable"
            raise InvalidType(f"{problem}; got ({kinds})") from None
        if program is None:
            with self._lock:
                if len(self._recent) >= _MAX_REMEMBERED:
                    self._recent.clear()
                program = self._recent[key] = self._program(values, list(named))
        return program(*filter(_is_array, values), out=out)

    def _program(self, values: Sequence[Any], names: list[str]) -> Program:
        arrays = [value for value in values if _is_array(value)]
        exact = [spec_of(value, f"argument {n}") for n, value in enumerate(arrays)]
        others = tuple(None if _is_array(value) else _summary(value) for value in values)
        key = tuple(names), others, tuple((spec.dtype, len(spec.shape)) for spec in exact)
        family, function = self._compiled.setdefault(key, []), self._bind_constants(values, names)
        for _, program in family:
            if _accepts(program, exact):
                return program
        # A size of 1 may have been broadcast, or the function may need a size's value. So try the
        # most general form first, and end with the exact shapes, whose error is the user's.
        earlier = [specs for specs, _ in family]
        attempts = [
            _generalized([*earlier, exact]),
            *(_generalized([e, exact]) for e in earlier[-2:]),
        ]
        for specs in dict.fromkeys(map(tuple, attempts)):
            if list(specs) != exact:
                try:
                    program = self._compile(function, specs)
                except InternalError:
                    raise
                except (Error, TypeError):
                    continue
                if _accepts(program, exact):
                    family.append((list(specs), program))
                    return program
        family.append((exact, self._compile(function, exact)))
        return family[-1][1]

    def _compile(self, function: Callable[..., Any], specs: Sequence[Spec]) -> Program:
        return driver.compile(self._trace(function, specs), **self.options)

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
            filled = [next(traced) if _is_array(value) else value for value in values]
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


def _summary(value: Any) -> tuple[Any, ...]:
    if _is_array(value):
        array = value if hasattr(value, "dtype") else spec_of(value, "an argument")
        return array.dtype, array.shape
    if isinstance(value, tuple):
        if any(map(_is_array, value)):
            raise InvalidType("jit takes each array as an argument of its own, not inside a tuple")
        return type(value), *map(_summary, value)
    # 1, 1.0 and True are equal, and so are 0.0 and -0.0, but they trace differently.
    return type(value), repr(value) if isinstance(value, float) else value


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
