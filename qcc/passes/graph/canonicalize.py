"""Rewrites graph ops into the forms that later passes compile best.

In every graph, `qcc.softmax` is expanded, and its normalization moves past a matmul that reads it
(see `softmax`). The layouts that convolutions choose are propagated (see `layouts`).

A function with the attribute `qcc.recognize_operators`, which importers set, also
has its spelled-out GELUs, norms and attention rewritten (see `patterns`, `attention_pattern`).
Those rewrites change last bits, so a function without the attribute is computed as it is written.
"""

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from qcc.dialects import module
from qcc.passes.analysis.routines import inline_layers
from qcc.passes.graph import index_checks
from qcc.passes.graph.attention_pattern import recognize_attention
from qcc.passes.graph.layouts import propagate_layouts
from qcc.passes.graph.matching import Matcher
from qcc.passes.graph.patterns import recognize_operators
from qcc.passes.graph.shared_padding import share_padding
from qcc.passes.graph.softmax import expand_softmaxes
from qcc.passes.settings import Settings


def canonicalize(program: ModuleOp, settings: Settings) -> None:
    def is_kept(layer: FuncOp) -> bool:
        is_marked = module.KEPT_LAYER in layer.attributes
        return is_marked and not index_checks.must_inline(program, layer, settings.target)

    inline_layers(program, is_kept)  # `outline-layers` finds the others again
    # The attention pattern looks for `qcc.softmax`, so it must run before the expansion.
    if module.entry(program).attributes.pop(module.RECOGNIZE_OPERATORS, None) is not None:
        for body in module.bodies(program):
            recognize_attention(body, Matcher(body.body.block))
            module.remove_unused(body.body.block)
            recognize_operators(body)
    for body in module.bodies(program):
        expand_softmaxes(body)
        propagate_layouts(body)
        share_padding(body)
        module.remove_unused(body.body.block)
