"""Weaves the results that need no product in among the products before them.

After the last product, their stores would come in one burst, with the multipliers idle. Among the
products they are hidden, and what they have in common with a factor is computed once.

It works on runs of straight code that end in stores. No store comes between a run's loads, so they
may be shared and moved. A run defines no index either, so subscripts hold anywhere in it.
"""

from collections.abc import Container, Iterator
from itertools import groupby
from typing import cast

from xdsl.ir import Block, Operation, SSAValue

from qcc.dialects import vec
from qcc.dialects.pointwise import LiteralOp, PointwiseOp
from qcc.passes.analysis import kernels
from qcc.passes.analysis.aliasing import may_overlap

_MOVABLE = vec.LoadOp | vec.ShuffleOp | vec.MaskOp | PointwiseOp


def weave(block: Block) -> bool:
    """Returns whether the block has such results."""
    woven = False
    for ops, stores in _runs(block):
        products = [op for op in ops if isinstance(op, vec.MmaOp)]
        if products and (side := _side_stores(ops, stores)):
            ops = _share_repeats(ops, {op for store in side for op in _needs(store)})
            _move_up(ops, _places(products, side))
            woven = True
    return woven


def _runs(block: Block) -> Iterator[tuple[list[Operation], list[vec.StoreOp]]]:
    """Straight code that only computes, and the stores that follow it."""
    ops: list[Operation] = []
    for is_store, group in groupby(list(block.ops), lambda op: isinstance(op, vec.StoreOp)):
        if is_store:
            yield ops, cast(list[vec.StoreOp], list(group))
            continue
        ops = []
        for op in group:
            if isinstance(op, _MOVABLE | vec.MmaOp | vec.PrefetchOp):
                ops.append(op)
            else:
                ops = []


def _side_stores(ops: list[Operation], stores: list[vec.StoreOp]) -> list[vec.StoreOp]:
    """Those to a buffer that needs no product, and that nothing else here may touch."""
    late: set[object] = set()
    for op in ops:
        if isinstance(op, vec.MmaOp) or any(value.owner in late for value in op.operands):
            late.add(op)
    written = {op.buffer for op in stores}
    busy = {op.buffer for op in ops if isinstance(op, vec.LoadOp)}
    busy |= {op.buffer for op in stores if op.value.owner in late}
    free = {a for a in written if not any(may_overlap(a, b) for b in busy | (written - {a}))}
    return [op for op in stores if op.buffer in free]


def _needs(op: Operation, known: Container[object] = ()) -> set[Operation]:
    """The movable ops of its block that an op depends on, other than through `known` ones."""
    found, pending = set[Operation](), [op]
    while pending:
        for source in (value.owner for value in pending.pop().operands):
            movable = isinstance(source, _MOVABLE) and source.parent is op.parent
            if movable and source not in found and source not in known:
                found.add(cast(Operation, source))
                pending.append(cast(Operation, source))
    return found


def _share_repeats(ops: list[Operation], among: set[Operation]) -> list[Operation]:
    """Replaces those `among` the ops that repeat an earlier one, and returns what is left."""
    seen: dict[object, Operation] = {}
    for op in ops:
        key = op.name, *op.operands, *op.result_types, *op.properties.items()
        if (first := seen.setdefault(key, op)) is not op and op in among:
            kernels.replace(op, first.results)
    return [op for op in ops if op.parent]


def _places(products: list[vec.MmaOp], stores: list[vec.StoreOp]) -> dict[Operation, Operation]:
    """For each store, the product that first needs all that they share. A store that shares nothing
    takes its turn. Those to one buffer keep their order."""
    first_use: dict[Operation, int] = {}
    for number, product in enumerate(products):
        first_use |= dict.fromkeys(_needs(product, first_use), number)
    reached: dict[SSAValue, int] = {}
    places: dict[Operation, Operation] = {}
    for number, store in enumerate(stores):
        own = (op for op in _needs(store) if not isinstance(op, LiteralOp))
        shared = (first_use[op] for op in own if op in first_use)
        wanted = max(shared, default=number * len(products) // len(stores))
        reached[store.buffer] = max(wanted, reached.get(store.buffer, 0))
        places[store] = products[reached[store.buffer]]
    return places


def _move_up(ops: list[Operation], places: dict[Operation, Operation]) -> None:
    """Each store takes along whatever it needs that comes after its place. Places are taken in
    order, so nothing moves twice."""
    order = {op: position for position, op in enumerate(ops)}
    for store, place in sorted(places.items(), key=lambda item: order[item[1]]):
        later = [op for op in _needs(store) if order.get(op, 0) > order[place]]
        for op in (*sorted(later, key=order.__getitem__), store):
            op.detach()
            cast(Block, place.parent).insert_op_before(op, place)
            order[op] = order[place]
