"""Rounds a product's weights to a format. The bytes are derivations, so cached code serves other
weights, and the product reads them as it would those of `qcc.formats.quantize`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from qcc.formats import rounding
from qcc.frontend.builders import views
from qcc.frontend.builders.arithmetic import cast
from qcc.frontend.builders.blocks.weights import Weight
from qcc.passes.graph.approximation.choosing import Choice
from qcc.passes.graph.approximation.methods import ROUNDED_ACTIVATIONS
from qcc.passes.graph.approximation.products import Product
from qcc.passes.graph.splicing import Splicer, constant
from qcc.symbolic import folding
from qcc.symbolic.constants import Constant
from qcc.symbolic.dtypes import F32, U8, Array
from qcc.symbolic.shapes import static

_GROUPS = 128, 64, 32, 16
_SCALING_COST = 16
"""Scaling a group's sum takes as long as so many products."""


def with_rounded_weights(product: Product, choice: Choice, splicer: Splicer) -> Product:
    given = product.operands
    if choice.method is ROUNDED_ACTIVATIONS:
        given = splicer.run(partial(given.with_channels, _in_whole_groups(given.channels)))
    rows = splicer.run(lambda: views.swap_axes(given.w, -2, -1))
    shape = tuple(size.at({}) for size in rows.shape)
    # Every format has a row of each tensor for each row of the matrix, so one row shows them.
    sample = rounding.quantize(np.zeros((1, shape[-1]), F32), choice.format)
    tensors = tuple(
        splicer.node(constant(choice.op, data, data.dtype, static(own), choice.name))
        for data, own in _tensors(splicer.derived(rows), shape, rounding.arrays_of(sample), choice)
    )
    if isinstance(sample, Weight):
        return replace(
            product, operands=given, rounded=replace(sample, shape=shape, tensors=tensors)
        )
    # Sixteen bits of one type do not fit the other, so they meet in float32.
    dtype = sample.dtype if given.x.dtype == sample.dtype else F32
    w = splicer.run(lambda: cast(views.swap_axes(tensors[0], -2, -1), dtype))
    return replace(product, operands=replace(given, w=w))


def _tensors(
    floats: Constant | None, shape: tuple[int, ...], samples: Sequence[Array], choice: Choice
) -> Iterator[tuple[Constant, tuple[int, ...]]]:
    """Yields each tensor of the rounded weights, with its shape. One derivation makes them all."""
    assert floats is not None
    rows, start = math.prod(shape[:-1]), 0
    function = partial(rounding.to_bytes, choice.format, choice.name, shape)
    whole = Constant.derived(U8, rows * sum(row.nbytes for row in samples), function, [floats])
    for row in samples:
        part = partial(folding.part, start, rows * row.size, row.dtype)
        yield Constant.derived(row.dtype, rows * row.size, part, [whole]), (*shape[:-1], row.size)
        start += rows * row.nbytes


def _in_whole_groups(channels: int) -> int:
    """Returns the count of channels that is quickest in groups, which share an activation's scale.
    It keeps whole blocks of GGUF's types as they are."""
    if channels % _GROUPS[-2] == 0:
        return channels
    counts = {size: channels + -channels % size for size in _GROUPS}
    return counts[min(counts, key=lambda size: counts[size] * (1 + _SCALING_COST / size))]
