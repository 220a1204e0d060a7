"""Horizontal fusion: merges two kernels with the same loops into one with the results of both."""

from collections.abc import Iterable, Iterator
from typing import cast

from xdsl.ir import Operation, SSAValue

from qcc.dialects import control, kernel
from qcc.dialects.base import ancestor_in
from qcc.dialects.cloner import Cloner
from qcc.dialects.kernel import ContractOp, MapOp, ReadOp, kernel_of
from qcc.dialects.types import TensorType, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.agreement import MAX_CONTRACTIONS, kind_of, sides_of
from qcc.passes.analysis.kernels import Indices
from qcc.symbolic.expr import ZERO, Expr, Var, product
from qcc.symbolic.indexing import flatten


def _writers(tensor: SSAValue) -> Iterator[Operation]:
    return (kernel_of(u.operation) for u in tensor.uses if isinstance(u.operation, kernel.StoreOp))


def is_movable(op: MapOp) -> bool:
    """Whether a kernel can be moved later: it neither stores, nor reads what a task stores."""
    return not op.stores and not (op.is_stage and any(any(_writers(s)) for s in op.sources))


def merge(first: MapOp, second: MapOp) -> MapOp | None:
    """Merges two kernels at the position of one of them, if the other can legally move there."""
    if not (is_movable(first) and is_movable(second)) or first.parent is not second.parent:
        return None
    loads = first.loaded_indices + second.loaded_indices
    if any(load.source.owner in (first, second) for load in loads):
        return None
    block, between = first.parent, _ops_between(first, second)
    first, second, span = cast(MapOp, between[0]), cast(MapOp, between[-1]), set(between)
    if not any((ancestor_in(block, user) or first) in span for user in kernels.users(first)):
        return _merge(first, second, second)
    writers = (op for source in second.sources for op in _writers(source) if op.parent is block)
    defined = not any(value.owner in span for op in second.walk() for value in op.operands)
    defined = defined and not any(map(control.is_barrier, between))
    ready = defined and all(op.is_before_in_block(first) for op in writers)
    return _merge(first, second, first) if ready else None


def _ops_between(one: Operation, other: Operation) -> list[Operation]:
    """Returns two ops of a block and those between them, in order. It searches in both directions
    at once, so that its cost depends on their distance and not on the size of the block."""
    forward, backward = [one], [one]
    while other not in (forward[-1], backward[-1]):
        forward += filter(None, [forward[-1].next_op])
        backward += filter(None, [backward[-1].prev_op])
    return forward if forward[-1] is other else backward[::-1]


def _merge(first: MapOp, second: MapOp, place: MapOp) -> MapOp:
    """Builds the merged kernel before `place`. Any result of the first that the second reads must
    be written at the same point of the loops."""
    builder = kernels.before(place)

    def body(at: Indices) -> None:
        written: dict[SSAValue, SSAValue] = {}
        for op, skipped in ((first, 0), (second, len(first.outputs))):
            cloner = Cloner(builder, dict(zip(op.block.args, at, strict=True)))
            passed = {read: written[read.source] for read in op.reads if read.source in written}
            cloner.values = {read.result: value for read, value in passed.items()}
            cloner.run(inner for inner in op.block.ops if inner.results and inner not in passed)
            for write in op.writes:
                fields = cloner.fields(write)
                cloner.copy(write, fields | {"output": fields["output"] + skipped})
                written[write.tensor] = cloner.value(write.value)

    types = (*first.result_types, *second.result_types)
    merged = kernels.make_map(builder, kernels.name_of(first), kernels.loops_of(first), types, body)
    merged.attributes.update({**first.attributes, **second.attributes})
    kernels.replace(second, merged.outputs[-len(second.outputs) :])
    kernels.replace(first, merged.outputs[: len(first.outputs)])
    return merged


def fits_previous_epilogue(op: MapOp, count: Expr, reads: Iterable[ReadOp]) -> bool:
    """Whether the kernel before `op` could also compute `count` elements from these reads: it has
    contractions with as many results, and produces nothing that is read."""
    host = op.prev_op
    if not (isinstance(host, MapOp) and host.contractions and is_movable(host)):
        return False
    return product(host.bounds) == count and all(r.source.owner is not host for r in reads)


