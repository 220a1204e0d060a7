"""Building and inspecting `qcc.map`, for the passes that work on tensors."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Block, Operation, SSAValue

from qcc.dialects import graph, kernel, module, tile
from qcc.dialects.base import LoopValues, Op, expect
from qcc.dialects.builder import Builder, Values, loop_block, named
from qcc.dialects.cloner import Cloner
from qcc.dialects.kernel import ContractOp, MapOp, ReadOp
from qcc.dialects.pointwise import CastOp
from qcc.dialects.types import SCALARS, TensorType, dtype_of, memory_of
from qcc.symbolic.dtypes import FLOATS, I4, I32
from qcc.symbolic.expr import Expr
from qcc.symbolic.memory import GLOBAL, Memory
from qcc.symbolic.shapes import matmul_dtype

Indices = Sequence[Expr]
KEPT = "qcc.kept"
"""An attribute, never printed, in which `fuse` says why it did not inline a kernel."""
SUMS = ("row_sums", "column_sums")
"""The roles of the kernels that `legalize` adds."""
PIECE = "piece"
"""The role of the stages that take a long row in pieces."""
COMBINE = "combine"
"""The role of the kernels that combine the partial extremes of another's tasks."""
MATRIX_LOOPS = ("batch", "row", "column")
"""After `collapse`, every kernel has these loops."""


def maps(program: ModuleOp) -> list[MapOp]:
    return list(maps_in(module.entry(program)))


def maps_in(parent: Operation) -> Iterator[MapOp]:
    """In order, the stages of tasks included."""
    for op in (op for region in parent.regions for block in region.blocks for op in block.ops):
        yield from [op] if isinstance(op, MapOp) else maps_in(op)


def running(program: ModuleOp) -> list[MapOp]:
    """The kernels that will run, as opposed to those that `fold-constants` will compute."""
    constant = constants(program)
    found = [op for op in maps(program) if op not in constant]
    for op in found:
        expect(len(op.block.args) == 3, f"{op.label.data} needs the three loops of `collapse`")
    return found


def constants(program: ModuleOp) -> set[Operation]:
    """The ops whose tensors can be computed now. A result is always written by a kernel."""
    found: set[Operation] = set()
    for op in module.entry(program).body.block.ops:
        if not op.results or any(isinstance(user, func.ReturnOp) for user in users(op)):
            continue
        if isinstance(op, tile.AllocOp | graph.ConcatOp):
            continue
        sources = [read.source for read in op.reads] if isinstance(op, MapOp) else op.operands
        sizes = [size for value in op.results for size in memory_of(value).shape]
        sizes += [e for inner in op.walk() if isinstance(inner, Op) for e in _expressions(inner)]
        if is_static(sizes) and all(value.owner in found for value in sources):
            found.add(op)
    return found


def is_static(values: Sequence[Expr]) -> bool:
    """Whether no run-time size enters into them."""
    return all(var.kind != "size" for value in values for var in value.variables)


def _expressions(op: Op) -> Iterator[Expr]:
    for name in ("at", "extents"):
        yield from cast(Any, op.properties[name]).data if name in op.properties else ()


def users(op: Operation) -> list[Operation]:
    return [use.operation for result in op.results for use in result.uses]


def before(op: Operation) -> Builder:
    assert op.parent is not None
    return Builder(op.parent, op)


def erase(op: Operation) -> None:
    op.detach()
    op.erase(safe_erase=False)


def replace(old: Operation, values: Values) -> None:
    for result, value in zip(old.results, values, strict=True):
        result.replace_all_uses_with(named(value, result.name_hint))
    erase(old)


def make_map(
    builder: Builder,
    label: str,
    loops: Sequence[tuple[str | None, Expr]],
    types: Sequence[Attribute],
    body: Callable[[Indices], None],
) -> MapOp:
    extents = [extent for _, extent in loops]
    block, indices = loop_block(extents, [name for name, _ in loops])
    with builder.inside(block, isolated=True):
        body(indices)
    return builder.make(MapOp, [], types, block, label=label, extents=extents)


def make_tensor(
    builder: Builder,
    label: str,
    loops: Sequence[tuple[str | None, Expr]],
    element: Callable[[Indices], SSAValue],
    location: str = "UB",
) -> SSAValue:
    """A kernel whose one result has the shape of its loops. `location` is for inside a task."""
    shape = tuple(extent for _, extent in loops)
    block, indices = loop_block(shape, [name for name, _ in loops])
    with builder.inside(block, isolated=True):
        value = element(indices)
        builder.make(kernel.WriteOp, [value], output=0, at=indices)
    local = not isinstance(builder.block.parent_op(), func.FuncOp)
    type_ = TensorType(Memory(dtype_of(value), shape, None, location if local else GLOBAL))
    return builder.make(MapOp, [], [type_], block, label=label, extents=shape).outputs[0]


def make_contraction(
    builder: Builder, k_size: Expr, inputs: Callable[[Expr], Values], atom: str | None = None
) -> SSAValue:
    block, (step,) = loop_block([k_size], ["k"])
    with builder.inside(block, isolated=True):
        values = builder.make(kernel.YieldOp, inputs(step)).operands
    given = dtype_of(values[0])
    dtype = matmul_dtype(given, given) if given in FLOATS else I32
    op = builder.make(ContractOp, [], [SCALARS[dtype]], block, extents=[k_size], atom=atom)
    return named(op.result, "acc")


def make_reduction(
    builder: Builder, kind: str, order: str | None, count: Expr, element: Callable[[Expr], SSAValue]
) -> SSAValue:
    block, (step,) = loop_block([count], ["r"])
    with builder.inside(block, isolated=True):
        value = element(step)
        builder.make(kernel.YieldOp, [value])
    op = builder.make(
        kernel.ReduceOp, [], [value.type], block, kind=kind, order=order, extents=[count]
    )
    return named(op.result, kind)


