"""Joins matrices of one format into a stack, as the experts of `qcc.linear` need."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from qcc.frontend.builders.blocks.weights import Planar, Weight
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic.dtypes import U8


def stack(weights: Iterable[Weight]) -> Weight:
    """Makes one (experts, n, k) weight of (n, k) weights that have the same format."""
    members: list[Any] = list(weights) if isinstance(weights, Iterable) else [None]
    if not all(isinstance(member, Weight) and len(member.shape) == 2 for member in members):
        raise InvalidType("stack takes a list of matrices, each a qcc.formats.Weight")
    if not members:
        raise InvalidValue("a stack needs at least one matrix")
    if not all(isinstance(t, np.ndarray) for member in members for t in member.tensors):
        raise InvalidValue("stack the weights outside the qcc.layer that takes them")
    if len({member.encoding for member in members}) > 1:
        members = list(map(_with_zero_points, members))
    first = members[0]
    for number, member in enumerate(members):
        if member.shape != first.shape:
            raise InvalidValue(f"stack: matrix {number} is {member.shape}, not {first.shape}")
        if _format(member) != _format(first):
            raise InvalidValue(f"stack: matrix {number} does not have the format of the first")
    tensors = tuple(map(np.stack, zip(*(member.tensors for member in members), strict=True)))
    nbytes = sum(member.nbytes for member in members)
    return Weight((len(members), *first.shape), first.encoding, tensors, nbytes, _orders(members))


def _format(weight: Weight) -> object:
    return weight.encoding, [(tensor.dtype, tensor.shape) for tensor in weight.tensors]


def _with_zero_points(weight: Weight) -> Weight:
    """A matrix whose zero points all happen to be equal keeps only one, and the others may not."""
    encoding = weight.encoding
    if not isinstance(encoding, Planar) or len(weight.tensors) > 2:
        return weight
    codes, scales = map(np.asarray, weight.tensors)
    dtype = U8 if encoding.bits < 8 else codes.dtype
    zeros = np.full(scales.shape, encoding.zero, dtype)
    return replace(weight, encoding=replace(encoding, zero=0), tensors=(codes, scales, zeros))


def _orders(members: list[Weight]) -> Any:
    if all(member.order is None for member in members):
        return None
    natural = np.arange(members[0].shape[1])
    orders: list[Any] = [natural if m.order is None else m.order for m in members]
    return np.stack(orders)
