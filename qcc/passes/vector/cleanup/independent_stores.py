"""Hoists the stores that depend on no mma op, and spreads them among the mma ops before them.

After the last mma, those stores would come in one burst, with the multipliers idle. Among the mma
ops they are hidden, and what they have in common with an operand is computed once.

The pass works on runs of straight-line code that end in stores. No store comes between a run's
loads, so they may be shared and moved. A run defines no index either, so subscripts hold anywhere
in it.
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


def hoist_independent_stores(block: Block) -> bool:
    """Hoists a block's independent stores, and returns whether it had any."""
    hoisted = False
    for ops, stores in _runs(block):
        mmas = [op for op in ops if isinstance(op, vec.MmaOp)]
        if mmas and (independent := _independent_stores(ops, stores)):
            ops = _eliminate_duplicates(
                ops, {op for store in independent for op in _dependencies(store)}
            )
            _move_up(ops, _places(mmas, independent))
            hoisted = True
    return hoisted


def _runs(block: Block) -> Iterator[tuple[list[Operation], list[vec.StoreOp]]]:
    """Yields each run of straight-line code without stores, and the stores that follow it."""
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


def _independent_stores(ops: list[Operation], stores: list[vec.StoreOp]) -> list[vec.StoreOp]:
    """Returns the stores to buffers that receive no mma result, and that alias nothing else
    here."""
    after_mma: set[object] = set()
    for op in ops:
        if isinstance(op, vec.MmaOp) or any(value.owner in after_mma for value in op.operands):
            after_mma.add(op)
    written = {op.buffer for op in stores}
    busy = {op.buffer for op in ops if isinstance(op, vec.LoadOp)}
    busy |= {op.buffer for op in stores if op.value.owner in after_mma}
    free = {a for a in written if not any(may_overlap(a, b) for b in busy | (written - {a}))}
    return [op for op in stores if op.buffer in free]


def _dependencies(op: Operation, known: Container[object] = ()) -> set[Operation]:
    """Returns the movable ops of its block that an op depends on, other than through `known`
    ones."""
    found, pending = set[Operation](), [op]
    while pending:
        for source in (value.owner for value in pending.pop().operands):
            movable = isinstance(source, _MOVABLE) and source.parent is op.parent
            if movable and source not in found and source not in known:
                found.add(cast(Operation, source))
                pending.append(cast(Operation, source))
    return found


def _eliminate_duplicates(ops: list[Operation], among: set[Operation]) -> list[Operation]:
    """Eliminates the common subexpressions that are in `among`, and returns the remaining ops."""
    seen: dict[object, Operation] = {}
    for op in ops:
        key = op.name, *op.operands, *op.result_types, *op.properties.items()
        if (first := seen.setdefault(key, op)) is not op and op in among:
            kernels.replace(op, first.results)
    return [op for op in ops if op.parent]


def _places(mmas: list[vec.MmaOp], stores: list[vec.StoreOp]) -> dict[Operation, Operation]:
    """Maps each store to the mma before which it goes: the first by which all that they share is
    computed. Stores that share nothing are spread evenly. Stores to one buffer keep their order."""
    first_use: dict[Operation, int] = {}
    for number, mma in enumerate(mmas):
        first_use |= dict.fromkeys(_dependencies(mma, first_use), number)
    reached: dict[SSAValue, int] = {}
    places: dict[Operation, Operation] = {}
    for number, store in enumerate(stores):
        own = (op for op in _dependencies(store) if not isinstance(op, LiteralOp))
        shared = (first_use[op] for op in own if op in first_use)
        wanted = max(shared, default=number * len(mmas) // len(stores))
        reached[store.buffer] = max(wanted, reached.get(store.buffer, 0))
        places[store] = mmas[reached[store.buffer]]
    return places


def _move_up(ops: list[Operation], places: dict[Operation, Operation]) -> None:
    """Moves each store up to its place, along with what it needs from after there. Places are taken
    in order, so nothing moves twice."""
    order = {op: position for position, op in enumerate(ops)}
    for store, place in sorted(places.items(), key=lambda item: order[item[1]]):
        later = [op for op in _dependencies(store) if order.get(op, 0) > order[place]]
        for op in (*sorted(later, key=order.__getitem__), store):
            op.detach()
            cast(Block, place.parent).insert_op_before(op, place)
            order[op] = order[place]
