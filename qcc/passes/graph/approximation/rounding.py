"""Rounds a product's weights to a format. The bytes are derivations, so cached code serves other
weights, and the product reads them as it would those of `qcc.formats.quantize`."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
from xdsl.ir import SSAValue

from qcc.dialects import graph
from qcc.dialects.builder import named
from qcc.dialects.types import TensorType
from qcc.formats import rounding
from qcc.frontend.builders import views
from qcc.frontend.builders.arithmetic import cast
from qcc.frontend.builders.blocks.weights import Weight
from qcc.frontend.graph import Node
from qcc.passes.analysis import kernels
from qcc.passes.analysis.values import Values
from qcc.passes.graph.approximation.choosing import Choice
from qcc.passes.graph.approximation.methods import ROUNDED_ACTIVATIONS
from qcc.passes.graph.approximation.products import Product
from qcc.passes.graph.splicing import Splicer
from qcc.symbolic import folding
from qcc.symbolic.constants import Constant
from qcc.symbolic.dtypes import F32, U8, DType
from qcc.symbolic.memory import Memory
from qcc.symbolic.shapes import static

_GROUPS = 128, 64, 32, 16
_SCALING_COST = 16
"""Scaling a group's sum takes as long as so many products."""


def with_rounded_weights(
    product: Product, choice: Choice, splicer: Splicer, values: Values
) -> Product:
    given = product.operands
    if choice.method is ROUNDED_ACTIVATIONS:
        given = splicer.run(partial(given.with_channels, _in_whole_groups(given.channels)))
    rows, product = (
        splicer.run(lambda: views.swap_axes(given.w, -2, -1)),
        replace(product, operands=given),
    )
    *stack, count, k_size = shape = tuple(size.at({}) for size in rows.shape)
    # Every format has a row of each tensor for each row of the matrix, so one row shows them.
    sample = rounding.quantize(np.zeros((1, k_size), F32), choice.format)
    samples = rounding.arrays_of(sample)
    row_bytes = [array.nbytes for array in samples]
    function = partial(rounding.to_bytes, choice.format, choice.name, shape)
    source, matrices = values.in_call(splicer.emit(rows, choice.op), None), math.prod(shape[:-1])
    whole, tensors = Constant.derived(U8, matrices * sum(row_bytes), function, [source]), []
    for number, array in enumerate(samples):
        part = partial(folding.part, matrices * sum(row_bytes[:number]), matrices * array.size)
        data = Constant.derived(
            array.dtype, matrices * array.size, partial(part, array.dtype), [whole]
        )
        own_shape = *stack, count, array.size
        tensors.append(splicer.node(_constant(choice, data, array.dtype, own_shape)))
    if isinstance(sample, Weight):
        return replace(product, rounded=replace(sample, shape=shape, tensors=tuple(tensors)))
    w = splicer.run(lambda: _widened(tensors[0], product.operands.w.dtype))
    return replace(product, operands=replace(product.operands, w=w))


def _in_whole_groups(channels: int) -> int:
    """Returns the count of channels that is quickest in groups, which share an activation's scale.
    It keeps whole blocks of GGUF's types as they are."""
    if channels % _GROUPS[-2] == 0:
        return channels
    counts = {size: channels + -channels % size for size in _GROUPS}
    return counts[min(counts, key=lambda size: counts[size] * (1 + _SCALING_COST / size))]


def _widened(rows: Node, dtype: DType) -> Node:
    """Sixteen bits of one type do not fit the other, so they meet in float32."""
    return cast(views.swap_axes(rows, -2, -1), dtype if dtype == rows.dtype else F32)


def _constant(choice: Choice, data: Constant, dtype: DType, shape: tuple[int, ...]) -> SSAValue:
    type_ = TensorType(Memory(dtype, static(shape)))
    op = kernels.before(choice.op).make(graph.ConstantOp, [], [type_], elements=data)
    return named(op.result, choice.name)
