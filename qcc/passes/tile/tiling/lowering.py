"""Lowers a scalar body to ops on tiles, with a mask wherever a tile may overhang."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

from xdsl.ir import Block, SSAValue

from qcc.dialects import kernel, tile
from qcc.dialects.base import Op
from qcc.dialects.builder import Builder, family, named
from qcc.dialects.kernel import ReadOp, ReduceOp
from qcc.dialects.loaded_index import LoadIndexOp
from qcc.dialects.pointwise import LiteralOp
from qcc.dialects.types import BufferType, TileType, memory_of
from qcc.passes.tile.tiling.window import Window
from qcc.symbolic import masks
from qcc.symbolic.expr import Expr, axis
from qcc.symbolic.indexing import recombine, unproven
from qcc.symbolic.memory import Memory

Known = Mapping[Any, SSAValue]
"""The tiles that have already been built for some scalars."""
NOTHING: Known = MappingProxyType({})


class TileLowering:
    def __init__(self, builder: Builder):
        self.builder = builder
        self._predicated = False
        """Whether an access in the current guarded region has predicates of its own."""

    def allocate(self, memory: Memory, name: str | None) -> SSAValue:
        return named(self.builder.make(tile.AllocOp, [], [BufferType(memory)]).result, name)

    @contextmanager
    def guarded(self) -> Generator[None]:
        block, self._predicated = Block(), False
        with self.builder.inside(block):
            yield
        self.builder.make(tile.GuardedOp, [], [], block, nonempty=not self._predicated or None)

    def compute(
        self, values: Sequence[SSAValue], window: Window, known: Known = NOTHING
    ) -> list[SSAValue]:
        """Returns the tiles of some scalars."""
        tiles = dict(known)
        for op in kernel.computing(values, known):
            if isinstance(op, LoadIndexOp):  # the window has it
                continue
            result = op.results[0]
            tiles[result] = named(self._on_tiles(op, window, tiles), result.name_hint)
        return [tiles[value] for value in values]

    def reduce(self, op: ReduceOp, window: Window) -> SSAValue:
        raise NotImplementedError

    def across(self, op: kernel.AcrossOp, value: SSAValue, window: Window) -> SSAValue:
        raise NotImplementedError

    def _on_tiles(self, op: Op, window: Window, tiles: Known) -> SSAValue:
        type_ = window.type(op.results[0])
        if isinstance(op, ReadOp):
            return self._read(op, window, [tiles[value] for value in op.values[1:]])
        if isinstance(op, ReduceOp):
            return self.reduce(op, window)
        if isinstance(op, kernel.AcrossOp):
            return self.across(op, tiles[op.value], window)
        if isinstance(op, kernel.IndexOp):
            at = tuple(map(recombine, window.exprs(op, "at")))
            return self.builder.value(tile.IotaOp, [], type_, at=at)
        if isinstance(op, kernel.HoldsOp):
            every, inside = self.builder.literal(True, type_), self.predicates(op, window)
            return self.builder.value(tile.MaskOp, [every], type_, inside=inside or None)
        if isinstance(op, kernel.LiveOp):
            return tiles[op.value]
        if isinstance(op, LiteralOp):
            return self.builder.literal(op.value.data, type_)
        inputs = [tiles[value] for value in op.operands]
        return self.builder.value(family(type_).counterpart(op), inputs, type_, **op.fields())

    def _read(self, op: ReadOp, window: Window, indices: Sequence[SSAValue]) -> SSAValue:
        at, own = (
            [recombine(index) for index in window.exprs(op, "at")],
            self.predicates(op, window),
        )
        storage = memory_of(op.source).storage
        padded = storage and storage.block  # to whole tiles, on both axes
        edge = () if padded else window.mask
        fields: dict[str, Any] = {"streaming": window.streaming or None}
        if own and op.fill:  # a limit along a broadcast axis would only repeat the load
            used = {var for index in at for var in index.variables if var.kind == "axis"}
            edge = tuple(limit for limit in edge if used.intersection(limit.variables))
            fields["fill"] = op.fill.data
        fields |= indirection(op, window)
        return self.load(op.source, at, window.type(op.result), (*edge, *own), indices, **fields)

    def predicates(self, access: Op, window: Window) -> tuple[Expr, ...]:
        """Returns a scalar access's own predicates, in terms of the tile."""
        found = unproven(map(recombine, window.exprs(access, "inside")))
        self._predicated |= bool(found)
        return found

    def load(
        self,
        buffer: SSAValue,
        at: Sequence[Expr],
        type_: TileType,
        mask: Sequence[Expr] = (),
        indices: Sequence[SSAValue] = (),
        **fields: Any,
    ) -> SSAValue:
        values = buffer, *indices
        return self.builder.make(
            tile.LoadOp, values, [type_], at=at, inside=mask or None, **fields
        ).result

    def store(
        self,
        value: SSAValue,
        buffer: SSAValue,
        at: Sequence[Expr],
        mask: Sequence[Expr] = (),
        indices: Sequence[SSAValue] = (),
        **fields: Any,
    ) -> None:
        self.builder.make(
            tile.StoreOp, [value, buffer, *indices], [], None, at=at, inside=mask or None, **fields
        )

    def prefetch(self, buffer: SSAValue, at: Sequence[Expr], size: int, level: int) -> None:
        self.builder.make(tile.PrefetchOp, [buffer], at=at, bytes=size, level=level)

    def zero_beyond(self, value: SSAValue, window: Window, along: int) -> SSAValue:
        """Zeroes the part of a tile that overhangs along one axis."""
        if not (mask := masks.of_extent(window.reaching(1 - along).extent, window.shape)):
            return value
        return self.builder.make(tile.MaskOp, [value], [value.type], inside=mask).result


def indirection(access: Op, window: Window) -> dict[str, Any]:
    """Returns the fields that make an access of a tile a gather or a scatter, if this is one."""
    if not (among := access.exprs("among")):
        return {}
    loops = kernel.loops_used(access.values[-1]) & window.indices.keys()
    moving = {var for loop in loops for var in window.indices[loop].variables}
    return {"among": among, "varying": tuple(a for a in (0, 1) if axis(a) in moving)}
