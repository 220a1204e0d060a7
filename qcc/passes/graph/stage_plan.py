"""Decides which tiles of a library kernel get a buffer. Every other is computed where it is used.

A tile gets one if computing it at its use would repeat work: it has several uses, or is broadcast,
or is the operand of a product or a reduction. Views, loads and positions are never worth one.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from qcc.dialects.base import expect
from qcc.frontend.graph import Node
from qcc.frontend.tile.trace import walk
from qcc.symbolic.dtypes import I16, I64

VIEWS = ("transpose", "reshape", "broadcast")
ARRIVE, LOAD_INDEX = "arrive", "index"
"""The ops of the nodes that stand for `vec.arrive` and `vec.load_index`."""
_BETWEEN_STAGES = "loop", ARRIVE, LOAD_INDEX
_FOLDS = ("tile.matmul", "reduce_axis")


@dataclass(frozen=True)
class TileLayout:
    skew: int
    """A buffer's pitch is an odd multiple of this, which spreads rows over cache sets or banks.
    It is 0 for tiles that will stay in registers, whose sums then keep no order."""
    longest: int
    """A bound on the sizes that are not static."""
    column_major: bool = False
    """Whether the first axis of a computed tile lies along the vectors."""
    widens_operands: bool = False
    """Whether a product's operand that is loaded and converted is worth a buffer."""


def viewed(node: Node) -> Node:
    return viewed(node.operands[0]) if node.op in VIEWS else node


def is_load(node: Node) -> bool:
    """Whether a tile is read from global memory, and at most converted."""
    node = viewed(node)
    return is_load(node.operands[0]) if node.op == "cast" else node.op == "tile.copy_in"


def _loads_matrix(node: Node) -> bool:
    return is_load(node) and len(viewed(node).shape) > 1


def is_position(node: Node) -> bool:
    """Whether a tile is made from indices alone, or compares such tiles."""
    compares = node.op in ("lt", "le", "and") and all(map(is_position, node.operands))
    return compares or node.dtype == I64


class StagePlan:
    def __init__(self, nodes: Sequence[Node], layout: TileLayout):
        self.layout, self._nodes = layout, list(walk(nodes))
        loops = [node for node in self._nodes if node.op == "loop"]
        self.carried = {
            node for loop in loops for node in (*loop.fields["carried"], *loop.fields["following"])
        }
        self.stored = set(self.carried)
        for user in (node for node in self._nodes if node.op not in VIEWS):
            for operand in user.operands:
                if self._needs_buffer(viewed(operand), user):
                    self.stored.add(viewed(operand))
        for loop in loops:
            self._check_updates_in_place(loop)

    def _check_updates_in_place(self, loop: Node) -> None:
        """A carried tile has one buffer, so nothing may need an element that is overwritten."""
        olds = dict(zip(loop.fields["following"], loop.fields["carried"], strict=True))
        overwritten = set[Node]()
        for stage in self.stages(loop.body):
            updated = {olds[node] for node in stage if node in olds}
            for source, aligned in (read for node in stage for read in self.reads(node)):
                is_intact = source not in overwritten and (aligned or source not in updated)
                expect(is_intact, "a library's loop must be able to update its tiles in place")
            overwritten |= updated

    @cached_property
    def _uses(self) -> Counter[Node]:
        users = (node for node in self._nodes if node.op not in VIEWS)
        return Counter(viewed(operand) for user in users for operand in user.operands)

    def _needs_buffer(self, node: Node, user: Node) -> bool:
        if not (node.location and len(node.shape) in (1, 2)) or is_position(node):
            return False
        if node.op == "bitcast" and user.op in _FOLDS:  # its source is stored in any case
            return False
        if node.dtype == I16 and (is_load(node) or self.layout.column_major):
            return False  # it is read in place, or staging computes it as it pairs its rows
        if is_load(node):
            return self.layout.widens_operands and node.op == "cast" and user.op == "tile.matmul"
        if self._uses[node] > 1 or user.op in _FOLDS or node.shape != user.shape:
            return True
        # Global memory is row-major, and a product's epilogue cannot transpose.
        is_global = user.op == "tile.copy_out" or any(map(_loads_matrix, user.operands))
        return self.layout.column_major and is_global and self._has_product(node)

    def _has_product(self, node: Node) -> bool:
        inlined = (operand for operand in node.operands if operand not in self.stored)
        return node.op == "tile.matmul" or any(map(self._has_product, inlined))

    def reads(self, node: Node, is_aligned: bool = True) -> Iterator[tuple[Node, bool]]:
        """Yields the stored tiles that computing a tile reads, and for each whether it reads only
        the element at its own position."""
        is_pointwise = is_aligned and node.op not in (*VIEWS, *_FOLDS)
        for operand in node.operands:
            aligned = is_pointwise and operand.shape == node.shape
            if operand in self.stored:
                yield operand, aligned
            else:
                yield from self.reads(operand, aligned)

    def stages(self, nodes: Sequence[Node]) -> list[list[Node]]:
        """Returns the stored tiles, writes and loops of one block, as stages. A tile joins an
        earlier stage if it can, which saves a loop, and on a GPU a barrier."""
        stages: list[list[Node]] = []
        for node in nodes:
            if node in self.stored or node.op in ("tile.copy_out", *_BETWEEN_STAGES):
                stage = self._stage_to_join(stages, node) if self._may_join(node) else None
                if stage:
                    stage.append(node)
                else:
                    stages.append([node])
        return stages

    def _may_join(self, node: Node) -> bool:
        is_pointwise = node in self.stored and not (self._has_product(node) or is_load(node))
        return len(node.shape) == 1 or (self.layout.column_major and is_pointwise)

    def _stage_to_join(self, stages: Sequence[list[Node]], node: Node) -> list[Node] | None:
        """Returns the latest stage of the tile's shape, unless it needs a later one's result."""
        reads = list(self.reads(node))
        for stage in reversed(stages):
            alignments = [aligned for source, aligned in reads if source in stage]
            if stage[0].shape == node.shape and all(alignments) and self._may_join(stage[0]):
                return stage
            if alignments or stage[0].op in _BETWEEN_STAGES:
                return None
        return None
