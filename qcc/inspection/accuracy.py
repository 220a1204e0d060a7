"""Tells what `precision=` and `weights=` cost and gain on some inputs, for `verify --against`.

A product's own error says little of what reaches the results. So the program is compiled once more,
with both forms of each product and a switch between them, and is run with one switch on at a time.
"""

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from qcc.compiler.pass_manager import settings_for
from qcc.compiler.recipe import Recipe
from qcc.dialects import module
from qcc.dialects.composites import EitherOp
from qcc.dialects.types import TensorType
from qcc.inspection.timing import race
from qcc.passes.analysis import kernels
from qcc.passes.analysis.routines import inline_layers
from qcc.passes.graph import approximation
from qcc.passes.graph.approximation.choosing import Choice
from qcc.passes.graph.rewriter import Rewriter
from qcc.runtime import loading
from qcc.runtime.executable import Executable
from qcc.support import progress
from qcc.support.errors import InvalidValue
from qcc.symbolic.dtypes import BOOL, F64, FLOATS, Array
from qcc.symbolic.memory import Memory
from qcc.symbolic.schedule import Schedule

_SHOWN = 10
_OUTSTANDING = 2
"""A product is worth keeping in floats if it has so many times its even share of the error."""


@dataclass(frozen=True)
class Comparison:
    recipe: Recipe
    exact: Recipe
    """The same source with no options, which its own text may still give."""
    inputs: Sequence[Array]
    threads: int
    simulate: bool

    def report(self, executable: Executable) -> Iterator[str]:
        if self.recipe.pipeline.is_lowered:
            raise InvalidValue("--against needs a graph, and this IR is lowered already")
        if not approximation.has_options(self.recipe.pipeline.source) and not self._rounds():
            raise InvalidValue("--against exact needs --precision or --weights to compare with")
        plain = _from_graph(_without_options(self.exact.pipeline.source), self.recipe)
        ours, theirs = self._caller(executable), self._caller(plain)
        expected = theirs()
        for result, *pair in zip(_names(executable), ours(), expected, strict=False):
            yield f"{result}: {_described(*pair)}"
        if not self.simulate:
            own, exact = race({"own": ours, "exact": theirs}, rounds=5).values()
            yield f"speed: {exact / own:.2f}x, at {1e3 * own:.3g} ms against {1e3 * exact:.3g} ms"
        if any(isinstance(op, EitherOp) for op in self.exact.pipeline.source.walk()):
            yield 'note: both have the function\'s own precision="fast" for quantized weights'
        yield from self._by_product()

    def _rounds(self) -> bool:
        return any(isinstance(op, EitherOp) for op in self.recipe.pipeline.source.walk())

    def _caller(self, executable: Executable) -> Callable[..., list[Array]]:
        """A language model's cache has another type when it is exact, and may be written to."""
        call, signature = (
            loading.callable_for(executable, self.threads, self.simulate),
            executable.signature,
        )
        types = (getattr(item, "dtype", None) for item in signature.arguments)
        given = [
            a.astype(t or a.dtype, copy=False) for a, t in zip(self.inputs, types, strict=False)
        ]

        def results(*more: Array) -> list[Array]:
            inputs = [*(array.copy() if signature.updated else array for array in given), *more]
            found: Any = call(inputs, None)
            found = found if isinstance(found, tuple) else () if found is None else (found,)
            return list(found or signature.updated_among(inputs))

        return results

    def _by_product(self) -> Iterator[str]:
        program, choices = _with_switches(self.recipe)
        if not choices:
            return
        run, numbers = self._caller(_from_graph(program, self.recipe)), range(len(choices))
        expected = run(*(np.array(False) for _ in numbers))

        def error_with(chosen: Sequence[int]) -> float:
            results = run(*(np.array(number in chosen) for number in numbers))
            return max(map(_error, results, expected), default=0)

        errors: list[float] = []
        with progress.bar("qcc: trying each product") as show:
            for number in numbers:
                errors.append(error_with([number]))
                show(number / len(numbers), "")
        worst, squares = np.argsort(errors)[::-1].tolist(), np.square(errors)
        yield from ("", f"the error of each of {len(choices)} products alone, from the largest:")
        for number in worst[:_SHOWN]:
            yield f"  {errors[number]:.1e}  {choices[number].title}: {choices[number].summary}"
        outstanding = (n for n in worst[:_SHOWN] if squares[n] > _OUTSTANDING * squares.mean())
        names = list(dict.fromkeys(choices[n].name for n in outstanding if choices[n].format))
        if names:
            before, after = map(
                error_with, (numbers, [n for n in numbers if choices[n].name not in names])
            )
            options = " ".join(f"--weights {shlex.quote(f'{name}=none')}" for name in names)
            yield f"\nkept in floats, these take the error from {before:.1e} to {after:.1e}:"
            yield f"  {options}"


