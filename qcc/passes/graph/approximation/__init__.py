"""Carries out `precision=` and `weights=`, by putting other graph ops in the place of products.

`choosing` decides each product's format and method, and the methods are in `qcc.library`. From here
on they are ordinary ops, so later passes fuse their scaling and rounding as they would a user's.
Of a `qcc.either`, the side that suits the target is kept.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from qcc.dialects import graph, module
from qcc.dialects.composites import EitherOp
from qcc.passes.analysis import kernels
from qcc.passes.analysis.routines import inline_layers
from qcc.passes.analysis.values import Values
from qcc.passes.graph.approximation import attention, products, rounding
from qcc.passes.graph.approximation.batch_norms import fold_batch_norms
from qcc.passes.graph.approximation.choosing import Choice, Chooser
from qcc.passes.graph.approximation.products import Product
from qcc.passes.graph.products import resolve_eithers
from qcc.passes.graph.splicing import Splicer
from qcc.passes.settings import Settings
from qcc.support import notices
from qcc.symbolic.constants import Constant
from qcc.symbolic.precision import EXACT, FAST, Precision


def approximate(program: ModuleOp, settings: Settings) -> None:
    allowed = module.precision(program)
    rounds_activations = any(isinstance(op, EitherOp) for op in program.walk())
    choices = choose(program, settings)
    notices.warn_if_compiling(*_idle_options(allowed, choices, rounds_activations))
    fold_batch_norms(program, choices)
    for choice, result in built(program, choices, settings):
        kernels.replace(choice.op, [result])
    remove_options(program)
    if choices:
        resolve_eithers(program, settings.target)
        kernels.remove_unused(program)


def choose(program: ModuleOp, settings: Settings) -> list[Choice]:
    """Returns a choice for each product that the options bear on. It first resolves each
    `qcc.either`, and for `weights=` inlines the layers."""
    resolve_eithers(program, settings.target)
    if module.precision(program).rules:
        inline_layers(program, keeps=lambda _: False)  # each call's weights have their own names
    return Chooser(program, settings.target).choices()


def built(
    program: ModuleOp, choices: Sequence[Choice], settings: Settings
) -> Iterator[tuple[Choice, SSAValue]]:
    """Yields what should replace each op that changes. The caller does that before it goes on."""
    changing = [choice for choice in choices if choice.changes]
    constant = kernels.constants(program) if changing else set[Operation]()
    values = Values(program, settings)

    def data_of(value: SSAValue) -> Constant | None:
        if not (isinstance(value.owner, graph.ConstantOp) or value.owner in constant):
            return None
        is_per_call = any(map(module.is_constant_argument, products.stored_forms(value)))
        return None if is_per_call else values.in_call(value, None)

    for _, of_function in groupby(changing, key=lambda choice: choice.op.parent):
        splicer = Splicer(data_of)
        for choice in of_function:
            yield choice, _built(choice, splicer, constant)


def _built(choice: Choice, splicer: Splicer, constant: set[Operation]) -> SSAValue:
    op = choice.op
    if isinstance(op, graph.AttentionOp):
        return attention.rewritten(op, choice.method, splicer)
    product = cast(Product, splicer.run(lambda: products.view(op, splicer, constant)))
    if choice.format:
        product = rounding.with_rounded_weights(product, choice, splicer)
    return splicer.emit(splicer.run(lambda: product.restore(choice.method.build(product))), op)


def has_options(program: ModuleOp) -> bool:
    ops = (op for body in module.bodies(program) for op in body.body.ops)
    return bool(module.precision(program)) or any("precision" in op.properties for op in ops)


def remove_options(program: ModuleOp) -> None:
    """Leaves a graph that asks for nothing, so that its dump compiles to the same code."""
    module.set_precision(program, Precision())
    for op in (op for body in module.bodies(program) for op in body.body.ops):
        op.properties.pop("precision", None)


def _idle_options(
    allowed: Precision, choices: Sequence[Choice], rounds_activations: bool
) -> Iterator[str]:
    def why(reasons: Iterator[str]) -> str:
        return "; ".join(dict.fromkeys(filter(None, reasons))) or "there is no product of floats"

    is_faster = any(choice.method.is_lossy for choice in choices)
    if allowed.level != EXACT and not (is_faster or (allowed.level == FAST and rounds_activations)):
        reasons = why(choice.why_exact for choice in choices)
        yield f'precision="{allowed.level}" changes nothing: {reasons}'
    names = {name for choice in choices if (name := choice.name)}
    if allowed.rules and not any(choice.format for choice in choices):
        yield f"{allowed.weights_option} changes nothing: {why(c.why_unrounded for c in choices)}"
    elif allowed.uses_names:
        used = set(map(allowed.pattern_for, names))
        for pattern in (pattern for pattern, _ in allowed.rules if pattern not in used):
            yield f"weights: the pattern {pattern!r} changes nothing; `explain` lists the names"
