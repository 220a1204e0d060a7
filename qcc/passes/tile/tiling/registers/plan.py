"""Decides whether a task's tiles can stay in registers, and how its warps then share them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from qcc.dialects import kernel, tile
from qcc.dialects.base import index_expr
from qcc.dialects.kernel import Access, ContractOp, FoldOp, MapOp, ReduceOp
from qcc.dialects.pointwise import ApplyOp
from qcc.dialects.types import dtype_of, memory_of
from qcc.passes.analysis import kernels
from qcc.passes.tile.tiling.registers import frames
from qcc.passes.tile.tiling.registers.frames import Frame
from qcc.symbolic.dtypes import FLOATS
from qcc.symbolic.expr import Expr, upper_bound
from qcc.symbolic.memory import GLOBAL
from qcc.targets import Atom, Target

_UNIT = 16
"""Rows and columns are padded to a multiple of this."""
_MOST_REGISTERS, _MOST_SLOTS = 192, 3
_BY_ROWS = (4, 1), (8, 1), (2, 1), (1, 1), (3, 1), (5, 1), (6, 1), (7, 1)
_ANY_WAY = (2, 2), (2, 4), (1, 4), (1, 8)


@dataclass
class Plan:
    target: Target
    frames: dict[MapOp, Frame]
    """The stages that work in registers."""
    held: list[SSAValue]
    """The buffers that become registers."""
    rows: int
    atoms: dict[ContractOp, Atom]
    warps: tuple[int, int] = 1, 1
    slots: int = 1
    """Of each ring of shared memory."""

    @property
    def threads(self) -> int:
        return self.target.lanes * math.prod(self.warps)

    @property
    def is_by_warpgroups(self) -> bool:
        return any(atom.reads_in_place for atom in self.atoms.values())

    @property
    def height(self) -> int:
        return self._rounded(self.rows)

    def width(self, columns: Expr | int) -> int:
        """Returns the width of the tiles that hold so many columns."""
        count = cast(int, upper_bound(Expr.of(columns)))
        return 1 if count == 1 else self._rounded(count)

    def depth(self, op: ContractOp) -> int:
        step = math.lcm(_UNIT, self.atoms[op].shape[2])
        return -(-cast(int, upper_bound(op.length)) // step) * step

    def _rounded(self, size: int) -> int:
        unit = _UNIT * (4 if self.is_by_warpgroups else 1)
        return -(-size // unit) * unit

    def is_held(self, operand: SSAValue) -> bool:
        return any(read.source in self.held for read in kernel.reads_of(operand))

    def addend(self, op: ContractOp) -> SSAValue | None:
        """Returns what a product is added to, if its sums can start from that. Float32's keep their
        order, which a long sum needs for its accuracy."""
        user = op.result.get_user_of_unique_use()
        if not (isinstance(user, ApplyOp) and user.FUNCTION.name == "add"):
            return None
        (other,) = (value for value in user.inputs if value is not op.result)
        is_plain = not any(isinstance(inner, FoldOp) for inner in kernel.computing([other]))
        keeps_order = dtype_of(other) in FLOATS and not self.atoms[op].intrinsic
        return other if is_plain and self.is_held(other) and not keeps_order else None


def plan_for(task: tile.ParallelOp, target: Target) -> Plan | None:
    stages, held = _connected([op for op in kernels.maps_in(task) if op.contractions])
    rows = upper_bound(stages[0].bounds[1]) if stages else None
    if task.pinned or not (rows and all(_is_plain(op, held) for op in stages)):
        return None
    found = {op: frame for op in stages if (frame := frames.frame_of(op, rows, held))}
    if len(found) < len(stages) or not all(_is_whole(buffer, found, rows) for buffer in held):
        return None
    atoms = {c: _atom(c, task, target) for op in stages for c in op.contractions}
    plan = Plan(target, found, held, rows, atoms)
    fits = all(_suits_atom(plan, op) for op in atoms)
    return plan if fits and _choose_warps(plan) and _choose_slots(plan) else None


def _connected(first: Sequence[MapOp]) -> tuple[list[MapOp], list[SSAValue]]:
    """Returns these stages and those that share local buffers with them, and the buffers."""
    stages, buffers = list(first), list[SSAValue]()
    for op in stages:
        for buffer in (access.tensor for access in frames.accesses(op)):
            if memory_of(buffer).location != GLOBAL and buffer not in buffers:
                buffers.append(buffer)
                users = (use.operation for use in buffer.uses)
                others = dict.fromkeys(kernel.kernel_of(u) for u in users if isinstance(u, Access))
                stages += [other for other in others if other not in stages]
    return stages, buffers


def _is_plain(op: MapOp, held: Sequence[SSAValue]) -> bool:
    """Whether a stage has only simple folds, and reads nothing that it has stored."""
    if op.ordered or op.extremes or op.loaded_indices or op.spans:
        return False
    for fold in (inner for inner in op.walk() if isinstance(inner, FoldOp)):
        is_in_order = isinstance(fold, ReduceOp) and fold.fields().get("order") == "steps"
        if fold.parent_op() is not op or is_in_order or (upper_bound(fold.bounds[0]) or 0) < 2:
            return False
        if isinstance(fold, ReduceOp) and not any(a.tensor in held for a in frames.accesses(fold)):
            return False
    stored = set[SSAValue]()
    for access in frames.accesses(op):
        if isinstance(access, kernel.StoreOp):
            stored.add(access.tensor)
        if access.exprs("among") or (isinstance(access, kernel.ReadOp) and access.source in stored):
            return False
    return True


def _is_whole(buffer: SSAValue, found: dict[MapOp, Frame], rows: int) -> bool:
    """Whether every use of a buffer covers the same part of it, so a store replaces all of that."""
    users = [use.operation for use in buffer.uses]
    if not all(isinstance(user, Access) for user in users):
        return False

    def part(access: Access) -> tuple[Expr, object]:
        frame, is_vector = found[kernel.kernel_of(access)], frames.width_of(buffer, rows) == 1
        return frame.rows, is_vector or frames.columns_reached(access, frame)

    return len({part(cast(Access, user)) for user in users}) == 1


def _atom(op: ContractOp, task: tile.ParallelOp, target: Target) -> Atom:
    """Returns a product's own atom, or the widest wgmma that fits if its task asks for one."""
    own = target.atom(op.fields()["atom"])
    if not (task.schedule and task.fields()["schedule"][0][1].atom):
        return own
    columns = math.ceil((upper_bound(kernel.kernel_of(op).bounds[2]) or 1) / 64) * 64
    alike = (atom for atom in target.atoms if atom.reads_in_place and atom.dtypes == own.dtypes)
    fitting = (atom for atom in alike if columns % atom.shape[1] == 0)
    return max(fitting, key=lambda atom: atom.shape[1], default=own)


