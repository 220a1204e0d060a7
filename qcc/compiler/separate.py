"""Separate compilation for a CPU: each distinct kernel becomes an object file of its own.

From `tile` on, passes and LLVM work on one kernel at a time, and take most of a compile. So each is
cached under its IR, where editing one layer of a model finds the others, and other processes can
share the work.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from qcc.backends.cpu import entry, launching
from qcc.backends.llvm import codegen
from qcc.compiler import executables
from qcc.compiler.caching import Code
from qcc.compiler.pass_manager import lower, run_pass
from qcc.compiler.workers import Workers
from qcc.dialects import kernel, module, text
from qcc.dialects.fields import Text
from qcc.passes.analysis import routines
from qcc.runtime import cache
from qcc.runtime.container import Container
from qcc.runtime.executable import ROUTINE, load_expr, store_expr
from qcc.support import garbage
from qcc.support.errors import reporting_bugs
from qcc.symbolic.expr import Expr
from qcc.targets import Target

Object = tuple[bytes, Expr]
"""A routine's object file, and the bytes of scratch that each of its tasks needs."""


@dataclass(frozen=True)
class Job:
    ir: str
    sizes: tuple[str, ...]
    target: Target
    cost: int
    parsed: ModuleOp | None

    def __reduce__(self) -> tuple[object, ...]:
        return Job, (self.ir, self.sizes, self.target, self.cost, None)

    def __call__(self) -> Object:
        with garbage.seldom_collected():
            program = lower(self.parsed or text.parse(self.ir), self.target)
            with reporting_bugs("the back end"):
                llvm_ir = str(launching.translate_routine(program, self.target, self.sizes))
            return codegen.object_file(llvm_ir, self.target), entry.scratch(program)


def has_several_kernels(program: ModuleOp) -> bool:
    units = sum(isinstance(op, routines.Unit) for op in module.entry(program).body.ops)
    return units + len(module.routines(program)) > 1


def compile(program: ModuleOp, target: Target, workers: Workers) -> Code:
    """Compiles a program that is ready for `tile`, and takes it apart in doing so."""
    for unit in [op for op in module.entry(program).body.ops if isinstance(op, routines.Unit)]:
        routines.outline(program, unit, routines.key_and_buffers(unit)[1])
    sizes, named = module.signature(program).all_sizes, module.routines(program)
    jobs = [_job(routine, module.stage(program), sizes, target) for routine in named.values()]
    objects = _cached(jobs, target, workers)
    run_pass("place-buffers", program, target)
    scratch = {name: size for name, (_, size) in zip(named, objects, strict=True)}
    code = executables.for_cpu(program, target, scratch)
    return replace(code, executable=replace(code.executable, routines=[o for o, _ in objects]))


def _job(routine: FuncOp, stage: str, sizes: tuple[str, ...], target: Target) -> Job:
    """Makes a routine the public function of a module, with no name that tells where it is from."""
    routine.detach()
    routine.sym_name, routine.sym_visibility = type(routine.sym_name)(ROUTINE), None
    ops = list(routine.walk())
    for op in ops:
        op.properties.update(
            {key: Text(ROUTINE) for key in ("label", "serves") if key in op.properties}
        )
        for value in (*op.results, *(arg for region in op.regions for arg in region.block.args)):
            value.name_hint = None
    module.note(program := ModuleOp([routine]), "stage", stage)
    variants = (len(op.schedule.data) for op in ops if isinstance(op, kernel.MapOp) and op.schedule)
    cost = len(ops) * max(variants, default=1) + 50 * sum(op.name == "qcc.contract" for op in ops)
    return Job(text.show(program), sizes, target, cost, program)


def _cached(jobs: Sequence[Job], target: Target, workers: Workers) -> list[Object]:
    identity = target.identity
    keys = [cache.key(job.ir, job.sizes, identity) for job in jobs]
    found: dict[str, Object] = {}
    for key in keys:
        if stored := cache.find(key, cache.KERNEL):
            found[key] = stored.blobs[0].tobytes(), load_expr(stored.table["scratch"])
    missing = {key: job for key, job in zip(keys, jobs, strict=True) if key not in found}
    order = sorted(missing, key=lambda key: -missing[key].cost)  # so that none is left to the end
    for key, (image, scratch) in zip(order, workers.run([missing[k] for k in order]), strict=True):
        found[key] = image, scratch
        stored = Container({"scratch": store_expr(scratch)}, [np.frombuffer(image, np.uint8)])
        cache.keep(key, stored, cache.KERNEL, trimming=False)
    return [found[key] for key in keys]
