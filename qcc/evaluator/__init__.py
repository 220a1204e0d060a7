"""Runs the IR of any stage in NumPy. It is the reference for the passes, and folds constants."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from qcc.dialects import module
from qcc.evaluator import language, tensors, tiles, vectors
from qcc.evaluator.machine import Machine, unspecified
from qcc.symbolic.dtypes import Array
from qcc.targets import Target

_HANDLERS = language.HANDLERS | tensors.HANDLERS | tiles.HANDLERS | vectors.HANDLERS


def evaluate(program: ModuleOp, target: Target | None, given: Sequence[Array]) -> list[Array]:
    signature, function = module.signature(program), module.entry(program)
    sizes, inputs = signature.sizes_of(given), signature.split(given)[0]
    machine = Machine(_HANDLERS, sizes, target, module.kernels(program) | module.routines(program))
    block = function.body.block
    with np.errstate(all="ignore"):
        if cast(Operation, block.last_op).operands:
            shapes = (result.shape_at(sizes) for result in signature.results)
            pairs = zip(machine.run(block, inputs), shapes, strict=True)
            return [np.array(result, order="C").reshape(shape) for result, shape in pairs]
        results = [unspecified(r.shape_at(sizes), r.dtype) for r in signature.results]
        machine.run(block, [array.reshape(-1) for array in (*inputs, *results)])
    return results


def steps(
    program: ModuleOp, target: Target, given: Sequence[Array]
) -> Iterator[tuple[Operation, dict[SSAValue, Array]]]:
    """Runs IR on tensors, and yields each op with the values so far. The caller may change them."""
    signature = module.signature(program)
    sizes, inputs = signature.sizes_of(given), signature.split(given)[0]
    machine, block = Machine(_HANDLERS, sizes, target, {}), module.entry(program).body.block
    machine.values.update(zip(block.args, inputs, strict=True))
    for op in block.ops:
        with np.errstate(all="ignore"):
            machine.run_ops([op])
        yield op, machine.values


def fold(op: Operation) -> list[Array]:
    """Returns the results of a tensor op that depends only on constants."""
    needed, pending = {op}, [op]
    while pending:
        sources = {v.owner for inner in pending.pop().walk() for v in inner.operands}
        found = {s for s in sources if isinstance(s, Operation) and s.parent is op.parent}
        pending += found - needed
        needed |= found
    machine = Machine(_HANDLERS, {}, None, {})
    with np.errstate(all="ignore"):
        machine.run_ops(other for other in cast(Block, op.parent).ops if other in needed)
    return [machine[result] for result in op.results]
