"""Unrolls each tile into the vectors that one thread holds, as its layout says."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Operation, SSAValue

from qcc.dialects import module, roles, tile, vec
from qcc.dialects.base import Op, expect
from qcc.dialects.builder import Builder, Values, named
from qcc.dialects.cloner import Cloner
from qcc.dialects.fields import Scalar
from qcc.dialects.pointwise import FAMILIES, CastOp, LiteralOp, LookupOp, PointwiseOp
from qcc.dialects.types import TileType, dtype_of, lanes_of, memory_of, tile_of, vector
from qcc.passes.analysis import access
from qcc.passes.analysis.positions import has_uniform_index, is_narrowed_iota
from qcc.passes.settings import Settings
from qcc.passes.vector.across import Packed, reduce_groups, same_rows, scan_groups
from qcc.passes.vector.unpacking import Unpacker, members
from qcc.symbolic import masks
from qcc.symbolic.dtypes import BOOL, I64, NARROW_INTEGERS, Array
from qcc.symbolic.expr import ZERO, Expr, at_most, axis
from qcc.symbolic.layout import Layout, Storage, coordinates, count
from qcc.symbolic.memory import GLOBAL
from qcc.symbolic.packing import Packing
from qcc.targets import Target

_TRANSPOSED_BYTES = 16
"""Every CPU interleaves cheaply within this many bytes of a vector."""


def vectorize(program: ModuleOp, settings: Settings) -> None:
    for function in module.bodies(program):
        _Vectorizer(Builder(function.body.block), settings.target).rewrite(function)


def _layout(item: Attribute | SSAValue) -> Layout:
    layout = tile_of(item).layout
    expect(layout, "`assign-layouts` must run before `vectorize`")
    return cast(Layout, layout)


def _vector(value: SSAValue) -> Attribute:
    return vector(dtype_of(value), count(_layout(value).element))


class _Vectorizer(Cloner):
    def __init__(self, builder: Builder, target: Target):
        super().__init__(builder)
        self.target, self.thread = target, ZERO
        self.registers: dict[SSAValue, Values] = {}
        self.packed: dict[SSAValue, Packed] = {}
        self.unpacker = Unpacker(builder)

    def define(self, old: Iterable[SSAValue], new: Iterable[SSAValue]) -> None:
        new = iter(new)
        for value in old:
            if isinstance(value.type, TileType):
                registers = range(count(_layout(value).register))
                self.registers[value] = [named(next(new), value.name_hint) for _ in registers]
            else:
                super().define([value], [next(new)])

    def flat(self, old: Iterable[SSAValue]) -> Values:
        return [new for value in old for new in self.registers.get(value) or [self.value(value)]]

    def enter(self, op: Op) -> None:
        if isinstance(op, tile.ParallelOp | roles.RoleOp):
            self.thread = self.builder.thread(op.thread_count)

    def visit(self, op: Operation) -> None:
        if isinstance(op, CastOp) and is_narrowed_iota(op.inputs[0]):
            self.define(op.results, self._iota(cast(tile.IotaOp, op.inputs[0].owner), op.result))
        elif (
            isinstance(op, CastOp)
            and op.inputs[0] in self.registers
            and dtype_of(op.inputs[0]) in NARROW_INTEGERS
        ):
            self.define(
                op.results,
                [self.unpacker.widen(v, _vector(op.result)) for v in self.flat(op.inputs)],
            )
        elif isinstance(op, PointwiseOp) and (packed := self._packed_pointwise(op)):
            self._define_packed(op.result, packed)
        elif isinstance(op, PointwiseOp) and isinstance(op.result.type, TileType):
            self.define(op.results, self._pointwise(op))
        elif isinstance(op, tile.LoadOp) and self._stays_in_place(op):
            self.define(op.results, self._describe(op))
        elif isinstance(op, tile.LoadOp) and op.among:
            self.define(op.results, self._look_up(op))
        elif isinstance(op, tile.LoadOp) and memory_of(op.buffer).packing:
            self.define(op.results, self._load_packed(op))
        elif isinstance(op, tile.LoadOp):
            self.define(op.results, self._load_matrices(op) or self._load(op))
        elif isinstance(op, tile.CopyOp):
            self._copy(op)
        elif isinstance(op, tile.StoreOp):
            self._store(op)
        elif isinstance(op, tile.IotaOp):
            self.define(op.results, self._iota(op, op.result))
        elif isinstance(op, tile.MaskOp):
            self.define(op.results, self._mask(op))
        elif isinstance(op, tile.ContractOp):
            self.define(op.results, self._contract(op))
        elif isinstance(op, tile.FoldOp):
            self.define(op.results, self._fold(op))
        elif isinstance(op, tile.AcrossOp) and op.prefix:
            registers, target = self.registers[op.value], self.target
            self.define(op.results, scan_groups(self.builder, op, registers, self.thread, target))
        elif isinstance(op, tile.RowsOp):
            self._define_packed(op.result, same_rows(op, self.registers[op.value]))
        elif isinstance(op, tile.AcrossOp):
            registers = self.registers[op.value]
            self._define_packed(op.result, reduce_groups(self.builder, op, registers, self.target))
        elif isinstance(op, tile.SliceOp):
            self.define(op.results, self._slice(op))
        elif isinstance(op, tile.PrefetchOp):
            self._prefetch(op)
        elif isinstance(op, roles.AwaitOp):
            types = [value.type for value in self.flat(op.values)]
            awaited = self.builder.make(type(op), self.flat(op.values), types, **op.fields())
            self.define(op.results, awaited.results)
        elif isinstance(op, tile.GuardedOp):
            self.run(op.block.ops)
        else:
            super().visit(op)

    def _pointwise(self, op: PointwiseOp) -> Values:
        cls, type_, fields = FAMILIES["vec"].counterpart(op), _vector(op.result), op.fields()
        return [
            self.builder.value(cls, [self.registers[v][n] for v in op.inputs], type_, **fields)
            for n in range(count(_layout(op.result).register))
        ]

    def _define_packed(self, value: SSAValue, packed: Packed) -> None:
        self.packed[value] = packed
        self.define([value], packed.registers(self.builder))

    def _packed_pointwise(self, op: PointwiseOp) -> Packed | None:
        """Computes on the results of reductions without spreading them, if nothing else varies."""
        given = [self.packed.get(v) for v in op.inputs if not isinstance(v.owner, LiteralOp)]
        first = given[0] if given else None
        if not first or not all(p and p.is_like(first) for p in given):
            return None
        cls, lanes = FAMILIES["vec"].counterpart(op), lanes_of(first.vectors[0])

        def operand(value: SSAValue, number: int) -> SSAValue:
            if isinstance(value.owner, LiteralOp):
                return self.builder.literal(value.owner.value.data, vector(dtype_of(value), lanes))
            return self.packed[value].vectors[number]

        inputs = ([operand(v, n) for v in op.inputs] for n in range(len(first.vectors)))
        type_ = vector(dtype_of(op.result), lanes)
        return Packed(
            [self.builder.value(cls, v, type_, **op.fields()) for v in inputs], first.where
        )

    def _load_packed(self, op: tile.LoadOp) -> Values:
        storage = cast(Storage, memory_of(op.buffer).storage)
        packing, at = cast(Packing, storage.packing), op.exprs("at", self.index)
        loads = [
            self._load_matrices(op, byte) or self._load(op, byte) for byte in range(packing.bytes)
        ]
        places = members(storage.member(at), _layout(op.result), self.thread)
        runs = zip(zip(*loads, strict=True), places, strict=True)
        return [self.unpacker.extract(packing, run, lanes) for run, lanes in runs]

    def _split_mask(self, op: tile.MaskedOp) -> tuple[masks.Limits, tuple[Expr, ...]]:
        """Returns the limits along each axis, and the other predicates. Past a limit a load may
        give anything, so with a fill every predicate is of the second kind."""
        predicates = masks.unproven(op.exprs("inside", self.index), op.tile_type.data.shape)
        return ([None, None], predicates) if "fill" in op.properties else masks.limits(predicates)

    def _plan(
        self, op: tile.MaskedOp, buffer: SSAValue, field: str, byte: int = 0
    ) -> access.Access:
        memory, layout = memory_of(buffer), _layout(op.tile_type)
        memory = memory.as_copied if isinstance(op, tile.CopyOp) else memory
        valid, predicates = self._split_mask(op) if field == "at" else ([None, None], ())
        longest = self.target.vector_bytes // memory.dtype.itemsize
        # A GPU's vector is only a row of scalar registers, so any of them can share an access.
        scalar = self.target.is_gpu
        holders = self._is_first_holder(op.tile_type) if isinstance(op, tile.StoreOp) else []
        return access.plan(
            memory.offset(op.exprs(field, self.index), byte),
            layout,
            self.thread,
            valid,
            longest=longest if scalar else max(longest, count(layout.element)),
            across_registers=scalar and not isinstance(op, tile.CopyOp),
            stores=not isinstance(op, tile.LoadOp),
            predicates=(*predicates, *holders),
            skips=isinstance(op, tile.LoadOp) and self.target.masks(memory.dtype),
            scattered=cast(Any, op.properties["varying"]).data
            if "varying" in op.properties
            else (),
        )

    def _is_first_holder(self, type_: TileType) -> list[Expr]:
        """Of the threads that hold the same elements, one stores or copies them."""
        digits = _layout(type_).thread
        shared = [(n, digit) for n, digit in enumerate(digits) if digit.axis is None]
        return [-(self.thread // count(digits[:n]) % digit.size) for n, digit in shared]

    def _load_matrices(self, op: tile.LoadOp, byte: int = 0) -> Values | None:
        memory = memory_of(op.buffer)
        if (
            "load_matrices" not in self.target.native
            or op.inside
            or memory.location == GLOBAL
            or memory.dtype.itemsize > 2
        ):
            return None
        offset, word = memory.offset(op.exprs("at", self.index), byte), 4 // memory.dtype.itemsize
        planned = partial(access.plan_matrices, offset, _layout(op.result), self.thread, word)
        straight = planned(transposed=False)
        if (plan := straight or planned(transposed=True)) is None:
            return None
        inputs, types = [self.value(op.buffer)], [vector(memory.dtype, plan.length)]
        fields: dict[str, Any] = {"transposed": not straight or None}
        loads = (
            self.builder.make(vec.LoadMatricesOp, inputs, types, at=[run.offset], **fields)
            for run in plan.runs
        )
        sources = [named(load.result, op.result.name_hint) for load in loads]
        return [self.builder.gather(sources, positions) for positions in plan.where]

    def _copy(self, op: tile.CopyOp) -> None:
        source = self._plan(op, op.source, "at")
        target = self._plan(op, op.buffer, "to")
        same = source.length == target.length and np.array_equal(source.where, target.where)
        expect(same, "a copy needs rows that are contiguous in both of its buffers")
        shared = {"count": source.length, "when": self._is_first_holder(op.tile_type) or None}
        for run, to in zip(source.runs, target.runs, strict=True):
            fields = _fields(run) | {"to": [to.offset], **shared}
            self.builder.make(vec.CopyOp, self.flat(op.values), **fields)

    def _load(self, op: tile.LoadOp, byte: int = 0) -> Values:
        plan, buffer = self._plan(op, op.buffer, "at", byte), self.value(op.buffer)
        plan, steps = self._transposing(op, plan, byte)
        if not (steps or self.target.is_gpu):
            plan = access.covering(plan, self.target.vector_bytes // dtype_of(buffer).itemsize)
        type_ = vector(dtype_of(buffer), plan.length)
        loaded: dict[access.Run, SSAValue] = {}
        for run in plan.runs:
            if run.is_empty(plan.length):
                loaded[run] = self.builder.literal(0, type_)
            elif run not in loaded:
                fields = _fields(run) | {"streaming": op.streaming and True}
                load = self.builder.make(vec.LoadOp, [buffer], [type_], None, **fields)
                loaded[run] = named(load.result, op.result.name_hint)
        if op.fill:
            loaded = {run: self._fill(value, run, op.fill.data) for run, value in loaded.items()}
        sources, place = [loaded[run] for run in plan.runs], np.arange(len(plan.runs) * plan.length)
        for where in steps:
            sources = [self.builder.gather(sources, place[positions]) for positions in where]
            place = np.argsort(where.reshape(-1))
        return [self.builder.gather(sources, place[positions]) for positions in plan.where]

    def _stays_in_place(self, op: tile.LoadOp) -> bool:
        return any(
            self.target.atom(user.atom.data).reads_in_place and (use.index == 1 or user.deferred)
            for use in op.result.uses
            if isinstance(user := use.operation, tile.ContractOp) and use.index < 2
        )

    def _describe(self, op: tile.LoadOp) -> Values:
        """Each descriptor names the corner of a whole warpgroup's part."""
        layout, buffer, values = _layout(op.result), self.value(op.buffer), list[SSAValue]()
        is_right = any(use.index == 1 for use in op.result.uses)
        is_transposed = is_right and axis(1) in op.at.data[-1].variables
        origin = coordinates(layout.thread, self.thread // roles.WARPGROUP * roles.WARPGROUP)
        for number in range(count(layout.register)):
            starts = coordinates(layout.register, number)
            corner = {axis(a): Expr.of(origin[a] + starts[a]) for a in (0, 1)}
            at = [index.substitute(corner) for index in op.exprs("at", self.index)]
            fields: dict[str, Any] = {"at": at, "transposed": is_transposed or None}
            described = self.builder.make(vec.DescribeOp, [buffer], [vector(I64, 1)], **fields)
            values.append(described.result)
        return values

    def _look_up(self, op: tile.LoadOp) -> Values:
        """Each run takes its index from the first element that it serves."""
        plan, buffer = self._plan(op, op.buffer, "at"), self.value(op.buffer)
        types, sources = [vector(dtype_of(buffer), plan.length)], list[SSAValue]()
        firsts = np.unique(plan.where // plan.length, return_index=True)[1]
        for run, first in zip(plan.runs, firsts, strict=True):
            index = self._index_element(op, op.values[1], int(first))
            fields = _fields(run) | {"among": op.exprs("among")}
            sources.append(
                self.builder.make(vec.LoadOp, [buffer, index], types, None, **fields).result
            )
        return [self.builder.gather(sources, positions) for positions in plan.where]

    def _index_element(
        self, op: tile.LoadOp | tile.StoreOp, index: SSAValue, position: int
    ) -> SSAValue:
        """Returns one element of a gather's or a scatter's indices. A CPU is slow to take it from a
        vector, so it is loaded alone, or computed in scalars if a whole row shares it."""
        in_scalars, scalars = not self.target.is_gpu, dict[SSAValue, SSAValue]()
        if in_scalars and isinstance(op, tile.LoadOp) and index.owner.parent is op.parent:
            if loaded := self._load_alone(index.owner, position):
                return loaded
        is_uniform = in_scalars and has_uniform_index(op)

        def scalar(value: SSAValue) -> SSAValue:
            if value not in scalars:
                owner, type_ = value.owner, vector(dtype_of(value), 1)
                if is_uniform and isinstance(owner, PointwiseOp) and not _needs_vectors(owner):
                    cls, inputs = (
                        FAMILIES["vec"].counterpart(owner),
                        list(map(scalar, owner.inputs)),
                    )
                    scalars[value] = self.builder.value(cls, inputs, type_, **owner.fields())
                else:
                    scalars[value] = self.builder.gather(
                        self.registers[value], np.array([position])
                    )
            return scalars[value]

        return scalar(index)

    def _load_alone(self, op: object, position: int) -> SSAValue | None:
        """Loads one element of a plain load again."""
        if not isinstance(op, tile.LoadOp) or op.among or op.inside:
            return None
        at = (int(own[0, position]) for own in _layout(op.result).positions())
        element = {axis(a): Expr.of(index) for a, index in enumerate(at)}
        offset = memory_of(op.buffer).offset(op.exprs("at", self.index)).substitute(element)
        types = [vector(dtype_of(op.result), 1)]
        return self.builder.make(vec.LoadOp, [self.value(op.buffer)], types, at=[offset]).result

    def _fill(self, value: SSAValue, run: access.Run, fill: Scalar) -> SSAValue:
        builder, lanes = self.builder, np.arange(lanes_of(value))
        inside = value if fill.bits == 0 else builder.literal(True, vector(BOOL, len(lanes)))
        if run.first is not None:
            inside = self._below(inside, lanes, run.first)
        if run.skip is not None:
            inside = self._below(inside, -lanes, 1 - run.skip)
        if fill.bits == 0:
            return inside
        return builder.apply("select", inside, value, builder.literal(fill, value.type))

    def _transposing(
        self, op: tile.LoadOp, plan: access.Access, byte: int
    ) -> tuple[access.Access, list[Array]]:
        """Where a register's elements are scattered, longer runs may cross the registers."""
        memory, lanes = memory_of(op.buffer), plan.where.shape[1]
        longest = min(_TRANSPOSED_BYTES // memory.dtype.itemsize, lanes)
        valid, predicates = self._split_mask(op)
        if (
            predicates
            or self.target.is_gpu
            or plan.length >= longest
            or len(np.unique(plan.where[0])) < lanes
        ):
            return plan, []
        offset, layout = memory.offset(op.exprs("at", self.index), byte), _layout(op.result)
        wider = access.plan(offset, layout, self.thread, valid, longest, True, False)
        steps = access.interleavings(wider) if wider.length > plan.length else None
        return (wider, steps) if steps else (plan, [])

    def _store(self, op: tile.StoreOp) -> None:
        plan = self._plan(op, op.buffer, "at")
        holders = np.empty(len(plan.runs) * plan.length, int)
        holders[plan.where.reshape(-1)] = np.arange(plan.where.size)
        for run, positions in zip(plan.runs, holders.reshape(-1, plan.length), strict=True):
            if run.first is None or not at_most(run.first, 0):
                value = self.builder.gather(self.registers[op.value], positions)
                picks = [
                    self._index_element(op, index, int(positions[0])) for index in op.values[2:]
                ]
                fields = _fields(run) | {"among": op.exprs("among") or None}
                self.builder.make(
                    vec.StoreOp, [value, self.value(op.buffer), *picks], [], None, **fields
                )

    def _iota(self, op: tile.IotaOp, result: SSAValue) -> Values:
        layout, (value,) = _layout(op.result), op.exprs("at", self.index)
        origin, lanes = coordinates(layout.thread, self.thread), count(layout.element)

        def element(number: int) -> Expr:
            position = coordinates(layout.local, number)
            return value.substitute({axis(a): origin[a] + position[a] for a in (0, 1)})

        registers = (range(n, n + lanes) for n in range(0, count(layout.local), lanes))
        type_ = _vector(result)
        return [
            self.builder.value(vec.IotaOp, [], type_, at=tuple(map(element, r))) for r in registers
        ]

    def _mask(self, op: tile.MaskOp) -> Values:
        layout, values = _layout(op.value), list(self.registers[op.value])
        origin = coordinates(layout.thread, self.thread)
        lanes = coordinates(layout.element, np.arange(count(layout.element)))
        for predicate in masks.unproven(op.exprs("inside", self.index), op.tile_type.data.shape):
            slopes = [predicate.stride(axis(a)) for a in (0, 1)]
            for n, value in enumerate(values):
                start = [origin[a] + coordinates(layout.register, n)[a] for a in (0, 1)]
                if any(slope is None or slope.constant is None for slope in slopes):
                    values[n] = self._where_not_negative(value, predicate, start, lanes)
                    continue
                down, across = (cast(Expr, slope).offset for slope in slopes)
                first = predicate.substitute({axis(a): start[a] for a in (0, 1)})
                values[n] = self._below(value, -down * lanes[0] - across * lanes[1], first + 1)
        return values

    def _below(self, value: SSAValue, positions: Array, limit: Expr) -> SSAValue:
        """Zeroes the lanes whose position is not below the limit."""
        positions, limit = positions - positions.min(), limit - int(positions.min())
        if at_most(limit, 0):
            return self.builder.literal(0, value.type)
        if at_most(int(positions.max()) + 1, limit):
            return value
        fields = {"positions": tuple(positions.tolist()), "limit": (limit,)}
        return self.builder.value(vec.MaskOp, [value], value.type, **fields)

    def _where_not_negative(
        self, value: SSAValue, predicate: Expr, start: Sequence[Expr], lanes: Sequence[Array]
    ) -> SSAValue:
        """Masks by a predicate that is not linear in the tile, so each lane computes its own."""
        builder, type_ = self.builder, vector(I64, lanes_of(value))
        own = (
            predicate.substitute({axis(0): start[0] + int(row), axis(1): start[1] + int(column)})
            for row, column in zip(*lanes, strict=True)
        )
        signs = builder.value(vec.IotaOp, [], type_, at=tuple(own))
        inside = builder.apply("le", builder.literal(0, type_), signs)
        return builder.apply("select", inside, value, builder.literal(0, value.type))

    def _contract(self, op: tile.ContractOp) -> Values:
        lhs, rhs, acc = (_register_grid(_layout(value)) for value in op.values)
        expect(acc.shape == (len(lhs), rhs.shape[1]) and len(rhs) == lhs.shape[1], "layouts differ")
        sums = list(self.registers[op.acc])
        fields: dict[str, Any] = {"atom": op.atom.data, "deferred": op.deferred and True}
        for k in range(len(rhs)):
            for m, n in np.ndindex(acc.shape):
                values = self.registers[op.lhs][lhs[m, k]], self.registers[op.rhs][rhs[k, n]]
                old = sums[acc[m, n]]
                mma = self.builder.make(vec.MmaOp, [*values, old], [old.type], **fields)
                sums[acc[m, n]] = named(mma.result, op.result.name_hint)
        return sums

    def _fold(self, op: tile.FoldOp) -> Values:
        """Each round adds neighbouring lanes, of all the registers laid end to end."""
        values, layout = self.registers[op.parts], _layout(op.result)
        lanes = lanes_of(values[0])
        for left in [len(values) * lanes >> n for n in range(1, lanes.bit_length())]:
            rows = 2 * np.arange(left + -left % lanes).clip(max=left - 1).reshape(-1, lanes)
            pairs = [[self.builder.gather(values, row + n) for n in (0, 1)] for row in rows]
            values = [self.builder.apply("add", *pair) for pair in pairs]
        places = _register_grid(_layout(op.parts))[*layout.positions()]
        return [
            self.builder.gather(values, row) for row in places.reshape(count(layout.register), -1)
        ]

    def _slice(self, op: tile.SliceOp) -> Values:
        old, new = _layout(op.value), _layout(op.result)
        width = tile_of(op.value).shape[1]
        held, wanted = (
            rows * width + columns for rows, columns in (old.positions(), new.positions())
        )
        where = (wanted[0][:, None] + op.start.data == held[0]).argmax(1)
        stays = np.array_equal(held[:, where], wanted + op.start.data)
        expect(stays, "a thread must hold its part of a slice already")
        picks = where.reshape(count(new.register), -1)
        return [self.builder.gather(self.registers[op.value], row) for row in picks]

    def _prefetch(self, op: tile.PrefetchOp) -> None:
        memory = memory_of(op.buffer)
        start = memory.offset(op.exprs("at", self.index))
        for byte in range(0, op.bytes.data, self.target.caches.line):
            at = [start + byte // memory.dtype.itemsize]
            self.builder.make(vec.PrefetchOp, [self.value(op.buffer)], at=at, level=op.level.data)


def _needs_vectors(op: PointwiseOp) -> bool:
    return isinstance(op, LookupOp) or any(dtype_of(v) in NARROW_INTEGERS for v in op.inputs)


def _fields(run: access.Run) -> dict[str, Any]:
    limits = {"first": run.first, "skip": run.skip}
    return {"at": [run.offset], **{k: None if v is None else [v] for k, v in limits.items()}}


def _register_grid(layout: Layout) -> Array:
    """The registers' numbers, arranged as their atoms are in the tile."""
    rows, columns = coordinates(layout.register, np.arange(count(layout.register)))
    return np.lexsort((columns, rows)).reshape(len(np.unique(rows)), -1)
