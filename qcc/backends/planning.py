"""Reads the plan of a call from the last stage of the IR."""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import cast

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from qcc.dialects import control, graph, module, plan, roles, tile, vec
from qcc.dialects.base import Op
from qcc.dialects.locations import source_of
from qcc.dialects.types import dtype_of, memory_of
from qcc.dialects.verify import place
from qcc.runtime import plan as steps
from qcc.runtime.plan import Buffer, Step, Steps, TensorMap
from qcc.support.errors import InvalidIR
from qcc.support.names import without_folder
from qcc.symbolic.expr import ZERO, Expr, minimum

_PASSIVE = graph.ConstantOp | vec.PlaceOp | plan.HeapOp | vec.TestOp | scf.YieldOp | func.ReturnOp


def constants(program: ModuleOp) -> list[graph.ConstantOp]:
    return [op for op in module.entry(program).body.ops if isinstance(op, graph.ConstantOp)]


def plan_of(program: ModuleOp, prefix: str, routines: Mapping[str, Expr] | None = None) -> Steps:
    """`prefix` goes before each kernel's name. `routines` gives the scratch of those that are
    compiled separately, in order."""
    return _Planner(program, prefix, routines or {}).of_block(module.entry(program).body.block)


def tensor_map(op: roles.TensorCopyOp) -> TensorMap[Expr]:
    item, number = dtype_of(op.source).itemsize, cast(BlockArgument, op.source).index - 1
    return TensorMap(number, item, op.sizes.data, tuple(s * item for s in op.strides.data), op.box)


class _Planner:
    def __init__(self, program: ModuleOp, prefix: str, routines: Mapping[str, Expr]):
        self._prefix, self._kernels = prefix, module.kernels(program)
        self._routines = {name: (n, scratch) for n, (name, scratch) in enumerate(routines.items())}
        self._bound = module.bound_sizes(program)
        bases = [*module.entry(program).args, *(op.result for op in constants(program))]
        self._bases: dict[object, int] = {value: number for number, value in enumerate(bases)}
        self._bases["arena"] = len(bases)

    def _buffer(self, value: SSAValue) -> Buffer:
        owner = value.owner
        if isinstance(owner, vec.PlaceOp):
            return Buffer(self._bases["arena"], owner.offset.data[0])
        if isinstance(owner, plan.HeapOp):
            slot = owner.slot.data if owner.slot else value
            return Buffer(self._bases.setdefault(slot, len(self._bases)), ZERO)
        return Buffer(self._bases[value], ZERO)

    def _buffers(self, op: Operation) -> tuple[Buffer, ...]:
        return tuple(map(self._buffer, op.operands))

    def of_block(self, block: Block) -> Steps:
        return tuple(step for op in block.ops for step in self._steps_of(op))

    def _steps_of(self, op: Operation) -> Iterator[Step]:
        if isinstance(op, scf.IfOp):  # a kernel's variants
            predicates = cast(Op, op.cond.owner).exprs("predicates")
            sides = predicates, (-reduce(minimum, predicates) - 1,)
            for side, region in zip(sides, op.regions, strict=True):
                yield from (steps.When(side, self.of_block(block)) for block in region.blocks)
        elif not (isinstance(op, _PASSIVE) or module.is_precondition(op, self._bound)):
            yield self._step(op)

    def _step(self, op: Operation) -> Step:
        match op:
            case vec.LaunchOp():
                return self._launch(op)
            case tile.CallOp() if op.routine.data in self._routines:
                number, scratch = self._routines[op.routine.data]
                return steps.Routine(number, self._buffers(op), scratch)
            case plan.WhenOp():
                return steps.When(op.predicates.data, self.of_block(op.block))
            case plan.LoopOp():
                return steps.Loop(op.index.data, op.predicates.data, self.of_block(op.block))
            case plan.AssignOp():
                return steps.Assign(op.sizes.data, op.to.data)
            case control.AsSizeOp():
                source, width = self._buffer(op.source), dtype_of(op.source).itemsize
                return steps.Read(op.size.data, source, width, op.message.data, _origin(op))
            case graph.RequireOp():
                return steps.Require(op.predicate.data[0], op.message.data)
            case graph.AssertOp():
                return steps.Check(self._buffer(op.flag), op.message.data, _origin(op))
            case plan.ReserveOp():
                memory = memory_of(op.buffer)
                base = self._buffer(op.buffer).base
                return steps.Reserve(base, memory.elements, memory.dtype.itemsize)
            case plan.ClearOp():
                return steps.Clear(self._buffer(op.buffer), memory_of(op.buffer).bytes)
            case plan.MoveOp():
                return steps.Swap(*(buffer.base for buffer in self._buffers(op)))
            case _:
                raise InvalidIR(f"{place(op)}{op.name} cannot be compiled here, at this stage")

    def _launch(self, op: vec.LaunchOp) -> steps.Launch:
        kernel = self._kernels[op.kernel.data]
        copies = (inner for inner in kernel.walk() if isinstance(inner, roles.TensorCopyOp))
        return steps.Launch(
            self._prefix + op.kernel.data,
            op.tasks.data[0],
            self._buffers(op),
            module.placed_bytes(kernel),
            op.thread_count,
            op.workers.data[0] if op.workers else None,
            tuple(dict.fromkeys(map(tensor_map, copies))),
            any(isinstance(inner, vec.AwaitLaunchOp) for inner in kernel.walk()),
        )


def _origin(op: Operation) -> str:
    """A plan is saved and exported, so it names no folder."""
    file, _ = source_of(op) or ("", 0)
    return place(op).replace(file, without_folder(file), 1)
