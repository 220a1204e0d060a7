"""A lowered module as machine code, for each kind of target: how it is loaded and exported."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from qcc.backends import codegen, entry, header, ptx
from qcc.core import files
from qcc.core.abi import THREADS
from qcc.core.errors import InvalidValue, Unavailable
from qcc.core.expr import Expr
from qcc.dialects import module
from qcc.runtime.gpu.code import Code
from qcc.runtime.gpu.cuda import Cuda
from qcc.runtime.native import Native
from qcc.targets import Target, host

Call = Callable[[Sequence[Any], Any], Any]
"""Takes the inputs in order, and `out`."""


class MachineCode:
    formats: tuple[str, ...]
    """The endings that it exports to. The first is that of its assembly."""

    llvm_ir: str

    def __init__(self, lowered: ModuleOp, target: Target):
        self.lowered, self.target = lowered, target
        self.name, self.signature = module.entry(lowered).sym_name.data, module.signature(lowered)

    @cached_property
    def assembly(self) -> str:
        return codegen.assembly(self.llvm_ir, self.target)

    def workspace(self, threads: int) -> Expr:
        raise NotImplementedError

    def load(self, threads: int, simulate: bool) -> Call:
        raise NotImplementedError

    def export(self, file: Path, name: str) -> None:
        raise NotImplementedError


class CpuCode(MachineCode):
    formats = (".s", ".ll", ".o")

    def __init__(self, lowered: ModuleOp, target: Target):
        super().__init__(lowered, target)
        self.llvm_ir = str(entry.translate(lowered, target, self.name))
        self._workspace = entry.workspace(lowered)

    def workspace(self, threads: int) -> Expr:
        return self._workspace.bytes.substitute({THREADS: Expr.of(threads)})

    def load(self, threads: int, simulate: bool) -> Call:
        if simulate:
            raise InvalidValue(f"simulate=True needs a GPU target, not {self.target.name}")
        image = codegen.object_file(self.llvm_ir, self.target)
        constants = {s: c.array for s, c in entry.constants(self.lowered, self.name).items()}
        if not (lacking := host.missing(self.target)):
            return Native(
                image, self.name, constants, self.signature, self.workspace(threads), threads
            )
        problem = (
            f"this program is for {self.target.name}, and this machine lacks {', '.join(lacking)}"
        )

        def refuse(*_: object) -> None:
            raise Unavailable(f"{problem}; compile it for 'host', or export it")

        return refuse

    def export(self, file: Path, name: str) -> None:
        code, target = entry.translate(self.lowered, self.target, name), self.target
        constants = entry.constants(self.lowered, name)
        if file.suffix == ".o":
            files.write(file, codegen.object_with_constants(code, constants, target))
            declarations = header.header(name, self.signature, target.name, target.features)
            files.write(file.with_suffix(".h"), declarations)
        else:
            source = codegen.embed(code, constants)
            files.write(file, source if file.suffix == ".ll" else codegen.assembly(source, target))


class GpuCode(MachineCode):
    formats = (".ptx", ".ll", ".s")

    def __init__(self, lowered: ModuleOp, target: Target):
        super().__init__(lowered, target)
        self.llvm_ir = str(ptx.translate(lowered, target, self.name))

    def workspace(self, threads: int) -> Expr:
        return module.placed_bytes(module.entry(self.lowered))

    def load(self, threads: int, simulate: bool) -> Call:
        constants = [
            constant.array for constant in entry.constants(self.lowered, self.name).values()
        ]
        launches, device = ptx.launches(self.lowered, self.name), self.target.device
        code = Code(
            self.assembly, self.target.name, launches, constants, self.signature, self.workspace(1)
        )
        if simulate:
            from qcc.runtime.gpu.simulated import Simulated  # few programs need the simulator

            return Simulated(code)
        assert device is not None
        return Cuda(code, device.runs_on)

    def export(self, file: Path, name: str) -> None:
        source = str(ptx.translate(self.lowered, self.target, name))
        files.write(file, source if file.suffix == ".ll" else codegen.assembly(source, self.target))


def kind_for(target: Target) -> type[MachineCode]:
    return GpuCode if target.device else CpuCode


def check_format(file: Path, target: Target) -> None:
    if file.suffix not in (formats := kind_for(target).formats):
        raise InvalidValue(
            f"{file}: for {target.name}, the name must end in one of {', '.join(formats)}"
        )
