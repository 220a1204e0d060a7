"""Operands that are copied into a local buffer, a block of K at a time.

`tile` only says what a buffer must hold, in a `tile.stage`. The staging passes then choose the
buffer's layout and how to fill it.
"""

from typing import Any

from xdsl.ir import SSAValue

from qcc.dialects import kernel, tile
from qcc.dialects.base import expect, variable
from qcc.dialects.builder import loop_block, named
from qcc.dialects.kernel import ContractOp, ReadOp
from qcc.dialects.types import TileType, dtype_of, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.legality import stages_whole_block
from qcc.passes.analysis.scales import scale_reads
from qcc.passes.tile.tiling.lowering import NOTHING, Known
from qcc.passes.tile.tiling.nest import Nest
from qcc.passes.tile.tiling.operands import Operand, Step
from qcc.passes.tile.tiling.window import COLUMNS, D0, D1, Place, exprs_at
from qcc.symbolic import masks
from qcc.symbolic.expr import ZERO, Expr, at_most, ceildiv
from qcc.symbolic.memory import Memory, Tile
from qcc.symbolic.shapes import static


class StagedOperand(Operand):
    """Its buffer is indexed [outer, K], and holds one tile of the outer axis or the whole block.
    An operand that is copied asynchronously keeps its stored type, in a ring of such buffers."""

    def __init__(self, nest: Nest, contraction: ContractOp, side: int):
        super().__init__(nest, contraction, side)
        problem = nest.problem
        computed = problem.threads or (problem.converted if side else problem.gathered)
        self.copies = problem.target.async_copies and not computed
        expect(self.read or not self.copies, "`hoist-operands` must run before `tile`")
        self._staged = self.read.result if self.read and self.copies else self.value
        self._whole_block = stages_whole_block(problem, self.options, side)
        outer = (self.options.block if self._whole_block else self.options.tile)[side]
        shape = *[self.options.stages] * self.copies, outer, self.options.block[2]
        memory = Memory(dtype_of(self._staged), static(shape), None, "L1")
        self.buffer = nest.allocate(memory, f"{self.name}_block")
        reads = scale_reads(contraction) if side and self.copies else {}
        scales = [_Scales(self, read, length) for read, length in reads.items()]
        self._scales = scales if all(item.is_aligned for item in scales) else []

    @property
    def is_zero_filled(self) -> bool:
        return self.copies and (self.is_plain or bool(self._scales))

    def stage_block(self, corner: Place, block: Expr) -> None:
        if self._whole_block:
            self._stage(corner, block, corner.spans[self.side].count)

    def stage_tile(self, place: Place, block: Expr) -> None:
        if not self._whole_block:
            self._stage(place, block, Expr.of(1))
            for scales in self._scales:
                scales.stage(place, block)

    def _stage(self, place: Place, block: Expr, tiles: Expr) -> None:
        builder, options = self.nest.builder, self.options
        outer, k = place.start(self.side), self.blocks.start(block)
        extents = tiles * options.tile[self.side], self.blocks.length(block)
        body, _ = loop_block(extents, ["mn"[self.side], "k"])
        with builder.inside(body, isolated=True):
            i, j = map(variable, body.args, extents)
            value = kernels.recompute(
                builder, self._staged, self.indices(place.batch, outer + i, k + j)
            )
            builder.make(kernel.YieldOp, [value])
        mask = [masks.limit(0, self.remaining(outer))]
        if not (self.storage and self.is_plain) or self.copies:  # packing pads K with zeros
            stored = (
                self.storage.padded[-1] if self.storage and self.copies else self.contraction.k_size
            )
            mask.append(masks.limit(1, stored - k))
        one_block = at_most(self.contraction.k_size, options.block[2])
        fields: dict[str, Any] = {
            "operand": self.name,
            "atom": self.atom.name,
            "step": options.tile[self.side],
            "interleave": options.interleave if options.interleave > 1 else None,
            "phase": [block - self.nest.first_block] if self.copies else None,
            "lookahead": bool(options.lookahead and one_block) or None,
        }
        builder.make(tile.StageOp, [self.buffer], [], body, extents=extents, inside=mask, **fields)

    def load(self, step: Step, k: Expr, size: int, known: Known = NOTHING) -> SSAValue:
        side, count = self.side, step.width if self.side else step.height
        outer = step.place.numbers[side] * self.options.tile[side] if self._whole_block else ZERO
        along, across = self.oriented(D0, D1)
        slot = [(step.block - self.nest.first_block) % self.options.stages] * self.copies
        at = *slot, outer + step.left * side + along, k + across
        staged = Tile(dtype_of(self.buffer), self.oriented(count, size), ("L0A", "L0B")[side])
        value = self.nest.load(self.buffer, at, TileType(staged), streaming=self.streaming or None)
        named(value, self.name)
        if self.copies and not self.is_plain:
            known = {item.read.result: item.load(slot[0], k, size) for item in self._scales}
            return super().load(step, k, size, {self._staged: value, **known})
        return self.nest.builder.cast(value, dtype_of(self.value))


class _Scales:
    """A ring of the scales or the offsets of an operand's codes, indexed [slot, group, column]."""

    def __init__(self, codes: StagedOperand, read: ReadOp, length: int):
        self.codes, self.read, self.length = codes, read, length
        options, memory = codes.options, memory_of(read.source)
        self.groups, self.width = ceildiv(options.block[2], length).at({}), options.tile[1]
        nests = options.block[2] % length == 0 or length % options.block[2] == 0
        self.is_aligned = nests and (memory.padded[2] * memory.dtype.itemsize).divisor % 16 == 0
        shape = static([options.stages, self.groups, self.width])
        self.buffer = codes.nest.allocate(Memory(memory.dtype, shape, None, "L1"), "scales")

    def stage(self, place: Place, block: Expr) -> None:
        codes, builder, source = self.codes, self.codes.nest.builder, self.read.source
        first, left = codes.blocks.start(block) // self.length, place.start(COLUMNS)
        batch = exprs_at(self.read, "at", codes.indices(place.batch, ZERO, ZERO))[0]
        extents, (_, groups, columns) = static([self.groups, self.width]), memory_of(source).padded
        body, _ = loop_block(extents, ["g", "n"])
        with builder.inside(body, isolated=True):
            group, column = map(variable, body.args, extents)
            at = batch, first + group, left + column
            value = builder.value(ReadOp, [source], self.read.result.type, at=at)
            builder.make(kernel.YieldOp, [value])
        fields: dict[str, Any] = {"operand": "rhs", "atom": codes.atom.name, "step": 1}
        fields |= {"phase": [block - codes.nest.first_block], "scales": True, "extents": extents}
        mask = [masks.limit(0, groups - first), masks.limit(1, columns - left)]
        builder.make(tile.StageOp, [self.buffer], [], body, inside=mask, **fields)

    def load(self, slot: Expr, k: Expr, size: int) -> SSAValue:
        type_ = TileType(Tile(dtype_of(self.buffer), (size, self.width), "L0B"))
        at = slot, (k + D0) // self.length if self.groups > 1 else ZERO, D1
        return named(self.codes.nest.load(self.buffer, at, type_), "scales")
