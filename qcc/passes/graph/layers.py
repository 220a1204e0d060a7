"""Finds the layers that repeat in a graph.

The graph's ops are taken in order, and cut wherever `fuse` and `chain` would not join the two sides
anyway: where every tensor that crosses the cut is one that they keep in memory. A residual add is
therefore on the side of the matmul whose epilogue it becomes. A layer is a run of the pieces
between cuts that repeats, and its instances must be structurally equal but for their weights.

Constants and views belong to no piece. `fuse` inlines a view into every reader, so each layer gets
its own copy of those that it reads, and of the ops that prepare its weights.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import BlockArgument, Operation, SSAValue

from qcc.dialects import graph
from qcc.dialects.composites import ConvOp, NormOp, ScaledMatmulOp
from qcc.dialects.pointwise import PointwiseOp
from qcc.dialects.types import dtype_of, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.equality import fingerprint
from qcc.passes.kernel.chaining.slices import MAX_K
from qcc.passes.kernel.inlining.obstacles import MAX_COPIES
from qcc.symbolic.dtypes import FLOATS

FEWEST_INSTANCES = 3
_FEWEST_SAVED_OPS = 12
_COMPOSITE_OPS = 7
"""A norm or a block-scaled product takes as long to compile as about so many plain ops."""
_MOST_PIECES = 64
_NORM_DEPTH = 4
"""In a spelled-out norm, the first reduction follows at most a scale, a cast and a square."""


@dataclass(frozen=True)
class Instance:
    own: Sequence[Operation]
    """The ops that a call replaces."""
    body: list[Operation]
    """Those, and the views and constant ops that they read, in order."""
    arguments: list[SSAValue]
    results: list[SSAValue]


def find(function: FuncOp, constant: set[Operation]) -> list[list[Instance]]:
    """Returns the instances of each layer."""
    flow = _Flow(function, constant)
    pieces = [flow.ops[start:end] for start, end in pairwise(flow.cuts())]
    layers: dict[Hashable, list[Instance]] = defaultdict(list)
    for run in _repeats([hash(tuple(map(_outline, piece))) for piece in pieces]):
        key, instance = flow.instance([op for piece in pieces[run] for op in piece])
        layers[key].append(instance)
    return [
        found
        for found in layers.values()
        if len(found) >= FEWEST_INSTANCES and found[0].results
        if any(map(flow.multiplies_weights, found[0].own))
        if (len(found) - 1) * sum(map(_expanded_ops, found[0].own)) >= _FEWEST_SAVED_OPS
    ]


def _expanded_ops(op: Operation) -> int:
    return _COMPOSITE_OPS if isinstance(op, NormOp | ScaledMatmulOp) else 1


def _outline(op: Operation) -> Hashable:
    """Returns what is cheap to compare of an op. One whose indices need a check is like no other,
    since only the public function can report an error, and so is an update of its memory."""
    if isinstance(op, graph.Update):
        return op
    if isinstance(op, graph.TakeOp) and not op.clamped:
        if not isinstance(op.indices.owner, graph.ConstantOp):
            return op
    return op.name, memory_of(op.results[0]).shape


def _repeats(items: Sequence[int]) -> Iterator[slice]:
    """Yields the periods of runs that repeat, taking at each place the run that covers most."""

    def count(start: int, period: int) -> int:
        end = start + period
        while end < len(items) and items[end] == items[end - period]:
            end += 1
        return (end - start) // period

    start = 0
    while start < len(items):
        counts = {period: count(start, period) for period in range(1, _MOST_PIECES + 1)}
        # The smallest period saves the most, unless it repeats only within a larger one.
        saved = {p: p * (n - 1) for p, n in counts.items() if n >= FEWEST_INSTANCES}
        if not saved:
            start += 1
            continue
        period = max(saved, key=saved.__getitem__)
        for _ in range(counts[period]):
            yield slice(start, start := start + period)


class _Flow:
    """The ops of a function that do work at run time, and the tensors between them."""

    def __init__(self, function: FuncOp, constant: set[Operation]):
        self._constant = constant
        inert = graph.RequireOp | graph.CommitOp | ReturnOp
        self.ops = [
            o for o in function.body.ops if not (self._is_copied(o) or isinstance(o, inert))
        ]
        self._position = {op: number for number, op in enumerate(self.ops)}
        self._readers: dict[SSAValue, list[Operation]] = defaultdict(list)
        self._latest: dict[SSAValue, Operation] = {}
        """Of the other ops that a tensor is a pointwise function of, the last."""
        for op in self.ops:
            self._add(op)
        self._returned = {_base(value) for value in function.body.block.last_op.operands}  # pyright: ignore

    def _is_copied(self, op: object) -> bool:
        cheap = graph.ViewOp | graph.DimOp | graph.IotaOp | graph.ConstantOp
        return op in self._constant or isinstance(op, cheap)

    def _add(self, op: Operation) -> None:
        bases = dict.fromkeys(map(_base, op.operands))
        for base in bases:
            self._readers[base].append(op)
        if isinstance(op, PointwiseOp):
            if earlier := [self._latest[base] for base in bases if base in self._latest]:
                self._latest[op.result] = max(earlier, key=self._position.__getitem__)
        elif not (isinstance(op, graph.ReduceAxisOp) and dtype_of(op.result) not in FLOATS):
            self._latest[op.results[0]] = op  # an integer sum only corrects for a zero point

    def cuts(self) -> list[int]:
        """Returns the positions in `ops` that no fusion would cross."""
        found, fused_until = [0], 0
        for number, op in enumerate(self.ops):
            if (readers := self._readers[op.results[0]]) and not self._is_stored(op.results[0]):
                fused_until = max(fused_until, self._position[readers[-1]])
            if fused_until <= number:
                found.append(number + 1)
        return found

    def _is_stored(self, value: SSAValue) -> bool:
        readers, source = self._readers[value], self._latest.get(value)
        if memory_of(value).elements == 1 or len(readers) > MAX_COPIES:
            return True
        if any(
            isinstance(op, ScaledMatmulOp) and value in map(_base, op.factors) for op in readers
        ):
            return False  # the products that share these scales may merge
        if all(map(self.multiplies_weights, readers)):
            return True
        is_epilogue = isinstance(source, graph.TakeOp) or self.multiplies_weights(source)
        repeated = any(self.multiplies_weights(op) or self._starts_norm(op) for op in readers)
        is_read_again = len(readers) > 1 or isinstance(readers[0], NormOp)
        return is_epilogue and repeated and is_read_again

    def multiplies_weights(self, op: Operation | None) -> bool:
        """Whether an op is a matmul by weights, and too large for a chain of slices."""
        if not isinstance(op, graph.MatmulOp | ConvOp | ScaledMatmulOp):
            return False
        shape, k_size = memory_of(op.result).shape, memory_of(op.rhs).shape[-2].constant
        is_batch = len(shape) > 2 and not isinstance(op, ScaledMatmulOp)
        tiny = is_batch and kernels.is_static(shape[1:]) and k_size in range(MAX_K + 1)
        return not tiny and (self._is_weight(op.rhs) or op.lhs.owner in self._constant)

    def _is_weight(self, value: SSAValue) -> bool:
        """An input counts too, if it is a matrix of fixed size."""
        shape = memory_of(base := _base(value)).shape
        is_matrix = isinstance(base, BlockArgument) and len(shape) == 2 and kernels.is_static(shape)
        return is_matrix or value.owner in self._constant

    def _starts_norm(self, op: Operation, depth: int = _NORM_DEPTH) -> bool:
        if isinstance(op, NormOp):
            return True
        if isinstance(op, graph.ReduceAxisOp):  # a whole tensor's extreme would fuse
            return op.kind.data == "sum" or memory_of(op.result).elements != 1
        readers = self._readers[op.results[0]] if isinstance(op, PointwiseOp) and depth > 1 else ()
        return any(self._starts_norm(reader, depth - 1) for reader in readers)

    def instance(self, own: Sequence[Operation]) -> tuple[Hashable, Instance]:
        """Returns the instance that these ops make up, and a key that equal ones share."""
        body, arguments = self._with_copied(own), dict[SSAValue, Hashable]()

        def describe(value: SSAValue) -> Hashable:
            is_weight = isinstance(value.owner, graph.ConstantOp)
            return arguments.setdefault(value, (len(arguments), value.type, is_weight))

        def escapes(value: SSAValue) -> bool:
            later = (self._position[op] > self._position[own[-1]] for op in self._readers[value])
            return value in self._returned or any(later)

        escaping = tuple(number for number, op in enumerate(own) if escapes(op.results[0]))
        key = fingerprint(body, describe), escaping
        return key, Instance(own, body, list(arguments), [own[n].results[0] for n in escaping])

    def _with_copied(self, own: Sequence[Operation]) -> list[Operation]:
        found: dict[Operation, None] = {}
        pending = list(reversed(own))
        while pending:
            owners = (value.owner for value in pending[-1].operands)
            missing = (o for o in owners if o not in found and self._is_copied(o))
            source = next((o for o in missing if not isinstance(o, graph.ConstantOp)), None)
            if isinstance(source, Operation):
                pending.append(source)
            else:
                found[pending.pop()] = None
        return list(found)


def _base(value: SSAValue) -> SSAValue:
    """Returns the tensor that a value is a view of."""
    while isinstance(value.owner, graph.ViewOp):
        value = value.owner.source
    return value