def read(builder: Builder, tensor: SSAValue, at: Indices) -> SSAValue:
    scalar = SCALARS[dtype_of(tensor)]
    if isinstance(tensor.owner, graph.ConstantOp) and memory_of(tensor).elements == 1:
        return builder.literal(tensor.owner.array.reshape(()), scalar)
    return named(builder.value(ReadOp, [tensor], scalar, at=tuple(at)), tensor.name_hint)


def copy(before_op: Operation, value: SSAValue) -> SSAValue:
    builder, memory = before(before_op), memory_of(value)
    return make_tensor(
        builder, "copy", axes(value), lambda at: read(builder, value, at), memory.location
    )


def axes(value: SSAValue) -> list[tuple[str, Expr]]:
    """A loop for each axis."""
    return list(zip("ijlnopqrstuvwxyzabcdefghIJLNOPQR", memory_of(value).shape, strict=False))


def recompute(builder: Builder, value: SSAValue, indices: LoopValues) -> SSAValue:
    """Compute a kernel's scalar again, at other values of its loops."""
    cloner = Cloner(builder, indices)
    cloner.run(kernel.computing([value]))
    return cloner.value(value)


def rebuild(
    op: MapOp,
    loops: Sequence[tuple[str | None, Expr]],
    old_indices: Callable[[Indices], Indices],
    cloner: Callable[[Builder, LoopValues], Cloner] = Cloner,
) -> MapOp:
    """Replace a kernel by one with other loops. `old_indices` gives the old ones from the new."""
    builder = before(op)

    def body(indices: Indices) -> None:
        mapping = dict(zip(op.block.args, old_indices(indices), strict=True))
        cloner(builder, mapping).run(op.block.ops)

    new = make_map(builder, op.label.data, loops, op.result_types, body)
    new.attributes.update(op.attributes)
    replace(op, new.outputs)
    return new


def loops_of(op: MapOp) -> list[tuple[str | None, Expr]]:
    return [(arg.name_hint, e) for arg, e in zip(op.block.args, op.extents.data, strict=True)]


def loops_needed(op: MapOp, operand: SSAValue) -> list[tuple[str | None, Expr]]:
    """A kernel's loops, with extent 1 for those that one factor does not depend on."""
    used = kernel.loops_used(operand)
    pairs = zip(op.block.args, loops_of(op), strict=True)
    return [(name, extent if arg in used else Expr.of(1)) for arg, (name, extent) in pairs]


def subscripts(op: MapOp, loops: Sequence[tuple[str | None, Expr]]) -> list[Expr]:
    """The kernel's loop variables, as subscripts of a tensor over `loops_needed`."""
    pairs = zip(op.loops, loops, strict=True)
    return [Expr.of(0 if extent == 1 else var) for var, (_, extent) in pairs]


def plain_read(operand: SSAValue) -> ReadOp | None:
    """The read that a factor is, perhaps converted."""
    op = operand.owner
    op = op.inputs[0].owner if isinstance(op, CastOp) else op
    return op if isinstance(op, ReadOp) and op.is_plain else None


def main_read(contraction: ContractOp, side: int) -> ReadOp | None:
    """The read that streams a factor in: all there is to it, or else the one that is indexed
    [batch, column, depth], as `hoist-operands` leaves weights that are converted on arrival."""
    operand, column = contraction.inputs[side], kernel.kernel_of(contraction).loops[2]
    if (read := plain_read(operand)) or not side:
        return read
    wanted = Expr.of(0 if column.extent == 1 else column), contraction.position
    reads = (read for read in kernel.reads_of(operand) if read.is_plain)
    return next((read for read in reads if read.exprs("at")[1:] == wanted), None)


def is_fixed(read: ReadOp, known: set[Operation]) -> bool:
    """Whether it reads a constant, in the same way in every task and at every size."""
    op = kernel.kernel_of(read)
    own = all(op.is_ancestor(cast(Block, index.owner)) for index in read.index_operands)
    return own and read.source.owner in known and read.is_plain and is_static(read.at.data)


def weights(operand: SSAValue) -> SSAValue | None:
    """The narrow values that a factor is converted from, if it is: int4, or under a float factor
    any narrower type. Of several, such as codes and their zero points, the most numerous."""
    ops, dtype = kernel.computing([operand]), dtype_of(operand)
    sources = [op.inputs[0] for op in ops if isinstance(op, CastOp)]
    narrow = [
        value
        for value in sources
        if dtype_of(value) == I4 or (dtype in FLOATS and dtype_of(value).itemsize < dtype.itemsize)
    ]

    def count(value: SSAValue) -> int:
        sizes = (memory_of(read.source).elements for read in kernel.reads_of(value))
        return max((size.evaluate(lambda _: 2048) for size in sizes), default=0)

    largest = max(narrow, key=count, default=None)
    return largest if largest is not None and 0 < count(operand) <= 8 * count(largest) else None


def multiplies_for_user(label: str) -> bool:
    """Of a kernel with contractions: whether "*" in a schedule stands for it."""
    return role(label) not in (*SUMS, PIECE)


def role(label: str) -> str:
    """What a kernel does for the one that it is named after. Labels outlast dumps."""
    known = (*SUMS, PIECE, COMBINE, "start", "lhs", "rhs")
    return next((name for name in known if label.rstrip("0123456789").endswith(f"_{name}")), "")


def label(op: MapOp, role: str) -> str:
    """A new name for a kernel that serves another."""
    taken = {other.label.data for other in maps_in(cast(Operation, op.get_toplevel_object()))}
    names = (f"{op.label.data}_{role}{number or ''}" for number in range(len(taken) + 1))
    return next(name for name in names if name not in taken)
