"""Chooses the memory layout of hoisted operands, from the atom and the schedule.

On a CPU, a constant right operand is packed in panels one tile wide, each in the order in which the
atom's fragments are loaded, so the inner loop reads one stream. For matrix registers, the left
operand is packed in whole fragments too. Others stay row-major. All are padded with zeros along K,
so no step needs a mask. Weights that need fewer than eight bits share bytes
(`symbolic/packing.py`).
"""

import math
from dataclasses import replace
from typing import cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from qcc.dialects.base import expect
from qcc.dialects.kernel import ContractOp, MapOp, ReadOp
from qcc.dialects.types import TensorType, memory_of
from qcc.passes.analysis import kernels, ranges
from qcc.passes.analysis.operands import main_read, packable
from qcc.passes.analysis.problem import packings
from qcc.passes.analysis.scales import scale_reads
from qcc.passes.settings import Settings
from qcc.symbolic.expr import Expr, round_up
from qcc.symbolic.layout import Digit, Digits, Storage, Swizzle, merged, significant, transposed
from qcc.symbolic.memory import Memory
from qcc.symbolic.packing import Packing
from qcc.symbolic.schedule import Options
from qcc.targets import Atom, Target

_COPY_K = 16
_SECTORS = 64
"""So many codes fill whole sectors of a GPU's memory."""
ALIASING_BYTES = 1024
"""Rows whose distance is a multiple of this compete for the same few cache sets."""


def pack(program: ModuleOp, settings: Settings) -> None:
    constant = kernels.constants(program)
    for op in kernels.running(program):
        expect(op.schedule, f"{op.label.data} needs a schedule")
        variants = [options for _, options in op.fields()["schedule"]]
        for contraction in op.contractions:
            *_, atom = atoms = [
                settings.target.atom(v.atom or contraction.fields()["atom"]) for v in variants
            ]
            pairs = zip(atoms, variants, strict=True)
            step = math.lcm(*(copy_k(a, v.block[2], settings.target) for a, v in pairs))
            for side in (0, 1):
                if (tensor := packable(op, contraction, side, settings.target)) is None:
                    continue
                memory, weights = (
                    memory_of(tensor),
                    side and kernels.is_packed_once(tensor, constant),
                )
                packing = None
                if side and kernels.is_constant(tensor, constant):
                    packing = _packing(contraction, atom, variants, settings.target)
                if weights and not settings.target.async_copies:
                    storage = _panels(memory, atom, variants, step, packing)
                elif weights and atom.reads_in_place:
                    storage = _slots(memory, variants[-1].tile, step)
                elif side and settings.target.async_copies and scale_reads(contraction):
                    storage = _codes(memory, atom, packing)
                    _pad_scales(contraction, variants)
                elif atom.registers and not side:
                    storage = _fragments(memory, atom, variants, step)
                else:
                    storage = replace(_rows(memory, step, settings.target), packing=packing)
                _store(tensor, storage)
            for read in contraction.group.block.ops if contraction.group else ():
                if (
                    isinstance(read, ReadOp)
                    and kernels.is_constant(read.source, constant)
                    and _is_per_group(op, read)
                ):
                    _store(read.source, _group_panels(memory_of(read.source), variants))


def _packing(
    contraction: ContractOp, atom: Atom, variants: list[Options], target: Target
) -> Packing | None:
    """Returns the densest packing of constant weights whose runs no tile cuts."""
    bits = ranges.significant_bits(cast(ReadOp, main_read(contraction, 1)).result)
    has_scales = bool(scale_reads(contraction))
    for packing in packings(*bits, atom, target, contraction.length.divisor, has_scales):
        if packing.stride and all(o.tile[1 + packing.axis] % packing.span == 0 for o in variants):
            return packing
    return None


def _codes(memory: Memory, atom: Atom, packing: Packing | None) -> Storage:
    """Returns rows of codes that a GPU widens. Each thread's share of an atom is one word, so that
    `ldmatrix` fetches four of them, and one mask extracts four codes."""
    batch, columns, k_size = memory.shape
    fragment = (digit for digit in atom.layouts[1].digits if digit.axis == 0)
    order = transposed(tuple(fragment)) if memory.dtype.itemsize == 1 else ()
    padded = round_up(k_size, math.lcm(_SECTORS, packing.span if packing else 1))
    return Storage((batch, columns, padded), order, None, packing)


