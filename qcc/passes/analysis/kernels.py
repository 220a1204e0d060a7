"""Building and inspecting `qcc.map`, for the passes that work on tensors."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Operation, SSAValue

from qcc.dialects import composites, control, graph, kernel, module, routing, tile
from qcc.dialects.base import LoopValues, Op, expect
from qcc.dialects.builder import Builder, Values, loop_block, named
from qcc.dialects.cloner import Cloner
from qcc.dialects.kernel import ContractOp, MapOp, ReadOp
from qcc.dialects.loaded_index import LoadIndexOp
from qcc.dialects.types import SCALARS, BufferType, TensorType, dtype_of, memory_of
from qcc.symbolic import indexing
from qcc.symbolic.dtypes import FLOATS, I32, I64, widened
from qcc.symbolic.expr import Expr
from qcc.symbolic.memory import GLOBAL, Memory
from qcc.symbolic.shapes import matmul_dtype

Indices = Sequence[Expr]
OpT = TypeVar("OpT", bound=Operation)
KEPT = "qcc.kept"
"""An attribute, never printed, in which `fuse` says why it did not inline a kernel."""
MATRIX_LOOPS = ("batch", "row", "column")
"""After `collapse`, every kernel has these loops."""


_NEVER_FOLDED = (
    tile.AllocOp, kernel.ReuseOp, graph.ConcatOp, graph.UpdateSliceOp, graph.IotaOp, graph.CallOp,
    control.IfOp, control.LoopOp, graph.ScatterOp, graph.ScanOp, graph.SortingOp, graph.AttentionOp,
    graph.PagedAttentionOp,
    routing.UnsortOp, composites.TransformOp,
)  # fmt: skip


class Name(NamedTuple):
    """A kernel's label and, if the compiler added it for another, its role and that one's label."""

    label: str
    role: str | None = None
    serves: str | None = None


def maps(program: ModuleOp) -> list[MapOp]:
    """Returns every kernel, in the order in which each first runs."""
    ops = module.unfolded(program, repeating=False)
    return [m for op in ops for m in ([op] if isinstance(op, MapOp) else maps_in(op))]


def maps_in(parent: Operation) -> Iterator[MapOp]:
    """Yields the kernels under an op in program order, including the stages of tasks."""
    for op in (op for region in parent.regions for block in region.blocks for op in block.ops):
        yield from [op] if isinstance(op, MapOp) else maps_in(op)


def running(program: ModuleOp) -> list[MapOp]:
    """Returns the kernels that run at run time, and not those that `fold-constants` computes."""
    constant = constants(program)
    found = [op for op in maps(program) if op not in constant]
    for op in found:
        expect(len(op.block.args) == 3, f"{op.label.data} needs the three loops of `collapse`")
    return found


def constants(program: ModuleOp) -> set[Operation]:
    """Returns the ops whose results can be computed at compile time. One that the function returns
    is left out, since a kernel must write every result."""
    found: set[Operation] = set()
    for op in (op for function in module.bodies(program) for op in function.body.ops):
        if not op.results or is_returned(op):
            continue
        if isinstance(op, _NEVER_FOLDED):
            continue
        sources = op.sources if isinstance(op, MapOp) else op.operands
        if all(is_constant(value, found) for value in sources) and _is_foldable(op):
            found.add(op)
    return found


def is_constant(value: SSAValue, constant: set[Operation]) -> bool:
    """Whether a tensor is the result of one of the `constants`, or a weight of a layer."""
    return value.owner in constant or module.is_constant_argument(value)


def is_packed_once(value: SSAValue, constant: set[Operation]) -> bool:
    """Whether a tensor can be laid out at no cost to its readers: while compiling, or in the first
    trip of a loop that never changes it."""
    if is_constant(value, constant):
        return True
    if not is_static(memory_of(value).shape):
        return False
    op = value.owner
    if not isinstance(op, MapOp) or op.is_stage or op.role is None:
        return module.is_invariant_argument(value)
    sources = [read.source for read in op.reads]
    is_fixed = any(map(module.is_invariant_argument, sources)) and _is_foldable(op)
    return is_fixed and all(is_packed_once(source, constant) for source in sources)


def is_returned(op: Operation) -> bool:
    return any(isinstance(user, func.ReturnOp) for user in users(op))


def _is_foldable(op: Operation) -> bool:
    sizes = [size for value in op.results for size in memory_of(value).shape]
    sizes += [e for inner in op.walk() if isinstance(inner, Op) for e in _expressions(inner)]
    # Its result may be huge.
    counts = any(isinstance(inner, kernel.PositionOp | LoadIndexOp) for inner in op.walk())
    return is_static(sizes) and not counts


def remove_unused(program: ModuleOp) -> None:
    for function in module.bodies(program):
        module.remove_unused(function.body.block)


def is_static(values: Sequence[Expr]) -> bool:
    """Whether the expressions are free of run-time sizes."""
    return all(var.kind != "size" for value in values for var in value.variables)


def _expressions(op: Op) -> Iterator[Expr]:
    for name in ("at", "steps", "extents"):
        yield from cast(Any, op.properties[name]).data if name in op.properties else ()


def users(op: Operation) -> list[Operation]:
    return [use.operation for result in op.results for use in result.uses]


def before(op: Operation) -> Builder:
    assert op.parent is not None
    return Builder(op.parent, op)


def after(op: Operation) -> Builder:
    assert op.parent is not None
    return Builder(op.parent, op.next_op)


def erase(op: Operation) -> None:
    op.detach()
    op.erase(safe_erase=False)


def replace(old: Operation, values: Values) -> None:
    for result, value in zip(old.results, values, strict=True):
        result.replace_all_uses_with(named(value, result.name_hint))
    erase(old)


def located(new: OpT, origin: Operation) -> OpT:
    """Gives an op, and all within it, the source location of another."""
    for inner in new.walk():
        inner.location = origin.location
    return new


def make_map(
    builder: Builder,
    name: Name | str,
    loops: Sequence[tuple[str | None, Expr]],
    types: Sequence[Attribute],
    body: Callable[[Indices], None],
    ordered: bool = False,
) -> MapOp:
    extents = [extent for _, extent in loops]
    block, indices = loop_block(extents, [hint for hint, _ in loops])
    with builder.inside(block, isolated=True):
        body(indices)
    fields = (Name(name) if isinstance(name, str) else name)._asdict()
    return builder.make(MapOp, [], types, block, extents=extents, ordered=ordered or None, **fields)


def make_tensor(
    builder: Builder,
    name: Name | str,
    loops: Sequence[tuple[str | None, Expr]],
    element: Callable[[Indices], SSAValue],
    location: str = "UB",
) -> SSAValue:
    """Builds a kernel whose one result has the shape of its loops, and returns that result.
    `location` applies only inside a task."""
    shape = tuple(extent for _, extent in loops)
    block, indices = loop_block(shape, [hint for hint, _ in loops])
    with builder.inside(block, isolated=True):
        value = element(indices)
        builder.make(kernel.WriteOp, [value], output=0, at=indices)
    local = not isinstance(builder.block.parent_op(), func.FuncOp)
    type_ = TensorType(Memory(dtype_of(value), shape, None, location if local else GLOBAL))
    fields = (Name(name) if isinstance(name, str) else name)._asdict()
    return builder.make(MapOp, [], [type_], block, extents=shape, **fields).outputs[0]


def make_contraction(
    builder: Builder,
    k_size: Expr,
    inputs: Callable[[Expr], Values],
    atom: str | None = None,
    windows: bool = False,
) -> SSAValue:
    block, (step,) = loop_block([k_size], ["k"])
    with builder.inside(block, isolated=True):
        values = builder.make(kernel.YieldOp, inputs(step)).operands
    given = widened(dtype_of(values[0]))
    dtype = matmul_dtype(given, given) if given in FLOATS else I32
    fields = {"extents": [k_size], "atom": atom, "windows": windows or None}
    op = builder.make(ContractOp, [], [SCALARS[dtype]], block, **fields)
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
    if isinstance(op := tensor.owner, graph.ConstantOp) and memory_of(tensor).elements == 1:
        if not op.elements.data.is_variable:
            return builder.literal(op.array.reshape(()), scalar)
    return named(builder.value(ReadOp, [tensor], scalar, at=tuple(at)), tensor.name_hint)


def index_value(builder: Builder, value: Expr) -> SSAValue:
    """Returns an index expression as an i64 scalar."""
    return builder.value(kernel.IndexOp, [], SCALARS[I64], at=(value,))


def broadcast_indices(tensor: SSAValue, at: Indices) -> Indices:
    """Returns the subscripts of a tensor that is broadcast to a shape with these."""
    return indexing.broadcast_indices(memory_of(tensor).shape, at)


def store(builder: Builder, value: SSAValue, buffer: SSAValue, at: Indices) -> None:
    builder.make(kernel.StoreOp, [value, buffer], at=at)


def allocate(builder: Builder, memory: Memory, name: str | None) -> SSAValue:
    return named(builder.make(tile.AllocOp, [], [BufferType(memory)]).result, name)


def copy(before_op: Operation, value: SSAValue) -> SSAValue:
    builder, memory = before(before_op), memory_of(value)
    return make_tensor(
        builder, "copy", axes(value), lambda at: read(builder, value, at), memory.location
    )


def stored(builder: Builder, value: SSAValue, origin: Operation) -> SSAValue:
    """Returns a buffer that holds a value. `fuse` cannot move a store, so it is computed here."""
    buffer = allocate(builder, memory_of(value), value.name_hint)

    def body(at: Indices) -> None:
        store(builder, read(builder, value, at), buffer, at)

    located(make_map(builder, "store", axes(value), [], body), origin)
    return buffer


def materialize(op: Operation) -> None:
    """Makes an op's users read its result from a buffer."""
    (value,) = op.results
    uses, buffer = list(value.uses), stored(after(op), value, op)
    for use in uses:
        use.operation.operands[use.index] = buffer


