"""Chooses the constant kernels that are compiled for this machine, where NumPy would be slow."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from qcc.dialects import kernel, module
from qcc.dialects.kernel import MapOp
from qcc.dialects.pointwise import ApplyOp
from qcc.dialects.types import SCALARS, TensorType, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.analysis.equality import fingerprint
from qcc.passes.analysis.kernels import Indices
from qcc.passes.analysis.values import sources
from qcc.passes.settings import Settings
from qcc.symbolic import folding
from qcc.symbolic.dtypes import I4, I8, U8, Array
from qcc.symbolic.layout import Digit, Storage

NATIVE_BYTES = 2**26
"""Equal kernels that write this much in all are compiled. NumPy packs about 0.7 GB/s, and a
compile takes a tenth of a second."""


def compiled(
    runs: Mapping[MapOp, int], settings: Settings
) -> Iterator[tuple[Operation, Callable[..., Array]]]:
    """Yields the kernels that are worth it, each with its code. `runs` says how often each runs."""
    written = {op: memory_of(op.outputs[0]).bytes.at({}) * count for op, count in runs.items()}
    groups: dict[Hashable, list[MapOp]] = defaultdict(list)
    for op in filter(_can_compile, runs if sum(written.values()) >= NATIVE_BYTES else ()):
        groups[_key(op)].append(op)
    for group in groups.values():
        if sum(written[op] for op in group) >= NATIVE_BYTES:
            function = _function(group[0], settings)
            yield from ((op, function) for op in group)


def _key(op: MapOp) -> Hashable:
    given = sources(op)
    return fingerprint([op], lambda value: (given.index(value), value.type))


def _can_compile(op: MapOp) -> bool:
    """Compiled code must give NumPy's bits, so that the choice between them changes nothing."""
    approximate = any(
        isinstance(inner, kernel.FoldOp) or (isinstance(inner, ApplyOp) and inner.FUNCTION.costly)
        for inner in op.block.ops
    )
    dense = not any(memory_of(value).storage for value in sources(op))
    plain = len(op.writes) == 1 and op.is_direct(op.writes[0]) and all(r.is_plain for r in op.reads)
    memory = memory_of(op.outputs[0])
    nibble = memory.storage and memory.storage.nibble
    whole_bytes = not nibble or memory.shape[_axis(nibble)].divisor % (2 * nibble.stride) == 0
    return plain and dense and whole_bytes and not approximate


def _axis(nibble: Digit) -> int:
    return -1 if nibble.axis else -2


def _function(op: MapOp, settings: Settings) -> Callable[..., Array]:
    given, storage = sources(op), memory_of(op.outputs[0]).storage
    block = Block(arg_types=[value.type for value in given])
    copy = op.clone(dict(zip(given, block.args, strict=True)))
    block.add_ops([copy, func.ReturnOp(*copy.outputs)])
    if not (storage and storage.nibble):
        return settings.compile(_as_program(block))
    kernels.replace(copy, [_in_bytes(copy, storage, storage.nibble)])
    count = len(given)
    as_int4 = partial(folding.graph_op, "bitcast", {}, I4, ())
    steps = (settings.compile(_as_program(block)), tuple(range(count))), (as_int4, (count,))
    return folding.ArrayProgram(steps)


def _as_program(block: Block) -> ModuleOp:
    program = module.create("fold", block, [f"x{number}" for number in range(len(block.args))])
    module.note(program, "stage", "chain")
    return program


def _in_bytes(op: MapOp, storage: Storage, nibble: Digit) -> SSAValue:
    """Returns a kernel that computes both halves of each byte, since none can store one alone."""
    builder, axis, step, byte = kernels.before(op), _axis(nibble), nibble.stride, SCALARS[U8]
    loops = kernels.loops_of(op)
    loops[axis] = loops[axis][0], loops[axis][1] // 2

    def half(at: Indices, number: int) -> SSAValue:
        place = list(at)
        place[axis] = (at[axis] // step * 2 + number) * step + at[axis] % step
        indices = dict(zip(op.block.args, place, strict=True))
        value = kernels.recompute(builder, op.writes[0].value, indices)
        return builder.bitcast(builder.cast(value, I8), U8)

    def element(at: Indices) -> SSAValue:
        low = builder.apply("and", half(at, 0), builder.literal(15, byte))
        return builder.apply("or", low, builder.apply("shl", half(at, 1), builder.literal(4, byte)))

    made = kernels.make_tensor(builder, op.label.data, loops, element)
    memory = replace(memory_of(made), storage=replace(storage, padded=storage.stored, nibble=None))
    return Rewriter.replace_value_with_new_type(made, TensorType(memory))
