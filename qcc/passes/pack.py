"""Chooses how hoisted factors lie in memory, from the atom and the schedule.

On a CPU, a constant right factor goes in panels one tile wide, each in the order in which the
atom's fragments are loaded, so the inner loop reads one stream. Other factors keep their rows. All
are padded with zeros, so no step of depth needs a mask.
"""

import math
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from qcc.core.expr import Expr, round_up
from qcc.core.layout import Digit, Digits, Storage, merged, transposed
from qcc.core.memory import Memory
from qcc.core.schedule import Options
from qcc.dialects.base import expect
from qcc.dialects.kernel import ContractOp, MapOp, ReadOp
from qcc.dialects.types import TensorType, memory_of
from qcc.passes import kernels
from qcc.passes.settings import Settings
from qcc.targets import Atom, Target

_COPY_DEPTH = 16
_ALIASING_BYTES = 1024
"""Rows whose distance is a multiple of this compete for the same few cache sets."""


def pack(program: ModuleOp, settings: Settings) -> None:
    constant = kernels.constants(program)
    for op in kernels.running(program):
        expect(op.schedule, f"{op.label.data} needs a schedule")
        variants = [options for _, options in op.fields()["schedule"]]
        for contraction in op.contractions:
            atom = settings.target.atom(contraction.fields()["atom"])
            step = math.lcm(*(copy_depth(atom, v, settings.target) for v in variants))
            for side in (0, 1):
                if (tensor := _hoisted(op, contraction, side)) is None:
                    continue
                if side and tensor.owner in constant and not settings.target.device:
                    _store(tensor, _panels(memory_of(tensor), atom, variants, step))
                else:
                    _store(tensor, _rows(memory_of(tensor), step, settings.target))


def fragment_order(atom: Atom, columns: int) -> Digits:
    """One step of depth of a panel of the right factor, which is indexed [column, depth]."""
    fragment = tuple(digit for digit in atom.layouts[1].digits if digit.axis is not None)
    return merged(transposed((*fragment, Digit(1, columns // atom.shape[1], atom.shape[1]))))


def copy_depth(atom: Atom, options: Options, target: Target) -> int:
    """How much depth one step of a staging copy moves."""
    if target.device:
        return options.block[2]
    step = atom.shape[2]
    return step * math.gcd(options.block[2] // step, max(1, _COPY_DEPTH // step))


def _hoisted(op: MapOp, contraction: ContractOp, side: int) -> SSAValue | None:
    """The tensor of a factor, if it has the form that `hoist-operands` gives it."""
    read = kernels.plain_read(contraction.factors[side])
    producer = read.source.owner if read else None
    if not read or not isinstance(producer, MapOp) or producer.contractions:
        return None
    shape, own = (
        memory_of(read.source).shape,
        kernels.subscripts(producer, kernels.loops_of(producer)),
    )
    direct = len(producer.outputs) == 1 and list(producer.writes[0].exprs("at")) == own
    if not direct or len(shape) != 3 or shape != producer.extents.data:
        return None
    users = kernels.users(producer)
    in_factors = all(isinstance(u, ReadOp) and _reads_factor(u, op, side, shape) for u in users)
    return read.source if in_factors else None


def _reads_factor(read: ReadOp, op: MapOp, side: int, shape: tuple[Expr, ...]) -> bool:
    contraction = read.parent_op()
    if not isinstance(contraction, ContractOp) or contraction.parent_op() is not op:
        return False
    loops = op.loops[0], op.loops[1 + side], contraction.loops[0]
    at = read.exprs("at")
    whole = len(at) == 3 and all(
        (size == 1 and index == 0) or (index == Expr.of(var) and size == var.extent)
        for index, var, size in zip(at, loops, shape, strict=True)
    )
    only = kernels.plain_read(contraction.factors[1 - side]) is not read
    return whole and only and kernels.plain_read(contraction.factors[side]) is read and at[2] != 0


def _rows(memory: Memory, step: int, target: Target) -> Storage:
    batch, rows, depth = memory.shape
    line = target.caches.line // memory.dtype.itemsize
    pitch = round_up(depth, math.lcm(line, step))
    aliases = pitch.divisor * memory.dtype.itemsize % _ALIASING_BYTES == 0 and rows != 1
    return Storage((batch, rows, pitch + line if aliases and not target.device else pitch))


def _panels(memory: Memory, atom: Atom, variants: list[Options], step: int) -> Storage:
    batch, columns, depth = memory.shape
    width = math.lcm(*(options.tile[1] for options in variants))
    padded = batch, round_up(columns, width), round_up(depth, step)
    return Storage(padded, fragment_order(atom, variants[-1].tile[1]))


def _store(tensor: SSAValue, storage: Storage) -> None:
    memory = memory_of(tensor)
    if storage != Storage(memory.shape):
        Rewriter.replace_value_with_new_type(tensor, TensorType(replace(memory, storage=storage)))
