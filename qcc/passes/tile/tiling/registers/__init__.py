"""Keeps the tiles of a GPU's task in registers, from one stage to the next.

A stage usually reads its operands from shared memory and stores its result there. But in a GEMM's
loop, or in attention, every tile has the same rows, and each stage needs only its own row. Then the
threads that hold a product's accumulators can hold all the others too:

    %s = alloc                                       scf.for ... iter_args(%o) {
    scf.for {                                          tile.copy of k and v, which are pipelined
      map { store (contract q, k) to %s }      ->      %s = tile.contract q, k
      map { store (%o + contract %s, v) to %o } }      yield (tile.contract %s, v, %o) }

`plan` finds whether that holds, `operands` stages what products read from global memory, and
`lowering` builds the code. Stages that touch none of those tiles are left to be tiled as usual.
"""

from xdsl.ir import Operation

from qcc.dialects.fields import Number
from qcc.dialects.tile import ParallelOp
from qcc.passes.analysis import kernels
from qcc.passes.kernel import scheduling
from qcc.passes.settings import Settings
from qcc.passes.tile.tiling.registers.lowering import lower
from qcc.passes.tile.tiling.registers.plan import plan_for


def keep_in_registers(task: ParallelOp, constant: set[Operation], settings: Settings) -> None:
    if not (plan := plan_for(task, settings.target)):
        return
    lower(task, plan)
    if plan.threads != task.thread_count:
        task.properties["threads"] = Number(plan.threads)
        scheduling.record(list(kernels.maps_in(task)), constant, settings)
