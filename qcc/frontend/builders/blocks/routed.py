"""Builds products in which each row meets one matrix of a stack: routed and ragged ones."""

from qcc.frontend.builders import conform, indexing, quantization, views
from qcc.frontend.builders.arithmetic import apply, cast, where
from qcc.frontend.builders.blocks import linear as dense
from qcc.frontend.builders.blocks import routing, weights
from qcc.frontend.builders.blocks.routing import Tiles
from qcc.frontend.builders.blocks.weights import Weight
from qcc.frontend.graph import Node
from qcc.support.errors import InvalidType, InvalidValue
from qcc.symbolic import shapes
from qcc.symbolic.dtypes import F32
from qcc.symbolic.expr import ONE
from qcc.symbolic.precision import EXACT
from qcc.symbolic.shapes import Shape


def linear(x: Node, w: Weight | Node, bias: Node | None, ids: Node, precision: str) -> Node:
    _refuse_tiles("linear", x, w, bias, ids)
    dense.check_floats(x, w, bias)
    shape = dense.shape_of(w)
    why = (
        f"linear: x has shape {shapes.show(x.shape)}, w {shapes.show(shape)} and experts "
        f"{shapes.show(ids.shape)}; they must be (..., k) or (..., top, k), (experts, n, k) and "
        "(..., top)"
    )
    if len(shape) != 3 or not ids.shape or len(x.shape) - len(ids.shape) not in (0, 1):
        raise InvalidValue(why)
    has_own_rows = len(x.shape) > len(ids.shape) and x.shape[-2] != 1
    rows = ids.shape if has_own_rows else (*ids.shape[:-1], ONE)[: len(x.shape) - 1]
    x = _with_shape(x, (*rows, shape[2]), why)
    tiles = routing.by_expert(ids, shape[0])
    result = _product(tiles, x, w, precision)
    if bias is not None:
        stack = views.spread_to(conform.broadcastable(bias, shape[:2]), shape[:2])
        result = apply("add", result, views.expand_dims(tiles.pick(cast(stack, F32)), 1))
    return tiles.unsort(result)


def ragged_matmul(x: Node, w: Weight | Node, counts: Node | None) -> Node:
    """A `Weight` holds its matrices as `linear` takes them, which is transposed."""
    if counts is None:
        raise InvalidType("ragged_matmul: counts must be integers, got None")
    _refuse_tiles("ragged_matmul", x, w, counts)
    shape = dense.shape_of(w)
    why = (
        f"ragged_matmul: x has shape {shapes.show(x.shape)}, w {shapes.show(shape)} and counts "
        f"{shapes.show(counts.shape)}; they must be (m, k), (groups, k, n) and (groups,)"
    )
    if (len(x.shape), len(shape), len(counts.shape)) != (2, 3, 1):
        raise InvalidValue(why)
    x = _with_shape(x, (x.shape[0], shape[2 if isinstance(w, Weight) else 1]), why)
    tiles, has_matrix = routing.by_counts(_with_shape(counts, shape[:1], why), x.shape[0])
    if isinstance(w, Weight):
        dense.check_floats(x, w, None)
        result = _product(tiles, x, w, EXACT)
    else:
        result = quantization.matmul(tiles.sort(x, rank=1), tiles.pick(w), 0, 0)
    return where(views.expand_dims(has_matrix, 1), tiles.unsort(result), cast(0, result.dtype))


def _product(tiles: Tiles, x: Node, w: Weight | Node, precision: str) -> Node:
    """Returns the product in tiles. Rows are sorted after they are quantized, if they can be, since
    several experts share each."""
    in_tiles = tiles.computed_in_tiles(x)
    if isinstance(w, Weight) and w.order is not None:
        order = views.expand_dims(tiles.pick(weights.as_node(w.order)), 1)
        in_tiles = indexing.take_along_axis(in_tiles or tiles.sort(x, rank=1), order)
    if in_tiles:
        return dense.product(in_tiles, w, precision, pick=tiles.pick)
    return dense.product(x, w, precision, tiles.sort, tiles.pick)


def _with_shape(node: Node, shape: Shape, why: str) -> Node:
    node = conform.to_shape(node, shape, why)
    if node.shape != shape:
        raise InvalidValue(why)
    return node


def _refuse_tiles(name: str, *operands: object) -> None:
    if any(isinstance(operand, Node) and operand.location for operand in operands):
        raise InvalidType(f"{name} does not route tiles; use tile.load_index and tile.dot")