def axes(value: SSAValue) -> list[tuple[str, Expr]]:
    """Returns a named loop for each axis of a tensor."""
    return list(zip("ijlnopqrstuvwxyzabcdefghIJLNOPQR", memory_of(value).shape, strict=False))


def recompute(builder: Builder, value: SSAValue, indices: LoopValues) -> SSAValue:
    """Clones the computation of a kernel's scalar, with other values for the kernel's loops, and
    perhaps for its loaded indices."""
    cloner = Cloner(builder, indices)
    cloner.run(kernel.computing([value], known=indices))
    return cloner.value(value)


def rebuild(
    op: MapOp,
    loops: Sequence[tuple[str | None, Expr]],
    old_indices: Callable[[Indices], Indices],
    cloner: Callable[[Builder, LoopValues], Cloner] = Cloner,
) -> MapOp:
    """Replaces a kernel by one with other loops. `old_indices` maps the new loops to the old."""
    builder = before(op)

    def body(indices: Indices) -> None:
        mapping = dict(zip(op.block.args, old_indices(indices), strict=True))
        cloner(builder, mapping).run(op.block.ops)

    new = make_map(builder, name_of(op), loops, op.result_types, body, bool(op.ordered))
    new.attributes.update(op.attributes)
    replace(op, new.outputs)
    return new


