"""The interpreter's state, and the ops that every level has."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, cast

import numpy as np
from xdsl.dialects import func, scf
from xdsl.ir import Block, Operation, SSAValue

from qcc.dialects import pointwise
from qcc.dialects.base import Op
from qcc.dialects.fields import Exprs
from qcc.dialects.kernel import indirect_indices
from qcc.dialects.types import dtype_of, memory_of
from qcc.dialects.verify import place
from qcc.support.errors import InvalidIR
from qcc.symbolic import dtypes, folding
from qcc.symbolic.dtypes import Array, DType
from qcc.symbolic.expr import Expr, Var
from qcc.symbolic.layout import Storage
from qcc.symbolic.packing import Packing
from qcc.targets import Atom, Target

Handlers = dict[type, Callable[..., Any]]
"""A handler takes the machine and the op. It returns the result, a list of them, or None."""


def unspecified(shape: Sequence[int], dtype: DType) -> Array:
    """Returns junk, so that IR which relies on unspecified values gives a wrong answer."""
    if dtype == dtypes.BOOL:
        return np.ones(shape, dtype)
    bits = int.from_bytes(b"\x7b" * dtype.itemsize)
    return np.full(shape, bits, dtypes.unsigned_like(dtype)).view(dtype)


class Machine:
    def __init__(
        self,
        handlers: Handlers,
        sizes: Mapping[str, int],
        target: Target | None,
        kernels: Mapping[str, func.FuncOp],
    ):
        self.handlers, self.sizes = _COMMON | handlers, dict(sizes)
        self.target, self.kernels = target, kernels
        self.values: dict[SSAValue, Any] = {}
        self.threads = 1
        self.memories: dict[str, Array] = {}
        self.mbarriers: dict[SSAValue, list[Any]] = {}

    def __getitem__(self, value: SSAValue) -> Any:
        return self.values[value]

    def run(self, block: Block, arguments: Sequence[Any] = ()) -> list[Any]:
        """Runs a block, and returns what its last op yields."""
        self.values.update(zip(block.args, arguments, strict=True))
        return self.run_ops(block.ops)

    def run_ops(self, ops: Iterable[Operation]) -> list[Any]:
        results: Any = []
        for op in ops:
            results = self._handler(type(op))(self, op)
            if op.results:
                many = results if isinstance(results, list) else [results]
                self.values.update(zip(op.results, cast(list[Any], many), strict=True))
        return results

    def _handler(self, cls: type) -> Callable[..., Any]:
        if cls not in self.handlers:
            self.handlers[cls] = next(self.handlers[c] for c in cls.__mro__ if c in self.handlers)
        return self.handlers[cls]

    def number(self, value: Expr) -> int:
        return value.at(self.sizes)

    def indices(self, op: Op, field: Exprs, axes: Sequence[Any] = ()) -> list[Any]:
        """Evaluates an op's index expressions. A result is an array if one of its variables is."""
        operands = op.index_operands

        def value_of(var: Var) -> Any:
            if var.kind == "size":
                return self.sizes[str(var.key)]
            number = cast(int, var.key)
            return axes[number] if var.kind == "axis" else self.values[operands[number]]

        return [value.evaluate(value_of) for value in field.data]

    def atom(self, name: str) -> Atom:
        return cast(Target, self.target).atom(name)


def check_bounds(op: Operation, positions: Any, size: int) -> None:
    if np.size(positions) and not 0 <= np.min(positions) <= np.max(positions) < size:
        raise InvalidIR(f"{place(op)}{op.name} goes out of bounds")


def predicate_mask(machine: Machine, op: Op, axes: Sequence[Any] = ()) -> Array:
    """Returns the mask of the elements for which an access's predicates hold."""
    predicates = op.properties.get("inside")
    values = machine.indices(op, predicates, axes) if isinstance(predicates, Exprs) else []
    return np.asarray(reduce(np.minimum, values, 0) >= 0)


def indirect_offset(machine: Machine, op: Op, picks: Callable[[Array], Any] = np.asarray) -> Any:
    """Returns the offset that an indirect access, one with `among`, adds to its address."""
    if not isinstance(among := op.properties.get("among"), Exprs):
        return 0
    (count, stride), index = machine.indices(op, among), picks(machine[indirect_indices(op)[0]])
    return folding.picked(index, count, stride)


def gather(op: Op, memory: Array, positions: Any, where: Array) -> Array:
    positions, where = np.broadcast_arrays(positions, where)
    check_bounds(op, positions[where], memory.size)
    if where.all():
        return np.asarray(memory.reshape(-1)[positions])
    fill = op.fields().get("fill")
    result = (
        np.full(positions.shape, fill.array) if fill else unspecified(where.shape, memory.dtype)
    )
    result[where] = memory.reshape(-1)[positions[where]]
    return result


def unpacked(
    machine: Machine, op: Op, buffer: SSAValue, where: Array, axes: Sequence[Any] = ()
) -> Array:
    """Gathers the elements of an access to a packed buffer, each from the bytes of its run."""
    storage, at = cast(Storage, memory_of(buffer).storage), cast(Exprs, op.properties["at"]).data
    packing, memory = cast(Packing, storage.packing), machine[buffer]
    places = (storage.member(at), *(storage.offset(at, byte) for byte in range(packing.bytes)))
    member, *positions = np.broadcast_arrays(*machine.indices(op, Exprs(places), axes), where)[:-1]
    runs = np.stack([gather(op, memory, p, where).view(dtypes.U8) for p in positions])[None]
    members = packing.unpack(runs, memory.dtype)[0].view(dtypes.U8)
    return np.asarray(np.choose(member, members)).view(memory.dtype)


def scatter(op: Op, memory: Array, positions: Any, where: Array, values: Array) -> None:
    positions, where, values = np.broadcast_arrays(positions, where, values)
    check_bounds(op, positions[where], memory.size)
    memory.reshape(-1)[positions[where]] = values[where]


def no_effect(machine: Machine, op: Operation) -> None:
    """Handles an op that changes no value, such as a prefetch or a barrier."""


def _apply(machine: Machine, op: pointwise.ApplyOp) -> Array:
    return np.asarray(op.FUNCTION.meaning(*(machine[value] for value in op.inputs)))


def _lookup(machine: Machine, op: pointwise.LookupOp) -> Array:
    table = np.array([number.array for number in op.table.data])
    return np.asarray(table[machine[op.inputs[0]] % op.SIZE])


def _loop(machine: Machine, op: scf.ForOp) -> list[Any]:
    carried = [machine[value] for value in op.iter_args]
    for step in range(machine[op.ub]):
        carried = machine.run(op.body.block, [step, *carried])
    return carried


def _branch(machine: Machine, op: scf.IfOp) -> list[Any]:
    region = op.true_region if machine[op.cond] else op.false_region
    return machine.run(region.block) if region.blocks else []


def operands(machine: Machine, op: Operation) -> list[Any]:
    return [machine[value] for value in op.operands]


_COMMON: Handlers = {
    pointwise.ApplyOp: _apply,
    pointwise.CastOp: lambda m, op: dtypes.cast(m[op.inputs[0]], dtype_of(op.result)),
    pointwise.BitcastOp: lambda m, op: m[op.inputs[0]].view(dtype_of(op.result)),
    pointwise.LiteralOp: lambda m, op: op.value.data.array,
    pointwise.LookupOp: _lookup,
    scf.ForOp: _loop,
    scf.IfOp: _branch,
    scf.YieldOp: operands,
    func.ReturnOp: operands,
}