def merge_into_epilogue(op: MapOp) -> MapOp:
    """Merges a one-dimensional pointwise kernel into the epilogue of the kernel before it, if it
    can. Alone it would wait for its loads, and there the contractions hide that latency."""
    host, count = cast(MapOp, op.prev_op), op.bounds[-1]
    if product(op.bounds) != count or not fits_previous_epilogue(op, count, op.reads):
        return op
    extents = host.bounds
    op = kernels.rebuild(op, kernels.loops_of(host), lambda at: [ZERO, ZERO, flatten(at, extents)])
    return _merge(host, op, op)


def merge_into_producer(op: MapOp, constant: set[Operation]) -> MapOp | None:
    """Merges a kernel into the last of its producers, if it reads each element of that once. It
    must read no buffer, since a buffer's stores may come later."""
    sources = {read.source.owner for read in op.reads} - constant
    host = op.prev_op if any(isinstance(source, MapOp) for source in sources) else None
    while host is not None and host not in sources and not control.is_barrier(host):
        host = host.prev_op
    tensors = all(isinstance(read.source.type, TensorType) for read in op.reads)
    if not (isinstance(host, MapOp) and is_movable(host) and tensors):
        return None
    reads = [read for read in op.reads if read.source.owner is host]
    writes = [write for write in host.writes if any(r.source is write.tensor for r in reads)]
    place = writes[0].exprs("at")
    alike = all(write.exprs("at") == place and not write.reduce for write in writes)
    if not (alike and len(place) == len(op.loops) and all(map(_reads_own_element, reads))):
        return None

    def old_indices(at: Indices) -> Indices:
        return [index.substitute(dict(zip(host.loops, at, strict=True))) for index in place]

    return _merge(host, kernels.rebuild(op, kernels.loops_of(host), old_indices), host)


def _reads_own_element(read: ReadOp) -> bool:
    op = kernel_of(read)
    loops = tuple(Expr.of(0 if var.extent == 1 else var) for var in op.loops)
    whole = memory_of(read.source).shape == op.bounds and read.exprs("at") == loops
    return whole and read.is_plain and read.parent is op.block


def merge_siblings(ops: Iterable[MapOp], constant: set[Operation]) -> None:
    """Merges kernels that read the same data, so that it is read while it is in cache. Those are
    reductions of one tensor, and matmuls of one left operand with several constants."""
    latest: dict[object, MapOp] = {}
    for op in ops:
        if not op.is_stage and (key := _sibling_key(op, constant)) is not None:
            other = latest.get(key)
            fits = other and len(other.contractions + op.contractions) <= MAX_CONTRACTIONS
            latest[key] = (other and fits and merge(other, op)) or op


def _sibling_key(op: MapOp, constant: set[Operation]) -> object:
    """Returns a key that is equal for kernels that `merge_siblings` may merge, or None."""
    folds = [inner for inner in op.block.ops if isinstance(inner, kernel.FoldOp)]
    if len(folds) != 1 or not op.outputs or len(op.contractions) > 1:
        return None
    group, fold = folds[0], (op.contractions or folds)[0]
    loops = dict.fromkeys((*op.loops, *group.loops, *fold.loops))
    names = {var: Expr.of(Var("loop", n)) for n, var in enumerate(loops)}

    def accesses(reads: list[ReadOp]) -> object:
        return tuple(
            (r.source, *(index.substitute(names) for index in r.exprs("at"))) for r in reads
        )

    key = op.extents, group.extents, fold.extents, accesses(kernel.reads_of(fold.yielded[0]))
    if not isinstance(fold, ContractOp):
        return key, fold.result.type
    if not all(
        kernels.is_constant(read.source, constant) for read in kernel.reads_of(fold.inputs[1])
    ):
        return None
    sides = tuple(tuple(arg in side for arg in op.block.args) for side in sides_of(fold))
    return key, sides, kind_of(fold), *(operand.type for operand in fold.inputs)
