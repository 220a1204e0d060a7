"""Runs a back end on the last stage of the IR, and gathers all that running its code needs."""

from collections.abc import Mapping
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from qcc.backends.cpu import entry
from qcc.backends.llvm import codegen
from qcc.backends.ptx import nvptx
from qcc.compiler.caching import Code
from qcc.dialects import module
from qcc.runtime import plan
from qcc.runtime.executable import Executable
from qcc.support.errors import reporting_bugs
from qcc.symbolic.expr import Expr
from qcc.targets import Target


@reporting_bugs("the back end")
def for_cpu(
    program: ModuleOp,
    target: Target,
    routines: Mapping[str, Expr] | None = None,
    timer: str | None = None,
) -> Code:
    """`routines` gives the scratch of those that are compiled separately."""
    name = module.entry(program).sym_name.data
    made = entry.Entry(program, target, name, timer=timer, routines=routines)
    image = codegen.object_file(str(made.translate()), target)
    return _code(program, target, image, made.workspace.bytes, failures=plan.failures(made.steps))


@reporting_bugs("the back end")
def for_gpu(program: ModuleOp, target: Target, ptx: str) -> Code:
    function = module.entry(program)
    steps = nvptx.plan_of(program, function.sym_name.data)
    return _code(program, target, ptx.encode(), module.placed_bytes(function), plan=steps)


def _code(program: ModuleOp, target: Target, image: bytes, workspace: Expr, **rest: Any) -> Code:
    name, signature = module.entry(program).sym_name.data, module.signature(program)
    machine = target.name, target.triple, target.features
    executable = Executable(name, *machine, signature, image, [], workspace, **rest)
    return Code(executable, list(entry.constants(program, name).values()))
