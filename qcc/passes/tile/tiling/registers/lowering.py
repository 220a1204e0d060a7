"""Builds a task whose local buffers are values: each store to one gives it a new tile."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from qcc.dialects import kernel, tile, vec
from qcc.dialects.builder import Builder, Values, named
from qcc.dialects.cloner import Cloner
from qcc.dialects.kernel import ContractOp, MapOp, ReadOp, ReduceOp
from qcc.dialects.types import TileType, dtype_of, tile_of
from qcc.passes.tile import split_edges
from qcc.passes.tile.tiling.lowering import TileLowering
from qcc.passes.tile.tiling.reductions import mask_with_identity, reduce_across
from qcc.passes.tile.tiling.registers import frames
from qcc.passes.tile.tiling.registers.operands import Staged
from qcc.passes.tile.tiling.registers.plan import Plan, variables_of, varies
from qcc.passes.tile.tiling.window import D0, D1, ROWS, Window
from qcc.symbolic.expr import ZERO, Expr, at_most
from qcc.symbolic.indexing import recombine
from qcc.symbolic.memory import Tile

_UNROLLED_ATOMS, _UNROLLED_FMAS = 256, 32
"""A warp's step along K has at most so many atoms."""


def lower(task: tile.ParallelOp, plan: Plan) -> None:
    _Task(Builder(task.block), plan).rewrite(task)


