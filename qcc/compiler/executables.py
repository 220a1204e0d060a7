"""Runs a back end on the last stage of the IR, and gathers all that running its code needs."""

from collections.abc import Mapping, Sequence

from xdsl.dialects.builtin import ModuleOp

from qcc.backends.cpu import entry
from qcc.backends.llvm import codegen
from qcc.backends.ptx import nvptx
from qcc.compiler.caching import Code
from qcc.dialects import module
from qcc.runtime.executable import Executable
from qcc.runtime.launches import Launch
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
    llvm_ir = str(entry.translate(program, target, name, timer, routines))
    workspace = entry.workspace(program, routines).bytes
    return _code(program, target, codegen.object_file(llvm_ir, target), workspace)


@reporting_bugs("the back end")
def for_gpu(program: ModuleOp, target: Target, ptx: str) -> Code:
    function = module.entry(program)
    launches = nvptx.launches(program, function.sym_name.data)
    return _code(program, target, ptx.encode(), module.placed_bytes(function), launches)


def _code(
    program: ModuleOp,
    target: Target,
    image: bytes,
    workspace: Expr,
    launches: Sequence[Launch] = (),
) -> Code:
    name = module.entry(program).sym_name.data
    machine = target.name, target.triple, target.features
    signature, checks = module.signature(program), module.checks(program)
    executable = Executable(name, *machine, signature, image, [], workspace, launches, checks)
    return Code(executable, list(entry.constants(program, name).values()))
