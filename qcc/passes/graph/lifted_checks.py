"""Carries the flags of a GPU's index checks out of loops and branches.

A flag inside one is overwritten by the next trip, so the host would have to wait and test it there.
Instead it joins what the function returns, as the maximum of all so far, and is tested with the
others when the call ends. A program that waits anyway keeps its checks where they arise.
"""

from typing import cast

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from qcc.dialects import control, graph, module
from qcc.dialects.builder import named
from qcc.dialects.types import TensorType
from qcc.passes.analysis import kernels, routines
from qcc.symbolic.constants import Constant
from qcc.symbolic.dtypes import U8
from qcc.symbolic.memory import Memory

_FLAG = TensorType(Memory(U8, ()))


def lift_checks(program: ModuleOp) -> None:
    ops = [op for function in module.bodies(program) for op in function.body.ops]
    waits = any(isinstance(op, control.AsSizeOp) or "flag" in op.properties for op in ops)
    if waits or not any(isinstance(op, control.IfOp | control.LoopOp) for op in ops):
        return
    routines.inline_layers(program, keeps=lambda layer: not _checks(layer))
    functions = module.routines(program)
    for function, (call, *_) in module.calls(program).items():
        callees = [functions[name] for name in control.callees(call)]
        if function is callees[-1]:  # those that it calls have been done, and so has its other side
            _lift(call, callees)


def _checks(function: FuncOp) -> list[graph.AssertOp]:
    return [op for op in function.body.ops if isinstance(op, graph.AssertOp)]


def _lift(call: control.Call, callees: list[FuncOp]) -> None:
    checks = [check for callee in callees for check in _checks(callee)]
    messages = list(dict.fromkeys(check.message.data for check in checks))
    if not messages:
        return
    for callee in callees:
        for message in messages:
            _return_flag(callee, message)
    builder, fields, count = kernels.before(call), call.fields(), len(messages)
    zero = builder.make(graph.ConstantOp, [], [_FLAG], elements=Constant.of(np.zeros((), U8)))
    if isinstance(call, control.LoopOp):
        fields["carried"] += tuple(range(len(call.operands), len(call.operands) + count))
    operands = [*call.operands, *[zero.result] * count]
    types = [*call.result_types, *[_FLAG] * count]
    new = builder.make(type(call), operands, types, **fields)
    new.location = call.location
    for flag, message in zip(new.results[-count:], messages, strict=True):
        builder.make(graph.AssertOp, [named(flag, "stray")], message=message)
    kernels.replace(call, new.results[:-count])


def _return_flag(function: FuncOp, message: str) -> None:
    block = function.body.block
    end = cast(Operation, block.last_op)
    flag: SSAValue = block.insert_arg(_FLAG, len(block.args))
    for check in (check for check in _checks(function) if check.message.data == message):
        flag = kernels.before(end).apply("maximum", flag, check.flag)
        kernels.erase(check)
    end.operands = [*end.operands, flag]
    function.update_function_type()