class _Stages(TileLowering):
    """Lowers stages, on the tiles that the held buffers have so far."""

    def __init__(self, builder: Builder, plan: Plan):
        super().__init__(builder)
        self.plan, self.tiles = plan, dict[SSAValue, SSAValue]()
        sides = ((op, side) for op in plan.atoms for side in (0, 1))
        self.staged = {
            (op, side): Staged(self, plan, op, side)
            for op, side in sides
            if not plan.is_held(op.inputs[side])
        }

    def zeros(self, buffer: SSAValue) -> SSAValue:
        shape = self.plan.height, self.plan.width(frames.width_of(buffer, self.plan.rows))
        return self.builder.literal(0, TileType(Tile(dtype_of(buffer), shape, "L0C")))

    def stage(self, op: MapOp, lookup: dict[SSAValue, Expr]) -> None:
        frame, known = self.plan.frames[op], dict[SSAValue, SSAValue]()
        shape = self.plan.height, self.plan.width(frame.columns)
        indices = frame.indices(op, D0, D1 if shape[1] > 1 else ZERO)
        extent = tuple(_renamed(size, lookup) for size in (frame.rows, frame.columns))
        window = Window({**lookup, **indices}, shape, extent, "L0C")
        for product in op.contractions:
            known |= self._product(product, window)
        values = self.compute([store.value for store in op.writes], window, known)
        for store, value in zip(op.writes, values, strict=True):
            if store.tensor in self.plan.held:
                self.tiles[store.tensor] = named(value, store.tensor.name_hint)
            else:
                mask = *window.mask, *self.predicates(store, window)
                self.store(value, store.tensor, [*map(recombine, window.exprs(store, "at"))], mask)

    def _read(self, op: ReadOp, window: Window, indices: Sequence[SSAValue]) -> SSAValue:
        if op.source not in self.plan.held:
            return super()._read(op, window, indices)
        held, type_ = self.tiles[op.source], window.type(op.result)
        return held if held.type == type_ else self.builder.value(tile.RowsOp, [held], type_)

    def _along(self, fold: kernel.FoldOp, window: Window) -> Window:
        """Returns the window whose columns are the steps of a fold."""
        (count,) = window.exprs(fold, "extents")
        shape = window.shape[0], self.plan.width(fold.bounds[0])
        indices = {**window.indices, fold.block.args[0]: D1}
        return replace(window, indices=indices, shape=shape, extent=(window.extent[0], count))

    def reduce(self, op: ReduceOp, window: Window) -> SSAValue:
        wide, kind = self._along(op, window), op.kind.data
        (value,) = self.compute(op.yielded, wide)
        value = mask_with_identity(self.builder, kind, value, wide.reaching(ROWS))
        total = reduce_across(self.builder, kind, value, wide.shape[1])
        return self.builder.value(tile.RowsOp, [total], window.type(total))

    def _product(self, op: ContractOp, window: Window) -> dict[SSAValue, SSAValue]:
        """Returns the tile of a contraction, or of the sum that it goes into."""
        builder, atom, depth = self.builder, self.plan.atoms[op], self.plan.depth(op)
        addend, lhs, rhs = self.plan.addend(op), self.staged.get((op, 0)), self.staged[op, 1]
        zeros = builder.literal(0, window.type(op.result))
        start = self.compute([addend], window)[0] if addend else zeros
        size = self._k_step(op, window) if lhs else depth

        def step(number: Expr, acc: Values) -> Values:
            left = lhs.load(number * size, size) if lhs else self._from_accumulators(op, window)
            operands = left, rhs.load(number * size, size), acc[0]
            fields = {"atom": atom.name, "warps": self.plan.warps}
            return builder.make(tile.ContractOp, operands, [start.type], **fields).results

        (total,) = builder.loop("k", Expr.of(depth // size), step, [start])
        result = cast(Operation, op.result.get_user_of_unique_use()) if addend else op
        return {result.results[0]: named(total, "acc")}

    def _k_step(self, op: ContractOp, window: Window) -> int:
        atom, depth = self.plan.atoms[op], self.plan.depth(op)
        atoms = math.prod(window.shape) // math.prod((*atom.shape[:2], *self.plan.warps))
        most = max(1, (_UNROLLED_ATOMS if atom.intrinsic else _UNROLLED_FMAS) // atoms)
        sizes = (steps * atom.shape[2] for steps in range(most, 0, -1))
        return next(size for size in sizes if depth % size == 0)

    def _from_accumulators(self, op: ContractOp, window: Window) -> SSAValue:
        along = self._along(op, window)
        value = self.zero_beyond(self.compute([op.inputs[0]], along)[0], along, 1)
        type_ = TileType(replace(tile_of(value), location="L0A"))
        return self.builder.value(tile.SliceOp, [value], type_, start=0)


class _Task(Cloner):
    def __init__(self, builder: Builder, plan: Plan):
        super().__init__(builder)
        self.plan, self.stages = plan, _Stages(builder, plan)
        self.started = set[Staged]()
        """The operands whose copies a loop around them has started."""

    def visit(self, op: Operation) -> None:
        if isinstance(op, tile.AllocOp) and op.result in self.plan.held:
            self.stages.tiles[op.result] = self.stages.zeros(op.result)
        elif isinstance(op, MapOp) and op in self.plan.frames:
            self._fill([item for item in self._operands([op]) if item not in self.started])
            self.stages.stage(op, self.indices)
        elif isinstance(op, scf.ForOp) and any(inner in self.plan.frames for inner in op.walk()):
            self._carrying_loop(op)
        else:
            super().visit(op)

    def _operands(self, ops: Sequence[Operation]) -> list[Staged]:
        return [item for item in self.stages.staged.values() if item.stage in ops]

    def _fill(self, operands: Sequence[Staged]) -> None:
        for operand in operands:
            operand.allocate(1)
        for operand in sorted(operands, key=lambda operand: not operand.is_copied):
            operand.fill(self.indices, ZERO)
        self._finish_copies(operands)

    def _finish_copies(self, operands: Sequence[Staged]) -> None:
        if any(operand.is_copied for operand in operands):
            self.builder.make(vec.CommitOp)
            self.builder.make(vec.WaitOp, pending=0)

    def _carrying_loop(self, op: scf.ForOp) -> None:
        """Copies start before the loop if no trip changes them, and otherwise at the start of each
        trip, which is the form that `pipeline` takes."""
        tiles, (step,), count = self.stages.tiles, op.body.block.args, self.index(op.ub)
        stored = {store.tensor for store in op.walk() if isinstance(store, kernel.StoreOp)}
        carried, repeats = [buffer for buffer in tiles if buffer in stored], not at_most(count, 1)
        inside = self._operands(list(op.body.block.ops)) if repeats else []
        fixed = [item for item in inside if not varies(item.op, item.side)]
        rings = [item for item in inside if item not in fixed and _is_known_early(item, op)]
        for operand in (*fixed, *rings):
            operand.allocate(self.plan.slots if operand in rings else 1)
        for operand in fixed:
            operand.fill(self.indices, ZERO)
        self.started.update(fixed, rings)
        if not rings:
            self._finish_copies(fixed)

        def trip(number: Expr, values: Values) -> Values:
            self.indices[step] = number
            tiles.update(zip(carried, values, strict=True))
            for operand in rings:
                operand.fill(self.indices, number)
            self._finish_copies(rings)
            return self._body(op, carried, repeats)

        before = dict(tiles)
        results = self.builder.loop(step.name_hint, count, trip, [tiles[b] for b in carried])
        tiles.clear()
        tiles.update(before | dict(zip(carried, results, strict=True)))
        if rings and not at_most(1, count):  # with no trip, nothing has waited
            self._finish_copies(fixed)

    def _body(self, op: scf.ForOp, carried: Sequence[SSAValue], repeats: bool) -> Values:
        """Most trips are far from any edge, so they get a version with no masks."""
        if not repeats:
            self.body(op.body.block)
            return [self.stages.tiles[buffer] for buffer in carried]
        block = Block()
        with self.builder.inside(block):
            self.body(op.body.block)
        results = [self.stages.tiles[buffer] for buffer in carried]
        return split_edges.in_two_versions(self.builder, block, results)


def _is_known_early(operand: Staged, loop: scf.ForOp) -> bool:
    """Whether an operand can be copied from the trip's number alone."""
    others = variables_of(operand.op, operand.side) - set(loop.body.block.args)
    return operand.is_copied and not any(loop.is_ancestor(value.owner) for value in others)


def _renamed(size: Expr, lookup: dict[SSAValue, Expr]) -> Expr:
    values = (var for var in size.variables if var.kind == "value")
    return size.substitute(
        {var: lookup.get(cast(SSAValue, var.key), Expr.of(var)) for var in values}
    )