def _pad_scales(contraction: ContractOp, variants: list[Options]) -> None:
    width = math.lcm(*(options.tile[1] for options in variants))
    for read in scale_reads(contraction):
        *outer, columns = memory_of(read.source).shape
        if isinstance(read.source.owner, MapOp) and read.source.has_one_use():
            _store(read.source, Storage((*outer, round_up(columns, width))))


def fragment_order(atom: Atom, columns: int) -> Digits:
    """Returns the order of one K step of a right operand's panel, which is indexed [column, K]."""
    fragment = tuple(digit for digit in atom.layouts[1].digits if digit.axis is not None)
    return merged(transposed((*fragment, Digit(1, columns // atom.shape[1], atom.shape[1]))))


def row_order(atom: Atom, operand: int) -> Digits:
    """Returns the order of one fragment of the left operand or of the accumulator, or nothing if
    the atom has only one row."""
    digits = tuple(d for d in atom.layouts[operand].digits if d.axis is not None)
    return digits if atom.shape[0] > 1 else ()


def copy_k(atom: Atom, block_k: int, target: Target) -> int:
    """Returns how much of K one step of a staging copy moves."""
    if target.async_copies:
        return block_k
    step = atom.shape[2]
    return step * math.gcd(block_k // step, max(1, _COPY_K // step))


def _rows(memory: Memory, step: int, target: Target) -> Storage:
    batch, rows, k_size = memory.shape
    line = target.caches.line // memory.dtype.itemsize
    pitch = round_up(k_size, math.lcm(line, step))
    aliases = pitch.divisor * memory.dtype.itemsize % ALIASING_BYTES == 0 and rows != 1
    return Storage((batch, rows, pitch + line if aliases and not target.async_copies else pitch))


def _fragments(memory: Memory, atom: Atom, variants: list[Options], step: int) -> Storage:
    batch, rows, k_size = memory.shape
    height = math.lcm(atom.shape[0], *(options.tile[0] for options in variants))
    return Storage((batch, round_up(rows, height), round_up(k_size, step)), row_order(atom, 0))


def _panels(
    memory: Memory, atom: Atom, variants: list[Options], step: int, packing: Packing | None
) -> Storage:
    batch, columns, k_size = memory.shape
    width, own = math.lcm(*(options.tile[1] for options in variants)), variants[-1].tile[1]
    if packing and packing.axis:  # a step's bytes would not be whole fragments
        order, step = (
            significant(Digit(1, packing.stride), Digit(0, own)),
            math.lcm(step, packing.span),
        )
    else:
        order = fragment_order(atom, own // (packing.count if packing else 1))
    return Storage((batch, round_up(columns, width), round_up(k_size, step)), order, None, packing)


def _slots(memory: Memory, tile: tuple[int, ...], step: int) -> Storage:
    """Returns a storage whose blocks are laid out as in shared memory, so that one bulk copy can
    fetch each."""
    batch, columns, k_size = memory.shape
    padded = batch, round_up(columns, tile[1]), round_up(k_size, step)
    return Storage(padded, (Digit(1, tile[2]), Digit(0, tile[1])), Swizzle.of_lines(memory.dtype))


def _is_per_group(op: MapOp, read: ReadOp) -> bool:
    """Whether the read is the only one of a tensor indexed [batch, column, group]."""
    at, producer = read.exprs("at"), read.source.owner
    own = len(at) == 3 and at[1] == Expr.of(op.loops[2]) and isinstance(producer, MapOp)
    return (
        own and read.source.has_one_use() and memory_of(read.source).shape[1] == op.loops[2].extent
    )


def _group_panels(memory: Memory, variants: list[Options]) -> Storage:
    batch, columns, groups = memory.shape
    width = math.lcm(*(options.tile[1] for options in variants))
    return Storage((batch, round_up(columns, width), groups), (Digit(0, variants[-1].tile[1]),))


def _store(tensor: SSAValue, storage: Storage) -> None:
    memory = memory_of(tensor)
    if storage != Storage(memory.shape):
        Rewriter.replace_value_with_new_type(tensor, TensorType(replace(memory, storage=storage)))
