"""Turns the last stage of the IR into LLVM IR, assembly and an executable."""

from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from qcc.backends.cpu import entry
from qcc.backends.llvm import codegen
from qcc.backends.ptx import nvptx
from qcc.compiler.pass_manager import STAGES, Pipeline
from qcc.dialects import module, text
from qcc.runtime.executable import Executable, constant_symbol
from qcc.support import files
from qcc.support.arrays import aligned
from qcc.support.errors import reporting_bugs
from qcc.symbolic.dtypes import Array


class MachineCode:
    def __init__(self, pipeline: Pipeline):
        self._pipeline = pipeline
        self.lowered, self.target = pipeline.after(STAGES[-1]), pipeline.target
        self.name = module.entry(self.lowered).sym_name.data
        translate = nvptx.translate if self.target.device else entry.translate
        with reporting_bugs("the back end"):
            self.llvm_ir = str(translate(self.lowered, self.target, self.name))

    @cached_property
    def assembly(self) -> str:
        return codegen.assembly(self.llvm_ir, self.target)

    @cached_property
    def _object(self) -> bytes:
        return codegen.object_file(self.llvm_ir, self.target)

    def dump(self, folder: Path) -> None:
        pipeline, saved = self._pipeline, set[str]()
        for program in chain([pipeline.source], pipeline.stages(pipeline.passes, verifying=True)):
            stage = module.stage(program)
            text.save(program, folder / f"{STAGES.index(stage):02}-{stage}.mlir", saved)
        files.write(folder / f"{len(STAGES)}-llvm.ll", self.llvm_ir)
        ending = "ptx" if self.target.device else "s"
        files.write(folder / f"{len(STAGES) + 1}-assembly.{ending}", self.assembly)

    @reporting_bugs("the back end")
    def timed(self) -> tuple[Executable, dict[str, Array]]:
        """Returns an instrumented executable for a CPU, and the counters in which each kernel
        function adds up its nanoseconds and its launches."""
        plain, names = self.executable(), module.kernels(self.lowered)
        counters = aligned(np.zeros((len(names), 2), np.int64))
        symbol = constant_symbol(self.name, len(plain.constants))
        text = str(entry.translate(self.lowered, self.target, self.name, symbol))
        image, constants = codegen.object_file(text, self.target), [*plain.constants, counters]
        return replace(plain, image=image, constants=constants), dict(
            zip(names, counters, strict=True)
        )

    @reporting_bugs("the back end")
    def executable(self) -> Executable:
        lowered, target = self.lowered, self.target
        if target.device:
            image, launches = self.assembly.encode(), nvptx.launches(lowered, self.name)
            workspace = module.placed_bytes(module.entry(lowered))
        else:
            image, launches = self._object, []
            workspace = entry.workspace(lowered).bytes
        return Executable(
            self.name,
            target.name,
            target.triple,
            target.features,
            module.signature(lowered),
            image,
            [constant.array for constant in entry.constants(lowered, self.name).values()],
            workspace,
            launches,
            module.checks(lowered),
        )