def _suits_atom(plan: Plan, op: ContractOp) -> bool:
    """A left operand can be made from accumulators if the same threads hold its elements."""
    (lhs, _, acc), stage = plan.atoms[op].layouts, kernel.kernel_of(op)
    others = kernels.maps_in(cast(tile.ParallelOp, tile.enclosing_kernel(stage)))
    written = {store.tensor for other in others for store in other.writes}
    if plan.width(stage.bounds[2]) == 1 or any(
        r.source in written for r in _staged_reads(plan, op)
    ):
        return False
    if not plan.is_held(op.inputs[0]):
        return True
    return lhs.lane == acc.lane and plan.depth(op) == plan.width(op.length)


def _staged_reads(plan: Plan, op: ContractOp) -> list[kernel.ReadOp]:
    return [read for side in op.inputs if not plan.is_held(side) for read in kernel.reads_of(side)]


def _choose_warps(plan: Plan) -> bool:
    """Warps share columns only where nothing else needs a whole row."""
    widths = [plan.width(frame.columns) for frame in plan.frames.values()]
    by_rows = 1 in widths or any(plan.is_held(op.inputs[0]) for op in plan.atoms)
    candidates = _BY_ROWS if by_rows else (*_ANY_WAY, *_BY_ROWS)
    if plan.is_by_warpgroups:
        candidates = ((plan.height // _UNIT, 1),)
    for down, across in candidates:
        plan.warps = down, across
        is_even = plan.height % (_UNIT * down) == 0 and not any(
            n % (8 * across) for n in widths if n > 1
        )
        if is_even and plan.threads <= 256 and _registers(plan) <= _MOST_REGISTERS:
            return True
    return False


def _registers(plan: Plan) -> int:
    """Counts what a loop carries, and the largest tile that it makes."""

    def words(value: SSAValue, columns: Expr | int) -> int:
        return plan.width(columns) * math.ceil(dtype_of(value).itemsize / 4)

    carried, others = 0, [0]
    for buffer in plan.held:
        size = words(buffer, frames.width_of(buffer, plan.rows))
        blocks = {kernel.kernel_of(cast(Access, use.operation)).parent for use in buffer.uses}
        is_carried = len(blocks) > 1 and not _is_within_one_trip(buffer)
        carried += size if is_carried and size > 1 else 0
        others.append(0 if is_carried else size)
    fresh = (op for op in plan.atoms if not plan.addend(op))
    others += [words(op.result, kernel.kernel_of(op).bounds[2]) for op in fresh]
    spare = 1 if all(atom.intrinsic for atom in plan.atoms.values()) else 1.5  # for FMA's operands
    return int(spare * (carried + max(others)) * plan.height / plan.threads)


def _is_within_one_trip(buffer: SSAValue) -> bool:
    parent = cast(tile.AllocOp, buffer.owner).parent_op()
    return isinstance(parent, scf.ForOp) and upper_bound(index_expr(parent.ub)) != 1


def _choose_slots(plan: Plan) -> bool:
    """Takes the deepest rings that leave room for a second block, or else the deepest that fit."""
    once, each = 0, 0
    for op in plan.atoms:
        stage = kernel.kernel_of(op)
        for side, outer in enumerate((plan.height, plan.width(stage.bounds[2]))):
            if not plan.is_held(operand := op.inputs[side]):
                size = outer * plan.depth(op) * dtype_of(operand).itemsize
                each, once = (each + size, once) if varies(op, side) else (each, once + size)
    limit = plan.target.local_memory.limit
    depths = range(_MOST_SLOTS, 0, -1)
    roomy = (n for n in depths if n > 1 and plan.threads <= 128 and once + n * each < limit // 2)
    plan.slots = next(roomy, 0) or next((n for n in depths if once + n * each <= limit), 0)
    return plan.slots > 0


def variables_of(op: ContractOp, side: int) -> set[SSAValue]:
    """Returns the indices from outside its stage that an operand depends on."""
    stage = kernel.kernel_of(op)
    ops = kernel.computing([op.inputs[side]])
    values = [e for inner in ops for name in ("at", "inside") for e in inner.exprs(name)]
    used = (var for e in (*values, op.length, stage.bounds[1 + side]) for var in e.variables)
    found = {cast(SSAValue, var.key) for var in used if var.kind == "value"}
    return {value for value in found if not stage.is_ancestor(value.owner)}


def varies(op: ContractOp, side: int) -> bool:
    """Whether an operand changes from one trip of the loop around its stage to the next."""
    loop = kernel.kernel_of(op).parent_op()
    inside = isinstance(loop, scf.ForOp) and loop.is_ancestor
    return bool(inside) and any(inside(value.owner) for value in variables_of(op, side))
