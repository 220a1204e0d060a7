"""Turns the `tile.check`s of a task into stores to flags, which `qcc.assert`s test after it."""

from typing import cast

from xdsl.ir import Operation, SSAValue

from qcc.dialects import graph, kernel, language, tile
from qcc.dialects.cloner import with_predicates
from qcc.dialects.types import SCALARS
from qcc.passes.analysis import kernels
from qcc.symbolic.dtypes import U8
from qcc.symbolic.memory import Memory


def decompose(task: tile.ParallelOp) -> None:
    checks = [op for op in task.walk() if isinstance(op, language.CheckOp)]
    if not checks:
        return
    before, after = kernels.before(task), kernels.before(cast(Operation, task.next_op))
    messages = dict.fromkeys(op.message.data for op in checks)
    flags = {message: kernels.allocate(before, Memory(U8, ()), "stray") for message in messages}

    def clear(_: object) -> None:
        for flag in flags.values():
            kernels.store(before, before.literal(0, SCALARS[U8]), flag, [])

    kernels.make_map(before, "clear", [], [], clear)
    for op in checks:
        _set_if_failed(op, flags[op.message.data])
    for message, flag in flags.items():
        after.make(graph.AssertOp, [flag], message=message)


def _set_if_failed(op: language.CheckOp, flag: SSAValue) -> None:
    builder, (margin,) = kernels.before(op), op.exprs("at")

    def body(_: object) -> None:
        fields = with_predicates({"at": []}, [-1 - margin])
        builder.make(kernel.StoreOp, [builder.literal(1, SCALARS[U8]), flag], [], None, **fields)

    kernels.make_map(builder, "check", [], [], body).location = op.location
    kernels.erase(op)