def _names(executable: Executable) -> list[str]:
    signature = executable.signature
    return [
        item.name for item in signature.results or (signature.inputs[n] for n in signature.updated)
    ]


def _from_graph(program: ModuleOp, like: Recipe) -> Executable:
    """Its kernels are not those that a schedule names."""
    return replace(like, module=program.clone, schedule=Schedule(), source=None).executable()


def _without_options(source: ModuleOp) -> ModuleOp:
    approximation.remove_options(program := source.clone())
    return program


def _with_switches(recipe: Recipe) -> tuple[ModuleOp, list[Choice]]:
    """Adds a last input for each product that changes, which picks its new form. A loop or a
    branch sees no inputs, so its products stay exact."""
    program, settings = recipe.pipeline.after("canonicalize"), settings_for(recipe.pipeline.target)
    inline_layers(program, keeps=lambda _: False)
    entry, names = module.entry(program), [item.name for item in module.signature(program).inputs]
    choices = approximation.choose(program, settings)
    choices = [choice for choice in choices if choice.changes and choice.op.parent_op() is entry]
    for choice, new in approximation.built(program, choices, settings):
        switch = entry.body.block.insert_arg(TensorType(Memory(BOOL, ())), len(entry.args))
        names.append(module.fresh_name(set(names), f"switch{len(names)}"))
        kernels.before(choice.op).add(exact := choice.op.clone())
        rewriter = Rewriter(choice.op)
        rewriter.replace(rewriter.apply("select", switch, new, exact.result))
    module.set_names(entry, names)
    entry.attributes.pop("qcc.nesting", None)
    entry.update_function_type()
    approximation.remove_options(program)
    return program, choices


def _error(actual: Array, expected: Array) -> float:
    """Returns the relative error in the 2-norm, or for other types the share that differs."""
    if actual.shape != expected.shape:
        return np.inf
    if expected.dtype not in FLOATS:
        return float(np.mean(actual != expected)) if expected.size else 0
    ours, theirs = actual.astype(F64), expected.astype(F64)
    is_finite = np.isfinite(theirs)
    if np.any(np.isfinite(ours) != is_finite):
        return np.inf
    difference = np.linalg.norm(ours[is_finite] - theirs[is_finite])
    return float(difference and difference / max(np.linalg.norm(theirs[is_finite]), 1e-300))


def _described(actual: Array, expected: Array) -> str:
    error = _error(actual, expected)
    if actual.shape != expected.shape:
        return f"its shape is {actual.shape}, not {expected.shape}"
    if expected.dtype not in FLOATS:
        return f"{error:.2%} of its elements differ"
    if error == np.inf:
        return "it differs from the exact one in which elements are finite"
    finite = partial(np.compress, np.isfinite(expected.astype(F64)).ravel())
    largest = abs(finite(actual).astype(F64) - finite(expected).astype(F64)).max(initial=0)
    return f"relative error {error:.1e} in the 2-norm; the largest difference is {largest:.2g}"
