"""Runs the IR of any stage in NumPy. It is the reference for the passes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from qcc.dialects import graph, module
from qcc.evaluator import control, language, tensors, tiles, vectors
from qcc.evaluator.machine import Machine, unspecified
from qcc.support import progress
from qcc.symbolic.dtypes import Array
from qcc.symbolic.expr import product
from qcc.targets import Target

_HANDLERS = language.HANDLERS | tensors.HANDLERS | tiles.HANDLERS | vectors.HANDLERS
_HANDLERS |= control.HANDLERS


def evaluate(program: ModuleOp, target: Target | None, given: Sequence[Array]) -> list[Array]:
    signature, function = module.signature(program), module.entry(program)
    sizes, inputs = signature.sizes_of(given), signature.split(given)[0]
    machine = Machine(_HANDLERS, sizes, target, module.kernels(program) | module.routines(program))
    block = function.body.block
    commits = [op for op in block.ops if isinstance(op, graph.CommitOp)]
    with np.errstate(all="ignore"), progress.bar("qcc: evaluating") as show:

        def run(arguments: Sequence[Array]) -> list[Array]:
            machine.values.update(zip(block.args, arguments, strict=True))
            *ops, returned = block.ops
            for done, op in enumerate(ops):
                show(done / len(ops), module.stage(program))
                machine.run_ops([op])
            return machine.run_ops([returned])

        if cast(Operation, block.last_op).operands or commits:
            results = [np.array(result, order="C") for result in run(inputs)]
        else:  # a result whose size is bound later is allocated then
            known = sizes | dict.fromkeys(signature.bound, 0)
            outputs = [
                unspecified([max(product(r.shape).at(known), 0)], r.dtype)
                for r in signature.results
            ]
            run([*(array.reshape(-1) for array in inputs), *outputs])
            results = [machine[value] for value in block.args[len(inputs) :]]
    control.commit(machine, commits)
    pairs = zip(results, signature.results, strict=True)
    return [array.reshape(result.shape_at(machine.sizes)) for array, result in pairs]


def steps(
    program: ModuleOp, target: Target, given: Sequence[Array]
) -> Iterator[tuple[Operation, dict[SSAValue, Array]]]:
    """Runs IR on tensors, and yields each op with the values so far. The caller may change them."""
    signature = module.signature(program)
    sizes, inputs = signature.sizes_of(given), signature.split(given)[0]
    machine = Machine(_HANDLERS, sizes, target, module.routines(program))
    block = module.entry(program).body.block
    machine.values.update(zip(block.args, inputs, strict=True))
    for op in block.ops:
        with np.errstate(all="ignore"):
            machine.run_ops([op])
        yield op, machine.values


def evaluate_op(op: Operation, sources: Mapping[SSAValue, Array]) -> list[Array]:
    """Returns the results of a tensor op with static sizes, given the tensors that it reads."""
    machine = Machine(_HANDLERS, {}, None, {})
    machine.values.update(sources)
    with np.errstate(all="ignore"):
        machine.run_ops([op])
    return [machine[result] for result in op.results]
