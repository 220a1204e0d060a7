"""Decides for each product of floats which format its weights get, and by which method it runs."""

import os
from dataclasses import dataclass
from functools import cached_property

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from qcc.dialects import graph, module
from qcc.dialects.types import dtype_of, memory_of
from qcc.dialects.verify import place
from qcc.formats import named
from qcc.passes.analysis import kernels
from qcc.passes.analysis.problem import estimate
from qcc.passes.graph.approximation import attention, methods, products
from qcc.passes.graph.approximation.methods import AS_WRITTEN, Method
from qcc.passes.graph.approximation.products import Product, ProductOp
from qcc.passes.graph.splicing import Splicer
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import BF16, F16, F32, FLOATS, DType, width
from qcc.symbolic.precision import EXACT, FAST, LEVELS
from qcc.targets import Atom, Target

_FEWEST_CHANNELS, _FEWEST_COLUMNS = 16, 16
_FEWEST_ROUNDED, _FEWEST_ROUNDED_CHANNELS = 2048, 32
_FEWEST_ROWS = 256
"""So many rows repay converting run-time weights in each call."""

_TOO_SMALL = "it is too small to gain"
_NO_MATRIX = "it is no product of two matrices with a fixed inner size"
_QUANTIZED = "its weights are quantized already"


@dataclass(frozen=True)
class Choice:
    op: ProductOp | graph.AttentionOp
    title: str
    """What the user knows it by: the name of its weights, or else its shapes and its origin."""
    name: str | None = None
    """Of its weights, if they are constant."""
    method: Method = AS_WRITTEN
    format: str | None = None
    why_exact: str = ""
    why_unrounded: str = ""

    @property
    def changes(self) -> bool:
        return self.method.is_lossy or self.format is not None

    @property
    def summary(self) -> str:
        weights = [f"{self.format} weights"] * bool(self.format)
        name = (
            "exact activations" if self.format and self.method is AS_WRITTEN else self.method.name
        )
        method = name + f", since {self.why_exact}" * bool(self.why_exact)
        unrounded = self.why_unrounded not in ("", self.why_exact)
        reason = f"; not rounded, since {self.why_unrounded}" * unrounded
        return ", ".join([*weights, method]) + reason


