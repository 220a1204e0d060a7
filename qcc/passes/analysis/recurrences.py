"""Finds the reads of an ordered kernel that only fetch what its previous step stored.

    %earlier = qcc.read %sums[%step - 1, %j] inside [%step - 1] fill 0
    ...
    qcc.store %sum to %sums[%step, %j]

Such a value can be carried from step to step in a register, starting from the fill. This is scalar
replacement across iterations, which GCC calls predictive commoning.
"""

from qcc.dialects.kernel import MapOp, ReadOp, StoreOp
from qcc.symbolic.expr import Expr


def recurrences(op: MapOp) -> dict[ReadOp, StoreOp]:
    """Returns each such read, with the store whose value it gets one step later."""
    found: dict[ReadOp, StoreOp] = {}
    if not op.ordered:
        return found
    for read in op.reads:
        stores = [store for store in op.writes if store.tensor is read.source]
        if len(stores) == 1 and isinstance(stores[0], StoreOp) and _follows(op, read, stores[0]):
            found[read] = stores[0]
    return found


def _follows(op: MapOp, read: ReadOp, store: StoreOp) -> bool:
    step = op.loops[1]
    previous = Expr.of(step) - 1
    if read.among or store.among or store.inside or read.parent is not op.block:
        return False
    stored_before = tuple(index.substitute({step: previous}) for index in store.exprs("at"))
    return read.exprs("inside") == (previous,) and read.exprs("at") == stored_before
