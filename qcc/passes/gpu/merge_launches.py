"""Makes one launch of adjacent kernels that are independent: products of one tensor, such as Q, K
and V, or other kernels that are too short to fill the GPU.

    tile.parallel "q" (%task in 64) { Q }           tile.parallel "q_and_k" (%task in 80) {
    tile.parallel "k" (%task in 16) { K }     ->      if %task < 64 { Q } else { K at %task - 64 } }

They keep their own formats, tiles and epilogues. Of kernels with variants only the first merges,
since a launch is a small part of the time of many rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue

from qcc.dialects import graph, module, tile, vec
from qcc.dialects.base import Op
from qcc.dialects.builder import Builder, loop_block
from qcc.dialects.cloner import Cloner
from qcc.dialects.types import BufferType, memory_of
from qcc.passes.analysis import kernels, routines
from qcc.passes.analysis.problem import estimate
from qcc.passes.settings import Settings
from qcc.symbolic.expr import Expr, maximum, total
from qcc.symbolic.memory import GLOBAL
from qcc.symbolic.schedule import JOINER
from qcc.targets import Target
from qcc.targets.target import Device

_MOST = 4
_PASSIVE = graph.ConstantOp | tile.AllocOp | vec.TestOp | vec.IndexOp


@dataclass
class Member:
    op: Operation
    """Its launch, its variants or its call, where it runs."""
    code: Operation
    """The launch or the variants, which may be in a routine."""
    arguments: dict[SSAValue, SSAValue]
    """The buffer for each of that routine's arguments."""

    @property
    def predicates(self) -> tuple[Expr, ...]:
        is_choice = isinstance(self.code, scf.IfOp)
        return cast(Op, self.code.operands[0].owner).exprs("predicates") if is_choice else ()

    @property
    def first(self) -> tile.ParallelOp:
        return next(op for op in self.code.walk() if isinstance(op, tile.ParallelOp))

    @property
    def atoms(self) -> list[str]:
        return [op.atom.data for op in self.first.walk() if isinstance(op, tile.ContractOp)]

    @property
    def others(self) -> list[Operation]:
        blocks = self.code.false_region.blocks if isinstance(self.code, scf.IfOp) else ()
        return [op for block in blocks for op in block.ops][:-1]

    def buffers(self, only_written: bool = False) -> list[SSAValue]:
        users = (op for op in self.code.walk() if isinstance(op, tile.StoreOp) or not only_written)
        used = (v for op in users for v in op.operands if isinstance(v.type, BufferType))
        outside = (v for v in used if memory_of(v).location == GLOBAL)
        return list(dict.fromkeys(self.arguments.get(value, value) for value in outside))


def merge_launches(program: ModuleOp, settings: Settings) -> None:
    if not settings.target.is_gpu:
        return
    merged, top = dict[object, str](), module.entry(program).body.block
    for block in dict.fromkeys(cast(Block, op.parent) for op in module.planned(top)):
        if not isinstance(block.parent_op(), scf.IfOp):
            for run in [run for run in _runs(program, block, settings.target) if run[1:]]:
                _merge(program, run, merged)
    routines.remove_uncalled(program)
    module.remove_unused(top)


def _runs(program: ModuleOp, block: Block, target: Target) -> Iterator[list[Member]]:
    run, functions = list[Member](), module.routines(program)
    for op in (op for op in block.ops if not isinstance(op, _PASSIVE)):
        member = _member(op, functions, target)
        if not (member and run and _can_join(run, member)):
            yield run
            run = []
        run += [member] if member else []
    yield run


def _member(op: Operation, functions: dict[str, FuncOp], target: Target) -> Member | None:
    member = Member(op, op, {})
    if isinstance(op, tile.CallOp):
        routine = functions[op.routine.data]
        *body, _ = (inner for inner in routine.body.ops if not isinstance(inner, _PASSIVE))
        if len(body) != 1:
            return None
        member = Member(op, body[0], dict(zip(routine.args, op.buffers, strict=True)))
    block = member.code.true_region.block if isinstance(member.code, scf.IfOp) else None
    first = block.first_op if block else member.code
    if not isinstance(first, tile.ParallelOp):
        return None
    is_short = estimate(first.bounds[0], 1) <= cast(Device, target.device).processors
    is_plain = not (
        first.schedule or any(target.atom(name).reads_in_place for name in member.atoms)
    )
    return member if is_plain and (member.atoms or is_short) else None


def _can_join(run: Sequence[Member], new: Member) -> bool:
    def is_disturbed(reader: Member, writer: Member) -> bool:
        return not set(reader.buffers()).isdisjoint(writer.buffers(only_written=True))

    first = run[0]
    if (first.predicates, first.first.threads) != (new.predicates, new.first.threads):
        return False
    shared = set(first.buffers()).intersection(new.buffers())
    are_siblings = first.atoms and new.atoms and not all(map(routines.is_constant, shared))
    if len(run) == _MOST or not (are_siblings or not any(m.atoms for m in (*run, new))):
        return False
    return not any(is_disturbed(old, new) or is_disturbed(new, old) for old in run)


def _merge(program: ModuleOp, run: Sequence[Member], merged: dict[object, str]) -> None:
    """Replaces a run by a call. Layers that repeat share the routine."""
    buffers = list(dict.fromkeys(buffer for member in run for buffer in member.buffers()))
    key = tuple((member.code, *map(buffers.index, member.buffers())) for member in run)
    if key not in merged:
        body = Block()
        _build(Builder(body), run)
        merged[key] = routines.make(program, run[0].first.label.data, body, buffers).sym_name.data
    kernels.before(run[-1].op).make(tile.CallOp, buffers, routine=merged[key])
    for member in run:
        kernels.erase(member.op)


def _build(builder: Builder, run: Sequence[Member]) -> None:
    def cloner(member: Member) -> Cloner:
        made = Cloner(builder)
        made.values.update(member.arguments)
        return made

    def ranges(task: Expr, member: Member, *later: Member) -> None:
        def own() -> None:
            copy = cloner(member)
            copy.indices[member.first.block.args[0]] = builder.let("task", maximum(task, 0))
            copy.run(member.first.block.ops)

        (count,) = member.first.bounds
        builder.branch([count - 1 - task] * bool(later), own, lambda: ranges(task - count, *later))

    def together() -> None:
        count = total(member.first.bounds[0] for member in run)
        body, (task,) = loop_block([count], ["task"])
        with builder.inside(body, isolated=True):
            ranges(task, *run)
        label = JOINER.join(member.first.label.data for member in run)
        fields = {"label": label, "extents": [count], "threads": run[0].first.thread_count}
        builder.make(tile.ParallelOp, [], [], body, **fields)

    def apart() -> None:
        for member in run:
            cloner(member).run(member.others)

    builder.branch(run[0].predicates, together, apart)