class Chooser:
    def __init__(self, program: ModuleOp, target: Target):
        self._program, self._target, self._splicer = program, target, Splicer()
        self._allowed = module.precision(program)

    @cached_property
    def _constant(self) -> set[Operation]:
        return kernels.constants(self._program)

    def choices(self) -> list[Choice]:
        ops = (op for function in module.bodies(self._program) for op in function.body.ops)
        asked = (op for op in ops if self._allowed or "precision" in op.properties)
        return [
            self._of_attention(op) if isinstance(op, graph.AttentionOp) else self._choice(op)
            for op in asked
            if isinstance(op, ProductOp | graph.AttentionOp) and op.operands[1:]
            if dtype_of(op.result) in FLOATS and op not in self._constant
        ]

    def _of_attention(self, op: graph.AttentionOp) -> Choice:
        if self._allowed.level == EXACT:
            return Choice(op, _title(op))
        method, why_exact = attention.fastest(op, self._target)
        return Choice(op, _title(op), method=method, why_exact=why_exact)

    def _choice(self, op: ProductOp) -> Choice:
        level = max(self._allowed.level, op.fields().get("precision", EXACT), key=LEVELS.index)
        product = self._splicer.run(lambda: products.view(op, self._splicer, self._constant))
        if dtype_of(op.result) != F32:
            return Choice(op, _title(op), why_exact="it is float64", why_unrounded="it is float64")
        if product is None or not product.operands.w.shape[-2].constant:
            return Choice(op, _title(op), why_exact=_NO_MATRIX, why_unrounded=_NO_MATRIX)
        source = self._stored_form(product.weights)
        name = source and _name_of(source)
        format_, why_unrounded = self._format(product, source)
        method, why_exact = AS_WRITTEN, ""
        if level != EXACT and format_ and format_ not in named.HALVES:
            is_long = product.operands.channels >= _FEWEST_ROUNDED_CHANNELS
            is_fast = level == FAST and format_ != "FP8" and is_long
            method = methods.ROUNDED_ACTIVATIONS if is_fast else AS_WRITTEN
            why_exact = "" if is_fast else "its weights are quantized, and widened as they are read"
        elif level != EXACT:
            stored = {"bfloat16": BF16, "float16": F16}.get(format_ or "")
            method, why_exact = self._method(
                product, level, stored or (source and dtype_of(source))
            )
        return Choice(op, _title(op, name), name, method, format_, why_exact, why_unrounded)

    def _stored_form(self, weights: SSAValue) -> SSAValue | None:
        """Returns the largest of the tensors that constant weights are computed from."""
        if not kernels.is_constant(weights, self._constant):
            return None
        return max(
            products.stored_forms(weights), key=lambda value: memory_of(value).elements.at({})
        )

    def _format(self, product: Product, source: SSAValue | None) -> tuple[str | None, str]:
        """Returns the format of a product's weights, or else why they stay as they are."""
        if not self._allowed.rules:
            return None, ""
        if source is None:
            return None, "its weights are not constant"
        pattern = self._allowed.pattern_for(name := _name_of(source))
        asked = dict(self._allowed.rules).get(pattern or "")
        if asked is None:
            return None, "no pattern gives its weights a format"
        if dtype_of(source) not in FLOATS:
            return None, _QUANTIZED
        if pattern != name and (why := _too_small_or_sensitive(product)):
            return None, why
        k_size = product.operands.w.shape[-2].at({})
        format_ = named.for_width(named.checked_name(asked), k_size)
        return format_, "" if format_ else f"its inner size is not whole blocks of {asked}"

    def _method(self, product: Product, level: str, stored: DType | None) -> tuple[Method, str]:
        """Returns the fastest method, or else why the exact one is. `stored` is the type of
        constant weights."""
        target, given = self._target, product.operands
        if stored is not None and stored not in FLOATS:
            return AS_WRITTEN, _QUANTIZED
        if given.x.dtype != F32 and (level != FAST or methods.rate(target, given.x.dtype)):
            return AS_WRITTEN, "its operands have 16 bits already"
        if given.channels < _FEWEST_CHANNELS or product.columns < _FEWEST_COLUMNS // 2:
            return AS_WRITTEN, _TOO_SMALL
        if level == FAST and stored == BF16 and any(map(_is_bfloat16_matrix, target.atoms)):
            return methods.ONE_BFLOAT16, ""
        if any(atom.hf32 for atom in target.atoms):
            return methods.TF32, ""
        if stored is None and estimate(product.rows) < _FEWEST_ROWS:
            return AS_WRITTEN, "it has too few rows to repay converting its run-time weights"
        # Three products would triple weights of 16 bits, and a few rows wait only for those.
        wide = [methods.THREE_BFLOAT16] if stored is None or width(stored) > 16 else []
        of_constants = methods.WINOGRAD if stored is not None else ()
        best = min(
            [methods.INT16, *wide, *of_constants], key=lambda method: method.cycles(product, target)
        )
        if best.cycles(product, target) <= methods.WORTH_IT * AS_WRITTEN.cycles(product, target):
            return best, ""
        return AS_WRITTEN, methods.none_faster(target)


def _is_bfloat16_matrix(atom: Atom) -> bool:
    return atom.default and atom.dtypes[0] == BF16 and atom.shape[0] > 1


def _too_small_or_sensitive(product: Product) -> str:
    given = product.operands
    if given.channels < _FEWEST_CHANNELS and given.taps > 1:
        return "it convolves a few channels, as a first layer does, which is sensitive"
    is_thin = given.channels < _FEWEST_CHANNELS or product.columns < _FEWEST_COLUMNS
    return _TOO_SMALL if is_thin or product.terms < _FEWEST_ROUNDED else ""


def _name_of(weights: SSAValue) -> str:
    op = weights.owner
    label = op.label if isinstance(op, graph.ConstantOp) else None
    return label.data if label else weights.name_hint or "const"


def _title(op: ProductOp | graph.AttentionOp, name: str | None = None) -> str:
    """A name such as `onnx::MatMul_843` says nothing without its node."""
    origin = place(op).removesuffix(": ")
    _, is_node, node = origin.partition(": node ")
    origin = node if is_node else os.path.basename(origin)
    sides = " by ".join(shapes.show(memory_of(side).shape) for side in op.operands[:2])
    title = name or f"{op.name.removeprefix('qcc.')} of {sides}"
    return title + f" at {origin}" * bool(origin and "." not in (name or ""))
