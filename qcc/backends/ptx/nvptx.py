"""Translates kernels for an NVIDIA GPU, where a task is a thread block."""

from collections.abc import Sequence

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from qcc.backends import planning
from qcc.backends.llvm.ir import Function, Module
from qcc.backends.ptx.hopper_kernel import HopperKernel
from qcc.backends.ptx.kernel import Kernel, special_register
from qcc.dialects import module, vec
from qcc.dialects.base import expect
from qcc.runtime.gpu.launches import MAX_BLOCKS, MAX_PARAMETERS
from qcc.runtime.plan import Launch, Steps, launches
from qcc.support.errors import InvalidValue
from qcc.targets import Target

_GLOBAL = "ptr addrspace(1)"


def translate(program: ModuleOp, target: Target, name: str) -> Module:
    result = Module(target.triple, "convergent nounwind")
    result.parts["shared"] = "@qcc_shared = external addrspace(3) global [0 x i8], align 1024"
    signature, kernels, steps = (
        module.signature(program),
        module.kernels(program),
        plan_of(program, name),
    )
    planned = {launch.kernel: launch for launch in launches(steps)}
    sizes = signature.all_sizes
    for kernel, function in kernels.items():
        if launch := planned.get(f"{name}_{kernel}"):
            limit = target.device.shared_bytes if target.device else 0
            expect(
                launch.local_bytes.at({}) <= limit,
                f"{kernel} needs over {limit} bytes of shared memory",
            )
            _check_parameters(kernel, len(launch.buffers) + len(sizes) + 24 * len(launch.maps))
            _define_kernel(result, launch, function, target, sizes)
    return result


def _check_parameters(kernel: str, count: int) -> None:
    if count > MAX_PARAMETERS:
        raise InvalidValue(
            f"{kernel} takes {count} arrays and run-time sizes, and CUDA's 4 KiB of kernel "
            f"parameters hold {MAX_PARAMETERS}; stack some inputs into one array, or split the "
            "program"
        )


def plan_of(program: ModuleOp, name: str) -> Steps:
    return planning.plan_of(program, f"{name}_")


def _define_kernel(
    result: Module, launch: Launch, kernel: func.FuncOp, target: Target, sizes: Sequence[str]
) -> None:
    bounds = f' "nvvm.maxntid"="{launch.threads}" "nvvm.minctasm"="1"'
    f, block = Function(result, launch.kernel, "ptx_kernel void", bounds), kernel.body.block
    known = {size: f.parameter("i64", size) for size in sizes}
    arrives = any(isinstance(op, vec.ArriveOp) for op in kernel.walk())
    buffers = [
        f.parameter(_GLOBAL, arg.name_hint, _attributes(arg, launch, arrives))
        for arg in block.args[1:]
    ]
    if any(atom.reads_in_place for atom in target.atoms):
        translator = HopperKernel(f, target, known, kernel, launch)
    else:
        translator = Kernel(f, target, known)
    translator.run(block, [special_register(f, "ctaid.x", MAX_BLOCKS), *buffers])
    f.finish()


def _attributes(buffer: SSAValue, launch: Launch, arrives: bool) -> str:
    """LLVM loads through the read-only cache from a `noalias` buffer that the kernel never writes.
    That is wrong for one that another block, or the launch before, writes meanwhile."""
    users = {type(use.operation) for use in buffer.uses}
    if users & {vec.StoreOp, vec.ArriveOp}:
        return "" if arrives else "noalias"
    may_change = launch.is_dependent and not module.is_constant_argument(buffer)
    return "" if may_change else "noalias readonly"
