"""`tile.jit`: tracing, compiling and launching a kernel."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from qcc.api import driver
from qcc.api.just_in_time import Jitted, check_options
from qcc.api.program import Program
from qcc.frontend.builders.sizes import Symbolic, as_integer
from qcc.frontend.graph import RECORDER, Graph, Node, at_user_line
from qcc.frontend.tile import indices
from qcc.frontend.tile.operations import GlobalTensor
from qcc.frontend.tile.trace import Trace
from qcc.frontend.trace import tracer
from qcc.runtime import pytorch
from qcc.runtime.gpu.frameworks import framework_of
from qcc.runtime.gpu.launches import MAX_BLOCKS
from qcc.runtime.signature import Spec
from qcc.support.errors import InvalidTile, InvalidType, InvalidValue
from qcc.symbolic.dtypes import BOOL
from qcc.symbolic.expr import Expr, maximum, size

_BLOCKS = "blocks_"


def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Decorate a kernel, as `@tile.jit` or with the options of `qcc.compile`."""
    check_options(function, options)
    return functools.partial(jit, **options) if function is None else Kernel(function, options)


class Kernel:
    """A tile kernel. `kernel[blocks](*arrays)` runs it, and `kernel[a, b]` a grid of blocks.
    Non-array arguments are constants."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]):
        functools.update_wrapper(self, function)
        self._function, self.options = function, options

    @at_user_line()
    def __getitem__(self, blocks: int | tuple[int, ...]) -> Callable[..., None]:
        counts = [_count(count) for count in _axes(blocks)]
        _count(math.prod(counts))

        @pytorch.untraced
        def launch(*given: Any, **named: Any) -> None:
            grid = _grid_array(counts, (*given, *named.values()))
            self._launcher.run(given, named | {_BLOCKS: grid})

        return launch

    @pytorch.untraced
    def __call__(self, /, *given: Any, **named: Any) -> Any:
        """Run one block. Inside another kernel, this is a plain helper function."""
        if isinstance(RECORDER.get(), Trace):
            return self._function(*given, **named)
        if RECORDER.get():
            name = tracer.describe(self._function)
            raise InvalidType(f"{name} is a tile kernel; compile it with its own .compile(...)")
        return self[1](*given, **named)

    @property
    def programs(self) -> list[Program]:
        """The programs that launches have compiled so far."""
        return self._launcher.programs

    def compile(self, *inputs: Any, blocks: Any = 1, **options: Any) -> Program:
        """Compile to a program with the kernel's parameters, which updates those that it writes.

        `blocks` is a number, or a function of some run-time sizes by their names, such as
        `lambda m: tile.ceildiv(m, 64)`. For a grid, either gives a tuple.
        """
        check_options(None, options)
        return driver.compile(self.graph(inputs, blocks), **self.options | options)

    def graph(self, inputs: Sequence[Any], blocks: Any) -> Graph:
        if any(isinstance(value, Symbolic) for value in inputs):
            raise InvalidType(
                "a tile kernel takes its run-time sizes from its arrays, not qcc.Size"
            )
        specs = [tracer.spec_of(value, f"input {n}") for n, value in enumerate(inputs)]
        return _trace(self._function, specs, _grid(blocks, specs))

    @cached_property
    def _launcher(self) -> Jitted:
        """The jitted function behind launches. The grid is passed as the shape of an empty array,
        so that a number of blocks becomes a run-time size once it changes, as any size does."""

        @functools.wraps(self._function)
        def function(*given: Any, **named: Any) -> Any:
            del named[_BLOCKS]
            return self._function(*given, **named)

        own = list(inspect.signature(self._function).parameters.values())
        added = inspect.Parameter(_BLOCKS, inspect.Parameter.KEYWORD_ONLY)
        function.__dict__["__signature__"] = inspect.Signature(
            sorted([*own, added], key=lambda parameter: parameter.kind)
        )
        return Jitted(
            function, self.options, lambda f, specs: _trace(f, specs, specs[-1].sizes[:-1])
        )


def _axes(blocks: Any) -> Sequence[Any]:
    axes: Sequence[Any] = blocks if isinstance(blocks, tuple | list) else [blocks]
    if not 1 <= len(axes) <= indices.MAX_AXES:
        raise InvalidValue(f"a grid has from 1 to {indices.MAX_AXES} axes, got {len(axes)}")
    return axes


def _count(blocks: Any) -> int:
    count = as_integer(blocks, "the number of blocks")
    if not 0 <= count <= MAX_BLOCKS:
        raise InvalidValue(f"the number of blocks must be from 0 to {MAX_BLOCKS}, got {blocks}")
    return count


def _grid_array(counts: Sequence[int], values: Sequence[Any]) -> Any:
    """Returns an empty array of shape (*counts, 0), on the same device as the other arguments."""
    for value in values:
        if kind := framework_of(value, "an argument"):
            return kind().empty((*counts, 0), BOOL, kind().describe(value).device)
    return np.empty((*counts, 0), BOOL)


def _grid(blocks: Any, specs: Sequence[Spec]) -> list[Expr]:
    sizes = [name for spec in specs for name in spec.shape if isinstance(name, str)]

    def named_size(name: str) -> indices.Index:
        if name not in sizes:
            known = ", ".join(dict.fromkeys(sizes)) or "none"
            raise InvalidValue(f"blocks: {name!r} is not a run-time size; the inputs have {known}")
        return indices.Index(size(name))

    def resolved(value: Any) -> Any:
        if callable(value):
            return value(*map(named_size, inspect.signature(value).parameters))
        return named_size(value) if isinstance(value, str) else value

    grid = [
        maximum(count.expr, 0) if isinstance(count, Symbolic) else Expr.of(_count(count))
        for count in map(resolved, _axes(resolved(blocks)))
    ]
    _count(math.prod(count.constant or 1 for count in grid))
    return grid


def _trace(function: Callable[..., Any], specs: Sequence[Spec], grid: Sequence[Expr]) -> Graph:
    inputs = tracer.input_nodes(function, specs)
    trace = Trace(grid)
    name = tracer.describe(function)
    returned = trace.run(function, *map(GlobalTensor, inputs.values()))
    if returned is not None:
        raise InvalidType(f"{name} is a kernel, so it returns nothing; use tile.copy_out")
    if len(trace.scopes) > 1:
        raise InvalidTile(f"{name} ends inside a tile.range loop")
    (kernel,) = trace.scopes
    task = Node("loop", (), BOOL, (), {"count": kernel.count, "body": kernel.nodes})
    return tracer.finished(function, Graph(tracer.name_of(function), inputs, (), {}, task))
