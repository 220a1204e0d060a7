"""Joins kernels that could not be inlined, but share their outer loops, into one task each.

    for e: t[e] = f(x[e])            for e:  t = f(x[e])
    for e: y[e] = g(t[e])       ->           y[e] = g(t)

The kernels become the stages of a `tile.parallel`, and the tensors between them become local, as
with Halide's `compute_at`. `slices` and `rows` find the two kinds of chain that pay, and `join`
builds either. On a GPU, a chain between matmuls is planned by `streaming_plan` and built by
`stream`, and `long_rows` has the norms.
"""

from itertools import product

from xdsl.dialects.builtin import ModuleOp

from qcc.dialects import module
from qcc.dialects.kernel import MapOp
from qcc.passes.analysis import kernels
from qcc.passes.kernel.chaining import long_rows, rows, slices
from qcc.passes.kernel.chaining.join import Chain, join
from qcc.passes.kernel.chaining.stream import stream
from qcc.passes.settings import Settings


def chain(program: ModuleOp, settings: Settings) -> None:
    constant = kernels.constants(program)
    for function, find in product(module.bodies(program), (rows.find, slices.find, long_rows.find)):
        ops = [op for op in function.body.ops if isinstance(op, MapOp) and op not in constant]
        ops = [op for op in ops if not op.loaded_indices]  # their tasks follow their batch
        for found in find(ops, constant, settings):
            if isinstance(found, Chain):
                join(found)
            elif isinstance(found, long_rows.LongRows):
                long_rows.build(found)
            else:
                stream(found)
        function.update_function_type()  # a result may now be a buffer
