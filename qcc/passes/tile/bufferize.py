"""Gives every tensor a buffer: kernels store to buffers, and results become arguments.

    %y = qcc.map ... {                          %y = tile.alloc : !tile.buffer<f32[m]>
      qcc.write %v to 0 [%i]           ->       qcc.map ... {
    } : !qcc.tensor<f32[m]>                       qcc.store %v to %y[%i] }

A tensor that a loop carries gets one buffer, which each iteration overwrites.

The buffers of layers, branches and loops must join the program's arena, so their functions are
inlined (see `structure`). Each of their kernels first becomes a routine, and so is still lowered
once, and the passes that follow need not look inside loops.
"""

from itertools import takewhile
from typing import cast

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from qcc.dialects import control, graph, module
from qcc.dialects.base import expect
from qcc.dialects.builder import named
from qcc.dialects.kernel import MapOp, ReuseOp, StoreOp, WriteOp
from qcc.dialects.tile import AllocOp
from qcc.dialects.types import BufferType, memory_of
from qcc.passes.analysis import kernels, routines
from qcc.passes.analysis.carries import carries
from qcc.passes.analysis.routines import Unit
from qcc.passes.settings import Settings
from qcc.passes.tile import structure
from qcc.passes.tile.run_once import run_invariants_once

Buffers = dict[SSAValue, SSAValue]


def bufferize(program: ModuleOp, settings: Settings) -> None:
    entry, called = module.entry(program), module.calls(program)
    folded = kernels.maps(program) == kernels.running(program)
    expect(folded, "`fold-constants` must run before `bufferize`")
    module.set_names(entry, module.input_names(entry))  # before results join them
    functions, bound = module.routines(program), set(module.bound_sizes(program))
    for function in called:
        _bufferize(function, functions)
        for unit in [op for op in function.body.ops if isinstance(op, Unit)]:
            routines.outline(program, unit, routines.key_and_buffers(unit)[1])
    _bufferize(entry, functions)
    for function in functions.values():
        kernels.erase(function)
    if called or bound:
        _finish_entry(entry.body.block)
        structure.reserve_results(entry, bound)
        run_invariants_once(program)


def _bufferize(function: func.FuncOp, functions: structure.Functions) -> None:
    block, ops = function.body.block, list(kernels.maps_in(function))
    constants = [op.result for op in block.ops if isinstance(op, graph.ConstantOp)]
    for value in (*block.args, *constants):
        Rewriter.replace_value_with_new_type(value, _buffer_type(value))
    buffers = _result_buffers(block)
    loops = [op for op in function.walk() if isinstance(op, scf.ForOp)]
    for loop in loops:
        buffers |= _carried_buffers(loop)
    calls = [op for op in block.ops if isinstance(op, control.Call)]
    for op in (*ops, *calls):
        buffers |= {result: _allocate(result) for result in op.outputs if result not in buffers}
        if isinstance(op, MapOp):
            _store_results(op, buffers)
    for tensor, buffer in buffers.items():
        tensor.replace_all_uses_with(buffer)
    for op in [op for op in block.ops if isinstance(op, ReuseOp | graph.CommitOp)]:
        kernels.replace(op, op.operands[: len(op.results)])
    for call in calls:
        structure.lower(call, [buffers[result] for result in call.outputs], functions)
    for op in (*ops, *calls):
        kernels.erase(op)
    for loop in reversed(loops):
        _drop_carries(loop)
    module.remove_unused(block)
    function.update_function_type()


def _finish_entry(block: Block) -> None:
    """Brings constants out of loops and branches. A GPU tests its flags only at the call's end, so
    those of inlined layers are kept until then."""
    ops, constants = list(module.planned(block)), dict[object, SSAValue]()
    for op in (op for op in ops if isinstance(op, graph.ConstantOp) and op.parent is not block):
        if (key := (id(op.elements.data), op.result.type)) not in constants:
            block.insert_op_before(moved := op.clone(), cast(Operation, block.first_op))
            constants[key] = moved.result
        kernels.replace(op, [constants[key]])
    *body, returned = block.ops
    last = set(takewhile(lambda op: isinstance(op, graph.AssertOp), reversed(body)))
    tested = {cast(graph.AssertOp, op).flag for op in last}
    for check in (op for op in body if isinstance(op, graph.AssertOp) and op.flag not in tested):
        kernels.before(returned).add(check.clone())


def _buffer_type(value: SSAValue) -> BufferType:
    return BufferType(memory_of(value))


def _result_buffers(block: Block) -> Buffers:
    results = list((returned := cast(Operation, block.last_op)).operands)
    written = all(isinstance(value.owner, MapOp | AllocOp | control.Call) for value in results)
    expect(written and len(set(results)) == len(results), "each result needs its own kernel")
    kernels.erase(returned)
    block.add_op(func.ReturnOp())
    return {v: named(block.insert_arg(_buffer_type(v), len(block.args)), "out") for v in results}


def _allocate(tensor: SSAValue) -> SSAValue:
    op = cast(Operation, tensor.owner)
    if structure.changes_size(tensor):
        return structure.heap_buffer(kernels.before(op), tensor)
    alloc = kernels.before(op).make(AllocOp, [], [_buffer_type(tensor)])
    for write in op.writes if isinstance(op, MapOp) else ():
        if write.tensor is tensor:
            alloc.location = cast(Operation, write.value.owner).location
    return named(alloc.result, tensor.name_hint)


def _carried_buffers(loop: scf.ForOp) -> Buffers:
    buffers: Buffers = {}
    for values in carries(loop):
        own = all(isinstance(v.owner, MapOp) and v.has_one_use() for v in values[::2])
        expect(own, "what a loop carries needs kernels of its own")
        buffers |= dict.fromkeys(values, _allocate(values[0]))
    return buffers


def _store_results(op: MapOp, buffers: Buffers) -> None:
    """Moves the kernel's body into a new one, just before it, that has no results."""
    for write in [write for write in op.writes if isinstance(write, WriteOp)]:
        values = write.value, buffers[write.tensor]
        kernels.before(write).make(StoreOp, values, **write.fields()).location = write.location
        kernels.erase(write)
    body = op.body.detach_block(0)
    kernels.before(op).make(MapOp, [], [], body, **op.fields()).location = op.location


def _drop_carries(loop: scf.ForOp) -> None:
    block = loop.body.detach_block(0)
    kernels.erase(cast(Operation, block.last_op))
    block.add_op(scf.YieldOp())
    for argument in block.args[:0:-1]:
        block.erase_arg(argument, safe_erase=False)
    kernels.before(loop).add(scf.ForOp(loop.lb, loop.ub, loop.step, [], block))
    kernels.erase(loop)