def loops_of(op: MapOp) -> list[tuple[str | None, Expr]]:
    return [(arg.name_hint, e) for arg, e in zip(op.block.args, op.bounds, strict=True)]


def loops_needed(op: MapOp, operand: SSAValue) -> list[tuple[str | None, Expr]]:
    """Returns a kernel's loops, with extent 1 for those that an operand does not depend on."""
    used = kernel.loops_used(operand)
    pairs = zip(op.block.args, loops_of(op), strict=True)
    return [(name, extent if arg in used else Expr.of(1)) for arg, (name, extent) in pairs]


def subscripts(op: MapOp, loops: Sequence[tuple[str | None, Expr]]) -> list[Expr]:
    """Returns the kernel's loop variables, as subscripts of a tensor shaped by `loops_needed`."""
    pairs = zip(op.loops, loops, strict=True)
    return [Expr.of(0 if extent == 1 else var) for var, (_, extent) in pairs]


def helper_name(op: MapOp, role: str) -> Name:
    """Returns an unused name for a helper kernel of `op`. Only the producers of `op` can clash,
    since it reads all of its helpers."""
    sources = (read.source.owner for read in op.reads)
    taken = {other.label.data for other in sources if isinstance(other, MapOp)}
    labels = (f"{op.label.data}_{role}{number or ''}" for number in range(len(taken) + 1))
    return Name(next(label for label in labels if label not in taken), role, op.label.data)


def name_of(op: MapOp) -> Name:
    return Name(op.label.data, op.role and op.role.data, op.serves and op.serves.data)
